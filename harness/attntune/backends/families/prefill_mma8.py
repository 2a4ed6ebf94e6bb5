"""8-bit attention from Turing on: the host's side of kernels/prefill_mma8.cu."""

from dataclasses import dataclass, replace

from attntune.backends.base import knob
from attntune.backends.families import prefill_mma
from attntune.backends.families.family import SHARED_FEATURES
from attntune.backends.families.operands import why_not_eight_bit
from attntune.backends.families.params import LaunchPlan
from attntune.backends.families.preparation import Preparation
from attntune.problem import Variant


@dataclass(frozen=True, kw_only=True)
class Knobs(prefill_mma.Knobs):
    """`prefill_mma` for e4m3 tensors and `quantize`. FP8 needs Ada or newer."""

    key_tile: int = knob(32, 64, 96, 128)
    lazy_rescale: bool = knob(True)  # the short way from raw scores to weights depends on it
    fp16_accumulate: bool = knob(False)


class PrefillMma8(prefill_mma.MmaFamily[Knobs]):
    name = "prefill_mma8"
    features = (*SHARED_FEATURES, "e4m3", "out_dtype", "quantize")
    knobs_type = Knobs
    eight_bit = True

    def why_unsuited(self, variant: Variant) -> str | None:
        return why_not_eight_bit(variant)

    def plan(self, knobs: Knobs, variant: Variant) -> LaunchPlan:
        preparation = Preparation.of(variant, knobs.key_tile)
        return replace(super().plan(knobs, variant), preparation=preparation)
