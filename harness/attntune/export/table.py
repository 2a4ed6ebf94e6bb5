"""Each run is applied to its results folder's table once.

When a tune or a nightly run ends, it locks the table, and applies the runs that `history.json` does
not list yet. Those are its own run, and any that were copied in. The entries of other problems and
other GPUs stay, even if their runs have been deleted, and so does a rollback.

- A `run.json` that is cut short, or has an impossible figure such as a time of 0, is skipped with a
  warning until you restore it.
- Without `dispatch.json`, the next update rebuilds the table from all runs.
- Without `history.json`, the next update reads all runs once, and orders them by their dates.
"""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path

import filelock

from attntune import paths
from attntune.analysis import labels
from attntune.dispatch.schema import GpuEntries, TableFile, read_table_file
from attntune.errors import InputError
from attntune.export.builder import TableBuilder
from attntune.export.caps import lifted_cap_notes
from attntune.export.table_text import write_table
from attntune.store.catalog import FileVersion, read_head
from attntune.store.folder import RUN_FILE, TABLE_PENDING, RunFolder, now
from attntune.store.history import History, Rollback, SeenRun
from attntune.store.records import Run

_log = logging.getLogger("attntune")


def merged(table: TableFile, runs: Iterable[Run]) -> TableFile:
    """The table in its usual order, with the winners of runs whose dates can be trusted."""
    runs = sorted(runs, key=lambda run: run.finished_at or run.started_at)
    builder = TableBuilder(table.gpus, {run.id: rank for rank, run in enumerate(runs)})
    for run in runs:
        builder.add_winners(run)
    return builder.table()


def stored_table(results: Path) -> TableFile:
    path = paths.table_in(results)
    return read_table_file(path) if path.exists() else TableFile()


def update_table(results: Path) -> list[str]:
    """Applies the runs that are new to the folder. Two processes may do this at once.

    Gives a sentence for each entry that is withdrawn, cap that is lifted and change of regime.
    """
    with filelock.FileLock(results / "dispatch.lock"):
        before, history = stored_table(results), History.read(results)
        unchanged = history.model_copy(deep=True)
        after = _with_new_runs(results, before, history)
        if history.rollbacks != unchanged.rollbacks:  # the new table no longer shows the rollback
            unchanged.model_copy(update={"rollbacks": history.rollbacks}).write(results)
        # In this order, a crash in between only has the same runs applied again.
        write_table(paths.table_in(results), after)
        history.write(results)
    return [
        *_new_failures(before, after),
        *lifted_cap_notes(before, after),
        *_regime_changes(before, after),
    ]


def current_table(results: Path) -> TableFile:
    """What `update_table` would write."""
    return _with_new_runs(results, stored_table(results), History.read(results))


def table_as_of(results: Path, last: Run) -> TableFile:
    """The table when `last` ended, less the configs that are known by now to fail."""
    if last.status != "complete" or last.finished_at is None:
        raise InputError(f"{last.id} did not finish, so it left no table. Name a run that did.")
    history = History.read(results)
    current = _with_new_runs(results, stored_table(results), history)
    if last.id not in history.ranks():  # a run from another folder is placed by its date
        history.add([SeenRun(id=last.id, ended_at=last.finished_at)], now())
    ranks, behind = history.ranks(), set(history.runs_applied_by(last.id))

    # An entry's run may have been deleted, so entries unchanged since come from today's table.
    standing = []
    for part in current.gpus:
        entries = [
            entry
            for entry in part.entries
            if entry.evidence.run in behind
            or (entry.evidence.run not in ranks and entry.evidence.measured_at <= last.finished_at)
        ]
        standing.append(GpuEntries(gpu=part.gpu, entries=entries, failures=part.failures))
    builder = TableBuilder(standing, ranks)
    for folder in _run_folders(results):
        # A run that cannot be read has had its warning.
        with contextlib.suppress(InputError):
            head = read_head(FileVersion.of(folder.path / RUN_FILE))
            if not isinstance(head, str) and head.info.id in behind:
                builder.add_winners(folder.read())
    builder.withdraw_failed()
    return builder.table()


def _run_folders(results: Path) -> list[RunFolder]:
    return [RunFolder(file.parent) for file in sorted(results.glob(f"runs/*/{RUN_FILE}"))]


