"""Reading a study. schema.py lists its keys."""

import fnmatch
import itertools
import logging
import math
import os
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from attntune import paths
from attntune.errors import InputError, suggestion
from attntune.files import read_text
from attntune.gpu.archs import ARCHS
from attntune.gpu.device import GpuKind
from attntune.problem import Problem
from attntune.workloads import masks, values
from attntune.workloads.document import Node, parse_document
from attntune.workloads.keys import AXES, LIST_VALUED, problem_of, tag
from attntune.workloads.schema import REQUIRED, STUDY_KEYS, WORKLOAD_KEYS
from attntune.workloads.steps import rough_cost

SCHEMA_VERSION = 1
MAX_PROBLEMS = 10_000
MAX_STUDY_MIB = 64
DEFAULT_BUDGET_S = 600.0

_REQUIRED = [name for name, key in WORKLOAD_KEYS.items() if key.default == REQUIRED]


@dataclass(frozen=True, eq=False)
class Restriction:
    """The keys of a study or a workload that are left for the backends layer to read."""

    families: Node | None
    space: Node | None
    backends: Node | None = None  # only a study has them


@dataclass(frozen=True)
class Case:
    """A problem of a study. Later restrictions override earlier ones, knob by knob."""

    name: str
    weight: float
    problem: Problem
    restrictions: tuple[Restriction, ...] = ()
    max_error: float | None = None  # the relative error that its winner may have
    cost: float = 1.0  # of a call, beside the study's others, if the search goes by time

    @property
    def priority(self) -> float:
        """Its share of the search."""
        return self.weight * self.cost


@dataclass(frozen=True)
class Study:
    name: str
    budget_s: float
    cases: tuple[Case, ...]
    shipped: bool = False
    regime: values.Regime = "burst"

    def in_regime(self, flag: str | None) -> "Study":
        """`--regime` overrides the study's own."""
        try:
            return self if flag is None else replace(self, regime=values.regime(flag))
        except InputError as error:
            raise InputError(f"--regime: {error}") from None

    def for_gpu(self, gpu: GpuKind) -> "Study":
        """The shipped studies are in bf16, and run in fp16 where the GPU lacks that."""
        if not self.shipped or gpu.arch not in ARCHS or ARCHS[gpu.arch].has_bf16:
            return self
        logging.getLogger("attntune").warning(
            "The %s has no bf16, so %s runs in fp16.", gpu.name, self.name
        )
        cases = (
            replace(case, problem=replace(case.problem, dtype="fp16"))
            if case.problem.dtype == "bf16"
            else case
            for case in self.cases
        )
        return replace(self, cases=tuple(cases))

    def only(self, pattern: str) -> "Study":
        names = [case.name for case in self.cases]
        kept = {pattern} if pattern in names else set(fnmatch.filter(names, pattern))
        if not kept:
            raise InputError(
                f"No problem of {self.name} is named like {pattern!r}. {suggestion(pattern, names)}"
            )
        return replace(self, cases=tuple(case for case in self.cases if case.name in kept))


def find_study(file_or_name: str | os.PathLike[str]) -> Path:
    path = Path(file_or_name)
    shipped = {file.stem: file for file in sorted(paths.STUDIES.glob("*.toml"))}
    if path.exists() and not path.is_dir():
        return path
    if (name := str(file_or_name).lower()) in shipped:
        return shipped[name]
    nearby = [*shipped, *map(str, sorted(path.parent.glob("*.toml")))]
    raise InputError(
        f"{str(file_or_name)!r} is neither a study file nor a shipped study. "
        f"{suggestion(file_or_name, nearby)}"
    )


def load_study(file_or_name: str | os.PathLike[str]) -> Study:
    path = find_study(file_or_name)
    if path.suffix.lower() == ".json":
        raise InputError(
            f"{path} is JSON, and a study is TOML. From a model's config, write one with "
            f"`attntune study --model {path} > mine.toml`."
        )
    return parse_study(read_text(path, MAX_STUDY_MIB), path)


