"""What the backward families have in common: their passes, and the registers that those take."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from attntune.backends.families import masking
from attntune.backends.families.family import SHARED_FEATURES, Family
from attntune.backends.families.grids import TileRule, round_up
from attntune.backends.families.params import BackwardParams, LaunchPlan, common_defines
from attntune.backends.families.passes import SMALL_THREADS, Pass, Passes, small_smem_bytes
from attntune.gpu.tensor_map import ALIGNMENT_BYTES
from attntune.problem import ELEMENT_BYTES, MAX_HEAD_DIM, Variant

SOURCES = ("smem", "half", "registers")  # by how many resident operands are held in registers
UNUSED_KEY_STEP = 64
_WIDEST_TOGETHER = 256  # head dim plus value dim; past it, dV may have a pass of its own
# For estimates, which rank a family's configs by their products and by how they fill the GPU.
_FLOPS_PER_NS = 4_500
_STEP_OVERHEAD = 16
_FUSED_PERCENT = 7  # how much longer a step takes with dQ fused
_SUM_PS = 440  # an SM's, to clear one of dQ's sums and convert it in kernels of their own
_D_BIAS_REGISTERS = 9


class PassKnobs(Protocol):
    @property
    def tile(self) -> int: ...
    @property
    def query_step(self) -> int: ...
    @property
    def key_step(self) -> int: ...
    @property
    def stages(self) -> int: ...
    @property
    def key_source(self) -> str: ...
    @property
    def dq(self) -> str: ...
    @property
    def l2_group_mb(self) -> int: ...


Knobs = TypeVar("Knobs", bound=PassKnobs)


@dataclass(frozen=True, kw_only=True)
class Work:
    """As struct Pass in kernels/backward/pass.cuh."""

    by_keys: bool = True
    gives_first: bool = True
    gives_dv: bool = False
    sums_dq: bool = False
    step: int
    held: int = 0


@dataclass(frozen=True)
class PassLayout(ABC, Generic[Knobs]):
    """The sizes that follow from the knobs and the variant."""

    knobs: Knobs
    variant: Variant

    @abstractmethod
    def fits_registers(self, work: Work) -> bool:
        """Whether it has any chance of compiling without spills."""

    @abstractmethod
    def has_room(self, work: Work) -> bool:
        """Whether it is all but sure to."""

    @abstractmethod
    def smem_bytes(self, work: Work) -> int: ...

    @property
    def dims(self) -> tuple[int, int]:
        return round_up(self.variant.head_dim, 16), round_up(self.variant.value_dim, 16)

    @property
    def aligned(self) -> bool:
        dims = (self.variant.head_dim, self.variant.value_dim)
        return all(dim * ELEMENT_BYTES % ALIGNMENT_BYTES == 0 for dim in dims)

    @property
    def sums_dq(self) -> bool:
        return self.knobs.dq != "pass"

    @property
    def fuses_dq(self) -> bool:
        """See kernels/backward/dq_shares.cuh."""
        return self.knobs.dq.startswith("fused")

    def slab_registers(self, work: Work) -> int:
        """For 16 rows: gradients, scores and dP in fp32, and the held operands packed."""
        dim, value_dim = self.dims
        sums = dim * work.gives_first + value_dim * work.gives_dv
        blocks = work.step * (4 if work.gives_first else 3)
        return (2 * sums + blocks + sum(self.dims[: work.held])) // 4

    def feature_registers(self, work: Work) -> int:
        """For a slab, roughly: ptxas works on all of a block's scores at once."""
        features = sum(map(self.variant.has, ("dropout", "alibi", "softcap")))
        # Under a softcap, the bias's gradient also takes a copy of the scores.
        d_bias = _D_BIAS_REGISTERS + work.step // 2 * self.variant.has("softcap")
        return features * max(work.step * 5 // 8 - 24, 8) + d_bias * self.variant.has("bias_grad")

    def _by_keys(self, *, gives_dv: bool) -> Work:
        held = SOURCES.index(self.knobs.key_source)
        return Work(gives_dv=gives_dv, sums_dq=self.sums_dq, step=self.knobs.query_step, held=held)

    @property
    def values_apart(self) -> bool:
        together = self._by_keys(gives_dv=True)
        return sum(self.dims) > _WIDEST_TOGETHER and not self.has_room(together)

    @property
    def key_pass(self) -> Work:
        return self._by_keys(gives_dv=not self.values_apart)

    @property
    def value_pass(self) -> Work:
        held = min(self.key_pass.held, 1)
        return Work(gives_first=False, gives_dv=True, step=self.knobs.query_step, held=held)

    @property
    def query_pass(self) -> Work:
        """It holds as much in registers as it can."""
        choices = [Work(by_keys=False, step=self.knobs.key_step, held=held) for held in (2, 1, 0)]
        return next(filter(self.has_room, choices), choices[-1])

    def passes(self, family: str) -> dict[str, Work]:
        """By entry point."""
        return (
            {family: self.key_pass}
            | ({"value_pass": self.value_pass} if self.values_apart else {})
            | ({} if self.sums_dq else {"query_pass": self.query_pass})
        )

    def all_have_room(self, family: str) -> bool:
        return all(map(self.has_room, self.passes(family).values()))


class BackwardFamily(Family[Knobs]):
    backward = True
    features = (*SHARED_FEATURES, "dropout", "deterministic", *masking.FEATURES, "bias_grad")

    @abstractmethod
    def layout(self, knobs: Knobs, variant: Variant) -> PassLayout[Knobs]: ...

    def why_unsuited(self, variant: Variant) -> str | None:
        if (widest := max(variant.head_dim, variant.value_dim)) > MAX_HEAD_DIM:
            return f"takes head dims up to {MAX_HEAD_DIM}, not {widest}"
        return None

    def why_passes_illegal(self, knobs: Knobs, variant: Variant, smem_limit: int) -> str | None:
        layout = self.layout(knobs, variant)
        if layout.sums_dq and not layout.fuses_dq and variant.has("deterministic"):
            return f"dq = '{knobs.dq}' adds in no fixed order, and the problem is deterministic"
        if layout.fuses_dq and variant.has("mask"):
            return f"dq = '{knobs.dq}' cannot tell which tiles a mask leaves out"
        if layout.sums_dq and knobs.key_step != UNUSED_KEY_STEP:
            return f"key_step counts only with dq = 'pass', and is else {UNUSED_KEY_STEP}"
        for work in layout.passes(self.name).values():
            knob = "query_step" if work.by_keys else "key_step"
            if reason := masking.why_step_illegal(knob, work.step, variant):
                return reason
            if not layout.fits_registers(work):
                return "needs more registers than a thread can have"
            if (size := layout.smem_bytes(work)) > smem_limit:
                return f"needs {size} bytes of shared memory, and a block can have {smem_limit}"
        return None

    def roomy(self, candidates: Iterable[Knobs], variant: Variant) -> list[Knobs]:
        """The legal ones that will not spill or, failing that, the last legal one."""
        legal = [knobs for knobs in candidates if not self.why_illegal(knobs, variant)]
        found = [knobs for knobs in legal if self.layout(knobs, variant).all_have_room(self.name)]
        return found or legal[-1:]

    def plan_passes(
        self, knobs: Knobs, variant: Variant, threads: int, persistent: bool
    ) -> LaunchPlan:
        layout = self.layout(knobs, variant)
        works, (dim, value_dim) = layout.passes(self.name), layout.dims
        summed_dims = sum(
            dim * (1 + work.gives_first + work.sums_dq)
            + value_dim * (work.gives_first + work.gives_dv)
            for work in works.values()
        )
        column_ps = 2000 * knobs.tile * summed_dims // _FLOPS_PER_NS * (1 if persistent else 2)
        column_ps += column_ps * _FUSED_PERCENT * layout.fuses_dq // 100
        cleared = knobs.tile * dim * (layout.sums_dq and not layout.fuses_dq)
        each = tuple(
            Pass(entry=entry, by_keys=w.by_keys, step=w.step, smem_bytes=layout.smem_bytes(w))
            for entry, w in works.items()
        )
        return LaunchPlan(
            threads=threads,
            smem_bytes=each[0].smem_bytes,
            rule=TileRule(
                warps=knobs.tile // 16,
                slab_rows=16,
                key_tile=knobs.query_step,
                block_ns=(knobs.query_step + _STEP_OVERHEAD) * column_ps // 1000,
                tile_ns=knobs.tile * column_ps // 2000 + cleared * _SUM_PS // 1000,
                pack_heads=False,
                l2_group_bytes=knobs.l2_group_mb << 20,
                resident_blocks_per_sm=1 if persistent else None,
                tile_order="dynamic" if persistent else "static",
            ),
            alignment_bytes=ALIGNMENT_BYTES if layout.aligned else ELEMENT_BYTES,
            passes=Passes(
                each=each,
                tile_rows=knobs.tile,
                sums_dq=layout.sums_dq,
                fuses_dq=layout.fuses_dq,
                persistent=persistent,
            ),
        )

    def defines(self, knobs: Knobs, variant: Variant, **own: int) -> tuple[tuple[str, str], ...]:
        layout = self.layout(knobs, variant)
        return common_defines(
            variant,
            self.plan(knobs, variant),
            BACKWARD_PARAMS_BYTES=ctypes.sizeof(BackwardParams),
            ALIGNED=layout.aligned,
            TILE_ROWS=knobs.tile,
            QUERY_STEP=knobs.query_step,
            VALUE_STEP=layout.value_pass.step,
            KEY_STEP=knobs.key_step,
            STAGES=knobs.stages,
            SUMS_DQ=layout.sums_dq,
            FUSES_DQ=layout.fuses_dq,
            ORDERS_DQ=variant.has("deterministic"),
            VALUES_APART=layout.values_apart,
            KEYS_HELD=layout.key_pass.held,
            VALUES_HELD=layout.value_pass.held,
            QUERIES_HELD=layout.query_pass.held,
            VALUE_SMEM_BYTES=layout.smem_bytes(layout.value_pass),
            QUERY_SMEM_BYTES=layout.smem_bytes(layout.query_pass),
            SMALL_THREADS=SMALL_THREADS,
            SMALL_SMEM_BYTES=small_smem_bytes(knobs.query_step, variant.head_dim),
            **own,
        )

    def pass_words(self, knobs: Knobs) -> list[str]:
        return [
            f"{knobs.tile}x{knobs.query_step}",
            f"st{knobs.stages}",
            {"smem": "KVsmem", "half": "Kreg", "registers": "KVreg"}[knobs.key_source],
            f"dq-pass{knobs.key_step}" if knobs.dq == "pass" else f"dq-{knobs.dq}",
            f"L2/{knobs.l2_group_mb}",
        ]
