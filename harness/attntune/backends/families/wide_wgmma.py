"""Latent attention and head dims up to 512 on Hopper: the host's side of kernels/wide_wgmma.cu."""

from dataclasses import dataclass

from attntune.backends.base import knob
from attntune.backends.families.grids import QueueRule
from attntune.backends.families.hopper import key_box_rows
from attntune.backends.families.params import LaunchPlan
from attntune.backends.families.serving import (
    MOST_SM_BYTES_PER_NS,
    CacheLayout,
    ServingFamily,
    key_boxes,
    why_no_tma,
)
from attntune.backends.families.wgmma_shapes import HEADER, wgmma_header
from attntune.gpu.archs import ARCHS
from attntune.gpu.sources import KernelSpec
from attntune.problem import ELEMENT_BYTES, Variant

_TILE = 64  # rows and keys
_THREADS, _COLUMN_PARTS = 512, 2
_HEADER_BYTES = 3072  # pieces, plans, barriers and messages, padded to the tiles' alignment
_WEIGHT_BYTES = _TILE * _TILE * ELEMENT_BYTES
_MOST_STAGED_BLOCKS = 2
# (producer, scorer) registers, by the query dims that the scorer holds in them.
_REGISTER_SPLITS = {192: (56, 136), 256: (56, 136), 320: (40, 152)}
# ptxas needs 154 beside 128 accumulators. The rest hold 320 columns of Q at most, and the other
# columns take the shared memory that a third latent slot would need.
_ADDER_REGISTERS = 160
# For estimates, from the H100's specification and serving_wgmma's fit: the tensor cores'
# picoseconds for a block and a dim.
_DIM_PS = 1300
_PIECE_NS, _WIDENING_NS = 4000, 500


@dataclass(frozen=True, kw_only=True)
class Knobs:
    """Latent attention and head dims of 384 and 512 on Hopper, in tiles of 64 rows and 64 keys.

    Attributes:
        stages: The number of buffers, each for a block of K or of V.
        query_register_dims: The columns of Q that stay in registers. 320 needs `loads = "tma"`, and
            no draft mask.
        ping_pong: Delays a block's product with V until the next block's softmax.
    """

    stages: int = knob(2, 3, 4)
    query_register_dims: int = knob(*_REGISTER_SPLITS)
    ping_pong: bool = knob(False, True)
    loads: str = knob("tma", "copies")
    l2_group_mb: int = knob(8, 16, 32)


