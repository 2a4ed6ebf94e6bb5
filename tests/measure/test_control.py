import struct

import pynvml
import pytest

from attntune.gpu import cache
from attntune.gpu.memory import Buffer
from attntune.gpu.nvml import Monitor
from attntune.gpu.sources import KernelSpec, shipped_tree
from attntune.gpu.stream import Stream
from attntune.measure import control
from attntune.measure.gpu_worker import GpuWorker


def test_it_compiles_cleanly_and_depends_on_no_other_source(nvrtc):
    assert list(shipped_tree().files_of(control.FILE)) == [control.FILE]
    build = cache.build(shipped_tree(), KernelSpec(control.FILE, "sm_90"))
    assert (build.cubin[:4], build.spills) == (b"\x7fELF", None)


def test_every_thread_takes_every_step(device):
    out, stream = Buffer(device, 4 * control.THREADS), Stream()
    control.launch_control(device, out, stream.handle)
    stream.synchronize()
    values = struct.unpack(f"{control.THREADS}f", out.read())
    assert values == tuple(range(control.STEPS, control.STEPS + control.THREADS))


@pytest.mark.parametrize(("listed", "others"), [(0, 0), (1, 0), (3, 2), (None, None)])
def test_processes_are_counted_without_the_caller(monkeypatch, listed, others):
    def processes(handle):
        if listed is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return [object()] * listed

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", lambda uuid: 1)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", processes)
    assert Monitor("GPU-0").other_processes() == others


@pytest.mark.gpu
def test_a_gpu_worker_times_it_and_reads_the_clock():
    found = GpuWorker(0).control()
    assert found.time_us > 0
    assert found.clock.sm_mhz > 0
