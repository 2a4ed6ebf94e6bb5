"""Writes the operand lists of wgmma, which inline PTX cannot express for a general N."""

from collections.abc import Iterable

from attntune.families.params import CUDA_DTYPES
from attntune.problem import Dtype

HEADER = "generated/wgmma_shapes.cuh"
_PTX_TYPES = {"fp16": "f16", "bf16": "bf16"}
_INPUTS = 8


def wgmma_header(dtype: Dtype, widths: Iterable[int]) -> str:
    """A use of DEFINE_WGMMA, from kernels/ptx/wgmma.cuh, for each N."""
    lines = []
    for n in sorted(set(widths)):
        count = n // 2
        outputs = ", ".join(f"C(d[{i}])" for i in range(count))
        names = ",".join(f"%{i}" for i in range(count))
        inputs = ", ".join(f'"%{count + i}"' for i in range(_INPUTS))
        lines += [
            f"#define WGMMA_OUTPUTS_{n}(C) {outputs}",
            f'DEFINE_WGMMA({CUDA_DTYPES[dtype]}, "{_PTX_TYPES[dtype]}", {n}, "{{{names}}}", '
            f"WGMMA_OUTPUTS_{n}, {inputs})",
        ]
    return "\n".join(lines) + "\n"
