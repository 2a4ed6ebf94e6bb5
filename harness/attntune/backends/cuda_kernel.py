"""A user's CUDA kernel: its sources, its own parameter list, and its launch."""

import ctypes
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

from attntune.backends.base import spell
from attntune.backends.functions import inputs_of, results_of
from attntune.gpu.archs import ARCHS
from attntune.gpu.kernel import Kernel
from attntune.gpu.memory import Views
from attntune.gpu.sources import KernelSpec
from attntune.problem import TENSOR_ARGUMENTS, Problem

_TENSORS = ("q", "k", "v", "out", "lse", "d_out", "dq", "dk", "dv", "d_sinks", *TENSOR_ARGUMENTS)
_WORKSPACE = "workspace"
_ALIGNMENT_BYTES = 256
_FIRST_WITH_OWN_INSTRUCTIONS = 90  # such as wgmma, which need a target like sm_90a

# Appended to the source. The driver would take arguments of other sizes without a word.
_SIGNATURE_CHECK = """
#line 1 "the arguments of its CudaKernel"
namespace attntune_check {{
template <class T> constexpr int kKind = sizeof(T);
template <class T> constexpr int kKind<T*> = 0;
template <> constexpr int kKind<float> = -4;
template <> constexpr int kKind<double> = -8;
template <int...> struct Kinds {{}};
template <class Kernel, class Wanted> constexpr bool kTakes = false;
template <class... P> constexpr bool kTakes<void(P...), Kinds<kKind<P>...>> = true;
static_assert(kTakes<decltype(::{entry}), Kinds<{kinds}>>, "{entry} must take ({names})");
}}
"""
_KIND_NAMES = {0: "pointer", -4: "float", -8: "double", 1: "bool", 2: "short", 4: "int"}


@dataclass(frozen=True, kw_only=True)
class CudaKernel:
    """How to compile and launch a backend's `cuda_source`, for one config and one problem.

    NVRTC compiles the source as C++20. It may include its own headers, and those under `kernels/`,
    which may change between releases. CUDA's headers need a toolkit or the `nvidia-cuda-runtime`
    wheel. The compile fails if the kernel's parameters differ from `arguments`. A config that
    spills registers is still timed.

    Attributes:
        grid, threads: The blocks, and the threads of each block. Each is a number, or up to three.
        arguments: One for each of the kernel's parameters. A name, such as `"q"` or `"workspace"`,
            stands for that contiguous tensor's address. An `int`, `float` or `bool` is passed as
            the C type of that name. For other types, pass a ctypes value such as `c_int64(n)`.
        defines: The macros to compile with. `ARCH`, such as 90, is always defined.
        smem_bytes: The dynamic shared memory of a block.
        workspace_bytes: The size of `"workspace"`, whose contents start undefined.
        entry: The name of the `extern "C"` kernel. The default is the name of the file.
    """

    grid: int | tuple[int, ...]
    threads: int | tuple[int, ...]
    arguments: Sequence[Any]
    defines: Mapping[str, object] = field(default_factory=dict)
    smem_bytes: int = 0
    workspace_bytes: int = 0
    entry: str | None = None

    def __post_init__(self) -> None:
        """Raises here, so that the error has the line of the user's file."""
        for argument in self.arguments:
            _packed(argument)
        for sizes in (self.grid, self.threads):
            _three(sizes)


def _three(sizes: int | tuple[int, ...]) -> tuple[int, ...]:
    given = tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)
    if not 1 <= len(given) <= 3 or not all(isinstance(n, Integral) and n > 0 for n in given):
        raise ValueError(f"grid and threads take up to three whole numbers above 0, not {sizes!r}")
    return (*map(int, given), 1, 1)[:3]


def _packed(argument: Any) -> tuple[int, bytes]:
    """Its kind, as the signature's check counts, and its bytes."""
    if isinstance(argument, str):
        if argument not in (*_TENSORS, _WORKSPACE):
            raise ValueError(f"there is no tensor {argument!r}. Valid: {', '.join(_TENSORS)}")
        return 0, b""
    if isinstance(argument, bool):
        argument = ctypes.c_bool(argument)
    elif isinstance(argument, Integral):
        if not -(1 << 31) <= int(argument) < 1 << 31:
            raise ValueError(f"{argument} does not fit an int. Pass ctypes.c_int64({argument})")
        argument = ctypes.c_int(int(argument))
    elif isinstance(argument, Real):
        argument = ctypes.c_float(float(argument))
    value = getattr(argument, "value", None)
    if not isinstance(value, int | float):
        raise TypeError(f"an argument is a {type(argument).__name__}. Pass a name or a number")
    return ctypes.sizeof(argument) * (-1 if isinstance(value, float) else 1), bytes(argument)


