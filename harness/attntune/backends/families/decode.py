"""A few queries over many keys, from Ampere on: the host's side of kernels/decode.cu."""

from dataclasses import dataclass, replace

from attntune.backends.base import knob
from attntune.backends.families.family import QUERY_SOURCE_WORDS, SHARED_FEATURES, Family
from attntune.backends.families.grids import SplitRule, ceil_div
from attntune.backends.families.operands import CACHE_TYPES, why_not_cache_dims
from attntune.backends.families.params import LaunchPlan, common_defines
from attntune.gpu.archs import ARCHS, WARP_THREADS
from attntune.gpu.sources import KernelSpec
from attntune.problem import Variant

_SLICE_KEYS, _OCTET_ROWS, _PIECE_BYTES = 16, 8, 16
# Registers beside the matrices: the fewest that ever suffice, and enough that ptxas has room.
_FEWEST_SPARE_REGISTERS, _AMPLE_SPARE_REGISTERS = 40, 56
_MOST_DEFAULT_REGISTERS = 188  # of matrices, so that no feature on any GPU makes a default spill
_MAX_WARPS_PER_SM, _BOOKKEEPING_BYTES = 16, 64


@dataclass(frozen=True, kw_only=True)
class Knobs:
    """Up to 16 queries a sequence, over keys that are split across the GPU.

    `decode 8x16 w4 c2 Qreg split8/2` is short for the query rows x key tile, the warps, the
    cluster, the query source, and the split warps / split rounds.

    Attributes:
        key_tile: The keys that a warp has in flight.
        cluster: The blocks that merge their results through shared memory. More than 1 needs Hopper
            or newer. The last cluster to finish merges the clusters' results.
        query_rows: The rows that a block takes, counting tokens times the heads of a group. Further
            rows read the keys again.
        keys_first: Loads a step's values only once its keys have arrived. That suits a warp with a
            single step.
        split_warps: How many warps each SM should get from splitting the keys.
        split_rounds: The fewest steps that a split gives each warp.
        dependent_launch: Lets the launch overlap the end of the previous kernel, from Hopper on.
            The timer launches back to back, which flatters this, so `true` is searched only if the
            study lists it.
    """

    warps: int = knob(2, 4, 8)
    key_tile: int = knob(16, 32, 64)
    cluster: int = knob(1, 2, 4, 8)
    query_rows: int = knob(8, 16, 32)
    query_source: str = knob("smem", "registers")
    keys_first: bool = knob(False, True)
    split_warps: int = knob(2, 4, 6, 8, 12, 16, 32)
    split_rounds: int = knob(1, 2, 4)
    dependent_launch: bool = knob(False, True, opt_in=True)


@dataclass(frozen=True)
class _Layout:
    knobs: Knobs
    variant: Variant

    @property
    def cache_bytes(self) -> int:
        return 1 if self.variant.kv_dtype else 2

    @property
    def key_columns(self) -> int:
        """That a lane holds of one key."""
        piece = _PIECE_BYTES // self.cache_bytes
        return ceil_div(self.variant.head_dim, 4 * piece) * piece

    @property
    def value_columns(self) -> int:
        narrow = self.variant.value_dim * self.cache_bytes <= 4 * _PIECE_BYTES
        piece = _PIECE_BYTES // (2 if narrow else 1) // self.cache_bytes
        return ceil_div(self.variant.value_dim, 8 * piece) * piece

    @property
    def row_bytes(self) -> int:
        """Of a partial result."""
        return 4 * self.variant.value_dim + 16

    @property
    def smem_bytes(self) -> int:
        knobs = self.knobs
        warp_bytes = knobs.query_rows * max(self.row_bytes, 8 * self.key_columns)
        inbox_rows = knobs.query_rows if knobs.cluster > 1 else 1
        return knobs.warps * warp_bytes + inbox_rows * self.row_bytes + _BOOKKEEPING_BYTES

    @property
    def matrix_registers(self) -> int:
        """K and V in flight; and each octet's output, scores, softmax and perhaps queries."""
        knobs = self.knobs
        slices = knobs.key_tile // _SLICE_KEYS
        in_flight = (2 * self.key_columns + 4 * self.value_columns) * self.cache_bytes // 4 + 2
        queries = self.key_columns // 2 * (knobs.query_source == "registers")
        octet = 2 * self.value_columns + 4 * slices + queries + 8
        return slices * in_flight + knobs.query_rows // _OCTET_ROWS * octet

    @property
    def wanted_registers(self) -> int:
        return self.matrix_registers + _AMPLE_SPARE_REGISTERS

    @property
    def blocks_per_sm(self) -> int:
        warps = self.knobs.warps
        return ARCHS[self.variant.arch].resident_blocks(
            warps, self.wanted_registers, self.smem_bytes, _MAX_WARPS_PER_SM // warps
        )


