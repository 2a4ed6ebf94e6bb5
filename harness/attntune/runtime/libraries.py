"""What differs between tensor libraries: reading a tensor, the current stream, and allocating."""

import functools
import sys
from typing import Any

from attntune.errors import InputError
from attntune.gpu.device import open_device
from attntune.gpu.memory import Array, View
from attntune.runtime.interchange import element_strides, foreign_view, not_on_gpu


class Library:
    """Any producer of DLPack or `__cuda_array_interface__`. It has no allocator to borrow."""

    allocates_results = False

    def view(self, tensor: Any, name: str, stream: int) -> View:
        return tensor.view if type(tensor) is Array else foreign_view(tensor, name, stream)

    def current_stream(self, device: int) -> int:
        return 0

    def empty(self, shape: tuple[int, ...], dtype: str, device: int, stream: int) -> Any:
        return Array.empty(open_device(device), shape, dtype)

    def scratch(self, shape: tuple[int, ...], dtype: str, device: int, stream: int) -> Any:
        """May be dropped as soon as the work that uses it is on the stream."""
        if self.allocates_results:
            return self.empty(shape, dtype, device, stream)
        return Array.empty(open_device(device), shape, dtype, stream)


class _Torch(Library):
    allocates_results = True

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._dtypes = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
        self._names = {dtype: name for name, dtype in self._dtypes.items()}
        # The public current_stream() builds an object, which costs several microseconds.
        self._raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)

    def view(self, tensor: Any, name: str, stream: int) -> View:
        if not isinstance(tensor, self._torch.Tensor):
            return super().view(tensor, name, stream)
        if not tensor.is_cuda:
            raise not_on_gpu(name)
        if tensor.requires_grad and self._torch.is_grad_enabled():
            raise InputError(
                f"{name} requires a gradient, and attention() has no backward pass. "
                "Call it under torch.no_grad(), or detach the tensor."
            )
        try:
            address, shape, strides = tensor.data_ptr(), tensor.shape, tensor.stride()
        except RuntimeError:
            raise InputError(f"{name} is sparse, nested or fake. Pass a plain tensor.") from None
        dtype = self._names.get(tensor.dtype) or str(tensor.dtype)
        return View(address, shape, strides, dtype, tensor.get_device())

    def current_stream(self, device: int) -> int:
        if self._raw_stream is None:
            return int(self._torch.cuda.current_stream(device).cuda_stream)
        return int(self._raw_stream(device))

    def empty(self, shape: tuple[int, ...], dtype: str, device: int, stream: int) -> Any:
        torch = self._torch
        if stream == self.current_stream(device):
            return torch.empty(shape, dtype=self._dtypes[dtype], device=device)
        # The caching allocator reuses memory in the order of the stream it was allocated on.
        cuda = torch.cuda
        owner = cuda.ExternalStream(stream, device) if stream else cuda.default_stream(device)
        with cuda.stream(owner):
            return torch.empty(shape, dtype=self._dtypes[dtype], device=device)


class _Cupy(Library):
    allocates_results = True

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        self._dtypes = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
        self._names = {dtype: name for name, dtype in self._dtypes.items()}

    def view(self, tensor: Any, name: str, stream: int) -> View:
        if not isinstance(tensor, self._cupy.ndarray):
            return super().view(tensor, name, stream)
        strides = element_strides(name, tensor.strides, tensor.itemsize)
        dtype = tensor.dtype.name
        device = tensor.device.id
        return View(tensor.data.ptr, tensor.shape, strides, self._names.get(dtype, dtype), device)

    def current_stream(self, device: int) -> int:
        return int(self._cupy.cuda.get_current_stream(device).ptr)

    def empty(self, shape: tuple[int, ...], dtype: str, device: int, stream: int) -> Any:
        cuda = self._cupy.cuda
        with cuda.Device(device):
            if stream == self.current_stream(device):
                return self._cupy.empty(shape, self._dtypes[dtype])
            with cuda.ExternalStream(stream):
                return self._cupy.empty(shape, self._dtypes[dtype])


@functools.cache
def library_of(tensor_type: type) -> Library:
    """Imports nothing: a library whose tensor this is has been imported already."""
    if (torch := sys.modules.get("torch")) and issubclass(tensor_type, torch.Tensor):
        return _Torch(torch)
    if (cupy := sys.modules.get("cupy")) and issubclass(tensor_type, cupy.ndarray):
        return _Cupy(cupy)
    return Library()


def stream_handle(stream: Any) -> int:
    if isinstance(stream, int):
        return stream
    for attribute in ("cuda_stream", "ptr"):  # PyTorch, CuPy
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    raise InputError(f"stream is a {type(stream).__name__}. Pass a CUDA stream or its handle.")
