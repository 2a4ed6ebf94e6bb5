"""TMA descriptors for `[batch, tokens, heads, dim]` tensors of 16-bit values."""

import ctypes
from dataclasses import dataclass

from attntune.errors import CudaError
from attntune.gpu.driver import api, checked
from attntune.gpu.memory import View, element_bytes
from attntune.problem import ELEMENT_BYTES

TENSOR_MAP_BYTES = 128
ALIGNMENT_BYTES = 16
_MAX_STRIDE_BYTES, _MAX_ROW_BYTES = 1 << 40, 1 << 32
_FAR_STEP_BYTES = 1 << 34


@dataclass(frozen=True)
class Box:
    """What one copy moves. A row of it is as wide as its swizzle: 64 or 128 bytes."""

    rows: int
    columns: int


def is_mappable(view: View, alignment_bytes: int = ALIGNMENT_BYTES) -> bool:
    """Whether a kernel can use it in place. The stride of an axis of size 1 does not matter."""
    strides = (
        stride * element_bytes(view.dtype)
        for size, stride in zip(view.shape[:-1], view.strides[:-1], strict=True)
        if size > 1
    )
    return (
        view.strides[-1] == 1
        and view.address % alignment_bytes == 0
        and (view.shape[1] == 1 or view.strides[1] * element_bytes(view.dtype) < _MAX_ROW_BYTES)
        and all(0 <= s < _MAX_STRIDE_BYTES and s % alignment_bytes == 0 for s in strides)
    )


def encode(destination: int, view: View, box: Box, clipped: bool) -> None:
    """Writes a descriptor to host memory. Its first 8 bytes are the tensor's address.

    Launches overwrite those bytes themselves, as `tensormap.replace` does on the GPU, because four
    calls into the driver would be a large part of their host time.

    A `clipped` map has the two axes in place of the heads that kernels/attention/hopper_tile.cuh
    explains.
    """
    cuda = api()
    dim = view.shape[3]
    axes = (1, 2, 0)  # innermost first: rows, heads, batch
    strides = [ELEMENT_BYTES * (view.strides[a] if view.shape[a] > 1 else dim) for a in axes]
    sizes = [dim, *(view.shape[axis] for axis in axes)]
    if clipped:
        sizes = [
            dim,
            sizes[1],
            _FAR_STEP_BYTES // ALIGNMENT_BYTES,
            sizes[3],
            2**64 // _FAR_STEP_BYTES,
        ]
        strides = [strides[0], ALIGNMENT_BYTES, strides[2], _FAR_STEP_BYTES]
    sides = [box.columns, box.rows] + [1] * (len(sizes) - 2)
    row_bytes = box.columns * ELEMENT_BYTES
    encoded = checked(
        cuda.cuTensorMapEncodeTiled(
            cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            len(sizes),
            view.address,
            [cuda.cuuint64_t(size) for size in sizes],
            [cuda.cuuint64_t(stride) for stride in strides],
            [cuda.cuuint32_t(side) for side in sides],
            [cuda.cuuint32_t(1)] * len(sizes),
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{row_bytes}B"),
            cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    ctypes.memmove(destination, encoded.getPtr(), TENSOR_MAP_BYTES)
    if ctypes.c_uint64.from_address(destination).value != view.address:
        raise CudaError("This driver lays tensor maps out in an unknown way. Upgrade attntune.")