def parse_study(text: str, path: Path) -> Study:
    root = parse_document(text, path)
    version = root.table().get("schema_version")
    if version and version.parse(values.count) > SCHEMA_VERSION:
        raise version.error(f"this attntune reads up to {SCHEMA_VERSION}. Upgrade attntune.")
    keys = root.table(STUDY_KEYS)
    nodes = keys["workload"].tables() if "workload" in keys else []
    if not nodes:
        raise root.error("there is no workload. Add a [[workload]] table.")
    workloads = [_Workload(node) for node in nodes]
    if (total := sum(workload.size for workload in workloads)) > MAX_PROBLEMS:
        raise root.error(
            f"its lists multiply out to {total:,} problems, and the limit is {MAX_PROBLEMS:,}. "
            "Shorten the lists, or split the study."
        )
    restriction, max_error = _restriction(keys), _max_error(keys, None)
    cases = [case for workload in workloads for case in workload.cases(restriction, max_error)]
    if "search_by" in keys and keys["search_by"].parse(values.search_by) == "time":
        cases = _with_costs(cases)
    return Study(
        name=keys["name"].parse(values.name) if "name" in keys else root.path.stem,
        budget_s=keys["budget"].parse(values.duration_s) if "budget" in keys else DEFAULT_BUDGET_S,
        cases=tuple(_with_unique_names(cases)),
        shipped=root.path.parent == paths.STUDIES,
        regime=keys["regime"].parse(values.regime) if "regime" in keys else "burst",
    )


def common_regime(studies: Sequence[Study]) -> values.Regime:
    """The regime of studies that share a run. Raises if they differ."""
    first = studies[0]
    if other := next((study for study in studies if study.regime != first.regime), None):
        raise InputError(
            f"{first.name} is in the {first.regime} regime and {other.name} in the {other.regime} "
            "one, and a run has one regime. Run them apart, each with its own --results."
        )
    return first.regime


def _restriction(keys: dict[str, Node]) -> Restriction:
    return Restriction(keys.get("families"), keys.get("space"), keys.get("backends"))


def _max_error(keys: dict[str, Node], inherited: float | None) -> float | None:
    if "max_error" not in keys:
        return inherited
    cap = keys["max_error"].parse(values.max_error)
    if cap and cap >= 1:
        doubt = f'{cap:g} means {cap:.0%}, which caps nothing. For {cap:g}%, write "{cap:g}%".'
        logging.getLogger("attntune").warning("%s", keys["max_error"].error(doubt))
    return cap


class _Workload:
    def __init__(self, node: Node) -> None:
        self._node = node
        if misplaced := node.table().get("regime"):
            raise misplaced.error("a study has one regime. Move it above the first [[workload]].")
        if misplaced := node.table().get("backends"):
            raise misplaced.error("they are the study's. Move this above the first [[workload]].")
        self._keys = keys = node.table(WORKLOAD_KEYS)
        self._axes = {
            key: keys[key].parse_each(parser, of_lists=key in LIST_VALUED)
            for key, parser in AXES.items()
            if key in keys
        }
        if missing := [key for key in _REQUIRED if key not in keys]:
            raise node.error(f"{', '.join(missing)} must be given.")
        self.size = math.prod(map(len, self._axes.values()))

    def cases(self, of_study: Restriction, study_max_error: float | None) -> Iterator[Case]:
        keys = self._keys
        name = keys["name"].parse(values.name) if "name" in keys else None
        weight = keys["weight"].parse(values.weight) if "weight" in keys else 1.0
        restrictions, max_error = (of_study, _restriction(keys)), _max_error(keys, study_max_error)
        varying = [key for key, options in self._axes.items() if len(options) > 1]
        for point in itertools.product(*self._axes.values()):
            given = dict(zip(self._axes, point, strict=True))
            with self._node.locating_errors():
                if given.get("mask"):
                    given["mask"] = masks.beside(given["mask"], self._node.path)
                problem = problem_of(given)
            tags = (tag(key, given[key]) for key in varying)
            label = "-".join((name, *tags)) if name else problem.label
            yield Case(label, weight, problem, restrictions, max_error)


def _with_costs(cases: list[Case]) -> list[Case]:
    """They average 1, so the study keeps its share of a night that has others too."""
    costs = [rough_cost(case.problem.read_bytes, case.problem.flops) for case in cases]
    mean = statistics.fmean(costs, [case.weight for case in cases])
    return [replace(case, cost=cost / mean) for case, cost in zip(cases, costs, strict=True)]


def _with_unique_names(cases: list[Case]) -> Iterator[Case]:
    uses: Counter[str] = Counter()
    for case in cases:
        name = case.name
        while uses[name]:
            uses[case.name] += 1
            name = f"{case.name}#{uses[case.name]}"
        uses[name] += 1
        yield replace(case, name=name)
