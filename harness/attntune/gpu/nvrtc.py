"""Compiling with NVRTC, and reading ptxas's report. Needs no GPU."""

import ctypes
import functools
import importlib.metadata
import re
from dataclasses import dataclass
from typing import Any

from attntune.errors import CompileError, NoGpuError
from attntune.gpu.sources import KernelSpec, KernelTree

# NVRTC's own cache, which came with 12.9, starts the driver and drops ptxas's report on a hit.
FLAGS = ("-std=c++20", "-default-device", "--ptxas-options=-v", "--no-cache")
# The smallest stack frame, of one or two registers. Whether ptxas needs one depends on its release,
# and passing over the best config for that costs far more than they do.
_TOLERATED_SPILL_BYTES = 8


@dataclass(frozen=True)
class Build:
    cubin: bytes
    log: str

    @property
    def registers(self) -> int:
        """Registers per thread at launch, before any warpgroup trades them with setmaxnreg.

        ptxas reports a file's last kernel first, and those that prepare for it afterwards.
        """
        used = re.search(r"Used (\d+) registers", self.log)
        return int(used[1]) if used else 0

    @property
    def spill_bytes(self) -> int:
        """Local memory in use, whether from spills or from an array indexed at run time."""
        sizes = re.findall(r"(\d+) bytes (?:spill stores|stack frame)", self.log)
        return max(map(int, sizes), default=0)

    @property
    def spills(self) -> str | None:
        return f"spills {self.spill_bytes} bytes" if self.spill_bytes else None

    def why_rejected(self) -> str | None:
        """ptxas reports these as mere information, though each ruins a kernel's speed."""
        if self.spill_bytes > _TOLERATED_SPILL_BYTES:
            return self.spills
        if serialized := re.search(r"\(C75\d\d\).*", self.log):
            return f"serialized wgmma {serialized[0].strip()}"
        return None


def _preload(major: str) -> None:
    """With both NVRTC wheels installed, the bindings of CUDA 12 would load that of 13."""
    name = {"12": "nvidia-cuda-nvrtc-cu12"}.get(major, "nvidia-cuda-nvrtc")
    wheel = next(iter(importlib.metadata.distributions(name=name)), None)
    for file in (wheel.files or ()) if wheel else ():
        # NVRTC opens its builtins by name, which finds them only if they are loaded already.
        if file.name.startswith((f"libnvrtc.so.{major}", f"libnvrtc-builtins.so.{major}")):
            ctypes.CDLL(str(file.locate()))


@functools.cache
def _api() -> Any:
    try:
        from cuda.bindings import __version__ as bindings_version
        from cuda.bindings import nvrtc

        _preload(bindings_version.partition(".")[0])
        nvrtc.nvrtcVersion()
    except Exception as error:  # the loader's error types differ between versions
        reason = str(error).strip().partition("\n")[0]
        raise NoGpuError(
            f"NVRTC does not load ({reason}). On Linux, run "
            "`pip install cuda-bindings 'nvidia-cuda-nvrtc>=13,<14'`."
        ) from None
    return nvrtc


def _flags() -> list[str]:
    """An NVRTC that has no cache rejects the flag that turns it off."""
    has_cache = tuple(_api().nvrtcVersion()[1:]) >= (12, 9)
    return [flag for flag in FLAGS if has_cache or flag != "--no-cache"]


@functools.cache
def supported_archs() -> tuple[str, ...]:
    return tuple(f"sm_{number}" for number in _api().nvrtcGetSupportedArchs()[1])


@functools.cache
def version() -> str:
    """Such as 13.0.88. nvrtcVersion() lacks the patch level, so this reads a PTX file's banner."""
    nvrtc = _api()
    program = nvrtc.nvrtcCreateProgram(b"", b"empty.cu", 0, [], [])[1]
    flags = [flag.encode() for flag in _flags()]
    nvrtc.nvrtcCompileProgram(program, len(flags), flags)
    banner = _fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).decode()
    nvrtc.nvrtcDestroyProgram(program)
    full = re.search(r"\bV(\d+\.\d+\.\d+)", banner)
    return full[1] if full else "{1}.{2}".format(*nvrtc.nvrtcVersion())


def _fetch(program: Any, get_size: Any, get_contents: Any) -> bytes:
    contents = bytearray(get_size(program)[1])
    if contents:
        get_contents(program, contents)
    return bytes(contents)


def compile_kernel(tree: KernelTree, spec: KernelSpec) -> Build:
    nvrtc = _api()
    headers = tree.files_of(spec.file) | dict(spec.generated_headers)
    source = headers.pop(spec.file) + spec.epilogue
    texts, names = [t.encode() for t in headers.values()], [n.encode() for n in headers]
    options = [
        f"-arch={spec.arch}",
        *_flags(),
        *(f"-I{folder}" for folder in tree.include_folders),
        *(f"-D{key}={value}" for key, value in spec.defines),
    ]
    created = nvrtc.nvrtcCreateProgram(
        source.encode(), spec.file.encode(), len(names), texts, names
    )
    program = created[1]
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        raw_log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        log = raw_log.rstrip(b"\0").decode(errors="replace").strip()
        if failed:
            raise CompileError(f"{spec.file} does not compile for {spec.arch}:\n{log}")
        if spec.arch.startswith("compute_"):  # PTX, which the driver compiles for a newer GPU
            return Build(_fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX), log)
        return Build(_fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
