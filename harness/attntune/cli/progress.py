"""A tuning run's progress: a bar on a terminal, and a line now and then in a log."""

import math
import time

import rich.progress
from rich.console import Console

from attntune.analysis.labels import counted
from attntune.cli.output import say
from attntune.search.options import Progress
from attntune.store.records import Run, Trial

_LOG_EVERY_S = 10.0


class LiveProgress(Progress):
    def __init__(self) -> None:
        console = Console(stderr=True)
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=16),
            rich.progress.TaskProgressColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            disable=not console.is_terminal,
        )
        self._line = self._bar.add_task("starting")
        self._logged_at = time.monotonic()
        self.run: Run | None = None
        self._candidates = self._trials = self._failures = 0
        self._best_us: dict[str, float] = {}
        self._caps: dict[str, float | None] = {}
        self._latest = ""

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def note(self, text: str) -> None:
        say(text)

    def started(self, run: Run, candidates: int, earlier: list[Trial]) -> None:
        self.run, self._candidates = run, self._candidates + candidates  # a run for each GPU kind
        self._caps |= {result.name: result.max_error for result in run.problems}
        limit = f"budget {run.budget_s:g} s" if run.budget_s else "exhaustive"
        limit += f", {run.regime} regime"
        limit += f", on {run.cards} x {run.environment.gpu.name}" if run.cards > 1 else ""
        sizes = f"{counted(len(run.problems), 'problem')}, {counted(candidates, 'candidate')}"
        say(f"Tuning {run.study}: {sizes}, {limit}.")
        if earlier:
            say(f"Resuming {run.id} after {len(earlier):,} trials.")
        for trial in earlier:
            self._count(trial)
        self._bar.start()

    def screened(self, trial: Trial) -> None:
        self._count(trial)
        self._show(trial.at_s, self._latest)

    def confirming(self, problem: str, elapsed_s: float) -> None:
        self._show(elapsed_s, f"confirming {problem}")

    def _count(self, trial: Trial) -> None:
        self._trials += 1
        self._failures += trial.outcome != "ok"
        best_us = self._best_us.get(trial.problem, math.inf)
        if trial.time_us < best_us and trial.meets(self._caps.get(trial.problem)):
            self._best_us[trial.problem] = trial.time_us
            self._latest = f"new best: {trial.problem} {trial.time_us:.1f} us"

    def _show(self, elapsed_s: float, activity: str) -> None:
        assert self.run
        by_time = elapsed_s / (self.run.budget_s or math.inf)
        done = min(max(by_time, self._trials / self._candidates), 1.0)
        replayed = "replayed " if self.run.replayed else ""
        text = f"{self._trials:,} {replayed}trials, {self._failures:,} failed; {activity}"
        self._bar.update(self._line, completed=100 * done, description=text)
        if self._bar.disable and time.monotonic() - self._logged_at >= _LOG_EVERY_S:
            self._logged_at = time.monotonic()
            say(f"{done:4.0%} {text}")
