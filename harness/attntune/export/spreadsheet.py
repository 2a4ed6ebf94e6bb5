"""The CSV file has a row for each trial. It is UTF-8 with a BOM, commas and decimal points.

Besides the trial columns, it has `family` and a column for each knob, which is empty where a family
has no such knob. It also has `PEER_us` and `PEER_error` for each peer. Those come from the newest
chosen run that raced peers on the same problem, GPU and regime, and `bench_run` names that run.

Text that starts with `=`, `+`, `-`, `@`, a tab or a line break gets a leading `'`, so that it is
not run as a formula. Text is cut at 32,000 characters, to fit a cell. A sheet holds 1,048,576 rows,
and the command says if there are more. Where Excel expects semicolons, or a name looks like a
number or a date, import the file with Data > From Text/CSV.
"""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from attntune.analysis.labels import spreadsheet_text
from attntune.export.outputs import open_output
from attntune.export.trials import STAGES, Search, gathered, summary
from attntune.gpu.device import GpuKind
from attntune.problem import Problem
from attntune.store.folder import RunFolder
from attntune.store.records import Run
from attntune.workloads.values import Regime

_BOM = "\ufeff"  # without it, Excel reads the system's code page
_MAX_CELL_CHARS = 32_000  # Excel holds 32,767, and spills the rest into new rows
_MAX_SHEET_ROWS = 1 << 20

_Peers = dict[tuple[GpuKind, Regime, Problem], dict[str, object]]


def write(runs: Sequence[tuple[RunFolder, Run]], out: Path, force: bool = False) -> str:
    with gathered(runs, out) as searches, open_output(out, force) as file:
        file.write(_BOM)
        # Quoted, since an import may also split at semicolons and tabs.
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(_rows(searches, _peers(runs)))
    if sum(map(len, searches)) >= _MAX_SHEET_ROWS:
        return f"{summary(searches)}, more than a sheet holds: narrow them with --gpu or --study"
    return summary(searches)


def _peers(runs: Sequence[tuple[RunFolder, Run]]) -> _Peers:
    """The peers' times and errors for each problem, from the newest run that raced them."""
    found: _Peers = {}
    for _, run in sorted(runs, key=lambda item: item[1].started_at):
        for result in run.problems:
            if columns := {k: v for peer in result.peers for k, v in peer.columns().items()}:
                key = (run.environment.gpu, run.regime, result.problem)
                found[key] = {"bench_run": run.id, **columns}
    return found


def _rows(searches: list[Search], peers: _Peers) -> Iterator[list[Any]]:
    benched = [
        peers.get((s.run.environment.gpu, s.run.regime, s.result.problem), {}) for s in searches
    ]
    peer_names = list(dict.fromkeys(name for columns in benched for name in columns))
    knobs = list(dict.fromkeys(name for search in searches for name in search.knob_names))
    headed = False
    for search, columns in zip(searches, benched, strict=True):
        context = search.context()
        trailing = [_cell(columns.get(name)) for name in peer_names]
        leading = [_cell(value) for value in context.values()]
        for stage in STAGES:
            for trial in search.trials(stage):
                facts = search.facts(trial, stage)
                if not headed:
                    yield [
                        _cell(name) for name in (*context, "family", *knobs, *facts, *peer_names)
                    ]
                    headed = True
                own = (trial.config.family, *map(trial.config.knobs.get, knobs), *facts.values())
                yield [*leading, *map(_cell, own), *trailing]


def _cell(value: object) -> object:
    if isinstance(value, tuple):
        value = str(list(value))
    if not isinstance(value, str):
        return value
    value = spreadsheet_text(value)
    return value if len(value) <= _MAX_CELL_CHARS else f"{value[:_MAX_CELL_CHARS]}..."
