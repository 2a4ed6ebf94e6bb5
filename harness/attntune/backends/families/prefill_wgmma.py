"""Forward attention on Hopper: the host's side of kernels/prefill_wgmma.cu."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from attntune.backends.base import KnobValue, knob, spell
from attntune.backends.families import masking
from attntune.backends.families.family import QUERY_SOURCE_WORDS, SHARED_FEATURES, Family
from attntune.backends.families.grids import (
    TILE_ORDERS,
    TileRule,
    ceil_div,
    packing_pays,
    round_up,
    why_not_packed,
)
from attntune.backends.families.hopper import (
    GROUP_ROWS,
    GROUP_THREADS,
    SMALLEST_BOX,
    WARP_ROWS,
    key_box_rows,
    query_register_dims,
    why_product_too_wide,
)
from attntune.backends.families.operands import Operands
from attntune.backends.families.params import Boxes, LaunchPlan, common_defines
from attntune.backends.families.wgmma_shapes import HEADER, wgmma_header
from attntune.gpu.archs import ARCHS
from attntune.gpu.sources import KernelSpec
from attntune.gpu.tensor_map import Box
from attntune.problem import ELEMENT_BYTES, MAX_HEAD_DIM, Variant, bytes_of
from attntune.workloads.values import SWITCHES

_BARRIER_BYTES = 1024  # barriers and tile slots, padded to the tiles' alignment
# (producer, consumer) registers by the number of consumers. They must add up to no more than the
# block was launched with, or setmaxnreg waits for ever.
_REGISTER_SPLIT = {1: (24, 232), 2: (24, 240), 3: (32, 160), 4: (32, 112)}
# For a producer that also searches a ragged batch or a mask, or reads a page table.
_VARIABLE_REGISTER_SPLIT = _REGISTER_SPLIT | {1: (40, 216), 2: (40, 232)}
_BOOKKEEPING_REGISTERS = 28  # the fewest that any config has needed beside its matrices
_SCALE_REGISTERS = 6
# Fitted to an H100. A consumer's picoseconds for a key: for each dim, and by the consumers' number.
_DIM_PS, _SOFTMAX_PS = 11.6, {1: 1600, 2: 2180, 3: 1680, 4: 1540}
# (query tile, key tile, stages, query stages, query source). Of each list, the first that is legal
# is a standard config. The others have no registers to spare for features.
_ALL_ROUND_SHAPES = (
    (192, 128, 2, 2, "smem"),
    (128, 128, 2, 1, "registers"),
    (128, 128, 2, 1, "smem"),
    (128, 96, 2, 1, "smem"),
    (128, 64, 2, 1, "smem"),
)
_SHORT_SHAPES = ((64, 64, 2, 2, "registers"),)
# Sparse masks often come in blocks of 128, of which a taller tile would visit two rows.
_MASK_SHAPES = (_ALL_ROUND_SHAPES[1:], _SHORT_SHAPES)
_BIAS_SHAPES = (((192, 128, 2, 1, "smem"), *_ALL_ROUND_SHAPES), _ALL_ROUND_SHAPES, _SHORT_SHAPES)
_DROPOUT_SHAPES = ((128, 96, 2, 1, "smem"), (128, 64, 2, 1, "half"))
_OTHER_SHAPES = (
    ((256, 64, 4, 2, "smem"), (192, 64, 3, 1, "half"), (128, 64, 2, 1, "half")),
    ((192, 96, 3, 2, "smem"), (192, 80, 2, 1, "smem")),
    _SHORT_SHAPES,
    ((64, 96, 3, 2, "registers"), (64, 80, 2, 1, "registers")),
)


@dataclass(frozen=True, kw_only=True)
class Knobs:
    """The forward pass on Hopper, for dense, ragged and paged prefill.

    `128x96 st3/1 Qreg pp dynamic/16` is short for the query tile x key tile, the stages / query
    stages, the query source, ping-pong, and the tile order / L2 group.

    Attributes:
        query_tile: The query rows of a thread block, 64 for each consumer warpgroup.
        query_stages: The number of buffers for Q.
        tile_order: Whether blocks take tiles at a fixed stride, or from an atomic counter.
    """

    query_tile: int = knob(64, 128, 192, 256)
    key_tile: int = knob(64, 80, 96, 112, 128, 144, 160, 176, 192)
    stages: int = knob(2, 3, 4)
    query_stages: int = knob(1, 2)
    query_source: str = knob("smem", "half", "registers")
    ping_pong: bool = knob(False, True)
    lazy_rescale: bool = knob(True)
    tile_order: str = knob(*TILE_ORDERS)
    l2_group_mb: int = knob(0, 8, 16, 32)
    pack_heads: bool = knob(False, True)


def _widest_panel(*columns: int) -> int:
    return 64 if all(round_up(count, 32) % 64 == 0 for count in columns) else 32


@dataclass(frozen=True)
class _Layout:
    """The sizes that follow from the knobs and the variant."""

    knobs: Knobs
    variant: Variant

    @cached_property
    def consumers(self) -> int:
        return self.knobs.query_tile // GROUP_ROWS

    @cached_property
    def threads(self) -> int:
        return (1 + self.consumers) * GROUP_THREADS

    @cached_property
    def operands(self) -> Operands:
        return Operands(self.variant)

    @cached_property
    def panel_columns(self) -> int:
        """K and V have one box, unless V is transposed."""
        operands = self.operands
        values = () if operands.transposes_values else (self.variant.value_dim,)
        return _widest_panel(operands.head_columns, *values)

    @cached_property
    def out_panel_columns(self) -> int:
        operands = self.operands
        return (
            _widest_panel(operands.out_columns)
            if operands.transposes_values
            else self.panel_columns
        )

    @cached_property
    def query_register_dims(self) -> int:
        return query_register_dims(self.knobs.query_source, self.operands.head_columns)

    @cached_property
    def matrix_registers(self) -> int:
        """Scores and output in fp32, weights and queries packed."""
        keys, operands = self.knobs.key_tile, self.operands
        packed = keys * bytes_of(operands.weights) // 2 + self.query_register_dims
        return (keys + operands.accumulator_columns) // 2 + packed // 4

    @cached_property
    def register_split(self) -> tuple[int, int]:
        searches = self.variant.variable_lengths or self.variant.has("mask", "bias")
        return (_VARIABLE_REGISTER_SPLIT if searches else _REGISTER_SPLIT)[self.consumers]

    @cached_property
    def query_box_rows(self) -> int:
        by_warp = self.knobs.pack_heads or self.variant.variable_lengths
        return WARP_ROWS if by_warp else GROUP_ROWS

    @cached_property
    def boxes(self) -> Boxes:
        return Boxes(
            Box(self.query_box_rows, self.panel_columns),
            Box(key_box_rows(self.variant, self.knobs.key_tile), self.panel_columns),
            Box(WARP_ROWS, self.out_panel_columns),
        )

    @cached_property
    def blocks_per_sm(self) -> int:
        """A lone consumer idles the tensor cores in its softmax, so two blocks share an SM."""
        return 2 if self.consumers == 1 else 1

    @cached_property
    def block_ns(self) -> int:
        dims, knobs = self.variant.head_dim + self.variant.value_dim, self.knobs
        dims = dims * bytes_of(self.operands.scores) // 2
        key_ps = self.consumers * (dims * _DIM_PS + _SOFTMAX_PS[self.consumers])
        fixed_ns = 78 if self.consumers == 1 else 52
        return round(knobs.key_tile * key_ps / (990 if knobs.pack_heads else 1000)) + fixed_ns

    @cached_property
    def smem_limit_bytes(self) -> int:
        return ARCHS["sm_90"].smem_per_block(self.blocks_per_sm)

    @cached_property
    def out_buffers(self) -> int:
        """As many of the output's panels as fit; each one missing makes a store wait."""
        panels = ceil_div(self.operands.out_columns, self.out_panel_columns)
        fitting = (
            count
            for count in range(1, panels + 1)
            if panels % count == 0 and self._smem_bytes(count) <= self.smem_limit_bytes
        )
        return max(fitting, default=1)

    @cached_property
    def smem_bytes(self) -> int:
        return self._smem_bytes(self.out_buffers)

    def _smem_bytes(self, out_buffers: int) -> int:
        knobs, panel = self.knobs, self.panel_columns
        row_bytes = round_up(self.operands.head_columns, panel) * ELEMENT_BYTES
        row_bytes += self.operands.outlier_bytes
        by_query = (
            knobs.query_stages * row_bytes + out_buffers * self.out_panel_columns * ELEMENT_BYTES
        )
        by_stage = knobs.key_tile * row_bytes + self.operands.value_tile_bytes(
            knobs.key_tile, panel
        )
        block = (self.variant, knobs.query_tile, knobs.key_tile)
        by_stage += masking.staged_bias_bytes(*block)
        masks = round_up(knobs.stages * masking.staged_mask_bytes(*block), 1024)
        return knobs.query_tile * by_query + knobs.stages * by_stage + masks + _BARRIER_BYTES


