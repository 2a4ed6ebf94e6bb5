"""What the two serving families share: the host's side of kernels/serving/."""

from dataclasses import dataclass, replace
from typing import TypeVar

from attntune.backends.families.estimates import (
    MERGE_NS_PER_SPLIT,
    QUEUE_MERGE_NS,
    RESULT_BYTES_PER_NS,
    SM_BYTES_PER_US,
)
from attntune.backends.families.family import SHARED_FEATURES, Family
from attntune.backends.families.grids import QueueRule, ceil_div, round_up
from attntune.backends.families.hopper import PANEL_COLUMNS, SMALLEST_BOX
from attntune.backends.families.operands import CACHE_TYPES, why_not_cache_dims
from attntune.backends.families.params import Boxes, LaunchPlan, common_defines
from attntune.gpu.archs import ARCHS
from attntune.gpu.tensor_map import Box
from attntune.problem import ELEMENT_BYTES, MAX_HEAD_DIM, Problem, Variant

_BLOCK_TICKS = 16  # as in kernels/serving/plan.cuh
_SECTOR_BYTES = 32
MOST_SM_BYTES_PER_NS = 44  # what one SM of an H100 reads at best
_MOST_DECODE_ROWS = 16  # of one KV head; with no more, the decode family is the faster

Knobs = TypeVar("Knobs")


def is_wide(variant: Variant) -> bool:
    """Whether it has a head dim that no other kind of family takes."""
    return max(variant.head_dim, variant.value_dim) > MAX_HEAD_DIM


def why_no_tma(variant: Variant) -> str | None:
    """Why the Hopper kernels must load this cache with cp.async."""
    if variant.kv_dtype or (variant.page_size or SMALLEST_BOX) < SMALLEST_BOX:
        return f"loads = tma needs 16-bit keys, and pages of {SMALLEST_BOX} or more"
    return None


def key_boxes(rows: int) -> Boxes | None:
    """Only K and V come by TMA, and not even they if their boxes have no rows."""
    return Boxes(None, Box(rows, PANEL_COLUMNS), None) if rows else None


@dataclass(frozen=True)
class CacheLayout:
    """The room that keys and values take in shared memory."""

    variant: Variant

    @property
    def element_bytes(self) -> int:
        return 1 if self.variant.kv_dtype else ELEMENT_BYTES

    @property
    def read_bytes(self) -> int:
        """From memory, for a key and its value."""
        variant = self.variant
        value_dim = 0 if variant.has("latent") else variant.value_dim
        return (variant.head_dim + value_dim) * self.element_bytes

    @property
    def key_row_bytes(self) -> int:
        return round_up(self.variant.head_dim, PANEL_COLUMNS) * ELEMENT_BYTES

    @property
    def value_row_bytes(self) -> int:
        return round_up(self.variant.value_dim, PANEL_COLUMNS) * ELEMENT_BYTES

    @property
    def staged_row_bytes(self) -> int:
        """Of a key or value that waits to be widened."""
        return max(self.key_row_bytes, self.value_row_bytes) // 2 if self.variant.kv_dtype else 0

    @property
    def result_row_bytes(self) -> int:
        return 4 * self.variant.value_dim + _SECTOR_BYTES


class ServingFamily(Family[Knobs]):
    """Any mix of lengths in one launch, which splits the keys and shares out the work itself."""

    features: tuple[str, ...] = (
        *SHARED_FEATURES,
        "cached",
        "page_size",
        "kv_dtype",
        "draft_mask",
        "fp8_queries",
    )
    serves_any_mix = True

    def why_unsuited(self, variant: Variant) -> str | None:
        return why_not_cache_dims(variant)

    def is_default_for(self, variant: Variant) -> bool:
        return variant.query_rows > _MOST_DECODE_ROWS or is_wide(variant)

    def why_refused(self, problem: Problem, arch: str) -> str | None:
        """A search is not spent on a problem that other families fill the GPU with."""
        tiles = problem.batch * problem.kv_heads * ceil_div(problem.seqlen * problem.group, 128)
        splits = problem.kv_len > 4 * problem.seqlen and tiles < 4 * ARCHS[arch].usual_sm_count
        if reason := super().why_refused(problem, arch):
            return reason
        if problem.cached or splits or is_wide(problem.variant(arch)):
            return None
        return "is for a KV cache, or few queries on many keys"

    def defines(
        self, variant: Variant, plan: LaunchPlan, column_parts: int = 1, **own: int
    ) -> tuple[tuple[str, str], ...]:
        rule = plan.rule
        assert isinstance(rule, QueueRule)
        return common_defines(
            replace(variant, variable_lengths=True),
            plan,
            CACHE_TYPE=CACHE_TYPES[variant.kv_dtype],
            QUERY_TILE=rule.query_tile,
            KEY_TILE=rule.key_tile,
            COLUMN_PARTS=column_parts,
            BLOCK_NS=rule.block_ns,
            LIGHT_ROWS=rule.light_rows,
            LIGHT_BLOCK_TICKS=min(ceil_div(_BLOCK_TICKS * rule.light_ns, rule.block_ns), 16),
            READING_NS=rule.block_bytes * rule.blocks_per_sm * 1000 // SM_BYTES_PER_US,
            PIECE_NS=rule.piece_ns,
            RESULT_ROW_BYTES=rule.result_row_bytes,
            RESULT_ROW_NS=rule.result_row_bytes * rule.blocks_per_sm // RESULT_BYTES_PER_NS,
            MERGE_NS=QUEUE_MERGE_NS,
            MERGE_NS_PER_SPLIT=MERGE_NS_PER_SPLIT,
            **own,
        )
