"""Any serving step on Hopper: the host's side of kernels/serving_wgmma.cu."""

from dataclasses import dataclass

from attntune.backends.base import knob
from attntune.backends.families.family import QUERY_SOURCE_WORDS
from attntune.backends.families.grids import QueueRule, round_up
from attntune.backends.families.hopper import (
    GROUP_ROWS,
    GROUP_THREADS,
    key_box_rows,
    query_register_dims,
)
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
from attntune.problem import Variant

_HEADER_BYTES = 2048  # pieces, plans and barriers, padded to the tiles' alignment
# (producer, consumer) registers, by the number of consumers. With TMA the producer can spare some.
_REGISTER_SPLIT, _LEAN_PRODUCER_SPLIT = {2: (56, 224), 3: (56, 152)}, (40, 232)
# Beside the matrices: the fewest that ever suffice, and what is enough without features and with.
_FEWEST_REGISTERS, _ENOUGH_REGISTERS, _AMPLE_REGISTERS = 28, 32, 36
_STANDARD_TILES = {128: (128, 96, 64), 192: (112, 96, 80, 64)}  # query tiles, with their key tiles
# Fitted to an H100: a consumer's picoseconds for a key.
_DIM_PS, _SOFTMAX_PS = 12, {2: 2500, 3: 1900}
_PIECE_NS = 2200
_TMA_NS, _COPIES_NS, _WIDENING_NS = 50, 200, 350  # what loading a block adds to its time


@dataclass(frozen=True, kw_only=True)
class Knobs:
    """A server's whole step on Hopper: any mix of lengths in one launch, split on the GPU.

    It is searched for problems with a cache, or with few queries over many keys.
    `serving 128x128 st2 Qreg tma/16` is short for the query tile x key tile, the stages, the query
    source, and the loads / L2 group.

    Attributes:
        query_tile: The rows of a thread block, counted through a group's heads and then the tokens.
    """

    query_tile: int = knob(128, 192)
    key_tile: int = knob(64, 80, 96, 112, 128)
    stages: int = knob(2, 3, 4)
    query_source: str = knob("smem", "half", "registers")
    loads: str = knob("tma", "copies")
    l2_group_mb: int = knob(8, 16, 32)


