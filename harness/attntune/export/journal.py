"""The Optuna export is a `JournalStorage` file, which optuna-dashboard opens.

It has a study for each run and problem, named `[replayed ][sustained ]RUN PROBLEM`.

- A trial's parameters are `family`, and `FAMILY.KNOB` over the range of values that were tried.
- Its value is the screening time in microseconds, so Optuna's best trial need not be the winner.
- Its state is `COMPLETE`, or `FAIL` if it failed in either stage.
- Its user attributes are `replayed`, and the other trial columns from `stage` on. A finalist also
  has `confirmed_time_us`, `confirmed_noise` and `confirmed_outcome`.
- A study's user attributes are the columns of the run and the problem, and `finalists`, which is
  the whole confirming race.

A timed finalist is not a trial of its own, so the journal counts fewer trials than the other
formats. Every trial is dated at its run's start, so use `at_s` instead of the timeline. Optuna
loads a whole journal into memory, so narrow a large export with `--gpu` or `--study`.
"""

import json
import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.storages.journal import BaseJournalBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState, create_trial

from attntune.backends.base import KnobValue
from attntune.export.outputs import open_output
from attntune.export.trials import STAGES, Search, gathered, summary
from attntune.store.folder import RunFolder
from attntune.store.records import Run


class _StreamingBackend(BaseJournalBackend):
    """Writes Optuna's records to an open file, where its own backend syncs the disk after each.

    A storage holds all that it reads back, so records are read back only while `echo` is set.
    """

    def __init__(self, file: TextIO) -> None:
        self.echo, self._file = True, file
        self._echoed: list[dict[str, Any]] = []

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        self._file.writelines(f"{json.dumps(log)}\n" for log in logs)
        self._echoed += logs if self.echo else ()

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        return self._echoed[log_number_from:]


def write(runs: Sequence[tuple[RunFolder, Run]], out: Path, force: bool = False) -> str:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    trials = 0
    with gathered(runs, out) as searches, open_output(out, force) as file:
        storage = JournalStorage(backend := _StreamingBackend(file))
        for search in searches:
            backend.echo = True
            study = _create_study(storage, search)
            for trial in _trials(search):
                backend.echo = trials == 0  # the storage needs one trial, to have an id to return
                study.add_trial(trial)
                trials += 1
    studies = f"{len(searches):,} Optuna {'study' if len(searches) == 1 else 'studies'}"
    return f"{summary(searches, trials)}, in {studies}"


def _create_study(storage: JournalStorage, search: Search) -> optuna.Study:
    mark = "replayed " if search.run.replayed else ""
    mark += "sustained " if search.run.regime == "sustained" else ""
    name = f"{mark}{search.run.id} {search.result.name}"
    study = optuna.create_study(storage=storage, study_name=name, direction="minimize")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        study.set_metric_names([f"{mark}screening time (us)"])
    finalists = [
        {"family": config.family, "config": str(config)} | _known(search.facts(trial, "confirming"))
        for config, trial in search.finalists.items()
    ]
    for key, value in _known(search.context() | {"finalists": finalists}).items():
        study.set_user_attr(key, value)
    return study


def _trials(search: Search) -> Iterator[FrozenTrial]:
    """Every value is a screening time, so that Optuna ranks like with like."""
    space: dict[str, BaseDistribution] = {"family": CategoricalDistribution(sorted(search.knobs))}
    for family, knobs in search.knobs.items():
        space |= {f"{family}.{name}": _distribution(values) for name, values in knobs.items()}
    for stage in STAGES:
        for trial in search.trials(stage):
            if stage == "confirming" and trial.timing:
                continue
            family = trial.config.family
            params = {"family": family} | {
                f"{family}.{k}": v for k, v in trial.config.knobs.items()
            }
            attrs = search.facts(trial, stage) | {"replayed": search.run.replayed}
            time_us = attrs.pop("time_us")
            if stage == "screening" and (finalist := search.finalists.get(trial.config)):
                raced = search.facts(finalist, "confirming")
                attrs["winner"] = raced["winner"]
                attrs |= {f"confirmed_{key}": raced[key] for key in ("outcome", "time_us", "noise")}
            frozen = create_trial(
                state=TrialState.COMPLETE if trial.timing else TrialState.FAIL,
                value=time_us,
                params=params,
                distributions={name: space[name] for name in params},
                user_attrs=_known(attrs),
            )
            # Optuna wants both, and a trial records neither.
            frozen.datetime_start = frozen.datetime_complete = search.run.started_at
            yield frozen


def _distribution(values: set[KnobValue]) -> BaseDistribution:
    """Sizes are ordered; names and switches are not."""
    sizes = [value for value in values if type(value) is int]
    if len(sizes) < len(values):
        return CategoricalDistribution(sorted(values, key=str))
    low = min(sizes)
    return IntDistribution(low, max(sizes), step=math.gcd(*(size - low for size in sizes)) or 1)


def _known(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
