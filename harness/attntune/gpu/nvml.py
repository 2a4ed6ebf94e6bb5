"""What NVML can tell about a GPU. It only reads, and gives None where NVML does not work."""

import contextlib
from dataclasses import dataclass
from typing import Any

import pynvml

_THROTTLE_BITS = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x20: "thermal (software)",
    0x40: "thermal (hardware)",
    0x80: "power brake",
}


@dataclass(frozen=True)
class Clock:
    """The GPU's clock as `sm_mhz`, any `throttle_reasons`, and the number of `other_processes`."""

    sm_mhz: int
    throttle_reasons: tuple[str, ...]
    other_processes: int | None = None

    @property
    def disturbance(self) -> str | None:
        """Why times taken now do not compare with those of a quiet GPU."""
        causes = [f"throttled: {reason}" for reason in self.throttle_reasons]
        if self.other_processes:
            causes.insert(0, "another process on the GPU")
        return ", ".join(causes) or None


def driver_version() -> str | None:
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion())
    return None


class Monitor:
    def __init__(self, uuid: str) -> None:
        self._handle: Any = None
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)

    def clock(self) -> Clock | None:
        if self._handle is not None:
            with contextlib.suppress(pynvml.NVMLError):
                mhz = pynvml.nvmlDeviceGetClockInfo(self._handle, pynvml.NVML_CLOCK_SM)
                bits = pynvml.nvmlDeviceGetCurrentClocksEventReasons(self._handle)
                return Clock(mhz, tuple(name for bit, name in _THROTTLE_BITS.items() if bits & bit))
        return None

    def other_processes(self) -> int | None:
        """How many other processes have a CUDA context. The caller must have one too.

        They are counted and not named, since in a container NVML may give the host's process ids.
        """
        if self._handle is not None:
            with contextlib.suppress(pynvml.NVMLError):
                return max(len(pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle)) - 1, 0)
        return None
