"""What the runtime needs of a tensor library: to read its tensors, its stream, and to allocate."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from attntune.errors import InputError
from attntune.gpu.capture import keep_with_graph
from attntune.gpu.device import open_device
from attntune.gpu.memory import Array, Layout, View, Views
from attntune.gpu.stream import LEGACY_STREAM, is_capturing, order_streams
from attntune.runtime.call import Tensors
from attntune.runtime.interchange import foreign_view

Allocation = tuple[Any, int]  # a new dense tensor, and its address
# As PyTorch and NumPy call them.
TYPE_NAMES = {
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "e4m3": "float8_e4m3fn",
    "bool8": "bool",
    "int8": "int8",
    "int32": "int32",
    "int64": "int64",
}
_WRITTEN = {"out", "probs", "k_cache", "v_cache", "dq", "dk", "dv"}


class Reading(NamedTuple):
    views: Views
    stream: int  # of the call, which waits for the tensors' producers
    producers: set[int]  # their streams, for `release`


class Library:
    """Any producer of DLPack or `__cuda_array_interface__`. It has no allocator to borrow."""

    def view(self, tensor: Any, name: str) -> View | None:
        """None for a tensor of another library."""
        return None

    def views(self, tensors: Tensors, stream: int | None) -> Reading:
        """No stream means the current one of the first tensor's GPU."""
        views, producers = {}, set()
        for name, tensor in tensors.items():
            if (view := self.view(tensor, name)) is None:
                view, producer = foreign_view(tensor, name, stream or 0, name in _WRITTEN)
                producers |= set() if producer is None else {producer}
            views[name] = view
            stream = self.current_stream(view.device) if stream is None else stream
        return Reading(views, stream or 0, producers)

    def read(
        self, tensors: Tensors, stream: int | None
    ) -> tuple[tuple[Layout, ...], list[int], Collection[int]]:
        """The tensors' layouts, addresses and producers.

        A library may skip the checks here, and give types and devices as it spells them.
        """
        views, _, producers = self.views(tensors, stream)
        return (
            tuple([v[1:] for v in views.values()]),
            [v.address for v in views.values()],
            producers,
        )

    def require_allocator(self) -> None:
        raise InputError("Pass out=: attntune allocates it only for PyTorch and CuPy.")

    def mark_written(self, tensor: Any) -> None:
        """Tells the library that a kernel has written to the tensor."""

    def current_stream(self, device: int) -> int:
        return 0

    def empty(self, shape: tuple[int, ...], dtype: str, device: int, stream: int) -> Allocation:
        """For a result that will be written on `stream`."""
        gpu = open_device(device)
        array = Array.empty(gpu, shape, dtype)
        with gpu.current():
            if stream and is_capturing(stream):
                keep_with_graph(stream, array)  # which writes to it at each replay
        return Array(array.buffer, array.view, stream), array.view.address

    def empty_like(self, tensor: Any, shape: tuple[int, ...]) -> Allocation:
        """Dense, of the tensor's type, and on the current stream of its GPU."""
        views, stream, _ = self.views({"q": tensor}, None)
        return self.empty(shape, views["q"].dtype, views["q"].device, stream)

    def scratch(self, shape: tuple[int, ...], dtype: str, device: int, stream: int) -> Allocation:
        """May be dropped as soon as the work that uses it is on the stream."""
        array = Array.empty(open_device(device), shape, dtype, stream)
        return array, array.view.address

    def borrow(self, size_bytes: int, device: int, stream: int) -> Allocation:
        """Scratch whose owner must go to `give_back`. The GPU's context must be current."""
        return self.scratch((size_bytes,), "int8", device, stream)

    def give_back(self, owner: Any) -> None:
        pass

    def can_call(self, tensors: Tensors) -> bool:
        """Whether a backend's function can take these tensors, which must be PyTorch's."""
        return False

    def call(
        self, function: Callable[..., Any], tensors: Tensors, device: int, stream: int | None
    ) -> Any:
        """Calls it with that GPU and stream current, and with nothing cast or recorded."""
        raise NotImplementedError


class AllocatingLibrary(Library):
    """One whose `empty` takes memory from a stream-ordered allocator of its own."""

    def require_allocator(self) -> None:
        pass

    def scratch(self, shape: tuple[int, ...], dtype: str, device: int, stream: int) -> Allocation:
        return self.empty(shape, dtype, device, stream)


ANY_LIBRARY = Library()


def release(producers: Collection[int], device: int, stream: int) -> None:
    """Makes their streams wait for a call, before they read its output or reuse its inputs."""
    for producer in producers:
        with open_device(device).current():
            order_streams(stream, producer)


def stream_handle(stream: Any) -> int:
    if isinstance(stream, int):
        handle = stream
    elif hasattr(stream, "cuda_stream"):  # PyTorch
        handle = stream.cuda_stream
    elif hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    elif hasattr(stream, "ptr"):  # CuPy before 14
        handle = stream.ptr
    else:
        raise InputError(f"stream is a {type(stream).__name__}. Pass a CUDA stream or its handle.")
    return 0 if handle == LEGACY_STREAM else int(handle)
