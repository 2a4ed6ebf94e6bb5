"""How many blocks a launch gets, and what they need to share out its work."""

from dataclasses import dataclass
from typing import NamedTuple

from attntune.errors import InputError
from attntune.gpu.counters import MAX_COUNTERS
from attntune.problem import Problem, Variant, length_class, size_class

TILE_ORDERS = ("static", "dynamic")  # as enum class TileOrder
MAX_WORKSPACE_BYTES = 60_000_000

MAX_TEAMS = 8192  # past this, a team takes several tasks


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def packing_pays(variant: Variant) -> bool:
    """By default heads are packed wherever a tile of one head could be mostly empty or masked."""
    return not why_not_packed(variant) and (variant.variable_lengths or variant.op == "decode")


def why_not_packed(variant: Variant) -> str | None:
    if not variant.grouped:
        return "pack_heads needs more query heads than KV heads"
    return "pack_heads does not go with a mask or a bias" if variant.has("mask", "bias") else None


class Grid(NamedTuple):
    blocks: int
    params: dict[str, int]  # fields of Params
    counters: int = 0
    workspace_bytes: int = 0


@dataclass(frozen=True, kw_only=True)
class TileRule:
    """The host's side of kernels/attention/schedule.cuh."""

    warps: int
    slab_rows: int
    key_tile: int
    block_ns: int  # for estimates: what a block of keys takes of an SM, and a tile besides
    tile_ns: int
    pack_heads: bool
    l2_group_bytes: int
    resident_blocks_per_sm: int | None = None  # if persistent; else there is a block for each slot
    tile_order: str = "static"

    def grid(self, problem: Problem, sm_count: int) -> Grid:
        packed = problem.group if self.pack_heads else 1
        if problem.tokens is None:
            slabs = ceil_div(problem.seqlen, self.slab_rows) * packed
            slots_per_head = problem.batch * ceil_div(slabs, self.warps)
        else:  # for the largest of its size class; a block beyond the real slots ends at once
            batch, _, _, tokens = size_class(problem.sizes)
            slabs = ((tokens or 0) // self.slab_rows + batch) * packed
            slots_per_head = slabs // self.warps + batch
        slots, resident = problem.heads // packed * slots_per_head, self.resident_blocks_per_sm
        return Grid(
            slots if resident is None else min(slots, sm_count * resident),
            {
                "tile_order": TILE_ORDERS.index(self.tile_order),
                "l2_group_bytes": self.l2_group_bytes,
            },
            counters=int(self.tile_order == "dynamic"),
        )


@dataclass(frozen=True, kw_only=True)
class SplitRule:
    """The host's side of kernels/attention/split.cuh. It knows the lengths only as hints."""

    query_rows: int
    cluster: int
    team_warps: int
    round_keys: int
    warps_per_sm: int  # that splitting aims for
    split_rounds: int
    result_bytes: int  # of one split of one task
    blocks_per_sm: int

    def grid(self, problem: Problem, sm_count: int) -> Grid:
        row_tiles = ceil_div(problem.seqlen * problem.group, self.query_rows)
        parts = problem.kv_heads * row_tiles
        tasks = problem.batch * parts
        if tasks * self.query_rows >= 1 << 31:
            raise InputError("The call has too many query rows. Pass max_seqlen_q, or split it.")
        keys = min(length_class(problem.kv_len), problem.seqlen + problem.sides[0])
        most_splits = ceil_div(keys, self.round_keys * self.split_rounds)
        teams = min(
            sm_count * self.warps_per_sm // self.team_warps,
            tasks * most_splits if most_splits > 1 else 0,
            MAX_COUNTERS // self.cluster,
            MAX_WORKSPACE_BYTES // (2 * self.result_bytes),
        )
        budget = max(teams // parts, 1)
        splitting = budget * parts if budget > 1 else 0
        return Grid(
            self.cluster * min(max(tasks, splitting), MAX_TEAMS),
            {
                "by_kv_heads": problem.kv_heads,
                "parts": parts,
                "tasks": tasks,
                "splits": max(budget // problem.batch, 1),
                "split_budget": budget,
                "split_rounds": self.split_rounds,
            },
            counters=splitting * self.cluster,
            workspace_bytes=2 * splitting * self.result_bytes,
        )