@dataclass(frozen=True)
class CudaPlan:
    """A `CudaKernel` as plain data, which can be sent to the worker."""

    entry: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    smem_bytes: int
    workspace_bytes: int
    kinds: tuple[int, ...]
    values: bytes  # 8 for each parameter
    tensors: tuple[tuple[int, str], ...]  # the parameters that take addresses
    dependent_launch = False

    @staticmethod
    def of(kernel: CudaKernel, file: str) -> "CudaPlan":
        packed = [_packed(argument) for argument in kernel.arguments]
        return CudaPlan(
            kernel.entry or Path(file).stem,
            _three(kernel.grid),
            _three(kernel.threads),
            kernel.smem_bytes,
            kernel.workspace_bytes,
            tuple(kind for kind, _ in packed),
            b"".join(value.ljust(8, b"\0") for _, value in packed),
            tuple((at, name) for at, name in enumerate(kernel.arguments) if isinstance(name, str)),
        )

    @property
    def threads(self) -> int:
        return math.prod(self.block)

    @property
    def names(self) -> set[str]:
        return {name for _, name in self.tensors}

    def why_not_for(self, problem: Problem) -> str | None:
        """A tensor that it left out, such as the lengths, would go unnoticed on even ones."""
        wanted = {*inputs_of(problem), *results_of(problem)}
        if lacking := wanted - self.names - {"lse"}:
            return f"the kernel's arguments lack {', '.join(sorted(lacking))}"
        if absent := self.names - wanted - {_WORKSPACE}:
            return f"{problem.label} has no tensor {', '.join(sorted(absent))}"
        return None

    def results(self, problem: Problem) -> tuple[str, ...]:
        return tuple(name for name in results_of(problem) if name in self.names)

    def why_over_limits(self, arch: str) -> str | None:
        if self.threads > 1024:
            return f"has {self.threads} threads, and a block can have 1024"
        return ARCHS[arch].why_over_limits(self.smem_bytes, registers=0)

    def spec(self, file: str, defines: Mapping[str, object], arch: str) -> KernelSpec:
        number = int(arch.removeprefix("sm_"))
        check = _SIGNATURE_CHECK.format(
            entry=self.entry,
            kinds=", ".join(map(str, self.kinds)),
            names=", ".join(_KIND_NAMES.get(kind, "long long") for kind in self.kinds),
        )
        return KernelSpec(
            file,
            arch + "a" * (number >= _FIRST_WITH_OWN_INSTRUCTIONS),
            tuple((name, spell(value)) for name, value in {"ARCH": number, **defines}.items()),
            epilogue=check,
        )


class CudaLaunch(NamedTuple):
    """It runs as a family's `Launch` does, on tensors in the order of the views that it is for."""

    kernel: Kernel
    plan: CudaPlan
    tensor_words: Sequence[tuple[int, int]]
    workspace_words: Sequence[tuple[int, int]]
    workspace_bytes: int

    @staticmethod
    def of(kernel: Kernel, plan: CudaPlan, problem: Problem, views: Views) -> "CudaLaunch":
        """The kernel always gets an LSE to write. One that nobody asks for is in the workspace."""
        index = {name: place for place, name in enumerate(views)}
        offsets, size_bytes = {_WORKSPACE: 0}, plan.workspace_bytes
        if "lse" in plan.names - views.keys():
            offsets["lse"] = -(-size_bytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
            size_bytes = offsets["lse"] + 4 * math.prod(problem.lse_shape)
        return CudaLaunch(
            kernel,
            plan,
            [(word, index[name]) for word, name in plan.tensors if name in index],
            [(word, offsets[name]) for word, name in plan.tensors if name in offsets],
            size_bytes,
        )

    def run(
        self, addresses: Sequence[int], counters: int, workspace: int, stream: int, seed: int = 0
    ) -> None:
        plan = self.plan
        layout = ctypes.c_uint64 * len(plan.kinds)
        words = layout.from_buffer_copy(plan.values)
        for word, index in self.tensor_words:
            words[word] = addresses[index]
        for word, offset in self.workspace_words:
            words[word] = workspace + offset
        first = ctypes.addressof(words)
        pointers = layout(*range(first, first + len(plan.values), 8))
        self.kernel.launch_grid(plan.grid, plan.block, ctypes.addressof(pointers), stream)
