"""How many blocks a launch gets, and what they need to share out its work."""

from dataclasses import dataclass
from typing import NamedTuple

from attntune.errors import InputError
from attntune.gpu.counters import MAX_COUNTERS
from attntune.problem import Problem, Variant, length_class, size_class

TILE_ORDERS = ("static", "dynamic")  # as enum class TileOrder
MAX_WORKSPACE_BYTES = 60_000_000

MAX_TEAMS = 8192  # past this, a team takes several tasks
MAX_SPLITS, FEWEST_BLOCKS_TO_SPLIT, MOST_SPLIT_WAVES = 256, 4, 5  # of a QueueRule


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
        most_teams = min(
            tasks * most_splits if most_splits > 1 else 0,
            MAX_COUNTERS // self.cluster,
            MAX_WORKSPACE_BYTES // (2 * self.result_bytes),
        )
        wanted = max(min(sm_count * self.warps_per_sm // self.team_warps, most_teams) // parts, 1)
        teams = min(max(tasks, wanted * parts), MAX_TEAMS)
        # The teams of an uneven batch must all run at once.
        at_once = self.usable_sms(sm_count) * self.blocks_per_sm // self.cluster
        budget = max(min(teams, at_once, most_teams) // parts, 1) if problem.batch > 1 else 1
        slots = max(wanted, budget) * parts if max(wanted, budget) > 1 else 0
        return Grid(
            self.cluster * teams,
            {
                "by_kv_heads": problem.kv_heads,
                "parts": parts,
                "tasks": tasks,
                "splits": max(wanted // problem.batch, 1),
                "split_budget": budget,
                "split_rounds": self.split_rounds,
            },
            counters=slots * self.cluster,
            workspace_bytes=2 * slots * self.result_bytes,
        )

    def usable_sms(self, sm_count: int) -> int:
        """A cluster lies within one group of SMs, so large ones leave some SMs over."""
        return sm_count if self.cluster <= 2 else max(sm_count * 10 // 11, 1)


@dataclass(frozen=True, kw_only=True)
class QueueRule:
    """The host's side of kernels/serving/plan.cuh, which chooses the splits on the GPU."""

    query_tile: int
    key_tile: int
    block_ns: int  # what a block of keys takes of a thread block
    light_rows: int
    light_ns: int  # the same for a tile of up to light_rows
    block_bytes: int
    piece_ns: int  # to begin and end a piece
    result_row_bytes: int
    l2_group_bytes: int
    blocks_per_sm: int

    def most_splits(self, problem: Problem) -> int:
        blocks = ceil_div(min(length_class(problem.kv_len), sum(problem.sides) + 1), self.key_tile)
        return min(blocks, MAX_SPLITS) if blocks > FEWEST_BLOCKS_TO_SPLIT else 1

    def grid(self, problem: Problem, sm_count: int) -> Grid:
        """For the largest of a ragged batch's size class."""
        batch, _, _, tokens = size_class(problem.sizes)
        rows = (batch * problem.seqlen if tokens is None else tokens) * problem.group
        if rows * problem.kv_heads >= 1 << 31:
            raise InputError("The call has too many query rows. Split it.")
        resident, splits = sm_count * self.blocks_per_sm, self.most_splits(problem)
        tiles = problem.kv_heads * (rows // self.query_tile + batch)
        result_rows = (splits > 1) * min(
            2 * rows * problem.kv_heads * splits,
            MOST_SPLIT_WAVES * resident * self.query_tile,
            MAX_WORKSPACE_BYTES // self.result_row_bytes,
        )
        return Grid(
            min(resident, tiles * splits),
            {
                "by_kv_heads": problem.kv_heads,
                "splits": splits,
                "split_budget": result_rows,
                "l2_group_bytes": self.l2_group_bytes,
            },
            counters=2,
            workspace_bytes=result_rows * self.result_row_bytes,
        )


Rule = TileRule | SplitRule | QueueRule
