"""What every kernel family provides."""

import dataclasses
import functools
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from attntune.backends.backend import Backend, KnobValues
from attntune.backends.base import Config
from attntune.backends.families.params import LaunchPlan
from attntune.gpu.sources import KernelSpec
from attntune.problem import Problem, Variant

Knobs = TypeVar("Knobs")

# What every family has, from the headers in kernels/attention.
SHARED_FEATURES = (
    *("grouped", "head_dim_v", "ragged", "causal", "scale"),
    *("window", "softcap", "alibi", "sinks"),
)
QUERY_SOURCE_WORDS = {"smem": "Qsmem", "half": "Qhalf", "registers": "Qreg"}  # for summaries


@dataclass(frozen=True)
class Recipe:
    """How to compile and launch a family's config."""

    spec: KernelSpec
    plan: LaunchPlan


class Family(Backend, Generic[Knobs]):
    """A backend whose cubins depend only on a problem's variant, and so serve all its sizes."""

    archs: tuple[str, ...]
    knobs_type: type[Knobs]
    any_strides = True
    eight_bit = False  # as the variants that it is for
    serves_any_mix = False  # then its defaults compete with those of an earlier family

    @abstractmethod
    def why_unsuited(self, variant: Variant) -> str | None:
        """Why no config of this family computes the variant."""

    @abstractmethod
    def why_illegal(self, knobs: Knobs, variant: Variant) -> str | None:
        """Why these knobs cannot work, as far as can be told without compiling."""

    @abstractmethod
    def standard_knobs(self, variant: Variant, causal: bool) -> Sequence[Knobs]:
        """A few legal choices that need no tuning. The first is fair at any size."""

    @abstractmethod
    def spec(self, knobs: Knobs, variant: Variant) -> KernelSpec: ...

    @abstractmethod
    def plan(self, knobs: Knobs, variant: Variant) -> LaunchPlan: ...

    @abstractmethod
    def summary(self, knobs: Knobs) -> str:
        """The knobs in a few words, for tables."""

    def is_default_for(self, variant: Variant) -> bool:
        """False for a variant that it takes, but that another family always runs faster."""
        return True

    @property
    def file(self) -> str:
        return f"{self.name}.cu"

    @functools.cached_property
    def knob_values(self) -> KnobValues:
        return self._declared("values")

    @property
    def searched_values(self) -> KnobValues:
        return self._declared("searched")

    def _declared(self, key: str) -> KnobValues:
        knobs_type: Any = self.knobs_type
        return {field.name: field.metadata[key] for field in dataclasses.fields(knobs_type)}

    def standards(self, variant: Variant, causal: bool) -> tuple[Config, ...]:
        return _standards(self, variant, causal)

    def why_not_for(self, variant: Variant) -> str | None:
        if self.eight_bit != variant.eight_bit:
            return f"is {'' if self.eight_bit else 'not '}for e4m3 tensors and quantize"
        if variant.arch not in self.archs:
            return f"runs on {', '.join(self.archs)}, not on {variant.arch}"
        return self.why_unsuited(variant)

    def why_refused(self, problem: Problem, arch: str) -> str | None:
        return self.why_not_for(problem.variant(arch))

    def why_infeasible(self, knobs: Knobs, problem: Problem, arch: str) -> str | None:
        return self.why_illegal(knobs, _variant_of(problem, arch))

    def build(self, knobs: Knobs, problem: Problem, arch: str) -> Recipe:
        variant = _variant_of(problem, arch)
        return Recipe(self.spec(knobs, variant), self.plan(knobs, variant))

    def knobs_of(self, config: Config) -> Knobs:
        return self.knobs_type(**config.knobs)

    def specialization(self, problem: Problem, arch: str) -> Variant:
        return problem.variant(arch)

    def starts(self, problem: Problem, arch: str) -> Sequence[Config]:
        return self.standards(problem.variant(arch), problem.causal)


_variant_of = functools.lru_cache(maxsize=256)(Problem.variant)  # a space asks for each config


@functools.lru_cache(maxsize=1024)
def _standards(family: Family[Any], variant: Variant, causal: bool) -> tuple[Config, ...]:
    knobs = dict.fromkeys(family.standard_knobs(variant, causal))
    return tuple(Config(family.name, dict(vars(each))) for each in knobs)
