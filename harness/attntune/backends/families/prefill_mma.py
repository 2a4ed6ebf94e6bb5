"""Forward attention on every GPU and head dim: the host's side of kernels/prefill_mma.cu."""

from dataclasses import dataclass
from typing import TypeVar

from attntune.backends.base import knob
from attntune.backends.families import masking
from attntune.backends.families.family import QUERY_SOURCE_WORDS, SHARED_FEATURES, Family
from attntune.backends.families.grids import TileRule, packing_pays, round_up, why_not_packed
from attntune.backends.families.operands import Operands
from attntune.backends.families.params import LaunchPlan, common_defines
from attntune.gpu.archs import ARCHS, MAX_REGISTERS_PER_THREAD, WARP_THREADS
from attntune.gpu.sources import KernelSpec
from attntune.gpu.tensor_map import ALIGNMENT_BYTES
from attntune.problem import ELEMENT_BYTES, MAX_HEAD_DIM, Variant

_SLAB_ROWS = 16
_MAX_BLOCKS_PER_SM = 4
# Registers beside the matrices: the fewest that ever suffice, and enough that ptxas has room.
_FEWEST_SPARE_REGISTERS, _AMPLE_SPARE_REGISTERS = 60, 68
_VARIABLE_LENGTH_REGISTERS = 16
_EIGHT_BIT_REGISTERS = 12  # for a slab's scales, and its first level of sums
_DROPOUT_REGISTERS, _MASK_REGISTERS = 12, 16
# Plain loads wait in registers, and Volta's shuffles need more again.
_STAGING_REGISTERS = 24
_REGISTERS_BEYOND_HOPPERS = {"sm_70": 80, "sm_75": _STAGING_REGISTERS} | dict.fromkeys(
    ("sm_80", "sm_86", "sm_87", "sm_89", "sm_100", "sm_103", "sm_110", "sm_120", "sm_121"), 8
)
# (query tile, key tile, stages, query source) with four warps, fastest on an H100 first. The
# standard ones are the first that fits with registers to spare, and the first shorter one.
_STANDARD_SHAPES = (
    (128, 64, 2, "registers"),
    (128, 64, 1, "smem"),
    (128, 48, 1, "smem"),
    (128, 32, 2, "smem"),
    (64, 64, 1, "smem"),
    (64, 32, 1, "smem"),
    (64, 16, 1, "smem"),
)


@dataclass(frozen=True, kw_only=True)
class Knobs:
    """The portable forward pass, which takes every 16-bit problem with head dims up to 256.

    `mma 128x64 w4 st2 Qreg L2/16` is short for the query tile x key tile, the warps, the stages,
    the query source and the L2 group. `eager` means that lazy rescale is off.

    Attributes:
        query_tile: The query rows of a thread block, a multiple of 16 for each warp.
        fp16_accumulate: Sums a block of keys in fp16. It needs `accumulate = "fp16"`, Turing or
            newer, and no lazy rescale.
    """

    query_tile: int = knob(64, 128, 192, 256)
    key_tile: int = knob(16, 32, 48, 64, 96, 128)
    warps: int = knob(4, 8)
    stages: int = knob(1, 2, 3)
    query_source: str = knob("smem", "registers")
    lazy_rescale: bool = knob(False, True)
    fp16_accumulate: bool = knob(False, True)
    l2_group_mb: int = knob(0, 16)
    pack_heads: bool = knob(False, True)