@dataclass(frozen=True)
class _Layout(CacheLayout):
    knobs: Knobs

    @property
    def key_box_rows(self) -> int:
        return key_box_rows(self.variant, _TILE) if self.knobs.loads == "tma" else 0

    @property
    def messages(self) -> int:
        """Without latent attention each needs a buffer for weights, and there is room for one."""
        return 2 if self.variant.has("latent") else 1

    @property
    def _unstaged_bytes(self) -> int:
        queries = _TILE * (self.key_row_bytes - self.knobs.query_register_dims * ELEMENT_BYTES)
        weights = 0 if self.variant.has("latent") else _WEIGHT_BYTES
        slots = self.knobs.stages * _TILE * self.key_row_bytes
        return _HEADER_BYTES + queries + weights + slots

    @property
    def staged_blocks(self) -> int:
        room = ARCHS["sm_90"].smem_per_block() - self._unstaged_bytes
        return min(max(room // max(_TILE * self.staged_row_bytes, 1), 1), _MOST_STAGED_BLOCKS)

    @property
    def smem_bytes(self) -> int:
        return self._unstaged_bytes + self.staged_blocks * _TILE * self.staged_row_bytes


class WideWgmma(ServingFamily[Knobs]):
    name = "wide_wgmma"
    archs = ("sm_90",)
    knobs_type = Knobs
    features = (*ServingFamily.features, "latent")

    def why_unsuited(self, variant: Variant) -> str | None:
        dim, value_dim = variant.head_dim, variant.value_dim
        if variant.has("latent"):
            fits = value_dim in (256, 384, 512) and dim % 16 == 0 and dim <= value_dim + 64
        else:
            fits = dim == value_dim and dim in (384, 512)
        if fits:
            return None
        return (
            "takes head dims of 384 and 512, and latent attention with 256, 384 or 512 for V and "
            f"16 to 64 more for K, not {dim} and {value_dim}"
        )

    def why_illegal(self, knobs: Knobs, variant: Variant) -> str | None:
        layout = _Layout(variant, knobs)
        if knobs.loads == "tma" and (reason := why_no_tma(variant)):
            return reason
        if knobs.query_register_dims > 256 and (knobs.loads != "tma" or variant.has("draft_mask")):
            return "query_register_dims over 256 needs loads = tma, and no draft_mask"
        if knobs.query_register_dims > variant.value_dim:
            return "query_register_dims is more than the head dim"
        return ARCHS[variant.arch].why_over_limits(layout.smem_bytes, 0)

    def standard_knobs(self, variant: Variant, causal: bool) -> list[Knobs]:
        copies = bool(why_no_tma(variant))
        candidates = (
            Knobs(
                stages=stages,
                query_register_dims=dims,
                ping_pong=stages > 2,
                loads="copies" if copies else "tma",
                l2_group_mb=16,
            )
            for stages in (3, 2)
            for dims in (320, 256)
        )
        return [next(knobs for knobs in candidates if not self.why_illegal(knobs, variant))]

    def spec(self, knobs: Knobs, variant: Variant) -> KernelSpec:
        layout = _Layout(variant, knobs)
        producer, scorer = _REGISTER_SPLITS[knobs.query_register_dims]
        defines = self.defines(
            variant,
            self.plan(knobs, variant),
            _COLUMN_PARTS,
            STAGES=knobs.stages,
            STAGED_BLOCKS=layout.staged_blocks,
            KEY_BOX_ROWS=layout.key_box_rows,
            QUERY_REGISTER_DIMS=knobs.query_register_dims,
            MESSAGES=layout.messages,
            PING_PONG=knobs.ping_pong,
            PRODUCER_REGISTERS=producer,
            SCORER_REGISTERS=scorer,
            ADDER_REGISTERS=_ADDER_REGISTERS,
        )
        dtype = "fp16" if variant.kv_dtype else variant.dtype
        product_columns = 192 if variant.value_dim == 384 else 128
        shapes = wgmma_header(((dtype, _TILE), (dtype, product_columns)))
        return KernelSpec(self.file, "sm_90a", defines, ((HEADER, shapes),))

    def plan(self, knobs: Knobs, variant: Variant) -> LaunchPlan:
        layout, dims = _Layout(variant, knobs), variant.head_dim + variant.value_dim
        block_bytes = _TILE * layout.read_bytes
        block_ns = max(dims * _DIM_PS // 1000, block_bytes // MOST_SM_BYTES_PER_NS)
        block_ns += _WIDENING_NS * bool(variant.kv_dtype)
        return LaunchPlan(
            threads=_THREADS,
            smem_bytes=layout.smem_bytes,
            rule=QueueRule(
                query_tile=_TILE,
                key_tile=_TILE,
                block_ns=block_ns,
                light_rows=_TILE,
                light_ns=block_ns,
                block_bytes=block_bytes,
                piece_ns=_PIECE_NS,
                result_row_bytes=layout.result_row_bytes,
                l2_group_bytes=knobs.l2_group_mb << 20,
                blocks_per_sm=1,
            ),
            boxes=key_boxes(layout.key_box_rows),
        )

    def summary(self, knobs: Knobs) -> str:
        order = " pp" * knobs.ping_pong
        return (
            f"wide st{knobs.stages} Q{knobs.query_register_dims}{order} "
            f"{knobs.loads}/{knobs.l2_group_mb}"
        )
