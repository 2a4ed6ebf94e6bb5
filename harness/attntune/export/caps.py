"""`max_error` and the table, which has one entry for all the problems that share a key."""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path

from attntune.analysis import labels
from attntune.dispatch.schema import Entry, TableFile
from attntune.errors import InputError
from attntune.problem import Problem
from attntune.store.folder import RunFolder
from attntune.store.records import ProblemResult, Run


def strictest_by_key(results: Iterable[ProblemResult]) -> dict[Problem, ProblemResult]:
    """For each key that has a cap, the first problem with the tightest."""
    strictest: dict[Problem, ProblemResult] = {}
    for result in sorted((r for r in results if r.max_error), key=lambda r: r.max_error or 0):
        strictest.setdefault(result.problem.key, result)
    return strictest


def caps_by_key(results: Iterable[ProblemResult]) -> dict[Problem, float]:
    return {key: r.max_error for key, r in strictest_by_key(results).items() if r.max_error}


def overruled(run: Run) -> Iterator[str]:
    """A sentence for each winner that another problem's cap keeps out of the table."""
    strictest = strictest_by_key(run.problems)
    for result in run.problems:
        other = strictest.get(result.problem.key)
        if other and result.winner and result.winner.exceeds(other.max_error):
            yield (
                f"{result.name} shares its table entry with {other.name}, whose max_error keeps "
                "its winner out of the table."
            )


def lifted(before: TableFile, after: TableFile, results: Path) -> Iterator[str]:
    """A sentence for each entry that was tuned under a cap which its successor is over."""

    @functools.cache
    def caps_of(run_id: str) -> dict[Problem, float]:
        try:
            return caps_by_key(RunFolder(results / "runs" / run_id).read().problems)
        except InputError:
            return {}  # an entry outlives its run

    def by_key(table: TableFile) -> dict[tuple[object, Problem], Entry]:
        return {(part.gpu, e.problem.key): e for part in table.gpus for e in part.entries}

    earlier = by_key(before)
    for (gpu, key), entry in by_key(after).items():
        old, new = earlier.get((gpu, key), entry).evidence, entry.evidence
        cap = new.relative_error > old.relative_error and caps_of(old.run).get(key)
        if cap and new.relative_error > cap:
            yield (
                f"The table's entry for {key.label} now has an error of "
                f"{labels.exact_error(new.relative_error)}, over the max_error of "
                f"{labels.exact_error(cap)} that {old.study} had. If that still holds, give "
                f"{new.study} the same cap and tune again."
            )
