"""What differs between tensor libraries: reading a tensor, the current stream, and allocating."""

import functools
import sys
from collections.abc import Hashable, Sequence
from typing import Any

from attntune.errors import InputError
from attntune.gpu.device import open_device
from attntune.gpu.memory import Array, Layout
from attntune.runtime.interchange import element_strides, foreign_view, not_on_gpu
from attntune.runtime.torch_layouts import TorchLayouts

Allocation = tuple[Any, int]  # a new dense tensor, and its address
# As PyTorch and NumPy call them.
TYPE_NAMES = {
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "e4m3": "float8_e4m3fn",
    "int8": "int8",
    "int32": "int32",
    "int64": "int64",
}
SEED_LIMIT = 1 << 62


class Library:
    """Any producer of DLPack or `__cuda_array_interface__`. It has no allocator to borrow."""

    allocates_results = False

    def describe(self, tensor: Any, name: str, stream: int) -> tuple[int, Layout]:
        view = tensor.view if isinstance(tensor, Array) else foreign_view(tensor, name, stream)
        return view.address, view[1:]

    def read_with_care(
        self, tensors: Sequence[Any], names: Sequence[str], stream: int | None
    ) -> tuple[tuple[Layout, ...], list[int]]:
        """Their layouts and addresses. No stream means the current one of the first's GPU."""
        address, layout = self.describe(tensors[0], names[0], stream or 0)
        layouts, addresses = [layout], [address]
        stream = self.current_stream(layout[3]) if stream is None else stream
        for tensor, name in zip(tensors[1:], names[1:], strict=True):
            address, layout = self.describe(tensor, name, stream)
            layouts.append(layout)
            addresses.append(address)
        return tuple(layouts), addresses

    def read(
        self, tensors: Sequence[Any], names: Sequence[str], stream: int | None
    ) -> tuple[Hashable, list[int]]:
        """The same, unchecked, and with anything in place of the layouts that tells them apart."""
        return self.read_with_care(tensors, names, stream)

    def require_allocator(self) -> None:
        if not self.allocates_results:
            raise InputError("Pass out=: attntune allocates it only for PyTorch and CuPy.")

    def current_stream(self, device: int) -> int:
        return 0

    def empty(self, shape: tuple[int, ...], dtype: str, device: int, stream: int) -> Allocation:
        array = Array.empty(open_device(device), shape, dtype)
        return array, array.view.address

    def empty_like(self, dense: Any) -> Allocation:
        """On the current stream."""
        shape, _, dtype, device = self.describe(dense, "q", 0)[1]
        return self.empty(shape, dtype, device, self.current_stream(device))

    def scratch(self, shape: tuple[int, ...], dtype: str, device: int, stream: int) -> Allocation:
        """May be dropped as soon as the work that uses it is on the stream."""
        if self.allocates_results:
            return self.empty(shape, dtype, device, stream)
        array = Array.empty(open_device(device), shape, dtype, stream)
        return array, array.view.address

    def borrow(self, size_bytes: int, device: int, stream: int) -> Allocation:
        """Scratch whose owner must go to `give_back`. The GPU's context must be current."""
        return self.scratch((size_bytes,), "int8", device, stream)

    def give_back(self, owner: Any) -> None:
        pass

    def new_seed(self, like: Any, stream: int | None) -> Any:
        """int64 [1] on the GPU, from the library's own generator."""
        raise InputError("dropout needs seed=, unless q comes from PyTorch. Pass a whole number.")


def on_torch_stream(stream: int, device: int) -> Any:
    """A context in which it is PyTorch's current stream."""
    cuda = sys.modules["torch"].cuda
    return cuda.stream(
        cuda.ExternalStream(stream, device) if stream else cuda.default_stream(device)
    )


