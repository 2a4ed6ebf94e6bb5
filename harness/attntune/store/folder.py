"""A run folder on disk. One process writes it, and readers never block that one."""

import gzip
import logging
import re
import secrets
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

import filelock
import pydantic

from attntune.errors import InputError
from attntune.files import read_versioned, write_atomically
from attntune.store.records import SCHEMA_VERSION, Run, Trial

_log = logging.getLogger("attntune")
_RUN, _TRIALS = "run.json", "trials.jsonl"


def now() -> datetime:
    return datetime.now(UTC)


def new_run_id(study: str) -> str:
    """Sorts by time, and is unique across machines, so that folders merge by copying."""
    slug = re.sub(r"[^a-z0-9]+", "-", study.lower()).strip("-")[:40] or "study"
    return f"{now():%Y%m%dT%H%M%SZ}-{slug}-{secrets.token_hex(3)}"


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
        return read_versioned(self.path / _RUN, Run, SCHEMA_VERSION, "a run", remedy)

    def write(self, run: Run) -> None:
        write_atomically(self.path / _RUN, run.model_dump_json(indent=1).encode() + b"\n")

    def trials(self) -> list[Trial]:
        """Leaves out a last line that was not written to its end, and warns of damaged ones."""
        trials = []
        for number, line in enumerate(self._trial_bytes().split(b"\n")[:-1], start=1):
            try:
                trials.append(Trial.model_validate_json(line))
            except pydantic.ValidationError:
                if line.strip():
                    _log.warning("Skipped line %d of %s: not a trial.", number, self.path / _TRIALS)
        return trials

    def _trial_bytes(self) -> bytes:
        plain, packed = self.path / _TRIALS, self.path / f"{_TRIALS}.gz"
        try:
            if plain.exists():
                return plain.read_bytes()
            return gzip.decompress(packed.read_bytes()) if packed.exists() else b""
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"Cannot read the trials in {self.path}: {error}.") from None

    @contextmanager
    def appending(self) -> Iterator["TrialLog"]:
        """Claims the folder, and drops a torn last line. The claim dies with the process."""
        lock = filelock.FileLock(self.path / "run.lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"Another attntune is still running {self.path}. Stop it first."
            ) from None
        try:
            data = self._trial_bytes()
            write_atomically(self.path / _TRIALS, data[: data.rfind(b"\n") + 1])
            with (self.path / _TRIALS).open("ab") as file:
                yield TrialLog(file)
        finally:
            lock.release()


@dataclass(frozen=True)
class TrialLog:
    file: BinaryIO

    def append(self, trial: Trial) -> None:
        self.file.write(trial.model_dump_json(exclude_none=True).encode() + b"\n")
        self.file.flush()


def read_runs(path: Path) -> list[tuple[RunFolder, Run]]:
    """The runs of a results folder, oldest first, or that of one run folder.

    In a results folder, a run that cannot be read costs a warning and not the others.
    """
    if (path / _RUN).exists():
        return [(RunFolder(path), RunFolder(path).read())]
    runs = []
    for file in sorted(path.glob(f"runs/*/{_RUN}")):
        folder = RunFolder(file.parent)
        try:
            runs.append((folder, folder.read()))
        except InputError as error:
            _log.warning("Skipped a run: %s", error)
    return sorted(runs, key=lambda item: item[1].started_at)
