"""`attntune.tune()`."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from attntune import paths
from attntune.backends.space import load_checked_study
from attntune.search.options import Options, Progress
from attntune.search.tuner import tune_on
from attntune.store.frames import Results, load_results
from attntune.workloads.values import duration_s


class _Logged(Progress):
    def note(self, text: str) -> None:
        logging.getLogger("attntune").warning("%s", text)


def tune(
    study: str | os.PathLike[str] = "quick",
    *,
    results: str | os.PathLike[str] = paths.DEFAULT_RESULTS,
    budget: str | float | None = None,
    device: str | int = "auto",
    without: str | Iterable[str] = (),
) -> Results:
    """Does what `attntune tune` does: tunes a study, stores the run, and updates the table.

    Notes, such as that it is replaying a recording, go to the `attntune` logger.

    Example:
        results = attntune.tune("my-study.toml", budget="5m", without=["fa4"])

    Args:
        study: A TOML file, or the name of a shipped study.
        results: The folder that holds the runs and `dispatch.json`.
        budget: Seconds, or text such as `"10m"`. The default is the study's own.
        device: A GPU's number, `"all"`, `"replay"`, or `"auto"`, which replays a recording if there
            is no NVIDIA GPU.
        without: The libraries not to race, such as `"fa4"`. `*` is a wildcard.

    Returns:
        This run, as `load_results` gives it. A problem that is left without a kernel does not
        raise: see the columns `status` and `reason` of `winners`.
    """
    options = Options(
        Path(results),
        None if budget is None else duration_s(budget),
        without=(without,) if isinstance(without, str) else tuple(without),
    )
    loaded = load_checked_study(study)
    folders = tune_on(loaded, str(device).lower(), None, options, _Logged()).folders
    frames = zip(*(load_results(folder.path) for folder in folders), strict=True)
    return Results(*(pd.concat(parts, ignore_index=True) for parts in frames))
