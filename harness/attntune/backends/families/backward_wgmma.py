"""The backward pass on Hopper: the host's side of kernels/backward_wgmma.cu."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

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
from attntune.backends.families.hopper import (
    GROUP_ROWS,
    GROUP_THREADS,
    PANEL_COLUMNS,
    WARP_ROWS,
    why_product_too_wide,
)
from attntune.backends.families.params import LaunchPlan
from attntune.backends.families.passes import stats_bytes
from attntune.backends.families.wgmma_shapes import HEADER, wgmma_header
from attntune.gpu.archs import ARCHS
from attntune.gpu.sources import KernelSpec
from attntune.problem import ELEMENT_BYTES, Variant

_PANEL_BYTES = WARP_ROWS * PANEL_COLUMNS * ELEMENT_BYTES
_CONTROL_BYTES, _SCORE_STAGES = 512, 2
_SMEM_LIMIT_BYTES = ARCHS["sm_90"].smem_per_block()
# (producer, consumer) registers by the tile. They must add up to no more than the block was
# launched with, or setmaxnreg waits for ever.
_REGISTER_SPLIT = {128: (24, 240), 192: (32, 160)}
_MASK_REGISTER_SPLIT = _REGISTER_SPLIT | {128: (40, 232)}  # for a mask's or a bias's producers
# Registers beside the matrices: the fewest that ever suffice, and enough that ptxas has room.
_FEWEST_SPARE_REGISTERS, _AMPLE_SPARE_REGISTERS = 28, 32


@dataclass(frozen=True, kw_only=True)
class Knobs:
    """The backward pass on Hopper.

    A thread block holds a tile of keys, steps through the queries, and computes dK and dV.
    `128x64 st2 KVsmem dq-bulk L2/16 pp` is short for the tile x query step, the stages, the key
    source, `dq` with any key step, the L2 group and ping-pong.

    Attributes:
        stages: The number of buffers for the steps.
        dq: How dQ is computed. Each tile adds its share to fp32 sums by TMA (`bulk`) or by atomics,
            or dQ has a `pass` of its own. The fused values also start and finish the sums in the
            same kernel, and take no mask. A deterministic problem needs a fused value or `pass`.
    """

    tile: int = knob(128, 192)
    query_step: int = knob(32, 48, 64, 80, 96, 128)
    key_step: int = knob(32, 64, 96, 128)
    stages: int = knob(2, 3, 4)
    key_source: str = knob(*SOURCES)
    dq: str = knob("bulk", "atomic", "fused-bulk", "fused-atomic", "pass")
    ping_pong: bool = knob(False, True)
    l2_group_mb: int = knob(0, 16, 32)


@dataclass(frozen=True)
class _Layout(PassLayout[Knobs]):
    @property
    def threads(self) -> int:
        return (1 + self.knobs.tile // GROUP_ROWS) * GROUP_THREADS

    @property
    def register_split(self) -> tuple[int, int]:
        splits = _MASK_REGISTER_SPLIT if self.variant.has("mask", "bias") else _REGISTER_SPLIT
        return splits[self.knobs.tile]

    def fits_registers(self, work: Work) -> bool:
        return self.slab_registers(work) + _FEWEST_SPARE_REGISTERS <= self.register_split[1]

    def has_room(self, work: Work) -> bool:
        spare = _AMPLE_SPARE_REGISTERS + self.feature_registers(work) + (not work.sums_dq)
        return self.slab_registers(work) + spare <= self.register_split[1]

    @property
    def value_pass(self) -> Work:
        """It keeps no V in shared memory, which may leave room for steps that are twice as wide."""
        narrow = super().value_pass
        if not self.values_apart or self.variant.has("mask", "bias") or narrow.step > 64:
            return narrow
        wide = replace(narrow, step=2 * narrow.step)
        fits = self._smem_bytes(wide, self._share_bytes or _PANEL_BYTES) <= _SMEM_LIMIT_BYTES
        return wide if fits and self.has_room(wide) else narrow

    @property
    def _share_bytes(self) -> int:
        """Of a warp's piece of a share of dQ, if that passes through shared memory."""
        staged = self.knobs.dq == "bulk" or self.fuses_dq
        return staged * self.knobs.query_step * WARP_ROWS * 4

    @property
    def staging_bytes(self) -> int:
        """A warp's. It takes a share of dQ whole, and a gradient a panel or two at a time."""
        if self._share_bytes:
            return self._share_bytes
        sizes = (self._smem_bytes(work, 2 * _PANEL_BYTES) for work in self.passes("").values())
        return _PANEL_BYTES * (2 if max(sizes) <= _SMEM_LIMIT_BYTES else 1)

    def smem_bytes(self, work: Work) -> int:
        return self._smem_bytes(work, self.staging_bytes)

    def _smem_bytes(self, work: Work, staging_bytes: int) -> int:
        knobs = self.knobs
        first, second = (round_up(dim, PANEL_COLUMNS) * ELEMENT_BYTES for dim in self.dims)
        d_scores = work.sums_dq * _SCORE_STAGES * work.step * knobs.tile * ELEMENT_BYTES
        queries = work.step if work.by_keys else knobs.query_step
        stats = queries * stats_bytes(self.variant.has("bias"))
        small = _CONTROL_BYTES + knobs.stages * stats
        small += knobs.stages * masking.staged_mask_bytes(self.variant, knobs.tile, work.step)
        block = (work.step, knobs.tile) if work.by_keys else (knobs.tile, work.step)
        return (
            knobs.tile * (first + second * work.gives_first)
            + knobs.stages * work.step * (first + second)
            + knobs.stages * masking.staged_bias_bytes(self.variant, *block)
            + knobs.tile // WARP_ROWS * staging_bytes
            + d_scores
            + round_up(small, 1024)
        )


