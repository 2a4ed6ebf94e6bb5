"""The second stage: the best screened configs race afresh, and only that race is reported.

The best of hundreds of short timings is lucky as well as fast, so its figure is not to be trusted.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from attntune.analysis import labels
from attntune.analysis.compare import compare
from attntune.backends.libraries import LIBRARIES
from attntune.backends.space import libraries_that_may_win
from attntune.measure.peers import with_result
from attntune.measure.runner import FINALISTS
from attntune.search.pool import Card
from attntune.search.task import ProblemState, Task
from attntune.store.records import Measurement, PeerResult

TIE_MARGIN = 0.005
LIBRARY_MARGIN = 0.01  # as its calls cost the host more than ours


def confirm(card: Card, task: Task, allowance_s: float, peers: Sequence[PeerResult] = ()) -> None:
    """Sets the problem's result. Should every finalist fail, the next best get their turn."""
    state, default = task.state, task.state.space.default
    ranked = state.ranked()
    for first in range(0, len(ranked), FINALISTS):
        card.raise_if_halted()
        incumbent = None if task.incumbent in state.over_cap else task.incumbent
        entered = dict.fromkeys(
            (*ranked[first : first + FINALISTS], default, incumbent, *task.fallbacks())
        )
        configs = [config for config in entered if config and config not in state.failures]
        if not configs:
            continue
        configs += [peer.config for peer in peers if peer.config]
        race = card.runner.confirm(task.problem, configs, allowance_s)
        libraries = {m.config.family: m for m in race.measurements if m.config.family in LIBRARIES}
        searched = tuple(m for m in race.measurements if m.config.family not in libraries)
        for measurement in searched:
            card.log.raced(task, measurement, card.elapsed_s)
        if winner := _winner(task, searched):
            known = (*searched, *state.failures.values())
            state.update(
                status="done",
                winner=winner,
                default=next((m for m in known if m.config == default), None),
                incumbent=next((m for m in searched if m.config == task.incumbent), None),
                fallback=task.fallback_for(winner, searched),
                library=_winning_library(state, winner, libraries.values()),
                peers=tuple(with_result(p, libraries[p.name]) if p.config else p for p in peers),
                self_gap=race.self_gap,
                clock=race.clock,
                card=card.runner.environment.card,
            )
            return
    state.update(status="failed", reason=why_failed(state))


def _winner(task: Task, race: tuple[Measurement, ...]) -> Measurement | None:
    """The fastest finalist that the study allows. In a tie, the incumbent stays."""
    eligible = [m for m in race if task.admits(m)]
    best = min(eligible, key=lambda m: m.time_us, default=None)
    incumbent = next((m for m in eligible if m.config == task.incumbent), None)
    if best and best.timing and incumbent and incumbent.timing:
        return best if compare(best.timing, incumbent.timing, TIE_MARGIN) == "faster" else incumbent
    return best


def _winning_library(
    state: ProblemState, winner: Measurement, raced: Iterable[Measurement]
) -> Measurement | None:
    """The fastest that calls can run, if it is clearly faster than the winner."""
    allowed = libraries_that_may_win(state.case) if state.must_obey_space else LIBRARIES
    able = (m for m in raced if m.serves and m.meets(state.case.max_error))
    best = min(
        (m for m in able if m.config.family in allowed), key=lambda m: m.time_us, default=None
    )
    if best and best.timing and winner.timing:
        return best if compare(best.timing, winner.timing, LIBRARY_MARGIN) == "faster" else None
    return None


def why_failed(state: ProblemState) -> str:
    """Why the problem has no winner, and what to do about it."""
    if not state.over_cap:
        failures = list(state.failures.values())
        counts = Counter(m.outcome.replace("_", " ") for m in failures)
        tally = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
        return f"no candidate was usable ({tally}); the first: {failures[0].detail}"
    if state.ranked():
        return "the budget ran out before a config within max_error had raced; raise --budget"
    cap, least = map(labels.exact_error, (state.case.max_error or 0, min(state.over_cap.values())))
    remedies = [f'raise max_error to "{least}"']
    if (untried := len(state.space.configs) - len(state.times_us)) > 0:
        remedies.append(f"raise --budget to reach the other {labels.counted(untried, 'config')}")
    if state.case.problem.eight_bit:
        remedies.append("compute in 16 bits")
    return (
        f"no config is within max_error = {cap}, and the least error found is {least}; "
        f"{', or '.join(remedies)}"
    )
