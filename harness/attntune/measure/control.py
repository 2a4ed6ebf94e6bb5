"""Timing the fixed control kernel, and noticing what else is happening on the GPU."""

import ctypes
from dataclasses import replace

from attntune.gpu.device import Device
from attntune.gpu.kernel import Arguments
from attntune.gpu.loader import loaded_kernel
from attntune.gpu.memory import Buffer
from attntune.gpu.nvml import Monitor
from attntune.gpu.sources import KernelSpec, shipped_tree
from attntune.gpu.stream import Graph, Stream
from attntune.measure.stats import summarize
from attntune.measure.timer import SCREEN, Replay, Timer
from attntune.store.records import Control

FILE = "check/control.cu"
THREADS, STEPS = 128, 1 << 16


class _ControlParams(ctypes.Structure):
    _fields_ = (("out", ctypes.c_uint64), ("gain", ctypes.c_float), ("steps", ctypes.c_int))


def launch_control(device: Device, out: Buffer, stream: int) -> None:
    kernel = loaded_kernel(device, KernelSpec(FILE, device.kind.arch), THREADS)
    arguments = Arguments.of(_ControlParams(out.address, 1.0, STEPS))
    kernel.launch(device.kind.sm_count, arguments, stream)


def measure_control(device: Device, stream: Stream, timer: Timer, monitor: Monitor) -> Control:
    out = Buffer(device, 4 * THREADS)
    launch_control(device, out, stream.handle)  # so that it is loaded before any capture

    def capture(launches: int) -> Replay:
        def enqueue() -> None:
            for _ in range(launches):
                launch_control(device, out, stream.handle)

        return Graph(stream, enqueue).replay

    race = timer.race([capture, capture], 1, SCREEN)  # only a race of several reads the clock
    samples_us = [sample for timing in race.timings for sample in timing.samples_us]
    return Control(
        source_hash=shipped_tree().hash_of(FILE),
        time_us=summarize(samples_us).time_us,
        clock=race.clock and replace(race.clock, other_processes=monitor.other_processes()),
    )
