"""The second stage: the best screened configs race afresh, and only that race is reported.

The best of hundreds of short timings is lucky as well as fast, so its figure is not to be trusted.
"""

from collections import Counter
from collections.abc import Callable

from attntune.analysis.compare import compare
from attntune.measure.rig import FINALISTS, Rig
from attntune.search.task import Task
from attntune.store.records import Measurement, ProblemResult

TIE_MARGIN = 0.005


def confirm(
    rig: Rig,
    task: Task,
    pending: ProblemResult,
    allowance_s: float,
    record: Callable[[Measurement], object],
) -> ProblemResult:
    ranked, failed = task.ranked(), dict(task.failures)
    result = pending.model_copy(update={"candidates": len(task.times_us)})

    # Should every finalist fail this time, the next best get their turn.
    for first in range(0, len(ranked), FINALISTS):
        finalists = ranked[first : first + FINALISTS]
        entered = dict.fromkeys((*finalists, task.space.default, task.incumbent))
        configs = [config for config in entered if config and config not in failed]
        if not configs:
            continue
        race = rig.confirm(task.problem, configs, allowance_s)
        for measurement in race.measurements:
            record(measurement)
        failed |= {m.config: m for m in race.measurements if not m.timing}
        if winner := _winner(task, race.measurements):
            known = (*race.measurements, *failed.values())
            default = next((m for m in known if m.config == task.space.default), None)
            update = {"winner": winner, "default": default, "self_gap": race.self_gap}
            return result.model_copy(update=update | {"status": "done", "clock": race.clock})
    reason = why_none(list(failed.values()))
    return result.model_copy(update={"status": "failed", "reason": reason})


def _winner(task: Task, race: tuple[Measurement, ...]) -> Measurement | None:
    """A default that the study rules out only sets the baseline. Ties keep the incumbent."""
    eligible = [m for m in race if m.timing and task.may_win(m.config)]
    best = min(eligible, key=lambda m: m.time_us, default=None)
    incumbent = next((m for m in eligible if m.config == task.incumbent), None)
    if best and best.timing and incumbent and incumbent.timing:
        return best if compare(best.timing, incumbent.timing, TIE_MARGIN) == "faster" else incumbent
    return best


def why_none(failures: list[Measurement]) -> str:
    counts = Counter(m.outcome.replace("_", " ") for m in failures)
    tally = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
    return f"no candidate was usable ({tally}); the first: {failures[0].detail}"
