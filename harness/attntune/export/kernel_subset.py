"""`--max-kernels`: the few configs that lose least, judged only by times that were measured."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from attntune.analysis import labels
from attntune.analysis.suites import grouped
from attntune.backends.base import Config
from attntune.backends.registry import FAMILIES
from attntune.dispatch.schema import Entry, GpuEntries
from attntune.errors import InputError
from attntune.export.caps import caps_by_key
from attntune.problem import Problem
from attntune.store.folder import RunFolder
from attntune.store.records import Run, Trial

_MOST_SETS_TRIED_WHOLE = 20_000


@dataclass(frozen=True)
class KernelSubset:
    """A GPU's entries with fewer configs, less those on which no kept config was measured."""

    part: GpuEntries
    configs: int
    best_us: float  # summed by weight, with every entry's own config
    kept_us: float
    worst: float  # the largest loss of one problem, as a fraction
    worst_problem: Problem
    left_out: int


@dataclass(frozen=True)
class _Alternatives:
    """An entry, and the times of the other configs that were measured on its problem."""

    weight: float
    entry: Entry
    others: dict[Config, Trial]
    times_us: dict[Config, float]
    raced: frozenset[Config]
    max_error: float | None

    @property
    def left_out_us(self) -> float:
        """The penalty for leaving this entry out. It steers the choice, and is never shown."""
        return 2 * max(self.times_us.values())


def _alternatives(
    entry: Entry,
    source: "_Source | None",
    screened: list[Trial],
    raced: list[Trial],
    failed: set[Config],
) -> _Alternatives:
    """Scales each config's time by the winner's in the same stage, as screening runs slower."""
    own_us = entry.evidence.time_us
    weight, cap = source.weight if source else 1, entry.max_error or (source and source.max_error)
    barred = failed | {trial.config for trial in (*screened, *raced) if trial.exceeds(cap)}
    others, times_us = {}, {}
    for stage in (screened, raced):
        reference = next(
            (t.time_us for t in stage if t.timing and t.config == entry.config), own_us
        )
        for trial in stage:
            if trial.config in barred or (trial.timing and not trial.meets(cap)):
                continue
            others[trial.config] = trial
            times_us[trial.config] = own_us * max(trial.time_us / reference, 1)
    times_us = {config: time for config, time in times_us.items() if math.isfinite(time)}
    return _Alternatives(
        weight,
        entry,
        others,
        times_us | {entry.config: own_us},
        frozenset(trial.config for trial in raced),
        cap,
    )


def _all_alternatives(
    part: GpuEntries, runs: Sequence[tuple[RunFolder, Run]]
) -> list[_Alternatives]:
    """A night screens only what is new, so earlier runs of the same sources count as well."""
    cited = {entry.evidence.run for entry in part.entries}
    by_run = {run.id: _sources(run) for _, run in runs if run.id in cited}
    sources = [
        by_run.get(entry.evidence.run, {}).get((entry.problem.key, entry.evidence.time_us))
        for entry in part.entries
    ]
    trials: list[tuple[list[Trial], list[Trial]]] = [([], []) for _ in sources]
    for folder, run in runs:
        if run.environment.gpu != part.gpu:
            continue
        names = {result.problem: result.name for result in run.problems}
        logs = (folder.tried(), folder.finalists())
        screened, raced = (grouped(log, lambda trial: trial.problem) for log in logs)
        for source, (all_screened, all_raced) in zip(sources, trials, strict=True):
            if source and source.problem in names and _timed_alike(run, source.run):
                name = names[source.problem]
                families = run.environment.same_sources(source.run.environment) & FAMILIES.keys()
                all_screened += (
                    t
                    for t in screened.get(name, ())
                    if t.config.family in families and not t.disturbed
                )
                finalists = raced.get(name, ()) if run is source.run else ()
                all_raced += (t for t in finalists if t.config.family in FAMILIES)
    failed = {failure.config for failure in part.failures}
    return [
        _alternatives(entry, source, *own, failed)
        for entry, source, own in zip(part.entries, sources, trials, strict=True)
    ]


def _timed_alike(run: Run, other: Run) -> bool:
    return (run.replayed, run.regime) == (other.replayed, other.regime)


class _Source(NamedTuple):
    run: Run
    problem: Problem  # with the lengths that its key rounds
    weight: float  # of all that share the key
    max_error: float | None  # the tightest of theirs