def _with_room(knobs: Knobs, variant: Variant) -> Knobs:
    """Two of the standard shapes are a register short, with packed heads and with pages."""
    shape = (knobs.query_tile, knobs.key_tile)
    if shape == (192, 64) and knobs.pack_heads and not variant.variable_lengths:
        return replace(knobs, query_source="smem")
    if shape == (192, 96) and variant.page_size and max(variant.head_dim, variant.value_dim) <= 64:
        return replace(knobs, key_tile=128, stages=2)
    return knobs


SomeKnobs = TypeVar("SomeKnobs", bound=Knobs)


class WgmmaFamily(Family[SomeKnobs]):
    """What follows from the kernel's source, whatever its operands."""

    archs = ("sm_90",)

    def parse_knob(self, name: str, value: object) -> KnobValue:
        """Stored studies and tables may set a switch that has since lost one of its two values."""
        left, wanted = self.knob_values.get(name), SWITCHES.get(spell(value).strip().lower())
        if wanted is not None and left == (not wanted,):
            logging.getLogger("attntune").warning(
                "%s no longer has %s = %s, which was never the fastest. It is read as %s.",
                *(self.name, name, spell(wanted), spell(not wanted)),
            )
            return not wanted
        return super().parse_knob(name, value)

    def why_illegal(self, knobs: SomeKnobs, variant: Variant) -> str | None:
        layout = _Layout(knobs, variant)
        if knobs.pack_heads and (reason := why_not_packed(variant)):
            return reason
        if reason := masking.why_step_illegal("key_tile", knobs.key_tile, variant):
            return reason
        if knobs.ping_pong and layout.consumers == 1:
            return "ping_pong needs a query_tile of at least 128"
        if layout.smem_bytes > layout.smem_limit_bytes:
            return (
                f"needs {layout.smem_bytes} bytes of shared memory, and a block can have "
                f"{layout.smem_limit_bytes}"
            )
        scales = _SCALE_REGISTERS if variant.quantize else 0
        needed = layout.matrix_registers + _BOOKKEEPING_REGISTERS + scales
        if needed > (available := layout.register_split[1]):
            return f"needs at least {needed} registers, and a thread can have {available}"
        widest = max(knobs.key_tile, layout.operands.accumulator_columns)
        return why_product_too_wide(widest, layout.threads * layout.blocks_per_sm)

    def spec(self, knobs: SomeKnobs, variant: Variant) -> KernelSpec:
        layout = _Layout(knobs, variant)
        producer_registers, consumer_registers = layout.register_split
        defines = common_defines(
            variant,
            self.plan(knobs, variant),
            CONSUMERS=layout.consumers,
            KEY_TILE=knobs.key_tile,
            STAGES=knobs.stages,
            QUERY_STAGES=knobs.query_stages,
            QUERY_REGISTER_DIMS=layout.query_register_dims,
            PING_PONG=knobs.ping_pong,
            LAZY_RESCALE=knobs.lazy_rescale,
            PACK_HEADS=knobs.pack_heads,
            QUERY_BOX_ROWS=layout.query_box_rows,
            KEY_BOX_ROWS=layout.boxes.kv.rows,
            PANEL_COLUMNS=layout.panel_columns,
            OUT_PANEL_COLUMNS=layout.out_panel_columns,
            OUT_BUFFERS=layout.out_buffers,
            BLOCKS_PER_SM=layout.blocks_per_sm,
            PRODUCER_REGISTERS=producer_registers,
            CONSUMER_REGISTERS=consumer_registers,
            **self.eight_bit_defines(knobs),
        )
        operands = layout.operands
        shapes = wgmma_header(
            ((operands.scores, knobs.key_tile), (operands.weights, operands.accumulator_columns)),
            started_in_fp16=[(operands.scores, knobs.key_tile)] if variant.quantize else [],
        )
        return KernelSpec(self.file, "sm_90a", defines, ((HEADER, shapes),))

    def eight_bit_defines(self, knobs: SomeKnobs) -> dict[str, int]:
        """They make no difference to the 16-bit kernel."""
        return {"FLUSH_BLOCKS": 1, "CONVERT_WEIGHTS": 0, "ROUGH_EIGHTHS": 0}

    def plan(self, knobs: SomeKnobs, variant: Variant) -> LaunchPlan:
        layout = _Layout(knobs, variant)
        return LaunchPlan(
            threads=layout.threads,
            smem_bytes=layout.smem_bytes,
            rule=TileRule(
                warps=knobs.query_tile // WARP_ROWS,
                slab_rows=WARP_ROWS,
                key_tile=knobs.key_tile,
                block_ns=layout.block_ns,
                tile_ns=layout.consumers * (variant.head_dim + variant.value_dim) // 2,
                pack_heads=knobs.pack_heads,
                l2_group_bytes=knobs.l2_group_mb << 20,
                resident_blocks_per_sm=layout.blocks_per_sm,
                tile_order=knobs.tile_order,
            ),
            boxes=layout.boxes,
        )

    def first_legal(
        self,
        shapes: Iterable[tuple[int, int, int, int, str]],
        variant: Variant,
        uneven: bool,
        ping_pong: bool,
        **own: Any,
    ) -> list[SomeKnobs]:
        """The standard knobs of the first shape that is legal, if any. Tiles that are `uneven` in
        length are grouped for the L2, and `ping_pong` counts only with several consumers."""
        candidates = (
            self.knobs_type(
                query_tile=query_tile,
                key_tile=key_tile,
                stages=stages,
                query_stages=query_stages,
                query_source=query_source,
                ping_pong=ping_pong and query_tile > GROUP_ROWS,
                lazy_rescale=True,
                tile_order="dynamic",
                l2_group_mb=16 if uneven else 0,
                pack_heads=packing_pays(variant),
                **own,
            )
            for query_tile, key_tile, stages, query_stages, query_source in shapes
        )
        return [knobs for knobs in candidates if not self.why_illegal(knobs, variant)][:1]

    def summary(self, knobs: SomeKnobs) -> str:
        words = (
            f"{knobs.query_tile}x{knobs.key_tile}",
            f"st{knobs.stages}/{knobs.query_stages}",
            QUERY_SOURCE_WORDS[knobs.query_source],
            "pp" if knobs.ping_pong else "",
            "" if knobs.lazy_rescale else "eager",
            "packed" if knobs.pack_heads else "",
            f"{knobs.tile_order}/{knobs.l2_group_mb}",
        )
        return " ".join(filter(None, words))