class BackwardWgmma(BackwardFamily[Knobs]):
    name = "backward_wgmma"
    archs = ("sm_90",)
    knobs_type = Knobs

    def layout(self, knobs: Knobs, variant: Variant) -> _Layout:
        return _Layout(knobs, variant)

    def why_unsuited(self, variant: Variant) -> str | None:
        for dim in (variant.head_dim, variant.value_dim):
            if dim % 8:
                return f"takes head dims in steps of 8, not {dim}"
        if reason := super().why_unsuited(variant):
            return reason
        if variant.has("mask", "bias") and not self.standards(variant, False):
            return "has no room in shared memory for a mask or a bias at these head dims"
        return None

    def why_illegal(self, knobs: Knobs, variant: Variant) -> str | None:
        layout = _Layout(knobs, variant)
        if reason := why_product_too_wide(max(layout.dims), layout.threads):
            return reason
        return self.why_passes_illegal(knobs, variant, _SMEM_LIMIT_BYTES)

    def standard_knobs(self, variant: Variant, causal: bool) -> list[Knobs]:
        """Fusing dQ pays where the keys are few, and where the bits must repeat.

        It costs where tiles have to wait for one another, as short ones of one sequence do.
        """
        uneven = causal or variant.variable_lengths
        # Past 128, a consumer has several shares of a block, and they would queue for its buffer.
        adds = ("bulk", "atomic") if variant.head_dim <= 2 * PANEL_COLUMNS else ("atomic", "bulk")
        plain = self._widest(variant, (*adds, "pass"), 16 if uneven or variant.has("mask") else 0)
        fused = self._widest(variant, (f"fused-{adds[0]}",), 16 if causal else 32)
        if not fused or not _Layout(fused[0], variant).all_have_room(self.name):
            return plain
        if variant.has("deterministic"):
            return plain if variant.variable_lengths else fused
        return plain if uneven else plain + fused

    def _widest(self, variant: Variant, methods: Sequence[str], l2_group_mb: int) -> list[Knobs]:
        """The widest steps that fit, as shared memory cannot keep narrow products fed."""
        candidates = (
            Knobs(
                tile=128,
                query_step=query_step,
                key_step=key_step if dq == "pass" else UNUSED_KEY_STEP,
                stages=stages,
                key_source="smem",
                dq=dq,
                ping_pong=True,
                l2_group_mb=l2_group_mb,
            )
            for query_step, dq, key_step, stages in itertools.product(
                (128, 96, 80, 64, 48, 32), methods, (96, 64, 32), (3, 2)
            )
        )
        roomy = self.roomy(candidates, variant)
        return sorted(roomy, key=lambda knobs: len(_Layout(knobs, variant).passes(self.name)))[:1]

    def spec(self, knobs: Knobs, variant: Variant) -> KernelSpec:
        layout = _Layout(knobs, variant)
        producer_registers, consumer_registers = layout.register_split
        defines = self.defines(
            knobs,
            variant,
            PING_PONG=knobs.ping_pong,
            BULK_ADDS=knobs.dq.endswith("bulk"),
            STAGING_BYTES=layout.staging_bytes,
            PRODUCER_REGISTERS=producer_registers,
            CONSUMER_REGISTERS=consumer_registers,
        )
        widths = (*layout.dims, *(work.step for work in layout.passes(self.name).values()))
        shapes = wgmma_header((variant.dtype, width) for width in widths)
        return KernelSpec(self.file, "sm_90a", defines, ((HEADER, shapes),))

    def plan(self, knobs: Knobs, variant: Variant) -> LaunchPlan:
        return self.plan_passes(knobs, variant, _Layout(knobs, variant).threads, persistent=True)

    def summary(self, knobs: Knobs) -> str:
        return " ".join((*self.pass_words(knobs), *["pp"] * knobs.ping_pong))
