"""The launches of a backward pass and their workspace: the host's side of kernels/backward/."""

from dataclasses import dataclass

from attntune.families.grids import ceil_div, round_up
from attntune.problem import ELEMENT_BYTES, Problem

EDGE_THREADS = 128
STATS_BYTES = 8  # of a query
_SUM_BYTES = 4


def edge_smem_bytes(query_step: int, head_dim: int) -> int:
    return query_step * round_up(head_dim, 32) * ELEMENT_BYTES


@dataclass(frozen=True, kw_only=True)
class Pass:
    entry: str
    by_keys: bool
    step: int
    smem_bytes: int


@dataclass(frozen=True)
class Workspace:
    slots_per_head: int
    sums_at: int  # in bytes; the stats come first
    size_bytes: int


@dataclass(frozen=True, kw_only=True)
class Passes:
    each: tuple[Pass, ...]  # the first is by keys, and is named after the family
    tile_rows: int
    sums_dq: bool

    @property
    def query_step(self) -> int:
        return self.each[0].step

    def workspace(self, problem: Problem) -> Workspace:
        slots = _slots(problem, problem.q_shape[1], self.query_step)
        queries = problem.heads * slots * self.query_step
        sums_at = queries * STATS_BYTES
        sum_bytes = queries * round_up(problem.head_dim, 16) * _SUM_BYTES * self.sums_dq
        return Workspace(slots, sums_at, sums_at + sum_bytes)

    def tile_slots(self, by_keys: bool, problem: Problem, key_rows: int) -> int:
        """`key_rows` are those of the tensor k."""
        if not by_keys:
            return problem.heads * _slots(problem, problem.q_shape[1], self.tile_rows)
        return problem.kv_heads * _slots(problem, key_rows, self.tile_rows) if key_rows else 0


def _slots(problem: Problem, rows: int, size: int) -> int:
    """Of one head. A ragged batch has some to spare, which saves it a prefix sum."""
    return rows // size + problem.batch if problem.ragged else problem.batch * ceil_div(rows, size)
