"""The launches of a backward pass and their workspace: the host's side of kernels/backward/."""

import itertools
import math
from dataclasses import dataclass

from attntune.backends.families.grids import ceil_div, round_up
from attntune.problem import ELEMENT_BYTES, Problem

SMALL_THREADS = 128
_SUM_BYTES, _COUNTER_BYTES, _ALIGNMENT_BYTES = 4, 4, 256
_BUSY_ENOUGH, _PLENTY_OF_TURNS = 0.88, 8


def stats_bytes(has_bias: bool) -> int:
    """Of a query, as QueryStats in kernels/backward/workspace.cuh has them."""
    return 12 if has_bias else 8


def small_smem_bytes(query_step: int, head_dim: int) -> int:
    return query_step * round_up(head_dim, 32) * ELEMENT_BYTES


@dataclass(frozen=True, kw_only=True)
class Pass:
    entry: str
    by_keys: bool
    step: int
    smem_bytes: int


@dataclass(frozen=True)
class Layout:
    """Of one call."""

    group_parts: int
    slots_per_head: int
    key_tiles: int  # spare slots included, as in the next
    query_tiles: int
    offsets: dict[str, int]  # in bytes into the workspace, of fields of BackwardParams
    workspace_bytes: int


@dataclass(frozen=True, kw_only=True)
class Passes:
    each: tuple[Pass, ...]  # the first is by keys, and is named after the family
    tile_rows: int
    sums_dq: bool
    fuses_dq: bool
    persistent: bool  # with a block for each SM, and tensor maps

    @property
    def query_step(self) -> int:
        return self.each[0].step

    def for_call(self, problem: Problem, key_rows: int, sm_count: int) -> Layout:
        """`key_rows` are those of a sequence, or of a whole ragged batch."""
        batch, query_rows, heads, _ = problem.q_shape
        widest = max(each.step for each in self.each if each.by_keys)
        slots = _slots(problem, query_rows, widest) * (widest // self.query_step)
        key_tiles = problem.kv_heads * _slots(problem, key_rows, self.tile_rows) * (key_rows > 0)
        parts = _group_parts(problem, key_tiles, sm_count)
        queries = heads * slots * self.query_step
        sizes = {
            "stats": queries * stats_bytes(problem.bias is not None),
            "dq_sums": queries * round_up(problem.head_dim, 16) * _SUM_BYTES * self.sums_dq,
            "dq_delivered": heads * slots * _COUNTER_BYTES * self.fuses_dq,
        }
        if parts > 1:
            part_rows = batch * key_rows * problem.kv_heads * parts
            sizes["dk"] = part_rows * problem.head_dim * ELEMENT_BYTES
            sizes["dv"] = part_rows * problem.value_dim * ELEMENT_BYTES
        padded = (round_up(size, _ALIGNMENT_BYTES) for size in sizes.values())
        *starts, end = itertools.accumulate(padded, initial=0)
        query_tiles = heads * _slots(problem, query_rows, self.tile_rows)
        offsets = dict(zip(sizes, starts, strict=True))
        return Layout(parts, slots, key_tiles * parts, query_tiles, offsets, end)


def _group_parts(problem: Problem, tiles: int, sm_count: int) -> int:
    """The fewest that keep the GPU busy, since each part costs a copy of dK and dV."""
    uneven = problem.ragged or problem.mask or (problem.causal and problem.window is None)

    def busy(parts: int) -> float:
        turns = tiles * parts / sm_count
        # Tiles of all lengths fill each other's gaps, but take half the longest's time on average.
        return min(turns / 2, 1) if uneven else turns / math.ceil(turns)

    if not 0 < tiles < _PLENTY_OF_TURNS * sm_count:
        return 1
    choices = [parts for parts in range(1, problem.group + 1) if problem.group % parts == 0]
    return max(choices, key=lambda parts: min(busy(parts), _BUSY_ENOUGH))


def _slots(problem: Problem, rows: int, size: int) -> int:
    """Of one head. A ragged batch has some to spare, which saves it a prefix sum."""
    return rows // size + problem.batch if problem.ragged else problem.batch * ceil_div(rows, size)
