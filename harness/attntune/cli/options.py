"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from attntune.cli.output import say
from attntune.dispatch.table import DispatchTable, shipped_table, table_in_results
from attntune.errors import NoGpuError
from attntune.families import registry
from attntune.gpu.device import GpuKind, best_ordinal, open_device

StudyArgument = Annotated[
    str, typer.Argument(metavar="STUDY", help="A TOML file, or a shipped study such as quick.")
]
ResultsOption = Annotated[
    Path, typer.Option("--results", metavar="DIR", help="Where runs and dispatch.json are kept.")
]
TableOption = Annotated[
    Path | None,
    typer.Option("--table", metavar="FILE", help="In place of the results folder's dispatch.json."),
]
SchedulerOption = Annotated[
    str | None,
    typer.Option("--scheduler", metavar="ADDRESS", help="Use the GPUs of this Dask scheduler."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")]


def local_gpu() -> GpuKind | None:
    """The GPU that `tune` would use, for commands that also work without one."""
    try:
        kind = open_device(best_ordinal(registry.ARCHS)).kind
    except NoGpuError:
        return None
    return kind if kind.arch in registry.ARCHS else None


def open_table(file: Path | None, results: Path) -> DispatchTable:
    table = table_in_results(results) if file is None else DispatchTable.load(file)
    say(f"Table: {table.path}" + (" (shipped)" if table is shipped_table() else ""))
    return table
