"""What is known of one problem, and the search that adds to it."""

import contextlib
import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from attntune.backends.base import Config
from attntune.backends.registry import FAMILIES
from attntune.backends.space import Space
from attntune.dispatch.table import DispatchTable, choose, configs_to_try, preferred_for
from attntune.errors import InputError
from attntune.gpu.device import GpuKind
from attntune.measure.runner import Runner
from attntune.problem import Problem
from attntune.search.proposer import Proposer
from attntune.store.records import Measurement, ProblemResult, SearchEnd, Watch
from attntune.workloads.study import Case, Study

_SIMILAR_WINNERS = 4
_NOTABLE_GAIN = 0.01
# The time that the sampler is given for a config just over max_error: worse than any real time. It
# grows with the error, so a search that has not met the cap yet still moves towards less error.
_OVER_CAP_US = 1e12


@dataclass(eq=False)
class ProblemState:
    """One problem on one kind of GPU. It holds all that another card needs to take it over."""

    case: Case
    space: Space
    must_obey_space: bool  # whether the winner must lie in the space; a shipped study's need not
    result: ProblemResult = field(init=False)
    priority: float = field(init=False)  # its share of the trials
    times_us: dict[Config, float] = field(default_factory=dict)  # infinite if it cannot win
    over_cap: dict[Config, float] = field(default_factory=dict)  # relative errors above max_error
    failures: dict[Config, Measurement] = field(default_factory=dict)  # in this run
    earlier: Watch | None = None  # the last nightly run's verdict and baseline
    searched: bool = False

    def __post_init__(self) -> None:
        self.priority = self.case.priority
        self.result = ProblemResult(
            name=self.case.name,
            weight=self.case.weight,
            problem=self.case.problem,
            max_error=self.case.max_error,
            space=self.space.knobs,
            status="pending" if self.space.configs else "failed",
            reason=self.space.why_empty,
        )

    def add(self, measurement: Measurement) -> None:
        self.recall(measurement.config, measurement)
        if measurement.timing is None:
            self.failures[measurement.config] = measurement

    def recall(self, config: Config, trial: Measurement) -> None:
        """Records a trial, judged by the current max_error and not by that of its own run."""
        if trial.relative_error and trial.exceeds(self.case.max_error):
            self.over_cap[config] = trial.relative_error
        self.times_us[config] = math.inf if config in self.over_cap else trial.time_us

    def may_race(self, config: Config) -> bool:
        return config not in self.failures and config not in self.over_cap

    def ranked(self) -> list[Config]:
        """The configs that passed and are within the cap, fastest first."""
        passed = (c for c, us in self.times_us.items() if math.isfinite(us) and self.may_race(c))
        return sorted(passed, key=self.times_us.__getitem__)

    def last_gain_at(self, margin: float) -> int:
        """The number of the last trial that beat the best time by this fraction, or else 0."""
        best_us, last = math.inf, 0
        for number, time_us in enumerate(self.times_us.values(), start=1):
            if time_us < best_us * (1 - margin):
                best_us, last = time_us, number
        return last

    def search_end(self) -> SearchEnd:
        """A search has settled once it has had a trial for each knob value, and the later half of
        its trials has gained nothing. `benchmarks/search.py` measures how often that is right.
        """
        trials, last_gain_at = len(self.times_us), self.last_gain_at(_NOTABLE_GAIN)
        values = {item for config in self.space.configs for item in config.knobs.items()}
        settled = last_gain_at > 0 and trials >= max(len(values), 2 * last_gain_at)
        exhausted = all(config in self.times_us for config in self.space.configs)
        return SearchEnd(
            stopped_by="exhausted" if exhausted else "budget",
            legal_configs=len(self.space.configs),
            last_gain_at=last_gain_at,
            more_may_pay=not (exhausted or settled),
        )

    def update(self, **changes: object) -> None:
        self.result = self.result.model_copy(update=changes | {"candidates": len(self.times_us)})

    def give_up(self, status: str, reason: str | None) -> None:
        """Marks the problem as skipped or failed, unless it already has a result."""
        if self.result.status == "pending":
            self.update(status=status, reason=reason)


