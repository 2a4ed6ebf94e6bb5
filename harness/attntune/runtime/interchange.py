"""Reading a tensor of any library through DLPack or `__cuda_array_interface__`."""

import ctypes
from typing import Any

from attntune.errors import InputError
from attntune.gpu.device import open_device
from attntune.gpu.memory import View, dense_strides, device_of
from attntune.gpu.stream import Event

_LEGACY_STREAM = 1  # both protocols forbid 0
_DLPACK_GPU_TYPES = (2, 13)  # CUDA, CUDA managed
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "fp", 4: "bf", 5: "complex", 6: "bool"}
_DLPACK_E4M3 = 10  # kDLFloat8_e4m3fn
_TYPESTR_KINDS = {"i": "int", "u": "uint", "f": "fp", "c": "complex", "b": "bool"}

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def not_on_gpu(name: str) -> InputError:
    return InputError(f"{name} is not in the memory of an NVIDIA GPU. Move it there first.")


def element_strides(name: str, byte_strides: tuple[int, ...], size: int) -> tuple[int, ...]:
    if any(stride % size for stride in byte_strides):
        raise InputError(f"{name} has strides that are not whole elements. Pass a copy of it.")
    return tuple(stride // size for stride in byte_strides)


def foreign_view(tensor: Any, name: str, stream: int) -> View:
    """Also makes `stream` wait for whatever its producer is still writing to it."""
    if hasattr(tensor, "__dlpack__"):
        return _from_dlpack(tensor, name, stream)
    if hasattr(tensor, "__cuda_array_interface__"):
        return _from_array_interface(tensor.__cuda_array_interface__, name, stream)
    raise InputError(
        f"{name} is a {type(tensor).__name__}. Pass a GPU tensor from PyTorch, CuPy, or any "
        "library with DLPack or __cuda_array_interface__."
    )


def _from_dlpack(tensor: Any, name: str, stream: int) -> View:
    if tensor.__dlpack_device__()[0] not in _DLPACK_GPU_TYPES:
        raise not_on_gpu(name)
    # The capsule is only borrowed: left unconsumed, it frees itself, and the caller has the tensor.
    capsule = tensor.__dlpack__(stream=stream or _LEGACY_STREAM)
    raw = DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    shape = tuple(raw.shape[: raw.ndim])
    strides = tuple(raw.strides[: raw.ndim]) if raw.strides else dense_strides(shape)
    dtype = f"{_DLPACK_KINDS.get(raw.code, 'float')}{raw.bits * raw.lanes}"
    if (raw.code, raw.lanes) == (_DLPACK_E4M3, 1):
        dtype = "e4m3"
    return View((raw.data or 0) + raw.byte_offset, shape, strides, dtype, raw.device_id)


def _from_array_interface(interface: dict[str, Any], name: str, stream: int) -> View:
    (address, read_only), shape = interface["data"], tuple(interface["shape"])
    if interface.get("mask") is not None or (read_only and name == "out"):
        raise InputError(f"{name} is masked or read-only. Pass a plain array.")
    order, kind, size = interface["typestr"][0], interface["typestr"][1], interface["typestr"][2:]
    known = kind in _TYPESTR_KINDS and order != ">"
    dtype = f"{_TYPESTR_KINDS[kind]}{8 * int(size)}" if known else interface["typestr"]
    byte_strides = interface.get("strides")
    strides = element_strides(name, byte_strides, int(size)) if byte_strides else None

    device = device_of(address) if address else 0  # an empty array has no address
    if device is None:
        raise not_on_gpu(name)
    if (producer := interface.get("stream")) not in (None, stream or _LEGACY_STREAM):
        with open_device(device).current():
            written = Event()
            written.record(producer)
            written.delay(stream)
    return View(address, shape, strides or dense_strides(shape), dtype, device)
