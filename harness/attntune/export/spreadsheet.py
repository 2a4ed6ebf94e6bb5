"""Trials as CSV, for Excel and LibreOffice."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from attntune.export.trials import STAGES, Search, check_replaceable, gathered, replacing, summary
from attntune.store.folder import RunFolder
from attntune.store.records import Run

_BOM = "\ufeff"  # without it, Excel reads the system's code page
_SIGNATURE = f'{_BOM}"run","study","gpu","replayed",'
_MAX_CELL_CHARS = 32_000  # Excel holds 32,767, and spills the rest into new rows
_MAX_SHEET_ROWS = 1 << 20


def write(runs: Sequence[tuple[RunFolder, Run]], out: Path) -> str:
    check_replaceable(out, _SIGNATURE)
    with gathered(runs, out) as searches, replacing(out) as file:
        file.write(_BOM)
        # Quoted, since an import may also split at semicolons and tabs.
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(_rows(searches))
    if sum(map(len, searches)) >= _MAX_SHEET_ROWS:
        return f"{summary(searches)}, more than a sheet holds: narrow them with --gpu or --study"
    return summary(searches)


def _rows(searches: list[Search]) -> Iterator[list[Any]]:
    knobs = list(dict.fromkeys(name for search in searches for name in search.knob_names))
    headed = False
    for search in searches:
        context = search.context()
        leading = [_cell(value) for value in context.values()]
        for stage in STAGES:
            for trial in search.trials(stage):
                facts = search.facts(trial, stage)
                if not headed:
                    yield [_cell(name) for name in (*context, "family", *knobs, *facts)]
                    headed = True
                own = (trial.config.family, *map(trial.config.knobs.get, knobs), *facts.values())
                yield [*leading, *map(_cell, own)]


def _cell(value: object) -> object:
    """A spreadsheet runs text that starts like a formula, even in quotes."""
    if isinstance(value, tuple):
        value = str(list(value))
    if not isinstance(value, str):
        return value
    if value.startswith(("\t", "\r", "\n")) or value.lstrip().startswith(("=", "+", "-", "@")):
        value = f"'{value}"
    return value if len(value) <= _MAX_CELL_CHARS else f"{value[:_MAX_CELL_CHARS]}..."