def _with_new_runs(results: Path, table: TableFile, history: History) -> TableFile:
    """The table with the new runs applied. It reads only those, and adds them to `history`."""
    path, seen = paths.table_in(results), {run.id: run for run in history.runs}
    folders, arrivals = _new_runs(results, seen, everything=not path.exists())
    history.add(arrivals, now())
    undone = []
    if rolled_back_to := table.provenance and table.provenance.as_of:
        # With no history, the file's date tells which runs it undid.
        copied_at = datetime.fromtimestamp(path.stat().st_ctime, UTC)
        earlier = seen.values() or (run for run in history.runs if run.ended_at <= copied_at)
        if undone := [run.id for run in earlier if run.unfinished_bytes is None]:
            history.rollbacks.append(Rollback(to=rolled_back_to, after=undone[-1]))

    builder = TableBuilder((*table.gpus, *history.failures), history.ranks())
    new = {run.id for run in arrivals}
    for run_id in [run.id for run in history.runs if run.id in folders]:
        try:
            run = folders[run_id].read()
        except InputError as error:
            _log.warning("Skipped a run: %s", error)
            history.runs = [each for each in history.runs if each.id != run_id]
            continue
        if run_id not in undone:
            builder.add_winners(run)
        if run_id in new:
            builder.add_checks(folders[run_id], run)
    builder.withdraw_failed()
    updated = builder.table()
    history.failures = [
        GpuEntries(gpu=part.gpu, entries=[], failures=part.failures)
        for part in updated.gpus
        if part.failures
    ]
    return updated


def _new_runs(
    results: Path, seen: dict[str, SeenRun], *, everything: bool
) -> tuple[dict[str, RunFolder], list[SeenRun]]:
    """The folders to read, by their runs' ids, and those runs that are new or have gone on."""
    folders, arrivals = {}, {}
    for folder in _run_folders(results):
        known = seen.get(folder.path.name)
        pending = (folder.path / TABLE_PENDING).exists()  # it can be resumed, and so end again
        if known and known.unfinished_bytes is None and not (everything or pending):
            continue
        try:
            size_bytes = folder.size_bytes()
            if known and known.unfinished_bytes == size_bytes:
                continue
            head = read_head(FileVersion.of(folder.path / RUN_FILE))
        except OSError as error:
            head = f"Cannot read {folder.path}: {error.strerror}."
        if isinstance(head, str):
            _log.warning("Skipped a run: %s", head)
            continue
        run_id, finished = head.info.id, head.info.status == "complete"
        resumed = pending and known and known.ended_at != head.ended_at
        if resumed or run_id not in seen or seen[run_id].unfinished_bytes is not None:
            unfinished_bytes = None if finished else size_bytes
            arrivals[run_id] = SeenRun(
                id=run_id, ended_at=head.ended_at, unfinished_bytes=unfinished_bytes
            )
        if everything or run_id in arrivals:
            folders[run_id] = folder
    return folders, list(arrivals.values())


def _new_failures(before: TableFile, after: TableFile) -> Iterator[str]:
    held = {part.gpu: part for part in before.gpus}
    for part in after.gpus:
        old = held.get(part.gpu, GpuEntries(gpu=part.gpu, entries=[]))
        failed = {each.config for each in part.failures} - {each.config for each in old.failures}
        lost = {e.problem.key for e in old.entries} - {e.problem.key for e in part.entries}
        if failed:
            yield (
                f"{labels.counted(len(failed), 'config')} failed on the {part.gpu.name}. Lookup "
                "offers none of the table's `failures` there until it passes again."
            )
        if lost:
            yield (
                f"Removed {len(lost):,} of the table's entries for the {part.gpu.name}, as their "
                "configs have failed. Tune their problems again."
            )


def _regime_changes(before: TableFile, after: TableFile) -> Iterator[str]:
    held = {(part.gpu, e.problem.key): e.evidence for part in before.gpus for e in part.entries}
    changes = Counter(
        (old.regime, entry.evidence.regime)
        for part in after.gpus
        for entry in part.entries
        if (old := held.get((part.gpu, entry.problem.key))) and old.regime != entry.evidence.regime
    )
    for (was, became), count in changes.items():
        yield (
            f"Winners of the {became} regime have replaced {count:,} of the table's {was} entries. "
            "To keep a table for each regime, give each its own --results."
        )
