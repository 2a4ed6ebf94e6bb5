"""`attntune export` writes the trials of the runs for other tools, in one of three formats.

```sh
attntune export --format csv --out trials.csv   # for Excel or LibreOffice
attntune export --format t4 --out t4            # a folder of JSON files
attntune export --format optuna --out trials.log
pip install optuna-dashboard && optuna-dashboard trials.log
```

`--gpu` and `--study` choose the runs. Trials wait in a temporary file beside the export, so they
need not fit in memory. Exporting again replaces the earlier export unless that has been changed,
for example by a note made in optuna-dashboard.

- Bench runs have no trials.
- A replay has confirming times only where its recording has them.
- A pruned nightly run gives its digest, if it has one. That has screening times and failures, all
  labelled `screening`, without samples or `at_s`.
- A damaged log gives a warning, and the export lacks the rest of that run.
"""

import logging
import tempfile
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any, Literal

from attntune.analysis.labels import counted
from attntune.backends.base import Config, KnobValue
from attntune.errors import InputError
from attntune.store.folder import RunFolder
from attntune.store.records import ProblemResult, Run, Trial

Stage = Literal["screening", "confirming"]
STAGES: tuple[Stage, ...] = ("screening", "confirming")

# The columns of `Search.context` and `Search.facts`, besides the problem's own fields.
COLUMNS = {
    "run": "The run's id.",
    "study": "The name of the run's study.",
    "gpu": "The name of the GPU.",
    "replayed": "Whether the trial comes from a recording.",
    "replay_of": "The id of that recording.",
    "driver": "The version of the driver.",
    "nvrtc": "The version of NVRTC.",
    "regime": "`burst` or `sustained`. Compare times only within one regime.",
    "problem": "The problem's name. Each of its fields, such as `op` or `batch`, has a column too.",
    "weight": "The problem's weight in the study.",
    "max_error": "The study's cap on the problem's error.",
    "stage": "`screening` or `confirming`. Screening times only rank the configs, so quote the "
    "confirming ones.",
    "winner": "Whether this config won the confirming race.",
    "outcome": "`ok`, or the way in which the trial failed. A failed trial has no time.",
    "time_us": "The median time of a call, with all of its kernels, in microseconds.",
    "noise": "The standard error of that median, as a fraction of it.",
    "tflops": "The problem's FLOPs over that time, in TFLOP/s.",
    "relative_error": "The error of the worst block of rows, against the reference.",
    "over_cap": "Whether the trial passed the check but is over `max_error`. Such a trial keeps "
    "its time, so filter on this before you take the fastest. It is empty without a cap.",
    "registers": "The registers that a thread of the kernel uses.",
    "smem_bytes": "The shared memory that a block of the kernel uses.",
    "at_s": "The seconds of the budget that were spent when the trial ended.",
    "disturbed": "In a nightly run, any throttling or other process that disturbed the timing.",
    "detail": "Why the trial failed, in the words of the compiler, the check or the driver.",
}


