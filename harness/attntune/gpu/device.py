"""A GPU: what kind it is, and its primary context, which PyTorch and CuPy share."""

import functools
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from attntune.errors import InputError, NoGpuError
from attntune.gpu.archs import ARCHS
from attntune.gpu.driver import api, checked


@dataclass(frozen=True)
class GpuKind:
    """A `name`, a `compute_capability` and an `sm_count`. Cards of one kind share their results."""

    name: str
    compute_capability: str
    sm_count: int

    def __post_init__(self) -> None:
        if not (
            re.fullmatch(r"\d{1,2}\.\d", self.compute_capability) and 0 < self.sm_count < 1 << 16
        ):
            raise InputError("a GPU has a compute capability such as 9.0, and at least one SM")

    @staticmethod
    def of_arch(arch: str, name: str | None = None) -> "GpuKind":
        """A typical GPU of an architecture, for use when none is present or in a table."""
        return GpuKind(
            name or f"{arch} GPU", f"{arch[3:-1]}.{arch[-1]}", ARCHS[arch].usual_sm_count
        )

    @property
    def arch(self) -> str:
        return "sm_" + self.compute_capability.replace(".", "")


class Device:
    def __init__(self, ordinal: int) -> None:
        cuda = api()
        self.ordinal = ordinal
        self._handle = checked(cuda.cuDeviceGet(ordinal))
        name = checked(cuda.cuDeviceGetName(256, self._handle)).split(b"\0")[0].decode()
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{end}") for end in ("MAJOR", "MINOR"))
        self.kind = GpuKind(name, f"{major}.{minor}", self._attribute("MULTIPROCESSOR_COUNT"))
        self.l2_bytes = self._attribute("L2_CACHE_SIZE")
        self.memory_bytes = int(checked(cuda.cuDeviceTotalMem(self._handle)))
        self.uuid = f"GPU-{uuid.UUID(bytes=checked(cuda.cuDeviceGetUuid(self._handle)).bytes)}"

    def _attribute(self, name: str) -> int:
        attribute = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(api().cuDeviceGetAttribute(attribute, self._handle)))

    @functools.cached_property
    def _context(self) -> int:
        return int(checked(api().cuDevicePrimaryCtxRetain(self._handle)))

    def is_current(self) -> bool:
        return int(api().cuCtxGetCurrent()[1]) == self._context

    def make_current(self) -> None:
        checked(api().cuCtxSetCurrent(self._context))

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes this GPU the calling thread's, and gives the thread its own back afterwards."""
        checked(api().cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            api().cuCtxPopCurrent()

    def free_bytes(self) -> int:
        with self.current():
            return int(checked(api().cuMemGetInfo()))


def device_count() -> int:
    return int(checked(api().cuDeviceGetCount()))


def current_ordinal() -> int:
    """The GPU of this thread's context, or 0 if it has none."""
    status, ordinal = api().cuCtxGetDevice()
    return 0 if status else int(ordinal)


def best_ordinal(archs: tuple[str, ...]) -> int:
    """The first GPU of one of these architectures, else the first of all."""
    return next((n for n in range(device_count()) if open_device(n).kind.arch in archs), 0)


@functools.cache
def open_device(ordinal: int) -> Device:
    count = device_count()
    if not 0 <= ordinal < count:
        raise NoGpuError(
            f"There is no GPU {ordinal}: this machine has {count}, numbered from 0. "
            "`attntune doctor` lists them."
        )
    return Device(ordinal)
