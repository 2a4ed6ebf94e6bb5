"""8-bit attention on Hopper: the host's side of kernels/prefill_wgmma8.cu."""

from dataclasses import dataclass, replace

from attntune.backends.base import knob
from attntune.backends.families import prefill_wgmma
from attntune.backends.families.family import SHARED_FEATURES
from attntune.backends.families.grids import ceil_div
from attntune.backends.families.operands import Operands, why_not_eight_bit
from attntune.backends.families.params import LaunchPlan
from attntune.backends.families.preparation import Preparation
from attntune.problem import Variant

# (query tile, key tile, stages, query stages, query source). Of each list, the first that is legal
# is a standard config.
_STANDARD_SHAPES = (
    (
        (192, 128, 3, 2, "smem"),
        (192, 96, 3, 2, "smem"),
        (128, 128, 2, 2, "smem"),
        (128, 96, 2, 2, "smem"),
    ),
    ((64, 64, 2, 2, "registers"),),
)


@dataclass(frozen=True, kw_only=True)
class Knobs(prefill_wgmma.Knobs):
    """`prefill_wgmma` for e4m3 tensors and `quantize`.

    Attributes:
        flush_keys: The most keys that the tensor cores sum by themselves. Fewer give less error,
            and take longer.
        convert_weights: Whether the weights are rounded to e4m3 by the conversion instruction.
            Otherwise integer arithmetic does it, which suits small head dims.
        rough_eighths: How many of every eight exponentials are approximated by a parabola in fp16,
            which is good to 1%. It applies to rows of up to 16k keys. 3 adds about a fiftieth to
            the error.
    """

    key_tile: int = knob(64, 96, 128, 160, 192, 224, 256)
    ping_pong: bool = knob(False)  # the softmax is the limit here, and taking turns would idle it
    # See kernels/attention/output_flush.cuh.
    flush_keys: int = knob(256, 1024, 4096)
    # See kernels/attention/e4m3_weights.cuh.
    convert_weights: bool = knob(False, True)
    rough_eighths: int = knob(0, 1, 2, 3)


class PrefillWgmma8(prefill_wgmma.WgmmaFamily[Knobs]):
    name = "prefill_wgmma8"
    features = (*SHARED_FEATURES, "e4m3", "out_dtype", "quantize")
    knobs_type = Knobs
    eight_bit = True

    def why_unsuited(self, variant: Variant) -> str | None:
        return why_not_eight_bit(variant)

    def standard_knobs(self, variant: Variant, causal: bool) -> list[Knobs]:
        found: list[Knobs] = []
        for shapes in _STANDARD_SHAPES:
            found += self.first_legal(
                shapes,
                variant,
                causal or variant.variable_lengths,
                ping_pong=False,
                flush_keys=4096,
                convert_weights=variant.head_dim + variant.value_dim > 128,
                rough_eighths=0,
            )
        return found

    def eight_bit_defines(self, knobs: Knobs) -> dict[str, int]:
        return {
            "FLUSH_BLOCKS": ceil_div(knobs.flush_keys, knobs.key_tile),
            "CONVERT_WEIGHTS": knobs.convert_weights,
            "ROUGH_EIGHTHS": knobs.rough_eighths,
        }

    def plan(self, knobs: Knobs, variant: Variant) -> LaunchPlan:
        row_bytes = (
            4 * Operands(variant).accumulator_columns + 2 * 16
        )  # and a float4 for each lane of a row's pair
        preparation = Preparation.of(variant, knobs.key_tile, knobs.query_tile * row_bytes)
        return replace(super().plan(knobs, variant), preparation=preparation)

    def summary(self, knobs: Knobs) -> str:
        words = (
            f"{super().summary(knobs)} flush{knobs.flush_keys}",
            "cvt" if knobs.convert_weights else "",
            f"rough{knobs.rough_eighths}" if knobs.rough_eighths else "",
        )
        return " ".join(filter(None, words))
