"""How fast this card reads its memory, for judging problems that are bound by it."""

import ctypes

from attntune.gpu.device import Device
from attntune.gpu.kernel import Arguments
from attntune.gpu.memory import Buffer
from attntune.gpu.sources import KernelSpec
from attntune.gpu.stream import Graph, Stream
from attntune.measure.timer import CONFIRM, Replay, Timer
from attntune.runtime.kernels import loaded_kernel

_BYTES = 2 << 30  # so far beyond any L2 that neither it nor the launch counts
_WORD_BYTES = 16
_THREADS, _BLOCKS_PER_SM, _IN_FLIGHT = 512, 4, 4


class _ReadParams(ctypes.Structure):
    _fields_ = (("words", ctypes.c_uint64), ("count", ctypes.c_int64), ("sink", ctypes.c_uint64))


def measure_bandwidth_gbs(device: Device, stream: Stream, timer: Timer) -> float | None:
    """None if too little memory is free for a fair figure."""
    if device.free_bytes() < 2 * _BYTES:
        return None
    spec = KernelSpec("check/read_memory.cu", device.kind.arch, (("IN_FLIGHT", str(_IN_FLIGHT)),))
    kernel = loaded_kernel(device, spec, _THREADS)
    blocks = _BLOCKS_PER_SM * device.kind.sm_count
    size = _BYTES - _BYTES % (blocks * _THREADS * _IN_FLIGHT * _WORD_BYTES)
    buffer = Buffer(device, size)
    buffer.fill(0x5A, stream.handle)
    arguments = Arguments.of(_ReadParams(buffer.address, size // _WORD_BYTES, buffer.address))

    def capture(launches: int) -> Replay:
        def enqueue() -> None:
            for _ in range(launches):
                kernel.launch(blocks, arguments, stream.handle)

        return Graph(stream, enqueue).replay

    return round(size / timer.race([capture], 1, CONFIRM).timings[0].time_us / 1e3, 1)
