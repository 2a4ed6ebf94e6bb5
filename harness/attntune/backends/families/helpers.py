"""The kernels that need no tuning: copies, merges of states, cache appends and block masks."""

from typing import get_args

from attntune.backends.families.operands import CUDA_DTYPES
from attntune.gpu.sources import KernelSpec
from attntune.problem import Dtype

HELPER_THREADS = 256
MASK_SMEM_BYTES = 16 * HELPER_THREADS  # a bit for each pair of a warp's cell
MAX_STATES = 64  # of one launch
_ELEMENTS = {1: "char", 2: "short", 4: "int"}


def copy_spec(arch: str, element_bytes: int) -> KernelSpec:
    return KernelSpec("strided_copy.cu", arch, (("ELEMENT", _ELEMENTS[element_bytes]),))


def merge_spec(arch: str, dtype: str, aligned: bool) -> KernelSpec:
    defines = {
        "DTYPE": CUDA_DTYPES[dtype],
        "ARCH": arch.removeprefix("sm_"),
        "ALIGNED": str(int(aligned)),
        "MAX_STATES": str(MAX_STATES),
    }
    return KernelSpec("merge_states.cu", arch, tuple(defines.items()))


def clear_spec(arch: str) -> KernelSpec:
    return KernelSpec("clear_margins.cu", arch, (("ARCH", arch.removeprefix("sm_")),))


def mask_spec(arch: str) -> KernelSpec:
    defines = {"ARCH": arch.removeprefix("sm_"), "THREADS": str(HELPER_THREADS)}
    return KernelSpec("pack_mask.cu", arch, tuple(defines.items()))


def append_spec(arch: str, dtype: str) -> KernelSpec:
    defines = {"DTYPE": CUDA_DTYPES[dtype], "ARCH": arch.removeprefix("sm_")}
    return KernelSpec("append_to_cache.cu", arch, tuple(defines.items()))


def helper_specs(arch: str) -> list[KernelSpec]:
    """Those that a call with a strict table may need."""
    merges = (
        merge_spec(arch, dtype, aligned) for dtype in get_args(Dtype) for aligned in (True, False)
    )
    copies = (copy_spec(arch, size) for size in _ELEMENTS)
    return [*copies, *merges, clear_spec(arch), mask_spec(arch)]
