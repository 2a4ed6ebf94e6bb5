"""A results folder holds a folder for each run, and the table that is made from the runs.

```
results/
  dispatch.json         the dispatch table
  history.json          the order of the runs, and the failed configs
  summary.md            the newest nightly run's verdicts
  report.html           the newest nightly run's report
  .attntune-checksums   tells whether those two have been edited
  runs/20261225T103615Z-grid-96e535/
    run.json            the summary, which is replaced atomically
    trials.jsonl        a line for each screened config
    finalists.jsonl     a line for each candidate of a confirming race
    summary.md          a nightly run's verdicts
    table.pending       an empty file, while a complete run has not reached the table
    tried.jsonl.gz      replaces both logs in a pruned run: the trials without their samples
```

Run folders have unique names, so results from several machines merge by copying. The next `tune`
then brings the table up to date with all of them. One process writes a run, and readers never block
it. You may gzip the `.jsonl` files of a finished run.
"""

import gzip
import itertools
import logging
import re
import secrets
import zlib
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

import filelock
import msgspec

from attntune import paths
from attntune.errors import InputError
from attntune.files import read_versioned, write_atomically
from attntune.store.history import History
from attntune.store.records import SCHEMA_VERSION, Run, Trial

_log = logging.getLogger("attntune")
RUN_FILE, TRIALS_FILE, FINALISTS_FILE = "run.json", "trials.jsonl", "finalists.jsonl"
TABLE_PENDING = "table.pending"
_DIGEST = "tried.jsonl"  # only ever gzipped


def now() -> datetime:
    return datetime.now(UTC)


def new_run_id(study: str) -> str:
    """Sorts by time, and is unique across machines, so that folders merge by copying."""
    slug = re.sub(r"[^a-z0-9]+", "-", study.lower()).strip("-")[:40] or "study"
    return f"{now():%Y%m%dT%H%M%SZ}-{slug}-{secrets.token_hex(3)}"


class _TrialOutline(msgspec.Struct, gc=False):
    problem: str
    outcome: str


_read_outline = msgspec.json.Decoder(_TrialOutline).decode