def states_for(studies: Sequence[Study], runner: Runner) -> list[ProblemState]:
    """A problem that is in several studies is tuned once, in the first study's space, with the sum
    of their weights and the lowest of their max_errors.
    """
    states: list[ProblemState] = []
    earlier: dict[Problem, int] = {}
    for study in studies:
        for case in study.for_gpu(runner.environment.gpu).cases:
            if (index := earlier.get(case.problem)) is not None:
                first = states[index].case
                cap = min(filter(None, (first.max_error, case.max_error)), default=None)
                shared = replace(first, weight=first.weight + case.weight, max_error=cap)
                states[index] = replace(states[index], case=shared)
                continue
            named = replace(case, name=f"{study.name}/{case.name}") if len(studies) > 1 else case
            states.append(
                ProblemState(named, runner.space(case), must_obey_space=not study.shipped)
            )
        earlier = {state.case.problem: index for index, state in enumerate(states)}
    return states


class Task:
    """One card's search of one problem. Configs that it claimed and never timed stay untried."""

    def __init__(self, state: ProblemState, table: DispatchTable, gpu: GpuKind) -> None:
        self.state, self.problem, space = state, state.case.problem, state.space
        self.proposer = Proposer(space, seed=zlib.crc32(state.case.name.encode()))
        self.best_us = math.inf
        self.proposals = 0
        self.claims = 0  # a nightly counts the configs queued for it, whoever proposed them
        for config in state.times_us:
            self.learn(config)

        similar = configs_to_try(table, self.problem, gpu, _SIMILAR_WINNERS)
        # What attention() runs today, unless the study rules it out.
        in_use = None
        with contextlib.suppress(InputError):
            choice = choose(table, self.problem, gpu)
            is_usable = choice.source or self.proposer.allows(choice.config)
            in_use = choice.config if is_usable else space.default
        self._ours_in_use = in_use
        preferred = (each.config for each in preferred_for(table, self.problem, gpu))
        in_use = next(filter(self.proposer.allows, preferred), in_use)
        self.incumbent = (
            in_use
            if in_use and (not state.must_obey_space or self.proposer.allows(in_use))
            else None
        )
        starts = dict.fromkeys((space.default, in_use, self._ours_in_use, *similar, *space.starts))
        self.starts: list[Config] = [c for c in starts if c and self.proposer.allows(c)]

    def learn(self, config: Config) -> None:
        """Tells the proposer what the state holds for this config."""
        state = self.state
        self.proposer.claim(config)
        told_us = state.times_us[config]
        if state.case.max_error and config in state.over_cap:
            told_us = _OVER_CAP_US * state.over_cap[config] / state.case.max_error
        if self.proposer.allows(config):  # an incumbent may lie outside the space
            self.proposer.tell(config, told_us)
        if state.may_race(config):
            self.best_us = min(self.best_us, state.times_us[config])

    def fallbacks(self) -> list[Config]:
        """Our configs that must race too where a user's may win, since its entry needs one."""
        if self.state.space.knobs.keys() <= FAMILIES.keys():
            return []
        best = next((config for config in self.state.ranked() if config.family in FAMILIES), None)
        return [config for config in (best, self._ours_in_use) if config]

    def fallback_for(
        self, winner: Measurement | None, race: Iterable[Measurement]
    ) -> Measurement | None:
        if winner is None or winner.config.family in FAMILIES:
            return None
        cap = self.state.case.max_error
        ours = (each for each in race if each.config.family in FAMILIES and each.meets(cap))
        return min(ours, key=lambda each: each.time_us, default=None)

    def may_win(self, config: Config) -> bool:
        return config == self.incumbent or self.proposer.allows(config)

    def admits(self, measurement: Measurement) -> bool:
        return measurement.meets(self.state.case.max_error) and self.may_win(measurement.config)

    def raced(self, measurement: Measurement) -> None:
        """Records a finalist that failed or broke max_error. A race's time is not recorded."""
        config, error = measurement.config, measurement.relative_error
        if measurement.timing is None:
            self.state.add(measurement)
        elif error and measurement.exceeds(self.state.case.max_error) and self.may_win(config):
            self.state.over_cap[config] = error
