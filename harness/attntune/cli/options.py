"""Arguments that several commands share, and what they name."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from attntune import paths
from attntune.backends import registry
from attntune.cli.output import say
from attntune.dispatch.table import DispatchTable, shipped_table, table_in_results
from attntune.errors import InputError, NoGpuError
from attntune.gpu.device import GpuKind, best_ordinal, open_device
from attntune.store.folder import RUN_FILE


def _results_folder(results: Path) -> Path:
    """Checks `--results`. The folder need not exist, since a tune may be about to make it."""
    if results.exists() and not results.is_dir():
        raise InputError(f"{results} is not a folder. Give --results the one that holds runs/.")
    if results.name == "runs" and any(results.glob(f"*/{RUN_FILE}")):
        raise InputError(f"{results} is inside a results folder. Give --results {results.parent}.")
    return results


def _existing_results_folder(results: Path) -> Path:
    """Checks `--results`. Only the default folder may be missing, as before the first tune."""
    if not results.exists() and results != paths.DEFAULT_RESULTS:
        raise InputError(f"There is no folder {results}. Give --results the one that holds runs/.")
    return _results_folder(results)


StudyArgument = Annotated[
    str, typer.Argument(metavar="STUDY", help="A TOML file, or the name of a shipped study.")
]
_results_option = functools.partial(
    typer.Option,
    "--results",
    metavar="DIR",
    help="The folder that holds the runs and `dispatch.json`.",
)
ResultsOption = Annotated[Path, _results_option(callback=_results_folder)]
ExistingResultsOption = Annotated[Path, _results_option(callback=_existing_results_folder)]
WithoutOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATTERN",
        help="Leave out the peers whose names match or start so, such as `fa4`. `*` is a "
        "wildcard. Can be repeated.",
    ),
]
TableOption = Annotated[
    Path | None,
    typer.Option(
        "--table",
        metavar="FILE",
        help="Use this table or exported folder instead of the results folder's table.",
    ),
]
SchedulerOption = Annotated[
    str | None,
    typer.Option("--scheduler", metavar="ADDRESS", help="Use the GPUs of this Dask scheduler."),
]
RegimeOption = Annotated[
    str | None,
    typer.Option(
        metavar="burst|sustained",
        help="Rest the GPU between samples, or keep it busy. The default is the study's.",
    ),
]
ForceOption = Annotated[
    bool, typer.Option("--force", help="Overwrite files that are not attntune's, or were edited.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def local_gpu() -> GpuKind | None:
    """The GPU that `tune` would use, for commands that also work without one."""
    try:
        kind = open_device(best_ordinal(registry.ARCHS)).kind
    except NoGpuError:
        return None
    return kind if kind.arch in registry.ARCHS else None


def local_arch() -> str:
    """The architecture of `local_gpu()`, or Hopper's if there is none."""
    return gpu.arch if (gpu := local_gpu()) else "sm_90"


def open_table(file: Path | None, results: Path) -> DispatchTable:
    table = table_in_results(results) if file is None else DispatchTable.load(file)
    say(f"Table: {table.path}" + (" (shipped)" if table is shipped_table() else ""))
    return table


@contextmanager
def writing_to(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from None
