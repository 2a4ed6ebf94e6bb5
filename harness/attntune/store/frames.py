"""Run folders as pandas DataFrames."""

import logging
import os
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from attntune import paths
from attntune.errors import InputError
from attntune.problem import Problem
from attntune.store.folder import read_runs
from attntune.store.records import Measurement, ProblemResult, Run

_RUN_COLUMNS = ("run", "study", "kind", "gpu", "replayed", "regime")
_PROBLEM_COLUMNS = ("problem", "weight", "max_error", *(field.name for field in fields(Problem)))
_MEASUREMENT_COLUMNS = (
    "family",
    "config",
    "time_us",
    "noise",
    "tflops",
    "relative_error",
    "over_cap",
)


class Results(NamedTuple):
    runs: pd.DataFrame
    trials: pd.DataFrame
    winners: pd.DataFrame


def load_results(path: str | os.PathLike[str] = paths.DEFAULT_RESULTS) -> Results:
    """Reads a results folder, or one run folder, into three pandas DataFrames.

    A damaged run or line is left out, with a warning to the `attntune` logger.

    Example:
        runs, trials, winners = attntune.load_results("results")

    Returns:
        A named tuple of the DataFrames below. Each has the columns `run`, `study`, `kind`, `gpu`,
        `replayed` and `regime`. Group by `regime` before you compare times.

    - `runs` has a row for each run, with its status, dates, budget, driver, NVRTC, source hashes
      and bandwidth.
    - `trials` has a row for each screened config. It has the problem's fields, a column for each
      knob, `outcome`, `detail`, `time_us`, `noise`, `tflops`, `relative_error`, `max_error` and
      `over_cap`.
    - `winners` has a row for each problem of each run. It has those figures for the confirmed
      config, `status`, `reason`, the `gain` over the default, and why the search stopped. Each peer
      that raced adds columns such as `fa3_us` and `fa3_error`, and `bench --against` adds
      `against_time_us`.

    The error of a backward problem is that of its worst gradient. With dropout, peers have no
    error, because each drops other weights.
    """
    if not Path(path).is_dir():
        raise InputError(f"There is no results folder at {path}. `attntune tune` writes one.")
    runs, trials, winners = [], [], []
    for folder, run in read_runs(Path(path)):
        runs.append(_run_keys(run) | _run_details(run) | {"path": str(folder.path)})
        winners += [_run_keys(run) | _winner_row(result) for result in run.problems]
        problems = {result.name: result for result in run.problems}
        keys = {result.name: _run_keys(run) | _problem_keys(result) for result in run.problems}
        try:
            trials += [
                keys[trial.problem]
                | _measurement_row(trial, problems[trial.problem])
                | trial.model_dump(include={"outcome", "detail", "registers", "smem_bytes", "at_s"})
                for trial in folder.trials()
                if trial.problem in keys
            ]
        except InputError as error:
            logging.getLogger("attntune").warning("%s", error)
    measured = (*_RUN_COLUMNS, *_PROBLEM_COLUMNS, *_MEASUREMENT_COLUMNS)
    return Results(
        _frame(runs, (*_RUN_COLUMNS, "status")),
        _frame(trials, (*measured, "outcome")),
        _frame(winners, (*measured, "status", "default_time_us", "gain")),
    )


def _frame(rows: list[dict[str, Any]], leading: tuple[str, ...]) -> pd.DataFrame:
    """The leading columns exist even where no row has them."""
    frame = pd.DataFrame(rows)
    return frame.reindex(columns=[*leading, *(c for c in frame.columns if c not in leading)])


def _run_keys(run: Run) -> dict[str, Any]:
    row = (run.id, run.study, run.kind, run.environment.gpu.name, run.replayed, run.regime)
    return dict(zip(_RUN_COLUMNS, row, strict=True))


def _run_details(run: Run) -> dict[str, Any]:
    own = run.model_dump(exclude={"schema_version", "id", "environment", "against", "problems"})
    own["against"] = run.against and run.against.path
    return own | run.environment.model_dump(exclude={"gpu"}) | {"problems": len(run.problems)}


def _problem_keys(result: ProblemResult) -> dict[str, Any]:
    own = {"problem": result.name, "weight": result.weight, "max_error": result.max_error}
    return own | asdict(result.problem)


def _measurement_row(measurement: Measurement, result: ProblemResult) -> dict[str, Any]:
    config, timing = measurement.config, measurement.timing
    row: dict[str, Any] = {"family": config.family, "config": str(config), **config.knobs}
    if timing:
        tflops = result.problem.tflops(timing.time_us)
        row |= {"time_us": timing.time_us, "noise": timing.noise, "tflops": tflops}
    return row | {
        "relative_error": measurement.relative_error,
        "over_cap": measurement.exceeds(result.max_error),
        "disturbed": measurement.disturbed,
    }


def _winner_row(result: ProblemResult) -> dict[str, Any]:
    row = _problem_keys(result) | {"over_cap": result.over_cap}
    row |= result.model_dump(include={"status", "reason", "candidates", "self_gap"})
    if result.search:
        row |= result.search.model_dump()
    if result.watch:
        row["verdict"] = result.watch.verdict
    if result.winner:
        row |= _measurement_row(result.winner, result)
        if result.default and result.default.timing:
            default_us = result.default.time_us
            row |= {"default_time_us": default_us, "gain": default_us / result.winner.time_us}
    if result.against:
        row["against_time_us"] = result.against.time_us
    for peer in result.peers:
        row |= peer.columns()
    return row