def parse_trial(line: bytes, problems: Container[str] | None = None) -> Trial | None:
    """None for an `ok` trial that is not of `problems`: skipping one is ten times as fast."""
    if problems is not None:
        outline = _read_outline(line)
        if outline.outcome == "ok" and outline.problem not in problems:
            return None
    return Trial.model_validate_json(line)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @staticmethod
    def create(results: Path, run: Run) -> "RunFolder":
        folder = RunFolder(results / "runs" / run.id)
        try:
            folder.path.mkdir(parents=True)
            folder.write(run)
        except OSError as error:
            raise InputError(
                f"Cannot write to {results}: {error.strerror}. Choose another with --results."
            ) from None
        return folder

    def read(self) -> Run:
        remedy = "Restore the file, or move its folder away."
        return read_versioned(self.path / RUN_FILE, Run, SCHEMA_VERSION, "a run", remedy)

    def write(self, run: Run) -> None:
        """A line for each problem keeps a large run small, and easy to search and to diff."""
        head = run.model_dump_json(indent=1, exclude={"problems"}).removesuffix("\n}")
        lines = ",\n".join(result.model_dump_json(exclude_none=True) for result in run.problems)
        write_atomically(self.path / RUN_FILE, f'{head},\n "problems": [\n{lines}\n]}}\n'.encode())

    def ended_at(self, run: Run) -> datetime:
        """When it ended, or else started. For a date in the future, the file's is a better guess,
        unless the run is a shipped one, whose file is as old as the installation.
        """
        stated = run.finished_at or run.started_at
        with suppress(OSError):
            if stated > now() and not self.path.is_relative_to(paths.REFERENCE):
                written = datetime.fromtimestamp((self.path / RUN_FILE).stat().st_mtime, UTC)
                return min(stated, written)
        return stated

    def trials(self) -> list[Trial]:
        return list(self._records(TRIALS_FILE))

    def tried(self) -> Iterator[Trial]:
        """The screened trials, or a pruned run's digest of them, then the failed finalists."""
        yield from self._records(TRIALS_FILE if self.log_path(TRIALS_FILE) else _DIGEST)
        yield from (trial for trial in self.finalists() if trial.timing is None)

    def failures(self, and_all_of: Container[str] = ()) -> Iterator[Trial]:
        """The trials and finalists that failed, and all those of the named problems."""
        for name in (TRIALS_FILE if self.log_path(TRIALS_FILE) else _DIGEST, FINALISTS_FILE):
            yield from self._records(name, and_all_of)

    def size_bytes(self) -> int:
        logs = filter(None, map(self.log_path, (RUN_FILE, TRIALS_FILE, FINALISTS_FILE)))
        return sum(path.stat().st_size for path in logs)

    @property
    def has_tried(self) -> bool:
        return bool(self.log_path(TRIALS_FILE) or self.log_path(_DIGEST))

    def finalists(self) -> list[Trial]:
        """A problem that was confirmed again after a resume keeps its later figures."""
        return list({(t.problem, t.config): t for t in self._records(FINALISTS_FILE)}.values())

    def _records(self, name: str, problems: Container[str] | None = None) -> Iterator[Trial]:
        """Warns of damaged lines, and leaves them out. `problems` is as for `parse_trial`."""
        for number, line in enumerate(self._whole_lines(name), start=1):
            try:
                if line.strip() and (trial := parse_trial(line, problems)):
                    yield trial
            except ValueError:
                _log.warning("Skipped line %d of %s: not a trial.", number, self.path / name)

    def log_path(self, name: str) -> Path | None:
        return next((p for p in (self.path / name, self.path / f"{name}.gz") if p.exists()), None)

    def lines(self, name: str) -> Iterator[bytes]:
        """A log's lines, gzipped or not. The last one may be torn, or still being written."""
        try:
            if path := self.log_path(name):
                with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
                    yield from file
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"Cannot read {name} in {self.path}: {error}.") from None

    def _whole_lines(self, name: str) -> Iterator[bytes]:
        return itertools.takewhile(lambda line: line.endswith(b"\n"), self.lines(name))

    def prune(self, *, digest: bool) -> None:
        """Deletes the logs, unless a run is writing them. run.json stays.

        With `digest`, each config's outcome and time are kept, without samples, for later nights.
        """
        packed = self.path / f"{_DIGEST}.gz"
        if not self.log_path(TRIALS_FILE) and (digest or not packed.exists()):
            return
        with suppress(filelock.Timeout), self._lock().acquire(blocking=False):
            if not digest:
                packed.unlink(missing_ok=True)
            elif self.log_path(TRIALS_FILE):
                write_atomically(packed, self._digest())
            for name in (TRIALS_FILE, FINALISTS_FILE):
                while log := self.log_path(name):
                    log.unlink()

    def _digest(self) -> bytes:
        lines = []
        for trial in self.tried():
            timing = trial.timing and trial.timing.model_copy(update={"samples_us": ()})
            dropped = {"timing": timing, "at_s": 0.0, "registers": None, "smem_bytes": None}
            lines.append(trial.model_copy(update=dropped).line())
        return gzip.compress(b"".join(lines))

    def _lock(self) -> filelock.BaseFileLock:
        return filelock.FileLock(self.path / "run.lock")

    @contextmanager
    def appending(self) -> Iterator["Logs"]:
        """Locks the folder and opens its logs, without torn last lines. An exit frees the lock."""
        try:
            lock = self._lock().acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"Another attntune is still running {self.path}. Stop it first."
            ) from None
        with lock, ExitStack() as stack:
            logs = []
            for name in (TRIALS_FILE, FINALISTS_FILE):
                write_atomically(self.path / name, b"".join(self._whole_lines(name)))
                logs.append(TrialLog(stack.enter_context((self.path / name).open("ab"))))
            yield Logs(*logs)


@dataclass(frozen=True)
class TrialLog:
    file: BinaryIO

    def append(self, trial: Trial) -> None:
        self.file.write(trial.line())
        self.file.flush()


@dataclass(frozen=True)
class Logs:
    trials: TrialLog
    finalists: TrialLog


def read_runs(path: Path) -> list[tuple[RunFolder, Run]]:
    """The runs of a results folder, oldest first, or that of one run folder.

    In a results folder, a run that cannot be read costs a warning and not the others.
    """
    if (path / RUN_FILE).exists():
        return [(RunFolder(path), RunFolder(path).read())]
    runs = []
    for file in sorted(path.glob(f"runs/*/{RUN_FILE}")):
        folder = RunFolder(file.parent)
        try:
            runs.append((folder, folder.read()))
        except InputError as error:
            _log.warning("Skipped a run: %s", error)
    dates = {run.id: folder.ended_at(run) for folder, run in runs}
    ranks = History.read(path).ranks_with(dates, now())
    return sorted(runs, key=lambda item: ranks[item[1].id])
