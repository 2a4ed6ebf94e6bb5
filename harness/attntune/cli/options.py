"""Arguments that several commands share."""

import re
from pathlib import Path
from typing import Annotated

import typer

from attntune.cli.output import say
from attntune.dispatch.table import DispatchTable, shipped_table, table_in_results
from attntune.errors import InputError, NoGpuError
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
    typer.Option(
        "--table", metavar="FILE", help="A table or an exported folder, in place of the results'."
    ),
]
SchedulerOption = Annotated[
    str | None,
    typer.Option("--scheduler", metavar="ADDRESS", help="Use the GPUs of this Dask scheduler."),
]
RegimeOption = Annotated[
    str | None,
    typer.Option(
        metavar="burst|sustained", help="Rest the GPU between samples, or never; else the study's."
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")]


def local_gpu() -> GpuKind | None:
    """The GPU that `tune` would use, for commands that also work without one."""
    try:
        kind = open_device(best_ordinal(registry.ARCHS)).kind
    except NoGpuError:
        return None
    return kind if kind.arch in registry.ARCHS else None


def name_words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def listed_gpu(name: str, kinds: list[GpuKind]) -> GpuKind | None:
    """By any words of its name that no other has."""
    words = name_words(name)
    exact = [kind for kind in kinds if words == name_words(kind.name)]
    matches = exact or [kind for kind in kinds if words and words <= name_words(kind.name)]
    if len({kind.name for kind in matches}) > 1:
        listing = ", ".join(repr(kind.name) for kind in matches)
        raise InputError(f"--gpu {name!r} fits several GPUs in the table. Choose from {listing}.")
    return matches[0] if matches else None


def open_table(file: Path | None, results: Path) -> DispatchTable:
    table = table_in_results(results) if file is None else DispatchTable.load(file)
    say(f"Table: {table.path}" + (" (shipped)" if table is shipped_table() else ""))
    return table