class Decode(Family[Knobs]):
    name = "decode"
    features = (*SHARED_FEATURES, "cached", "page_size", "kv_dtype")
    archs = tuple(name for name, arch in ARCHS.items() if arch.has_bf16)
    knobs_type = Knobs

    def why_unsuited(self, variant: Variant) -> str | None:
        if variant.op != "decode" and not variant.kv_dtype:
            return "is for up to 16 query tokens a sequence"
        return why_not_cache_dims(variant)

    def is_default_for(self, variant: Variant) -> bool:
        return variant.op == "decode"

    def why_illegal(self, knobs: Knobs, variant: Variant) -> str | None:
        layout, arch = _Layout(knobs, variant), ARCHS[variant.arch]
        if (knobs.cluster > 1 or knobs.dependent_launch) and not arch.has_clusters:
            return "needs Hopper or newer for clusters and dependent launches"
        if knobs.query_rows > variant.query_rows:
            return f"has no more than {variant.query_rows} query rows to take"
        return arch.why_over_limits(
            layout.smem_bytes, layout.matrix_registers + _FEWEST_SPARE_REGISTERS
        )

    def standard_knobs(self, variant: Variant, causal: bool) -> list[Knobs]:
        """As many rows as fit, about 8 KB in flight a warp, and larger teams for fewer tasks."""
        element_bytes = 1 if variant.kv_dtype else 2
        slice_bytes = _SLICE_KEYS * (variant.head_dim + variant.value_dim) * element_bytes
        candidates = [
            Knobs(
                warps=4,
                key_tile=key_tile,
                cluster=1,
                query_rows=rows,
                query_source=source,
                keys_first=False,
                split_warps=8,
                split_rounds=1,
                dependent_launch=False,
            )
            for rows in (32, 16, 8)
            for key_tile in ((32, 16) if slice_bytes <= 4096 else (16,))
            for source in ("registers", "smem")
        ]
        roomy = (
            knobs
            for knobs in candidates
            if not self.why_illegal(knobs, variant)
            and _Layout(knobs, variant).matrix_registers <= _MOST_DEFAULT_REGISTERS
        )
        knobs = next(roomy, candidates[-1])
        if not ARCHS[variant.arch].has_clusters:
            return [knobs, replace(knobs, warps=8)]
        # Large clusters are slow once they no longer all fit at once, so they split less.
        short = replace(knobs, cluster=8, split_warps=6)
        in_one_step = replace(short, key_tile=2 * knobs.key_tile)
        if knobs.query_rows == _OCTET_ROWS and not variant.kv_dtype:  # measured as the faster
            in_one_step = replace(in_one_step, query_source="smem", keys_first=True)
        plain = not variant.features
        others = (
            replace(knobs, cluster=2),
            replace(knobs, cluster=4, split_warps=6),
            in_one_step if plain and not self.why_illegal(in_one_step, variant) else short,
            replace(short, warps=8),
            replace(knobs, key_tile=_SLICE_KEYS, cluster=4, split_warps=6),
            replace(knobs, key_tile=_SLICE_KEYS, cluster=8, split_warps=4),
        )
        return [knobs, *(other for other in others if not self.why_illegal(other, variant))]

    def spec(self, knobs: Knobs, variant: Variant) -> KernelSpec:
        layout = _Layout(knobs, variant)
        defines = common_defines(
            replace(variant, variable_lengths=True),
            self.plan(knobs, variant),
            CACHE_TYPE=CACHE_TYPES[variant.kv_dtype],
            WARPS=knobs.warps,
            CLUSTER=knobs.cluster,
            KEY_TILE=knobs.key_tile,
            QUERY_ROWS=knobs.query_rows,
            QUERY_IN_REGISTERS=knobs.query_source == "registers",
            KEYS_FIRST=knobs.keys_first,
            DEPENDENT_LAUNCH=knobs.dependent_launch,
            BLOCKS_PER_SM=layout.blocks_per_sm,
        )
        return KernelSpec(self.file, variant.arch, defines)

    def plan(self, knobs: Knobs, variant: Variant) -> LaunchPlan:
        layout, team_warps = _Layout(knobs, variant), knobs.cluster * knobs.warps
        return LaunchPlan(
            threads=knobs.warps * WARP_THREADS,
            smem_bytes=layout.smem_bytes,
            rule=SplitRule(
                query_rows=knobs.query_rows,
                cluster=knobs.cluster,
                team_warps=team_warps,
                round_keys=team_warps * knobs.key_tile,
                warps_per_sm=knobs.split_warps,
                split_rounds=knobs.split_rounds,
                result_bytes=knobs.query_rows * layout.row_bytes,
                blocks_per_sm=layout.blocks_per_sm,
            ),
            dependent_launch=knobs.dependent_launch,
        )

    def summary(self, knobs: Knobs) -> str:
        words = (
            f"decode {knobs.query_rows}x{knobs.key_tile} w{knobs.warps} c{knobs.cluster}",
            QUERY_SOURCE_WORDS[knobs.query_source],
            "Kfirst" if knobs.keys_first else "",
            f"split{knobs.split_warps}/{knobs.split_rounds}",
            "pdl" if knobs.dependent_launch else "",
        )
        return " ".join(filter(None, words))
