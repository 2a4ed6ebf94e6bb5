"""The newest results of each suite: one study on one GPU, in one regime.

Problems in 8 bits and those for training stand apart.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from attntune.analysis import labels
from attntune.problem import Problem
from attntune.store.catalog import Catalog, Origin, RunHead
from attntune.store.records import ProblemResult, Timing
from attntune.workloads.values import Regime

MAX_SUITES = 32  # each costs the reading of whole runs
_LOOK_BACK_RUNS = 10
PROBLEM_FACETS: dict[str, Callable[[Problem], str]] = {
    "op": lambda problem: problem.served_as,
    "dtype": labels.dtypes,
    "head_dim": lambda problem: str(problem.head_dim),
    "mask": labels.mask,
}

Item = TypeVar("Item")
Key = TypeVar("Key")


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


@dataclass(frozen=True)
class Finding:
    """What one run found for one problem."""

    head: RunHead
    result: ProblemResult

    @property
    def timing(self) -> Timing | None:
        return self.result.winner.timing if self.result.winner else None

    def facet(self, name: str) -> str:
        return PROBLEM_FACETS[name](self.result.problem)


@dataclass(frozen=True)
class Suite:
    label: str
    origin: Origin
    regime: Regime
    benched: tuple[Finding, ...]  # raced against the peers
    tuned: tuple[Finding, ...]  # raced against the default

    @property
    def eight_bit(self) -> bool:
        return any(finding.result.problem.eight_bit for finding in self.findings)

    @property
    def backward(self) -> bool:
        return any(finding.result.problem.op == "backward" for finding in self.findings)

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.benched + self.tuned


@dataclass(frozen=True)
class Filters:
    """Where nothing is chosen, everything passes."""

    gpus: Sequence[str] = ()
    studies: Sequence[str] = ()
    facets: Mapping[str, Sequence[str]] = field(default_factory=dict)
    regimes: Sequence[str] = ()

    def admits_run(self, head: RunHead) -> bool:
        info = head.info
        return (
            _among(head.gpu, self.gpus)
            and _among(info.study, self.studies)
            and _among(info.regime, self.regimes)
        )

    def admits(self, finding: Finding) -> bool:
        return all(_among(finding.facet(name), chosen) for name, chosen in self.facets.items())


def _among(value: str, chosen: Sequence[str]) -> bool:
    return not chosen or value in chosen


@dataclass(frozen=True)
class Selection:
    suites: tuple[Suite, ...]
    left_out: int  # the least recently run, beyond MAX_SUITES

    def facet_values(self, name: str) -> list[str]:
        values = {finding.facet(name) for suite in self.suites for finding in suite.findings}
        return sorted(values, key=lambda value: (len(value), value))


def select(catalog: Catalog, filters: Filters) -> Selection:
    newest_first = filter(filters.admits_run, reversed(catalog.heads))
    groups = grouped(newest_first, lambda h: (h.info.study, h.gpu, h.origin, h.info.regime))
    shown = sorted(list(groups)[:MAX_SUITES])
    several_gpus = len({gpu for _, gpu, _, _ in shown}) > 1
    mixed = any(origin == "measured" for _, _, origin, _ in groups)

    suites = []
    for study, gpu, origin, regime in shown:
        label = f"{study} on {labels.gpu(gpu)}" if several_gpus else study
        if origin == "replayed" or (origin == "shipped" and mixed):
            label += f" ({origin})"
        if regime == "sustained":
            label += " (sustained)"
        heads = groups[study, gpu, origin, regime]
        benched, tuned = (
            tuple(filter(filters.admits, newest_findings(catalog, of_kind(heads, kind))))
            for kind in ("bench", "tune")
        )
        benches, tunes = (grouped(findings, _category) for findings in (benched, tuned))
        categories = sorted({*benches, *tunes})
        for category in categories:
            benched, tuned = (tuple(found.get(category, ())) for found in (benches, tunes))
            named_already = not category or categories == [study]
            name = label if named_already else f"{label} [{category}]"
            suites.append(Suite(name, origin, regime, benched, tuned))
    return Selection(tuple(suites), len(groups) - len(shown))


def _category(finding: Finding) -> str:
    return labels.category(finding.result.problem)


def of_kind(heads: Iterable[RunHead], kind: str) -> list[RunHead]:
    return [head for head in heads if head.info.kind == kind]


def newest_findings(catalog: Catalog, newest_first: Sequence[RunHead]) -> Iterator[Finding]:
    """Older runs fill in what an unfinished tune or a `bench --only` lacks.

    A failure is a finding too, so that an older success cannot hide it.
    """
    seen: set[str] = set()
    for head in newest_first[:_LOOK_BACK_RUNS]:
        if not seen or not catalog.problem_names(head) <= seen:
            run = catalog.run(head)
            if run is None:
                continue
            for result in run.problems:
                if result.status != "pending" and result.name not in seen:
                    seen.add(result.name)
                    yield Finding(head, result)
        if head.info.kind == "tune" and head.info.status == "complete":
            return
