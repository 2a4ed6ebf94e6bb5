"""A block mask's tensors, from a boolean tensor of PyTorch's or from a rule."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from attntune.backends.families.masking import CELL_SIZE, FIRST_PARTIAL
from attntune.errors import InputError
from attntune.integrations.pytorch.arrays import TORCH
from attntune.integrations.pytorch.modes import is_traced
from attntune.runtime import block_mask
from attntune.runtime.block_mask import Shape
from attntune.runtime.views import broadcast_shape

Rule = Callable[[Any, Any, Any, Any], Any]
# A rule is evaluated on about this many pairs at once. Each of its int64 steps then takes 128 MiB.
PAIRS_AT_ONCE = 1 << 24


def from_dense(keep: Any) -> Sequence[Any]:
    """Packs the mask. Expanded axes are dropped first, as a compiler may change the strides."""
    for axis in range(keep.dim()):
        if keep.shape[axis] > 1 and keep.stride(axis) == 0:
            keep = keep.narrow(axis, 0, 1)
    packed: Sequence[Any] = (_operator if is_traced(keep) else _pack)(keep)
    return packed


def _pack(keep: torch.Tensor) -> list[torch.Tensor]:
    views, stream, _ = TORCH.views({"mask": keep}, None)
    whole = block_mask.dense_view(views["mask"])._replace(shape=broadcast_shape("mask", keep.shape))
    return block_mask.pack(whole, TORCH.empty, stream)


def _fake_pack(keep: Any) -> list[Any]:
    shapes = block_mask.tensor_shapes(broadcast_shape("mask", keep.shape))
    return [keep.new_empty(shape, dtype=torch.int32) for shape in shapes]


_operator = torch.library.custom_op("attntune::pack_mask", _pack, mutates_args=())
_operator.register_fake(_fake_pack)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def from_rule(rule: Rule, sizes: Sequence[Any], device: Any) -> tuple[Shape, Sequence[Any]]:
    """The mask's shape, and its tensors. The host waits for each piece, to keep only its bits."""
    try:
        shape = tuple(map(operator.index, sizes))
    except TypeError:
        shape = (0,)
    if min(shape) < 1:
        raise InputError(
            f"batch, heads, q_len and kv_len are {tuple(sizes)}. Pass whole numbers from 1 up."
        )
    block_mask.require_within_limits(shape)
    cells, index = (
        torch.empty(each, dtype=torch.int32, device=device)
        for each in block_mask.tensor_shapes(shape)[:2]
    )
    kept, count = [], FIRST_PARTIAL
    for batch, head, rows in _pieces(shape):
        own, _, bits = from_dense(_evaluate(rule, batch, head, rows, shape[3], cells.device))
        partial = own >= FIRST_PARTIAL
        # Masks with a regular pattern have only a few different partial cells.
        bits, numbers = bits[own[partial] - FIRST_PARTIAL].unique(dim=0, return_inverse=True)
        own[partial] = (numbers + count).int()
        bands = slice(rows.start // CELL_SIZE, -(-rows.stop // CELL_SIZE))
        cells[batch.start : batch.stop, head.start : head.stop, bands] = own
        kept.append(bits)
        count += len(bits)
    views, stream, _ = TORCH.views({"cells": cells, "index": index}, None)
    block_mask.write_index(views["cells"], views["index"], stream)
    # A call takes a slower path for a tensor without memory, so there is always one cell's.
    return shape, (cells, index, torch.cat([*kept, bits.new_zeros(1, bits.shape[1])]))


def _pieces(shape: Shape) -> Iterator[tuple[range, ...]]:
    """Ranges of the batch, the heads and the rows, which start at whole bands."""
    batch, heads, rows, columns = shape
    row_step = max(PAIRS_AT_ONCE // columns // CELL_SIZE, 1) * CELL_SIZE
    slices = max(PAIRS_AT_ONCE // (columns * min(row_step, rows)), 1)
    steps = (max(slices // heads, 1), slices, row_step)
    return itertools.product(
        *(
            [range(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip((batch, heads, rows), steps, strict=True)
        )
    )


def _evaluate(rule: Rule, batch: range, heads: range, rows: range, columns: int, on: Any) -> Any:
    from torch.nn.attention.flex_attention import create_mask  # which is slow to import

    def shifted(b: Any, h: Any, i: Any, j: Any) -> Any:
        kept = rule(b + batch.start, h + heads.start, i + rows.start, j)
        if not isinstance(kept, torch.Tensor) or kept.dtype != torch.bool or kept.dim():
            raise InputError("The rule must return one boolean tensor without axes, like i >= j.")
        return kept

    return create_mask(shifted, len(batch), len(heads), len(rows), columns, on)