@dataclass(frozen=True)
class _Layout:
    knobs: Knobs
    variant: Variant

    @property
    def aligned(self) -> bool:
        dims = (self.variant.head_dim, self.variant.value_dim)
        return all(dim * ELEMENT_BYTES % ALIGNMENT_BYTES == 0 for dim in dims)

    @property
    def smem_bytes(self) -> int:
        knobs, operands = self.knobs, Operands(self.variant)
        row_bytes, out_bytes = (
            round_up(columns, 32) * ELEMENT_BYTES
            for columns in (operands.head_columns, operands.out_columns)
        )
        by_stage = knobs.key_tile * (row_bytes + operands.outlier_bytes)
        by_stage += operands.value_tile_bytes(knobs.key_tile, 32)
        return knobs.query_tile * max(row_bytes, out_bytes) + knobs.stages * by_stage

    @property
    def matrix_registers(self) -> int:
        """Scores, output and softmax state for each slab, and perhaps queries and fp16 sums."""
        knobs, operands = self.knobs, Operands(self.variant)
        dim, value_dim = round_up(operands.head_columns, 16), operands.accumulator_columns
        state = 6 + _EIGHT_BIT_REGISTERS * self.variant.eight_bit
        state += _DROPOUT_REGISTERS * self.variant.has("dropout")
        state += operands.outlier_bytes // 8
        state += _MASK_REGISTERS * self.variant.has("mask")
        state += knobs.key_tile * masking.bias_bytes(self.variant) // 8
        packed = dim * (knobs.query_source == "registers") + value_dim * knobs.fp16_accumulate
        slabs = knobs.query_tile // knobs.warps // _SLAB_ROWS
        return slabs * ((knobs.key_tile + value_dim) // 2 + packed // 4 + state)

    @property
    def wanted_registers(self) -> int:
        unaligned = 0 if self.aligned else _STAGING_REGISTERS
        by_arch = _REGISTERS_BEYOND_HOPPERS.get(self.variant.arch, 0)
        variable = _VARIABLE_LENGTH_REGISTERS * self.variant.variable_lengths
        return self.matrix_registers + _AMPLE_SPARE_REGISTERS + unaligned + by_arch + variable

    @property
    def blocks_per_sm(self) -> int:
        return ARCHS[self.variant.arch].resident_blocks(
            self.knobs.warps, self.wanted_registers, self.smem_bytes, _MAX_BLOCKS_PER_SM
        )


SomeKnobs = TypeVar("SomeKnobs", bound=Knobs)


class MmaFamily(Family[SomeKnobs]):
    """What follows from the kernel's source, whatever its operands."""

    archs = tuple(ARCHS)

    def why_illegal(self, knobs: SomeKnobs, variant: Variant) -> str | None:
        layout = _Layout(knobs, variant)
        if knobs.query_tile % (knobs.warps * _SLAB_ROWS):
            return f"needs a query_tile that gives each warp a multiple of {_SLAB_ROWS} rows"
        if knobs.pack_heads and (reason := why_not_packed(variant)):
            return reason
        if reason := masking.why_step_illegal("key_tile", knobs.key_tile, variant):
            return reason
        if knobs.fp16_accumulate:
            if variant.accumulate != "fp16" or variant.arch == "sm_70":
                return "fp16_accumulate needs accumulate = 'fp16', and Turing or newer"
            if knobs.lazy_rescale:
                return "fp16_accumulate would overflow with lazy_rescale"
        registers = layout.matrix_registers + _FEWEST_SPARE_REGISTERS
        return ARCHS[variant.arch].why_over_limits(layout.smem_bytes, registers)

    def standard_knobs(self, variant: Variant, causal: bool) -> list[SomeKnobs]:
        fp16_pays = variant.accumulate == "fp16" and ARCHS[variant.arch].slow_fp32_sums
        candidates = [
            self.knobs_type(
                query_tile=query_tile,
                key_tile=key_tile,
                warps=4,
                stages=stages,
                query_source=query_source,
                lazy_rescale=not fp16_sums,
                fp16_accumulate=fp16_sums,
                l2_group_mb=16 if causal else 0,
                pack_heads=packing_pays(variant),
            )
            for fp16_sums in dict.fromkeys((fp16_pays, False))
            for query_tile, key_tile, stages, query_source in _STANDARD_SHAPES
            if key_tile in self.knob_values["key_tile"]
        ]
        legal = [knobs for knobs in candidates if not self.why_illegal(knobs, variant)]
        roomy = [
            k for k in legal if _Layout(k, variant).wanted_registers <= MAX_REGISTERS_PER_THREAD + 1
        ] or legal[-1:]
        short = (k for k in roomy if k.query_tile < roomy[0].query_tile)
        return [roomy[0], next(short, roomy[0])]

    def spec(self, knobs: SomeKnobs, variant: Variant) -> KernelSpec:
        layout = _Layout(knobs, variant)
        defines = common_defines(
            variant,
            self.plan(knobs, variant),
            ALIGNED=layout.aligned,
            WARPS=knobs.warps,
            QUERY_TILE=knobs.query_tile,
            KEY_TILE=knobs.key_tile,
            STAGES=knobs.stages,
            QUERY_IN_REGISTERS=knobs.query_source == "registers",
            LAZY_RESCALE=knobs.lazy_rescale,
            FP16_ACCUMULATE=knobs.fp16_accumulate,
            PACK_HEADS=knobs.pack_heads,
            BLOCKS_PER_SM=layout.blocks_per_sm,
        )
        return KernelSpec(self.file, variant.arch, defines)

    def plan(self, knobs: SomeKnobs, variant: Variant) -> LaunchPlan:
        layout = _Layout(knobs, variant)
        tile_ns = knobs.query_tile * (variant.head_dim + variant.value_dim) // 64  # on an H100
        return LaunchPlan(
            threads=knobs.warps * WARP_THREADS,
            smem_bytes=layout.smem_bytes,
            rule=TileRule(
                warps=knobs.warps,
                slab_rows=knobs.query_tile // knobs.warps,
                key_tile=knobs.key_tile,
                block_ns=knobs.key_tile * tile_ns * (23 if knobs.query_tile == 64 else 20) // 420,
                tile_ns=tile_ns,
                pack_heads=knobs.pack_heads,
                l2_group_bytes=knobs.l2_group_mb << 20,
            ),
            alignment_bytes=ALIGNMENT_BYTES if layout.aligned else ELEMENT_BYTES,
        )

    def summary(self, knobs: SomeKnobs) -> str:
        words = (
            f"mma {knobs.query_tile}x{knobs.key_tile} w{knobs.warps} st{knobs.stages}",
            QUERY_SOURCE_WORDS[knobs.query_source],
            "" if knobs.lazy_rescale else "eager",
            "acc16" if knobs.fp16_accumulate else "",
            "packed" if knobs.pack_heads else "",
            f"L2/{knobs.l2_group_mb}",
        )
        return " ".join(filter(None, words))


class PrefillMma(MmaFamily[Knobs]):
    name = "prefill_mma"
    features = (*SHARED_FEATURES, "cached", "page_size", "dropout", *masking.FEATURES)
    knobs_type = Knobs

    def why_unsuited(self, variant: Variant) -> str | None:
        if (widest := max(variant.head_dim, variant.value_dim)) > MAX_HEAD_DIM:
            return f"takes head dims up to {MAX_HEAD_DIM}, not {widest}"
        if variant.kv_dtype:
            return "takes only 16-bit keys and values"
        if variant.dtype == "bf16" and not ARCHS[variant.arch].has_bf16:
            return f"takes only fp16 on {variant.arch}, which has no bf16 tensor cores"
        return None
