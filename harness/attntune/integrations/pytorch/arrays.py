"""PyTorch's tensors, streams and allocator, for the runtime."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch

from attntune.errors import InputError
from attntune.gpu.memory import Layout, View
from attntune.runtime.arrays import TYPE_NAMES, AllocatingLibrary, Allocation
from attntune.runtime.call import Tensors
from attntune.runtime.interchange import not_on_gpu

DTYPES = {name: getattr(torch, own) for name, own in TYPE_NAMES.items()}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_gpu = functools.cache(functools.partial(torch.device, "cuda"))
_is_negated = torch.Tensor.is_neg


def on_stream(stream: int, device: int) -> Any:
    """A context in which it is PyTorch's current stream."""
    cuda = torch.cuda
    return cuda.stream(
        cuda.ExternalStream(stream, device) if stream else cuda.default_stream(device)
    )


class TorchLibrary(AllocatingLibrary):
    """It uses the functions behind `torch.cuda`, whose wrappers cost microseconds each."""

    def view(self, tensor: Any, name: str) -> View | None:
        if not isinstance(tensor, torch.Tensor):
            return None
        if not tensor.is_cuda:
            raise not_on_gpu(name)
        if tensor.is_neg():  # as after `conj().imag`. Its memory holds the opposite signs.
            raise InputError(f"{name} is a negated view. Pass {name}.resolve_neg().")
        dtype = _NAMES.get(tensor.dtype) or str(tensor.dtype)
        try:
            shape, strides = tuple(tensor.shape), tensor.stride()
            return View(tensor.data_ptr(), shape, strides, dtype, tensor.get_device())
        except RuntimeError:
            raise InputError(f"{name} is sparse, nested or fake. Pass a plain tensor.") from None

    def read(
        self, tensors: Tensors, stream: int | None
    ) -> tuple[tuple[Layout, ...], list[int], Collection[int]]:
        each = tensors.values()
        try:
            layouts = tuple([(x.shape, x.stride(), x.dtype, x.device) for x in each])
            if not any(map(_is_negated, each)):
                return layouts, [x.data_ptr() for x in each], ()
        except (AttributeError, RuntimeError, TypeError):  # some are not plain tensors of PyTorch
            pass
        return super().read(tensors, stream)

    def addresses(self, tensors: list[Any]) -> list[int]:
        return [x.data_ptr() for x in tensors]

    def mark_written(self, tensor: Any) -> None:
        """Autograd then refuses a gradient that needs the old values."""
        if isinstance(tensor, torch.Tensor):
            torch._C._increment_version((tensor,))

    def current_stream(self, device: int) -> int:
        handle: int = torch._C._cuda_getCurrentRawStream(device)
        return handle

    def empty(self, shape: tuple[int, ...], dtype: str, device: int, stream: int) -> Allocation:
        if stream != self.current_stream(device):
            # The caching allocator reuses memory in the order of the stream it was allocated on.
            with on_stream(stream, device):
                return self.empty(shape, dtype, device, self.current_stream(device))
        tensor = torch.empty(*shape, dtype=DTYPES[dtype], device=_gpu(device))
        return tensor, tensor.data_ptr()

    def empty_like(self, tensor: Any, shape: tuple[int, ...]) -> Allocation:
        """A microsecond quicker than `empty`, which has more arguments to parse."""
        if tensor.is_contiguous() and tensor.shape == shape:
            fresh = torch.empty_like(tensor)
        else:
            fresh = tensor.new_empty(*shape)
        return fresh, fresh.data_ptr()

    def borrow(self, size_bytes: int, device: int, stream: int) -> Allocation:
        if torch._C._cuda_getDevice() != device:  # the quick allocator serves only that GPU
            return self.empty((size_bytes,), "int8", device, stream)
        address = torch._C._cuda_cudaCachingAllocator_raw_alloc(size_bytes, stream)
        return address, address

    def give_back(self, owner: Any) -> None:
        if type(owner) is int:
            torch._C._cuda_cudaCachingAllocator_raw_delete(owner)

    def can_call(self, tensors: Tensors) -> bool:
        return all(isinstance(tensor, torch.Tensor) for tensor in tensors.values())

    def call(
        self, function: Callable[..., Any], tensors: Tensors, device: int, stream: int | None
    ) -> Any:
        autocasts = torch._C._is_any_autocast_enabled()
        if stream is None and not autocasts and self._current_device() == device:
            return function(**tensors)
        handle = self.current_stream(device) if stream is None else stream
        with (
            torch.cuda.device(device),
            on_stream(handle, device),
            torch.autocast("cuda", enabled=False),
        ):
            return function(**tensors)

    def _current_device(self) -> int:
        ordinal: int = torch._C._cuda_getDevice()
        return ordinal


TORCH = TorchLibrary()
