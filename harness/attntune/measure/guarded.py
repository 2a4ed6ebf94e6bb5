"""Outputs under test: they start as NaN, between zones that must stay untouched."""

import math

from attntune.gpu.device import Device
from attntune.gpu.memory import Buffer, element_bytes

GUARD_BYTES = 1 << 20
_GUARD_BYTE = 0xFF  # NaN in every float type

Shape = tuple[int, ...]


class Guarded:
    """A tensor, and after it one in fp32."""

    def __init__(
        self, device: Device, shape: Shape, dtype: str, floats_shape: Shape = (0,)
    ) -> None:
        floats_start = 2 * GUARD_BYTES + -(-math.prod(shape) * element_bytes(dtype) // 4) * 4
        end = floats_start + 4 * math.prod(floats_shape) + GUARD_BYTES
        self._buffer = Buffer(device, end)
        self.tensor = self._buffer.array(shape, dtype, GUARD_BYTES)
        self.floats = self._buffer.array(floats_shape, "fp32", floats_start)
        self.guards = tuple(
            self._buffer.address + after - GUARD_BYTES for after in (GUARD_BYTES, floats_start, end)
        )

    def reset(self, stream: int) -> None:
        self._buffer.fill(_GUARD_BYTE, stream)