class PrefillWgmma(WgmmaFamily[Knobs]):
    name = "prefill_wgmma"
    features = (*SHARED_FEATURES, "cached", "page_size", "dropout", *masking.FEATURES)
    knobs_type = Knobs

    def why_unsuited(self, variant: Variant) -> str | None:
        for dim in (variant.head_dim, variant.value_dim):
            if dim % 8 or dim > MAX_HEAD_DIM:
                return f"takes head dims in steps of 8 up to {MAX_HEAD_DIM}, not {dim}"
        if variant.kv_dtype:
            return "takes only 16-bit keys and values"
        if variant.page_size and variant.page_size < SMALLEST_BOX:
            return f"takes pages of {SMALLEST_BOX} keys or more"
        if variant.has("bias") and not self.standards(variant, False):
            return "has no room in shared memory for a bias at these head dims"
        return None

    def standard_knobs(self, variant: Variant, causal: bool) -> list[Knobs]:
        plain = not variant.has("softcap", "alibi", "sinks")
        lists = (_ALL_ROUND_SHAPES, *(_OTHER_SHAPES if plain else ()))
        if variant.has("mask", "bias"):
            own = _MASK_SHAPES if variant.has("mask") else _BIAS_SHAPES
            lists = own if plain and not variant.has("window") else (_ALL_ROUND_SHAPES[2:],)
        uneven = variant.variable_lengths or variant.has("mask")
        found: list[Knobs] = []
        for shapes in (_DROPOUT_SHAPES,) if variant.has("dropout") else lists:
            found += self.first_legal(shapes, variant, causal or uneven, ping_pong=True)
        if not why_not_packed(variant):
            # Lookup's short list starts from the first, and a packed tile suits more sizes.
            found = [*(replace(knobs, pack_heads=True) for knobs in found), *found]
        elif causal and not (uneven or variant.grouped):  # for short heads, at no further compile
            found += [replace(knobs, l2_group_mb=8) for knobs in found]
        return [_with_room(knobs, variant) for knobs in found]
