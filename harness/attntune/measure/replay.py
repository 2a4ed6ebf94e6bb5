"""The runner that answers from a recording: an exhaustive run on a real GPU."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

from attntune import paths
from attntune.backends.base import Config
from attntune.backends.space import Space, restricted_knobs
from attntune.errors import NoGpuError
from attntune.measure.runner import Confirmation, Room, Runner
from attntune.problem import Problem
from attntune.store.folder import RunFolder, read_runs
from attntune.store.records import Measurement, Run, Trial
from attntune.workloads.study import Case, Study
from attntune.workloads.values import Regime


class ReplayRunner(Runner):
    """Its clock advances by what each trial took when it was recorded, so budgets still bite."""

    def __init__(self, recording: Run, trials: list[Trial], finalists: list[Trial]) -> None:
        self.environment = recording.environment
        self.replay_of, self.regime = recording.id, recording.regime
        # Where a study holds a problem twice, the larger of its spaces counts.
        done = sorted((r for r in recording.problems if r.winner), key=lambda r: r.candidates)
        self._results = {result.problem: result for result in done}
        problems = {result.name: problem for problem, result in self._results.items()}
        self._trials: dict[Problem, dict[Config, tuple[Trial, float]]] = defaultdict(dict)
        self._races: dict[Problem, dict[Config, Trial]] = defaultdict(dict)
        # Cards that shared the run wrote their trials side by side, each as fast as one would.
        trials = sorted(trials, key=lambda trial: trial.at_s)
        for trial, previous_s in zip(trials, [0.0, *(t.at_s for t in trials)], strict=False):
            if trial.problem in problems:
                cost_s = (trial.at_s - previous_s) * recording.cards
                self._trials[problems[trial.problem]][trial.config] = (trial, cost_s)
        for trial in finalists:
            if trial.problem in problems:
                self._races[problems[trial.problem]][trial.config] = trial
        self.families = {trial.config.family for trial in trials}
        self._bandwidth_gbs = recording.bandwidth_gbs
        self._elapsed_s = 0.0

    def time_in(self, regime: Regime) -> None:
        if regime != self.regime:
            raise NoGpuError(
                f"The recording {self.replay_of} is in the {self.regime} regime, and not the "
                f"{regime} one. Tune on a GPU, or pass --regime {self.regime}."
            )

    def elapsed_s(self) -> float:
        return self._elapsed_s

    def bandwidth_gbs(self) -> float | None:
        return self._bandwidth_gbs

    def space(self, case: Case) -> Space:
        """The recorded space, as far as the study allows it. Today's legality has no say."""
        recorded, trials = self._results[case.problem], self._trials[case.problem]
        allowed = restricted_knobs(case)
        configs = tuple(
            config
            for config in trials
            if config.family in allowed
            and all(
                value in allowed[config.family].get(knob, (value,))
                for knob, value in config.knobs.items()
            )
        )
        if not configs:
            raise NoGpuError(
                f"The recording has no config for {case.name} that the study allows. "
                "Loosen its [space] table, or tune on a GPU."
            )
        default = recorded.default.config if recorded.default else None
        return Space(recorded.space, configs, default=default if default in trials else None)

    def make_room(self, problems: Sequence[Problem]) -> Room:
        return Room(len(problems))

    def compile_ahead(self, problem: Problem, config: Config) -> Future[None]:
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def screen(self, problem: Problem, config: Config) -> Measurement:
        trial, cost_s = self._trials[problem][config]
        self._elapsed_s += cost_s
        return _measurement(trial)

    def confirm(self, problem: Problem, configs: list[Config], allowance_s: float) -> Confirmation:
        """The recorded race if the leader was in it, else the screening figures again."""
        race, recorded = self._races[problem], self._results[problem]
        if configs[0] in race:
            raced = tuple(_measurement(race[config]) for config in configs if config in race)
            return Confirmation(raced, recorded.self_gap, recorded.clock)
        trials = self._trials[problem]
        return Confirmation(tuple(_measurement(trials[c][0]) for c in configs if c in trials))

    def confirm_cost_s(self, call_us: float) -> float:
        return 0.0

    def close(self) -> None:
        self._trials.clear()


def _measurement(trial: Trial) -> Measurement:
    return Measurement(**{field: getattr(trial, field) for field in Measurement.model_fields})


def open_recording(study: Study, results: Path) -> ReplayRunner:
    """The newest recording with the study's regime and problems: the user's, else a shipped one."""
    recordings: list[tuple[RunFolder, Run]] = [
        (folder, run)
        for root in (results, paths.REFERENCE)
        for folder, run in reversed(read_runs(root))
        if run.exhaustive and run.status == "complete" and not run.replayed
    ]
    wanted = {case.problem for case in study.cases}
    for folder, run in recordings:
        recorded = {result.problem for result in run.problems if result.status == "done"}
        if run.regime == study.regime and wanted <= recorded and (trials := folder.trials()):
            return ReplayRunner(run, trials, folder.finalists())
    alike = {run.study for _, run in recordings if run.regime == study.regime}
    available = ", ".join(sorted(alike)) or "none"
    raise NoGpuError(
        f"There is no recording of the study {study.name!r} to replay (recorded in the "
        f"{study.regime} regime: {available}). "
        "Tune it on a GPU, or copy a run made there with --exhaustive into "
        f"{results / 'runs'}."
    )
