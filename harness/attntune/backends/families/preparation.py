"""The host's side of kernels/prepare/: its grids, and the workspace that it fills."""

import itertools
from dataclasses import dataclass

from attntune.backends.families.grids import ceil_div, round_up
from attntune.backends.families.operands import Operands
from attntune.problem import Problem, Variant

_THREAD_VALUES, _THREAD_SMEM_BYTES = 64, 32  # a thread's share of a piece, and of shared memory
_USUAL_THREADS, _MOST_THREADS = 256, 384
_PART_ALIGNMENT_BYTES = 256
_SCALE_BYTES = 8
_MARGIN_ROWS = 256  # on each side of the queries' outlier columns


@dataclass(frozen=True)
class Prepared:
    launches: dict[str, int]  # the kernels in their order, and the blocks of each
    layout: dict[str, int]  # fields of PreparedLayout
    workspace_bytes: int


def _threads_for(variant: Variant, key_tile: int) -> int:
    """Rounding is bound by instructions, so its blocks are sized to leave no warp idle.

    A profile needs a thread for each channel. Only Hopper's blocks were timed, and on sm_120 the
    smaller ones would spill.
    """
    if not variant.quantize or variant.arch != "sm_90":
        return _USUAL_THREADS
    width = max(1 << (max(variant.head_dim, variant.value_dim) - 1).bit_length(), _THREAD_VALUES)
    even = max(key_tile * width // _THREAD_VALUES, width)
    return even if even <= _MOST_THREADS else _USUAL_THREADS


@dataclass(frozen=True, kw_only=True)
class Preparation:
    key_tile: int
    threads: int
    quantized_row_bytes: int  # of Q and of K; 0 if they come in 8 bits
    outlier_bytes: int  # that each such row has besides
    value_bytes: int  # of a transposed key; 0 if V is read in place
    flush_bytes: int = 0  # for each block of the attention kernel

    @staticmethod
    def of(variant: Variant, key_tile: int, flush_bytes: int = 0) -> "Preparation":
        operands = Operands(variant)
        return Preparation(
            key_tile=key_tile,
            threads=_threads_for(variant, key_tile),
            quantized_row_bytes=2 * operands.head_columns if variant.quantize else 0,
            outlier_bytes=operands.outlier_bytes,
            value_bytes=operands.accumulator_columns if operands.transposes_values else 0,
            flush_bytes=flush_bytes,
        )

    @property
    def smem_bytes(self) -> int:
        return _THREAD_SMEM_BYTES * self.threads

    def for_call(self, problem: Problem, key_rows: int, blocks: int) -> Prepared:
        """`key_rows` are those of a sequence, or of a whole ragged batch."""
        (batch, query_rows, heads, _), kv_heads = problem.q_shape, problem.kv_heads
        keys_per_sequence, key_slots = self._slots(problem, key_rows)
        queries_per_sequence, query_slots = self._slots(problem, query_rows)
        key_slots += 1  # of zeros
        key_pieces, quantizes = kv_heads * key_slots, self.quantized_row_bytes > 0
        profiles = quantizes * problem.batch * kv_heads
        outlier_rows = heads * query_slots * self.key_tile + 2 * _MARGIN_ROWS
        sizes = {
            "q_at": batch * heads * query_rows * self.quantized_row_bytes,
            "k_at": batch * kv_heads * max(key_rows, 1) * self.quantized_row_bytes,
            "slots_at": key_pieces * self.key_tile * (self.value_bytes + self.outlier_bytes),
            "block_scales_at": quantizes * key_pieces * _SCALE_BYTES,
            "row_scales_at": quantizes * batch * heads * query_rows * _SCALE_BYTES,
            "profiles_at": profiles * 16 * (self.quantized_row_bytes + 17),
            "flushed_at": blocks * self.flush_bytes,
        }
        padded = (round_up(size, _PART_ALIGNMENT_BYTES) for size in sizes.values())
        *starts, end = itertools.accumulate(padded, initial=outlier_rows * self.outlier_bytes)
        launches = {"prepare": profiles + bool(self.value_bytes) * key_pieces}
        if quantizes:
            launches["quantize"] = key_pieces + heads * query_slots
        return Prepared(
            launches,
            dict(zip(sizes, starts, strict=True))
            | {
                "key_slots": key_slots,
                "key_slots_per_sequence": keys_per_sequence,
                "query_slots": query_slots,
                "query_slots_per_sequence": queries_per_sequence,
            },
            end,
        )

    def _slots(self, problem: Problem, rows: int) -> tuple[int, int]:
        """How many each sequence adds, whatever rows lie before it, and how many there are."""
        if problem.ragged:
            return 1, rows // self.key_tile + problem.batch
        each = max(ceil_div(rows, self.key_tile), 1)
        return each, each * problem.batch
