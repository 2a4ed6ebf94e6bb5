"""A bias that another library has made, in a layout that the kernels read in place."""

from collections.abc import Sequence
from typing import Any

from attntune.gpu.tensor_map import ALIGNMENT_BYTES

_ALIGNED_VALUES = ALIGNMENT_BYTES // 2


def is_aligned(shape: Sequence[int], strides: Sequence[int], keys: int) -> bool:
    if not shape or shape[-1] != keys or strides[-1] != 1:
        return False
    outer = zip(shape[:-1], strides[:-1], strict=True)
    return all(size == 1 or by % _ALIGNED_VALUES == 0 for size, by in outer)


def aligned(bias: Any, keys: int) -> Any:
    """The bias, or a copy with aligned rows. The runtime's own copy takes far more host time."""
    if is_aligned(bias.shape, bias.stride(), keys):
        return bias
    for axis in range(bias.dim() - 1):
        if bias.stride(axis) == 0 and not bias.requires_grad:
            bias = bias.narrow(axis, 0, 1)
    room = bias.new_empty((*bias.shape[:-1], keys + -keys % _ALIGNED_VALUES))
    return room[..., :keys].copy_(bias)