class Search:
    """One run's trials of one problem. The screened ones wait in `spool`, not in memory."""

    def __init__(self, run: Run, result: ProblemResult, spool: IO[bytes]) -> None:
        self.run, self.result = run, result
        self.finalists: dict[Config, Trial] = {}
        self.knobs: dict[str, dict[str, set[KnobValue]]] = {}  # family -> knob -> values tried
        self._spool, self._offsets = spool, array("q")
        self._flops = result.problem.flops

    def __len__(self) -> int:
        return len(self._offsets) + len(self.finalists)

    def add(self, trial: Trial, stage: Stage) -> None:
        knobs = self.knobs.setdefault(trial.config.family, {})
        for name, value in trial.config.knobs.items():
            knobs.setdefault(name, set()).add(value)
        finalist = self.finalists.get(trial.config)
        if stage == "confirming":
            self.finalists[trial.config] = trial
        elif trial.timing or trial != finalist:  # RunFolder.tried() repeats failed finalists
            self._offsets.append(self._spool.tell())
            self._spool.write(trial.line())
            # Where its recording has no race, a replay logs screening figures as finalists.
            if self.run.replayed and finalist and trial.timing and trial.timing == finalist.timing:
                del self.finalists[trial.config]

    def trials(self, stage: Stage) -> Iterator[Trial]:
        if stage == "confirming":
            yield from self.finalists.values()
            return
        for offset in self._offsets:
            self._spool.seek(offset)
            yield Trial.model_validate_json(self._spool.readline())

    @property
    def knob_names(self) -> list[str]:
        return list(dict.fromkeys(name for knobs in self.knobs.values() for name in knobs))

    def context(self) -> dict[str, Any]:
        """The run's and the problem's fields, which are the same for all these trials."""
        run, environment = self.run, self.run.environment
        return {
            "run": run.id,
            "study": run.study,
            "gpu": environment.gpu.name,
            "replayed": run.replayed,
            "replay_of": run.replay_of,
            "driver": environment.driver,
            "nvrtc": environment.nvrtc,
            "regime": run.regime,
            "problem": self.result.name,
            "weight": self.result.weight,
            "max_error": self.result.max_error,
        } | asdict(self.result.problem)

    def facts(self, trial: Trial, stage: Stage) -> dict[str, Any]:
        """A trial's outcome and figures, with None for what was not recorded."""
        timing, winner, cap = trial.timing, self.result.winner, self.result.max_error
        return {
            "stage": stage,
            "winner": stage == "confirming" and bool(winner and winner.config == trial.config),
            "outcome": trial.outcome,
            "time_us": timing and timing.time_us,
            "noise": timing and timing.noise,
            "tflops": timing and float(f"{self._flops / timing.time_us / 1e6:.6g}"),
            "relative_error": trial.relative_error,
            "over_cap": trial.exceeds(cap) if cap and trial.relative_error is not None else None,
            "registers": trial.registers,
            "smem_bytes": trial.smem_bytes,
            "at_s": trial.at_s or None,  # pruning zeroes it
            "disturbed": trial.disturbed,
            "detail": trial.detail,
        }


@contextmanager
def gathered(runs: Sequence[tuple[RunFolder, Run]], out: Path) -> Iterator[list[Search]]:
    """The searches that have trials. Logs are read once, since a run may still be writing them."""
    # Beside the export, because the system's temporary folder is often in memory.
    with tempfile.TemporaryFile(dir=out if out.is_dir() else out.resolve().parent) as spool:
        searches: list[Search] = []
        for folder, run in {run.id: (folder, run) for folder, run in runs}.values():
            by_name = {result.name: Search(run, result, spool) for result in run.problems}
            for trial, stage in _logged(folder):
                if trial.problem in by_name:
                    by_name[trial.problem].add(trial, stage)
            searches += filter(len, by_name.values())
        if not searches:
            raise InputError(
                "There are no trials to export (bench runs have none, and pruning removes them): "
                "run `attntune tune`, or choose other runs."
            )
        yield searches


def _logged(folder: RunFolder) -> Iterator[tuple[Trial, Stage]]:
    """Finalists first. A damaged log costs a warning, and not the other runs."""
    try:
        yield from ((trial, "confirming") for trial in folder.finalists())
        yield from ((trial, "screening") for trial in folder.tried())
    except InputError as error:
        logging.getLogger("attntune").warning("%s The export lacks the rest of that run.", error)


def summary(searches: Sequence[Search], trials: int | None = None) -> str:
    replayed = {search.run.id: search.run.replayed for search in searches}
    total = sum(map(len, searches)) if trials is None else trials
    text = f"{counted(total, 'trial')} of {counted(len(replayed), 'run')}"
    return f"{text} ({sum(replayed.values())} replayed)" if any(replayed.values()) else text
