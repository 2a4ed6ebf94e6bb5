"""Any serving step, from Ampere on: the host's side of kernels/serving_mma.cu."""

from dataclasses import dataclass

from attntune.backends.base import knob
from attntune.backends.families.family import QUERY_SOURCE_WORDS
from attntune.backends.families.grids import QueueRule, round_up
from attntune.backends.families.params import LaunchPlan
from attntune.backends.families.serving import CacheLayout, ServingFamily, is_wide
from attntune.gpu.archs import ARCHS, WARP_THREADS
from attntune.gpu.sources import KernelSpec
from attntune.problem import MAX_HEAD_DIM, Variant, why_not_wide_dims

_WARP_ROWS, _MAX_WARPS_PER_SM = 16, 12
_HEADER_BYTES = 1024  # the piece and the plans, padded to the tiles' alignment
# Registers beside the matrices: the fewest that ever suffice, and enough that ptxas has room.
_FEWEST_SPARE_REGISTERS, _AMPLE_SPARE_REGISTERS = 56, 96
_MERGING_REGISTERS = 160
_DIM_FS = 680  # fitted to an H100: what a pair of a row and a key takes of an SM, for each dim


@dataclass(frozen=True, kw_only=True)
class Knobs:
    """The portable counterpart of `serving_wgmma`, and of `wide_wgmma`.

    Attributes:
        query_tile: The rows of a thread block, counted through a group's heads and then the tokens.
            Head dims over 256 take 32 or 64, and the others 64 or 128.
        key_tile: The keys of each step of the main loop. 16 is only for head dims over 256.
        query_source: Whether Q is read from shared memory at each step, or kept in registers. Head
            dims over 256 need `smem`.
    """

    query_tile: int = knob(32, 64, 128)
    key_tile: int = knob(16, 32, 64, 96, 128)
    query_source: str = knob("smem", "registers")
    l2_group_mb: int = knob(2, 8, 16)


@dataclass(frozen=True)
class _Layout(CacheLayout):
    knobs: Knobs

    @property
    def column_parts(self) -> int:
        return 2 if self.variant.value_dim > MAX_HEAD_DIM else 1

    @property
    def warps(self) -> int:
        return self.knobs.query_tile // _WARP_ROWS * self.column_parts

    @property
    def smem_bytes(self) -> int:
        by_key = self.key_row_bytes + self.value_row_bytes + 2 * self.staged_row_bytes
        by_row = self.key_row_bytes
        return _HEADER_BYTES + self.knobs.query_tile * by_row + self.knobs.key_tile * by_key

    @property
    def matrix_registers(self) -> int:
        """Scores and output in fp32, and perhaps the queries packed."""
        queries = round_up(self.variant.head_dim, 16) * (self.knobs.query_source == "registers")
        columns = round_up(self.variant.value_dim // self.column_parts, 16)
        return (self.knobs.key_tile + columns) // 2 + queries // 4

    @property
    def blocks_per_sm(self) -> int:
        registers = max(self.matrix_registers + _AMPLE_SPARE_REGISTERS, _MERGING_REGISTERS)
        return ARCHS[self.variant.arch].resident_blocks(
            self.warps, registers, self.smem_bytes, _MAX_WARPS_PER_SM // self.warps
        )


class ServingMma(ServingFamily[Knobs]):
    name = "serving_mma"
    archs = tuple(name for name, arch in ARCHS.items() if arch.has_bf16)
    knobs_type = Knobs
    features = (*ServingFamily.features, "latent")  # whose V it loads again, from the L2

    def why_unsuited(self, variant: Variant) -> str | None:
        if not is_wide(variant):
            return super().why_unsuited(variant)
        reason = why_not_wide_dims(variant.head_dim, variant.value_dim)
        return reason and f"takes {reason}"

    def why_illegal(self, knobs: Knobs, variant: Variant) -> str | None:
        layout = _Layout(variant, knobs)
        if not is_wide(variant) and (knobs.query_tile < 64 or knobs.key_tile < 32):
            return f"tiles this small are for head dims over {MAX_HEAD_DIM}"
        if is_wide(variant) and (knobs.query_tile > 64 or knobs.query_source != "smem"):
            return f"head dims over {MAX_HEAD_DIM} need query_source = smem, and up to 64 rows"
        registers = layout.matrix_registers + _FEWEST_SPARE_REGISTERS
        return ARCHS[variant.arch].why_over_limits(layout.smem_bytes, registers)

    def standard_knobs(self, variant: Variant, causal: bool) -> list[Knobs]:
        if is_wide(variant):
            wide = (
                Knobs(query_tile=rows, key_tile=keys, query_source="smem", l2_group_mb=8)
                for rows, keys in ((64, 32), (32, 32), (32, 16))
            )
            return [knobs for knobs in wide if not self.why_illegal(knobs, variant)][:1]
        candidates = [
            Knobs(query_tile=64, key_tile=key_tile, query_source=source, l2_group_mb=8)
            for key_tile, source in ((64, "registers"), (64, "smem"), (32, "smem"))
        ]
        roomy = (
            knobs
            for knobs in candidates
            if not self.why_illegal(knobs, variant)
            and _Layout(variant, knobs).matrix_registers + _AMPLE_SPARE_REGISTERS <= 240
        )
        return [next(roomy, candidates[-1])]

    def spec(self, knobs: Knobs, variant: Variant) -> KernelSpec:
        defines = self.defines(
            variant,
            self.plan(knobs, variant),
            _Layout(variant, knobs).column_parts,
            QUERY_IN_REGISTERS=knobs.query_source == "registers",
            BLOCKS_PER_SM=_Layout(variant, knobs).blocks_per_sm,
        )
        return KernelSpec(self.file, variant.arch, defines)

    def plan(self, knobs: Knobs, variant: Variant) -> LaunchPlan:
        layout, dims = _Layout(variant, knobs), variant.head_dim + variant.value_dim
        pairs = layout.blocks_per_sm * knobs.query_tile * knobs.key_tile
        repeated = (layout.column_parts - 1) * variant.head_dim
        block_ns = pairs * (dims + repeated + 64) * _DIM_FS // 1_000_000
        return LaunchPlan(
            threads=layout.warps * WARP_THREADS,
            smem_bytes=layout.smem_bytes,
            rule=QueueRule(
                query_tile=knobs.query_tile,
                key_tile=knobs.key_tile,
                block_ns=block_ns,
                light_rows=_WARP_ROWS,
                light_ns=block_ns,
                block_bytes=knobs.key_tile * layout.read_bytes,
                piece_ns=3000,
                result_row_bytes=layout.result_row_bytes,
                l2_group_bytes=knobs.l2_group_mb << 20,
                blocks_per_sm=layout.blocks_per_sm,
            ),
        )

    def summary(self, knobs: Knobs) -> str:
        source = QUERY_SOURCE_WORDS[knobs.query_source]
        return f"serving mma {knobs.query_tile}x{knobs.key_tile} {source} /{knobs.l2_group_mb}"
