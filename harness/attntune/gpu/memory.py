"""GPU memory, and strided views of it."""

import ctypes
import math
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

from attntune.gpu.device import Device
from attntune.gpu.driver import api, checked
from attntune.gpu.stream import LEGACY_STREAM, outside_capture

_TYPESTRS = {
    "fp16": "<f2",
    "bf16": "<V2",
    "fp32": "<f4",
    "e4m3": "|V1",
    "bool8": "|b1",
    "int8": "|i1",
    "int32": "<i4",
    "int64": "<i8",
}
_ELEMENT_BYTES = {dtype: int(typestr[2:]) for dtype, typestr in _TYPESTRS.items()}


# A View without its address, as a plain tuple: those are quicker to build and to hash.
Layout = tuple[tuple[int, ...], tuple[int, ...], str, int]


class View(NamedTuple):
    """A tensor that somebody else owns. Strides count elements."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    device: int

    def is_dense(self) -> bool:
        dense = dense_strides(self.shape)
        if dense == self.strides:
            return True
        axes = zip(self.shape, self.strides, dense, strict=True)
        return all(size == 1 or stride == wanted for size, stride, wanted in axes)

    def may_overlap_itself(self) -> bool:
        """Conservative: each axis must step over everything that the finer axes reach."""
        reach = 0
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride <= reach and 0 not in self.shape:
                return True
            reach += stride * (size - 1)
        return False


Views = dict[str, View]


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides: tuple[int, ...] = ()
    stride = 1
    for size in reversed(shape):
        strides, stride = (stride, *strides), stride * size
    return strides


def element_bytes(dtype: str) -> int:
    return _ELEMENT_BYTES[dtype]


def byte_span(view: View) -> tuple[int, int]:
    """Where the tensor begins and ends, counted from its address."""
    if 0 in view.shape:
        return (0, 0)
    low = high = 0
    for stride, size in zip(view.strides, view.shape, strict=True):
        if stride < 0:
            low += stride * (size - 1)
        else:
            high += stride * (size - 1)
    return (low * element_bytes(view.dtype), (high + 1) * element_bytes(view.dtype))


def device_of(address: int) -> int | None:
    """The GPU that holds this address, or None if none does."""
    cuda = api()
    attribute = cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    status, ordinal = cuda.cuPointerGetAttribute(attribute, address)
    return None if status else int(ordinal)


def _free(device: Device, address: int, stream: int | None) -> None:
    with device.current(), outside_capture():
        if stream is None:
            api().cuMemFree(address)
        else:
            api().cuMemFreeAsync(address, stream)


class Buffer:
    """An allocation that lives as long as this object. With a stream, it is stream-ordered."""

    def __init__(self, device: Device, size_bytes: int, stream: int | None = None) -> None:
        self.device = device
        self.size_bytes = size_bytes
        with device.current():
            if stream is None:
                with outside_capture():
                    self.address = int(checked(api().cuMemAlloc(max(size_bytes, 1))))
            else:
                self.address = int(checked(api().cuMemAllocAsync(max(size_bytes, 1), stream)))
        # At exit the driver frees everything, and waiting for a hung kernel would block the exit.
        weakref.finalize(self, _free, device, self.address, stream).atexit = False

    def array(self, shape: tuple[int, ...], dtype: str, offset_bytes: int = 0) -> "Array":
        view = View(
            self.address + offset_bytes, shape, dense_strides(shape), dtype, self.device.ordinal
        )
        return Array(self, view)

    def fill(self, byte: int, stream: int) -> None:
        checked(api().cuMemsetD8Async(self.address, byte, self.size_bytes, stream))

    def write(self, data: bytes, start: int = 0) -> None:
        """Copies from the host and waits, so that every stream sees the data."""
        host = ctypes.create_string_buffer(data)
        checked(api().cuMemcpyHtoD(self.address + start, ctypes.addressof(host), len(data)))
        checked(api().cuCtxSynchronize())

    def read(self, start: int = 0, size_bytes: int | None = None) -> bytes:
        """Does not wait for non-blocking streams: synchronize the writer first."""
        host = ctypes.create_string_buffer(self.size_bytes if size_bytes is None else size_bytes)
        checked(api().cuMemcpyDtoH(ctypes.addressof(host), self.address + start, len(host)))
        return host.raw


@dataclass(frozen=True)
class Array:
    """A view that keeps its buffer alive, and that other libraries can read."""

    buffer: Buffer
    view: View
    stream: int | None = None  # the stream that writes it, which a reader must wait for

    @staticmethod
    def empty(
        device: Device, shape: tuple[int, ...], dtype: str, stream: int | None = None
    ) -> "Array":
        return Buffer(device, math.prod(shape) * element_bytes(dtype), stream).array(shape, dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        size = element_bytes(self.view.dtype)
        return {
            "version": 3,
            "data": (self.view.address, False),
            "shape": self.view.shape,
            "strides": tuple(stride * size for stride in self.view.strides),
            "typestr": _TYPESTRS[self.view.dtype],
            "stream": None if self.stream is None else self.stream or LEGACY_STREAM,
        }
