"""Atomic counters for claiming tiles and merging splits. Each kernel resets its own to 0."""

import functools
import threading
import weakref
from collections import defaultdict

from attntune.errors import OutOfMemoryError
from attntune.gpu.capture import keep_with_graph
from attntune.gpu.device import Device
from attntune.gpu.memory import Buffer
from attntune.gpu.stream import Stream, is_capturing, outside_capture, stream_id

_PER_THREAD_STREAM = 2  # one handle for a different stream in each thread
MAX_COUNTERS, COUNTER_BYTES = 4096, 4  # of one launch
_CHUNK_BYTES = 256 * 1024
_WORKSPACE_BYTES, _MAX_WORKSPACES = 4 << 20, 4


class _Lease:
    """Counters return to their pool when this is dropped."""


class CounterPool:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._chunks: list[Buffer] = []
        self._unused_bytes = 0  # at the start of the last chunk
        self._returned: dict[int, list[int]] = defaultdict(list)  # addresses, by their count
        self._by_stream: dict[int, int] = {}
        self._workspaces: dict[int, Buffer] = {}
        self._lock = threading.Lock()

    def for_launch(self, stream: int, count: int, workspace_bytes: int = 0) -> tuple[int, int]:
        """The address of its counters, and that of a workspace or else 0.

        Launches on one stream run in turn and can share both. Graphs captured on one stream may be
        replayed at the same time, so each captured call gets counters of its own.
        """
        if stream and is_capturing(stream):  # the default stream cannot be captured
            return self._for_graph(stream, count), 0
        key = -stream_id(stream) if stream == _PER_THREAD_STREAM else stream
        counters = self._by_stream.get(key) or self._by_stream.setdefault(
            key, self._fresh(MAX_COUNTERS)
        )
        if not 0 < workspace_bytes <= _WORKSPACE_BYTES:
            return counters, 0
        workspace = self._workspaces.get(key) or self._new_workspace(key)
        return counters, workspace.address if workspace else 0

    def _for_graph(self, stream: int, count: int) -> int:
        count = 1 << (count - 1).bit_length()  # so that a few sizes serve all calls
        keep_with_graph(stream, lease := _Lease())
        returned = self._returned[count]
        with self._lock:
            address = returned.pop() if returned else 0
        address = address or self._fresh(count)
        weakref.finalize(lease, returned.append, address).atexit = False
        return address

    def _new_workspace(self, key: int) -> Buffer | None:
        """It spares a decode two calls of the library's allocator, a seventh of its host time."""
        if len(self._workspaces) >= _MAX_WORKSPACES:
            return None
        try:
            return self._workspaces.setdefault(key, Buffer(self._device, _WORKSPACE_BYTES))
        except OutOfMemoryError:  # the library may hold it all, and have some to spare
            return None

    def reserve(self) -> None:
        """Allocates counters now, so that the first launch need not."""
        with self._lock, self._device.current():
            self._make_room(MAX_COUNTERS * COUNTER_BYTES)

    def _make_room(self, size: int) -> None:
        if self._unused_bytes < size:
            with outside_capture():
                chunk, private = Buffer(self._device, _CHUNK_BYTES), Stream()
                chunk.fill(0, private.handle)
                private.synchronize()
            self._chunks.append(chunk)
            self._unused_bytes = _CHUNK_BYTES

    def _fresh(self, count: int) -> int:
        size = count * COUNTER_BYTES
        with self._lock:
            self._make_room(size)
            self._unused_bytes -= size
            return self._chunks[-1].address + self._unused_bytes


@functools.cache
def counter_pool(device: Device) -> CounterPool:
    return CounterPool(device)
