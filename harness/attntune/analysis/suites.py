"""The newest results of each suite: one study on one GPU, in one regime.

Problems in 8 bits and those for training stand apart.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from attntune.analysis import labels
from attntune.problem import Problem
from attntune.store.activity import state_of
from attntune.store.catalog import Catalog, Origin, RunHead
from attntune.store.records import ProblemResult, Timing

MAX_SUITES = 32  # each costs the reading of whole runs
_LOOK_BACK_RUNS = 10
# What problems can be filtered by, with the values that a problem has.
PROBLEM_FACETS: dict[str, Callable[[Problem], Sequence[str]]] = {
    "op": lambda problem: [problem.served_as],
    "dtype": lambda problem: [labels.dtypes(problem)],
    "head_dim": lambda problem: [str(problem.head_dim)],
    "mask": lambda problem: [labels.mask(problem)],
    "feature": lambda problem: problem.features,
}
ORIGINS: tuple[Origin, ...] = ("measured", "replayed", "shipped")
RUN_KINDS = ("bench", "tune", "against")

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

    def facet(self, name: str) -> Sequence[str]:
        return PROBLEM_FACETS[name](self.result.problem)


@dataclass(frozen=True)
class Suite:
    label: str
    category: str  # empty for 16-bit inference
    benched: tuple[Finding, ...]  # raced against the peers
    tuned: tuple[Finding, ...]  # raced against the default
    edited: tuple[Finding, ...]  # raced against other kernel sources

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.benched + self.tuned + self.edited

    @property
    def beside_peers(self) -> list[Finding]:
        """For each problem, its bench, or a newer tune in which libraries raced."""
        raced = [*self.benched, *(finding for finding in self.tuned if finding.result.peers)]
        raced.sort(key=lambda finding: finding.head.info.started_at)
        return list({finding.result.name: finding for finding in raced}.values())

    @property
    def head(self) -> RunHead:
        """Any of its runs, for what they all share: study, GPU, origin and regime."""
        return self.findings[0].head

    @property
    def key(self) -> str:
        """For links. Unlike the label, it does not depend on which other suites are shown."""
        head = self.head
        words = (head.info.study, labels.gpu(head.gpu), head.origin, head.info.regime)
        return "~".join(filter(None, (*words, self.category)))

    def is_like(self, other: "Suite") -> bool:
        """Whether they differ in their GPU at most."""
        first, second = (
            (s.head.info.study, s.head.origin, s.head.info.regime, s.category)
            for s in (self, other)
        )
        return first == second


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
        return all(
            not chosen or set(finding.facet(name)) & set(chosen)
            for name, chosen in self.facets.items()
        )


def _among(value: str, chosen: Sequence[str]) -> bool:
    return not chosen or value in chosen


@dataclass(frozen=True)
class Selection:
    suites: tuple[Suite, ...]  # the user's own first
    left_out: int  # the least recently run, beyond MAX_SUITES
    unfinished: RunHead | None  # the user's newest run, if it never finished

    def facet_values(self, name: str) -> list[str]:
        values = {v for suite in self.suites for f in suite.findings for v in f.facet(name)}
        return sorted(values, key=lambda value: (len(value), value))


def select(catalog: Catalog, filters: Filters, *, every_suite: bool = False) -> Selection:
    newest_first = list(filter(filters.admits_run, reversed(catalog.heads)))
    groups = grouped(newest_first, lambda h: (h.info.study, h.gpu, h.origin, h.info.regime))
    shown = list(groups)[: None if every_suite else MAX_SUITES]
    shown.sort(key=lambda key: (ORIGINS.index(key[2]), key))
    gpus = grouped(shown, lambda key: key[2])
    mixed = any(origin == "measured" for _, _, origin, _ in groups)

    suites = []
    for study, gpu, origin, regime in shown:
        several_gpus = len({key[1] for key in gpus[origin]}) > 1
        label = f"{study} on {labels.gpu(gpu)}" if several_gpus else study
        if origin == "replayed" or (origin == "shipped" and mixed):
            label += f" ({origin})"
        if regime == "sustained":
            label += " (sustained)"
        heads = groups[study, gpu, origin, regime]
        by_kind = [
            grouped(filter(filters.admits, newest_findings(catalog, of_kind(heads, k))), _category)
            for k in RUN_KINDS
        ]
        categories = sorted({category for found in by_kind for category in found})
        said = {study} if all(study in each.split(", ") for each in categories) else set()
        for category in categories:
            rest = ", ".join(word for word in category.split(", ") if word not in said)
            name = f"{label} [{rest}]" if rest else label
            suites.append(Suite(name, category, *(tuple(f.get(category, ())) for f in by_kind)))
    newest = next((head for head in newest_first if head.origin != "shipped"), None)
    unfinished = newest if newest and state_of(newest) in ("interrupted", "stopped") else None
    return Selection(tuple(suites), len(groups) - len(shown), unfinished)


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
        if not seen or any(each.name not in seen for each in catalog.outline(head).values()):
            run = catalog.run(head)
            if run is None:
                continue
            for result in run.problems:
                if result.status != "pending" and result.name not in seen:
                    seen.add(result.name)
                    yield Finding(head, result)
        if head.info.kind != "bench" and head.info.status == "complete":
            return