class _Torch(Library):
    allocates_results = True

    def __init__(self, torch: Any) -> None:
        self._torch, self._tensor_type = torch, torch.Tensor
        self._layouts, self._address_of = TorchLayouts(torch), torch.Tensor.data_ptr
        self._dtypes = {name: getattr(torch, own) for name, own in TYPE_NAMES.items()}
        self._names = {dtype: name for name, dtype in self._dtypes.items()}
        self._device = functools.cache(functools.partial(torch.device, "cuda"))
        # The public current_stream() builds an object, which costs several microseconds.
        self._current_stream = getattr(
            torch._C,
            "_cuda_getCurrentRawStream",
            lambda device: torch.cuda.current_stream(device).cuda_stream,
        )
        # So does building a tensor round the workspace.
        self._allocate = getattr(torch._C, "_cuda_cudaCachingAllocator_raw_alloc", None)

    def read(
        self, tensors: Sequence[Any], names: Sequence[str], stream: int | None
    ) -> tuple[Hashable, list[int]]:
        try:
            return self._layouts.of(tensors), list(map(self._address_of, tensors))
        except (AttributeError, RuntimeError, TypeError):  # some are not plain tensors of PyTorch
            return self.read_with_care(tensors, names, stream)

    def describe(self, tensor: Any, name: str, stream: int) -> tuple[int, Layout]:
        if not isinstance(tensor, self._tensor_type):
            return super().describe(tensor, name, stream)
        if not tensor.is_cuda:
            raise not_on_gpu(name)
        if tensor.requires_grad and self._torch.is_grad_enabled():
            raise InputError(
                f"{name} requires a gradient, and this call has no backward pass for it. "
                "Make the call under torch.no_grad(), or detach the tensor."
            )
        dtype = self._names.get(tensor.dtype) or str(tensor.dtype)
        try:
            return tensor.data_ptr(), (tensor.shape, tensor.stride(), dtype, tensor.get_device())
        except RuntimeError:
            raise InputError(f"{name} is sparse, nested or fake. Pass a plain tensor.") from None

    def current_stream(self, device: int) -> int:
        handle: int = self._current_stream(device)
        return handle

    def empty(self, shape: tuple[int, ...], dtype: str, device: int, stream: int) -> Allocation:
        if stream != self._current_stream(device):
            # The caching allocator reuses memory in the order of the stream it was allocated on.
            with on_torch_stream(stream, device):
                return self.empty(shape, dtype, device, self._current_stream(device))
        tensor = self._torch.empty(*shape, dtype=self._dtypes[dtype], device=self._device(device))
        return tensor, tensor.data_ptr()

    def new_seed(self, like: Any, stream: int | None) -> Any:
        """Drawn on the GPU, so that each replay of a graph gets another."""
        if stream is not None and like.is_cuda:
            with on_torch_stream(stream, like.get_device()):
                return self.new_seed(like, None)
        return self._torch.randint(SEED_LIMIT, (1,), device=like.device)

    def empty_like(self, dense: Any) -> Allocation:
        """A microsecond quicker than `empty`, which has more arguments to parse."""
        fresh = self._torch.empty_like(dense)
        return fresh, fresh.data_ptr()

    def borrow(self, size_bytes: int, device: int, stream: int) -> Allocation:
        if self._allocate is None:
            return super().borrow(size_bytes, device, stream)
        address = self._allocate(size_bytes, stream)
        return address, address

    def give_back(self, owner: Any) -> None:
        if self._allocate is not None:
            self._torch._C._cuda_cudaCachingAllocator_raw_delete(owner)


class _Cupy(Library):
    allocates_results = True

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        names = {own: name for name, own in TYPE_NAMES.items()}
        self._name = functools.cache(lambda dtype: names.get(dtype.name, dtype.name))

    def describe(self, tensor: Any, name: str, stream: int) -> tuple[int, Layout]:
        if not isinstance(tensor, self._cupy.ndarray):
            return super().describe(tensor, name, stream)
        strides = element_strides(name, tensor.strides, tensor.itemsize)
        return tensor.data.ptr, (tensor.shape, strides, self._name(tensor.dtype), tensor.device.id)

    def current_stream(self, device: int) -> int:
        return int(self._cupy.cuda.get_current_stream(device).ptr)

    def empty(self, shape: tuple[int, ...], dtype: str, device: int, stream: int) -> Allocation:
        cuda = self._cupy.cuda
        if stream != self.current_stream(device) or device != cuda.get_device_id():
            with cuda.Device(device), cuda.ExternalStream(stream):
                return self.empty(shape, dtype, device, self.current_stream(device))
        array = self._cupy.empty(shape, TYPE_NAMES[dtype])
        return array, array.data.ptr


@functools.cache
def library_of(tensor_type: type) -> Library:
    """Imports nothing: a library whose tensor this is has been imported already."""
    if (torch := sys.modules.get("torch")) and issubclass(tensor_type, torch.Tensor):
        return _Torch(torch)
    if (cupy := sys.modules.get("cupy")) and issubclass(tensor_type, cupy.ndarray):
        return _Cupy(cupy)
    return getattr(tensor_type, "attntune_library", None) or Library()


def stream_handle(stream: Any) -> int:
    if isinstance(stream, int):
        return stream
    for attribute in ("cuda_stream", "ptr"):  # PyTorch, CuPy
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    raise InputError(f"stream is a {type(stream).__name__}. Pass a CUDA stream or its handle.")