@dataclass(frozen=True)
class _Layout(CacheLayout):
    knobs: Knobs

    @property
    def consumers(self) -> int:
        return self.knobs.query_tile // GROUP_ROWS

    @property
    def query_register_dims(self) -> int:
        return query_register_dims(self.knobs.query_source, self.variant.head_dim)

    @property
    def out_columns(self) -> int:
        return round_up(self.variant.value_dim, 16)

    @property
    def matrix_registers(self) -> int:
        """Scores and output in fp32, weights and queries packed."""
        keys = self.knobs.key_tile
        return (keys + self.out_columns) // 2 + (keys + self.query_register_dims) // 4

    @property
    def register_split(self) -> tuple[int, int]:
        usual = _REGISTER_SPLIT[self.consumers]
        is_tight = self.consumers == 2 and usual[1] - self.matrix_registers < _AMPLE_REGISTERS
        return _LEAN_PRODUCER_SPLIT if is_tight and self.knobs.loads == "tma" else usual

    @property
    def spare_registers(self) -> int:
        return self.register_split[1] - self.matrix_registers

    @property
    def key_box_rows(self) -> int:
        return key_box_rows(self.variant, self.knobs.key_tile) if self.knobs.loads == "tma" else 0

    @property
    def _unstaged_bytes(self) -> int:
        knobs = self.knobs
        stage_bytes = knobs.key_tile * (self.key_row_bytes + self.value_row_bytes)
        return _HEADER_BYTES + knobs.query_tile * self.key_row_bytes + knobs.stages * stage_bytes

    @property
    def _staged_block_bytes(self) -> int:
        return 2 * self.knobs.key_tile * self.staged_row_bytes

    @property
    def staged_blocks(self) -> int:
        """As many as fit, from one to four."""
        room = ARCHS["sm_90"].smem_per_block() - self._unstaged_bytes
        return min(max(room // max(self._staged_block_bytes, 1), 1), 4)

    @property
    def smem_bytes(self) -> int:
        return self._unstaged_bytes + self.staged_blocks * self._staged_block_bytes


class ServingWgmma(ServingFamily[Knobs]):
    name = "serving_wgmma"
    archs = ("sm_90",)
    knobs_type = Knobs

    def why_illegal(self, knobs: Knobs, variant: Variant) -> str | None:
        layout = _Layout(variant, knobs)
        if knobs.loads == "tma" and (reason := why_no_tma(variant)):
            return reason
        if layout.spare_registers < _FEWEST_REGISTERS:
            return "needs more registers than a consumer thread can have"
        return ARCHS[variant.arch].why_over_limits(layout.smem_bytes, 0)

    def standard_knobs(self, variant: Variant, causal: bool) -> list[Knobs]:
        """For each query tile, the most keys that leave registers to spare.

        The larger one has few keys a stage, and needs more stages to keep its decodes reading.
        """
        copies = bool(why_no_tma(variant))
        is_frugal = 96 <= variant.head_dim <= 128 and not copies
        wanted = _FEWEST_REGISTERS if is_frugal else _ENOUGH_REGISTERS
        wanted = (
            _AMPLE_REGISTERS if variant.has("softcap", "alibi", "window", "draft_mask") else wanted
        )
        found: list[Knobs] = []
        for query_tile, key_tiles in _STANDARD_TILES.items():
            candidates = (
                Knobs(
                    query_tile=query_tile,
                    key_tile=key_tile,
                    stages=stages,
                    query_source=source,
                    loads="copies" if copies else "tma",
                    l2_group_mb=16,
                )
                for key_tile in key_tiles
                if not (copies and key_tile == 80)  # which leaves the copies to half of the warps
                for source in ("registers", "half", "smem")
                if copies or source == "smem" or variant.head_dim <= 128  # or the producer spills
                for stages in ((2,) if query_tile == 128 else (3,) if copies else (4, 3, 2))
            )
            legal = (knobs for knobs in candidates if not self.why_illegal(knobs, variant))
            found += [k for k in legal if _Layout(variant, k).spare_registers >= wanted][:1]
        return found

    def spec(self, knobs: Knobs, variant: Variant) -> KernelSpec:
        layout = _Layout(variant, knobs)
        producer_registers, consumer_registers = layout.register_split
        defines = self.defines(
            variant,
            self.plan(knobs, variant),
            STAGES=knobs.stages,
            STAGED_BLOCKS=layout.staged_blocks,
            KEY_BOX_ROWS=layout.key_box_rows,
            QUERY_REGISTER_DIMS=layout.query_register_dims,
            PRODUCER_REGISTERS=producer_registers,
            CONSUMER_REGISTERS=consumer_registers,
        )
        dtype = "fp16" if variant.kv_dtype else variant.dtype
        shapes = wgmma_header(((dtype, knobs.key_tile), (dtype, layout.out_columns)))
        return KernelSpec(self.file, "sm_90a", defines, ((HEADER, shapes),))

    def plan(self, knobs: Knobs, variant: Variant) -> LaunchPlan:
        layout, dims = _Layout(variant, knobs), variant.head_dim + variant.value_dim
        consumer_ns = knobs.key_tile * (dims * _DIM_PS + _SOFTMAX_PS[layout.consumers]) // 1000
        block_bytes = knobs.key_tile * dims * layout.element_bytes
        loading_ns = _TMA_NS if knobs.loads == "tma" else _COPIES_NS
        block_ns = layout.consumers * consumer_ns + (
            _WIDENING_NS if variant.kv_dtype else loading_ns
        )
        reading_ns = block_bytes // MOST_SM_BYTES_PER_NS + 2 * _WIDENING_NS * bool(variant.kv_dtype)
        return LaunchPlan(
            threads=(1 + layout.consumers) * GROUP_THREADS,
            smem_bytes=layout.smem_bytes,
            rule=QueueRule(
                query_tile=knobs.query_tile,
                key_tile=knobs.key_tile,
                block_ns=block_ns,
                light_rows=GROUP_ROWS,
                light_ns=min(max(consumer_ns + 150, reading_ns), block_ns),
                block_bytes=block_bytes,
                piece_ns=_PIECE_NS,
                result_row_bytes=layout.result_row_bytes,
                l2_group_bytes=knobs.l2_group_mb << 20,
                blocks_per_sm=1,
            ),
            boxes=key_boxes(layout.key_box_rows),
        )

    def summary(self, knobs: Knobs) -> str:
        source = QUERY_SOURCE_WORDS[knobs.query_source]
        tiles = f"{knobs.query_tile}x{knobs.key_tile}"
        return f"serving {tiles} st{knobs.stages} {source} {knobs.loads}/{knobs.l2_group_mb}"