def _sources(run: Run) -> dict[tuple[Problem, float], _Source]:
    """The run's problems, by the key and time of the table entry that each would give."""
    keys = [result.problem.key for result in run.problems]
    weights: dict[Problem, float] = defaultdict(float)
    for key, result in zip(keys, run.problems, strict=True):
        weights[key] += result.weight
    caps = caps_by_key(run.problems)
    return {
        (key, ours.time_us): _Source(run, result.problem, weights[key], caps.get(key))
        for key, result in zip(keys, run.problems, strict=True)
        if (ours := result.fallback or result.winner) and result.max_error == caps.get(key)
    }


def _cheapest(costs: NDArray[np.float32], ceilings: NDArray[np.float32], count: int) -> list[int]:
    """The rows of `costs` whose columns' minima have the least sum."""

    def minima(rows: Sequence[int]) -> NDArray[np.float32]:
        return np.asarray(np.vstack((costs[list(rows)], ceilings)).min(axis=0))

    def best_addition(rows: Sequence[int]) -> int:
        return int(np.minimum(costs, minima(rows)).sum(axis=1, dtype=float).argmin())

    def total(rows: Sequence[int]) -> float:
        return float(minima(rows).sum(dtype=float))

    if math.comb(len(costs), count) <= _MOST_SETS_TRIED_WHOLE:
        return list(min(itertools.combinations(range(len(costs)), count), key=total))
    chosen: list[int] = []
    for _ in range(count):
        chosen.append(best_addition(chosen))
    # Swap each pick for the best one given the others, since greedy picks can become redundant.
    while True:
        before = total(chosen)
        for _ in range(count):
            chosen = [*chosen[1:], best_addition(chosen[1:])]
        if total(chosen) >= before:
            return chosen


def _with_config(each: _Alternatives, config: Config) -> Entry:
    if config == each.entry.config:
        return each.entry
    trial = each.others[config]
    assert trial.timing
    measured = {
        "time_us": trial.timing.time_us,
        "noise": trial.timing.noise,
        "relative_error": trial.relative_error or each.entry.evidence.relative_error,
        "screened": config not in each.raced,
    }
    evidence = each.entry.evidence.model_copy(update=measured)
    return each.entry.model_copy(update={"config": config, "evidence": evidence})


def with_fewer_configs(
    part: GpuEntries, runs: Sequence[tuple[RunFolder, Run]], most: int
) -> KernelSubset:
    problems = _all_alternatives(part, runs)
    kept = list(dict.fromkeys(each.entry.config for each in problems))
    if len(kept) > most:
        configs = list(dict.fromkeys((*kept, *(c for each in problems for c in each.times_us))))
        rows = {config: row for row, config in enumerate(configs)}
        costs = np.full((len(configs), len(problems)), np.inf, np.float32)
        for column, each in enumerate(problems):
            for config, time_us in each.times_us.items():
                costs[rows[config], column] = each.weight * time_us
        ceilings = np.array([each.weight * each.left_out_us for each in problems], np.float32)
        # Leaving out one entry that has a cap costs more than all else together.
        ceilings[[each.max_error is not None for each in problems]] = 2 * ceilings.sum()
        kept = [configs[row] for row in _cheapest(costs, ceilings, most)]

    served: list[tuple[_Alternatives, Config]] = []
    for each in problems:
        # Its own config comes first, and so wins a tie.
        if measured := [c for c in (each.entry.config, *kept) if c in kept and c in each.times_us]:
            served.append((each, min(measured, key=each.times_us.__getitem__)))
        elif each.max_error:  # leaving the entry out would lose its cap
            raise InputError(
                f"--max-kernels {most} leaves {each.entry.problem.label} no config that is known "
                f"to be within its max_error of {labels.exact_error(each.max_error)}. Raise it."
            )
    losses = [each.times_us[config] / each.entry.evidence.time_us - 1 for each, config in served]
    return KernelSubset(
        part.model_copy(update={"entries": [_with_config(*pair) for pair in served]}),
        configs=len({config for _, config in served}),
        best_us=sum(each.weight * each.entry.evidence.time_us for each, _ in served),
        kept_us=sum(each.weight * each.times_us[config] for each, config in served),
        worst=max(losses),
        worst_problem=served[losses.index(max(losses))][0].entry.problem,
        left_out=len(problems) - len(served),
    )
