"""TMA descriptors for `[batch, tokens, heads, dim]` tensors of 16-bit values."""

import ctypes
import functools
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from attntune.errors import CudaError
from attntune.gpu.driver import MIN_CUDA_VERSION, api, checked
from attntune.gpu.memory import View, element_bytes
from attntune.problem import ELEMENT_BYTES, MAX_LENGTH

TENSOR_MAP_BYTES = 128
ALIGNMENT_BYTES = 16
_MAX_STRIDE_BYTES, _MAX_ROW_BYTES = 1 << 40, 1 << 32
_FAR_STEP_BYTES = 1 << 34
_FAR_STEPS = 2**64 // _FAR_STEP_BYTES

# cuTensorMapEncodeTiled, and its arguments as cuda.h has them.
_int, _pointer, _array = ctypes.c_int, ctypes.c_void_p, ctypes.c_char_p
_ENCODER_TYPE = ctypes.CFUNCTYPE(_int, _pointer, _int, _int, _pointer, *[_array] * 4, *[_int] * 4)
_SIZES, _STRIDES, _SIDES = map(struct.Struct, ("5Q", "4Q", "5I"))
_EVERY_ELEMENT = _SIDES.pack(1, 1, 1, 1, 1)
_UINT16, _NO_INTERLEAVE, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS = 1, 0, 2, 0
_SWIZZLES = {32: 1, 64: 2, 128: 3}  # by the bytes of a box's row


@dataclass(frozen=True)
class Box:
    """What one copy moves. A row of it is as wide as its swizzle: 64 or 128 bytes."""

    rows: int
    columns: int


def is_mappable(view: View, alignment_bytes: int = ALIGNMENT_BYTES) -> bool:
    """Whether a kernel can use it in place. The stride of an axis of size 1 does not matter."""
    address, (batch, rows, heads, _), (by_batch, by_row, by_head, by_dim), dtype, _ = view
    size, by_row = element_bytes(dtype), by_row * (rows > 1)
    stride_bits = (by_batch * (batch > 1) | by_row | by_head * (heads > 1)) * size
    return (
        by_dim == 1
        and 0 <= stride_bits < _MAX_STRIDE_BYTES
        and (address | stride_bits) % alignment_bytes == 0
        and by_row * size < _MAX_ROW_BYTES
    )


@functools.cache
def _encoder(cuda: Any) -> Callable[..., int]:
    """The driver's own function. cuda-python's wrapper needs a new object for each size."""
    address = checked(cuda.cuGetProcAddress(b"cuTensorMapEncodeTiled", MIN_CUDA_VERSION, 0))
    return _ENCODER_TYPE(int(address))


def encode(destination: int, view: View, box: Box, clipped: bool) -> None:
    """Writes a descriptor to 64-byte aligned host memory. It starts with the tensor's address.

    Launches overwrite that address themselves, as `tensormap.replace` does on the GPU, because four
    calls into the driver would be a large part of their host time.

    A `clipped` map has the fixed number of rows, and the two axes in place of the heads, that
    kernels/attention/hopper_tile.cuh explains.
    """
    address, (batch, rows, heads, dim), (by_batch, by_row, by_head, _), _, _ = view
    unused = dim + -dim % (ALIGNMENT_BYTES // ELEMENT_BYTES)  # the stride of an axis of size 1
    by_row = ELEMENT_BYTES * (by_row if rows > 1 else 0 if clipped else unused)
    by_head = ELEMENT_BYTES * (by_head if heads > 1 else unused)
    by_batch = ELEMENT_BYTES * (by_batch if batch > 1 else unused)
    if clipped:
        rows, heads, by_head = MAX_LENGTH, _FAR_STEP_BYTES // ALIGNMENT_BYTES, ALIGNMENT_BYTES
    status = _encoder(api())(
        destination,
        _UINT16,
        5 if clipped else 4,
        address,
        _SIZES.pack(dim, rows, heads, batch, _FAR_STEPS),
        _STRIDES.pack(by_row, by_head, by_batch, _FAR_STEP_BYTES),
        _SIDES.pack(box.columns, box.rows, 1, 1, 1),
        _EVERY_ELEMENT,
        _NO_INTERLEAVE,
        _SWIZZLES[box.columns * ELEMENT_BYTES],
        _PROMOTE_128_BYTES,
        _FILL_WITH_ZEROS,
    )
    if status:
        checked((status,))
    if ctypes.c_uint64.from_address(destination).value != address:
        raise CudaError("This driver lays tensor maps out in an unknown way. Upgrade attntune.")
