"""The backward pass from Ampere on: the host's side of kernels/backward_mma.cu."""

import itertools
from dataclasses import dataclass

from attntune.backends.base import knob
from attntune.backends.families import masking
from attntune.backends.families.backward import (
    SOURCES,
    UNUSED_KEY_STEP,
    BackwardFamily,
    PassLayout,
    Work,
)
from attntune.backends.families.grids import round_up
from attntune.backends.families.params import LaunchPlan
from attntune.backends.families.passes import stats_bytes
from attntune.gpu.archs import ARCHS, MAX_REGISTERS_PER_THREAD, WARP_THREADS
from attntune.gpu.sources import KernelSpec
from attntune.problem import ELEMENT_BYTES, Variant

_SLAB_ROWS = 16
_MAX_BLOCKS_PER_SM = 4
_SHARING_REGISTERS = 24  # a margin, before another block is let onto an SM
# Registers beside the matrices: the fewest that ever suffice, and enough that ptxas has room.
_FEWEST_SPARE_REGISTERS, _AMPLE_SPARE_REGISTERS = 48, 64
_VARIABLE_LENGTH_REGISTERS, _STAGING_REGISTERS, _MASK_REGISTERS = 8, 24, 8


@dataclass(frozen=True, kw_only=True)
class Knobs:
    """The portable backward pass, which divides the work as `backward_wgmma` does.

    Attributes:
        stages: The number of buffers for the steps.
        dq: How dQ is computed. Each tile adds its share to fp32 sums by atomics, or dQ has a `pass`
            of its own. A deterministic problem needs `pass`.
    """

    tile: int = knob(64, 128)
    query_step: int = knob(16, 32, 48, 64, 96, 128)
    key_step: int = knob(16, 32, 64, 128)
    warps: int = knob(4, 8)
    stages: int = knob(1, 2, 3)
    key_source: str = knob(*SOURCES)
    dq: str = knob("atomic", "pass")
    l2_group_mb: int = knob(0, 16)


@dataclass(frozen=True)
class _Layout(PassLayout[Knobs]):
    def _registers(self, work: Work, spare: int) -> int:
        slab = self.slab_registers(work) + work.step * masking.bias_bytes(self.variant) // 8
        return self.knobs.tile // self.knobs.warps // _SLAB_ROWS * slab + spare

    def _wanted_registers(self, work: Work) -> int:
        variant = self.variant
        spare = _AMPLE_SPARE_REGISTERS + 3 * self.feature_registers(work) // 2 + (not work.sums_dq)
        spare += _MASK_REGISTERS * (variant.has("mask") + variant.has("bias"))
        spare += _STAGING_REGISTERS * (not self.aligned)
        return self._registers(work, spare + _VARIABLE_LENGTH_REGISTERS * variant.variable_lengths)

    def has_room(self, work: Work) -> bool:
        return self._wanted_registers(work) <= MAX_REGISTERS_PER_THREAD + 1

    def fits_registers(self, work: Work) -> bool:
        return self._registers(work, _FEWEST_SPARE_REGISTERS) <= MAX_REGISTERS_PER_THREAD

    def smem_bytes(self, work: Work) -> int:
        knobs = self.knobs
        row_bytes = sum(round_up(dim, 32) for dim in self.dims) * ELEMENT_BYTES
        d_scores = work.sums_dq * knobs.tile * round_up(work.step, 32) * ELEMENT_BYTES
        queries = knobs.stages * knobs.query_step
        stats = round_up(queries * stats_bytes(self.variant.has("bias")), 1024)
        return (knobs.tile + knobs.stages * work.step) * row_bytes + d_scores + stats

    def blocks_per_sm(self, work: Work) -> int:
        registers = self._wanted_registers(work) + _SHARING_REGISTERS
        return ARCHS[self.variant.arch].resident_blocks(
            self.knobs.warps, registers, self.smem_bytes(work), _MAX_BLOCKS_PER_SM
        )


class BackwardMma(BackwardFamily[Knobs]):
    name = "backward_mma"
    archs = tuple(name for name, arch in ARCHS.items() if arch.has_bf16)
    knobs_type = Knobs

    def layout(self, knobs: Knobs, variant: Variant) -> _Layout:
        return _Layout(knobs, variant)

    def why_illegal(self, knobs: Knobs, variant: Variant) -> str | None:
        if knobs.tile % (knobs.warps * _SLAB_ROWS):
            return f"needs a tile that gives each warp a multiple of {_SLAB_ROWS} rows"
        return self.why_passes_illegal(knobs, variant, ARCHS[variant.arch].smem_per_block())

    def standard_knobs(self, variant: Variant, causal: bool) -> list[Knobs]:
        candidates = (
            Knobs(
                tile=tile,
                query_step=query_step,
                key_step=key_step if dq == "pass" else UNUSED_KEY_STEP,
                warps=tile // _SLAB_ROWS,
                stages=stages,
                key_source="smem",
                dq=dq,
                l2_group_mb=16 if causal or variant.has("mask") else 0,
            )
            for dq, tile, stages, query_step, key_step in itertools.product(
                ("atomic", "pass"), (128, 64), (2, 1), (64, 48, 32, 16), (64, 32, 16)
            )
        )
        return self.roomy(candidates, variant)[:1]

    def spec(self, knobs: Knobs, variant: Variant) -> KernelSpec:
        layout = _Layout(knobs, variant)
        defines = self.defines(
            knobs,
            variant,
            WARPS=knobs.warps,
            KEY_BLOCKS_PER_SM=layout.blocks_per_sm(layout.key_pass),
            VALUE_BLOCKS_PER_SM=layout.blocks_per_sm(layout.value_pass),
            QUERY_BLOCKS_PER_SM=layout.blocks_per_sm(layout.query_pass),
        )
        return KernelSpec(self.file, variant.arch, defines)

    def plan(self, knobs: Knobs, variant: Variant) -> LaunchPlan:
        return self.plan_passes(knobs, variant, knobs.warps * WARP_THREADS, persistent=False)

    def summary(self, knobs: Knobs) -> str:
        return " ".join(("mma", *self.pass_words(knobs), f"w{knobs.warps}"))
