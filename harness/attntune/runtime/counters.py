"""Tile counters for dynamic scheduling. A kernel leaves its counter at zero, as it found it."""

import functools
import threading
from collections.abc import Iterator

from attntune.gpu.device import Device
from attntune.gpu.memory import Buffer
from attntune.gpu.stream import Stream, is_capturing, outside_capture, stream_id

_PER_THREAD_STREAM = 2  # one handle for a different stream in each thread
_COUNTER_BYTES = 4
_CHUNK_BYTES = 64 * 1024


class CounterPool:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._chunks: list[Buffer] = []
        self._unused: Iterator[int] = iter(())
        self._by_stream: dict[int, int] = {}
        self._lock = threading.Lock()

    def address_for(self, stream: int) -> int:
        """Launches on one stream run in turn and can share a counter.

        Graphs captured on one stream may be replayed at the same time, so each captured call gets
        its own, for good.
        """
        if is_capturing(stream):
            return self._fresh()
        key = -stream_id(stream) if stream == _PER_THREAD_STREAM else stream
        return self._by_stream.get(key) or self._by_stream.setdefault(key, self._fresh())

    def _fresh(self) -> int:
        with self._lock:
            if (address := next(self._unused, None)) is not None:
                return address
            with outside_capture():
                chunk, private = Buffer(self._device, _CHUNK_BYTES), Stream()
                chunk.fill(0, private.handle)
                private.synchronize()
                del private  # destroyed while that is still allowed
            self._chunks.append(chunk)
            self._unused = iter(range(chunk.address, chunk.address + _CHUNK_BYTES, _COUNTER_BYTES))
            return next(self._unused)


@functools.cache
def counter_pool(device: Device) -> CounterPool:
    return CounterPool(device)
