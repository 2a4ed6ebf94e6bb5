"""`attntune export`."""

from pathlib import Path
from typing import Annotated

import typer

from attntune import paths
from attntune.cli.options import ResultsOption
from attntune.cli.output import say, show
from attntune.errors import InputError, suggestion

_FORMATS = ("json",)


def export(
    out: Annotated[Path, typer.Option("--out", metavar="PATH", help="Where to write it.")],
    form: Annotated[str, typer.Option("--format", metavar="|".join(_FORMATS))] = "json",
    as_of: Annotated[
        str | None,
        typer.Option("--as-of", metavar="RUN", help="The table as it was when this run ended."),
    ] = None,
    results: ResultsOption = paths.DEFAULT_RESULTS,
) -> None:
    """Write the dispatch table for deployment: today's, or an earlier one."""
    from attntune.export.table import current_table, table_as_of, write_table
    from attntune.store.naming import find_run

    if form.lower() not in _FORMATS:
        raise InputError(f"{form!r} is not a format. {suggestion(form, _FORMATS)}")
    if out.exists() and not out.is_file():
        raise InputError(f"{out} is not a file. Give --out a name such as dispatch.json.")
    if as_of is None:
        table = current_table(results)
    else:
        table = table_as_of(results, find_run(as_of, results).read())
    entries = [entry for part in table.gpus for entry in part.entries]
    if not entries:
        raise InputError(f"{results} has no tuned entry. Run `attntune tune`, or check --results.")
    if replayed := sum(entry.evidence.replayed for entry in entries):
        say(f"Warning: {replayed} of the entries come from a replay, and were not measured here.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_table(out, table)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from None
    show(f"Table: {out} ({len(entries):,} entries)")
