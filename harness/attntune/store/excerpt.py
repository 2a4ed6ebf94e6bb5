"""One problem's trials, out of a log that may be large, damaged or still being written."""

import functools
import gzip
import zlib
from dataclasses import dataclass
from pathlib import Path

import pydantic
import pydantic_core

from attntune.store.catalog import FileVersion, has_sound_times
from attntune.store.folder import FINALISTS_FILE, TRIALS_FILE
from attntune.store.records import Trial


@dataclass(frozen=True)
class Excerpt:
    trials: tuple[Trial, ...] = ()  # of the one problem
    failures: tuple[Trial, ...] = ()  # of every problem
    total: int = 0
    troubles: tuple[str, ...] = ()
    torn: str | None = None  # no trouble while the run is still writing


def screened(folder: Path, problem: str) -> Excerpt:
    return _read(folder / TRIALS_FILE, problem)


def confirmed(folder: Path, problem: str) -> Excerpt:
    return _read(folder / FINALISTS_FILE, problem)


def _read(plain: Path, problem: str) -> Excerpt:
    for path in (plain, plain.with_name(f"{plain.name}.gz")):
        try:
            return _excerpt(FileVersion.of(path), problem)
        except FileNotFoundError:
            continue
        except (OSError, EOFError, zlib.error) as error:
            return Excerpt(troubles=(f"Cannot read {path}: {error}.",))
    return Excerpt()


@functools.lru_cache(maxsize=4)
def _excerpt(file: FileVersion, problem: str) -> Excerpt:
    data = file.path.read_bytes()
    *lines, rest = (gzip.decompress(data) if file.path.suffix == ".gz" else data).split(b"\n")
    wanted = b'"problem":' + pydantic_core.to_json(problem)
    trials, failures, damaged, total = [], [], [], 0
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        if wanted in line or not _is_whole_success(line):
            trial = _parse(line)
            if trial is None:
                damaged.append(number)
                continue
            if trial.problem == problem:
                trials.append(trial)
            if trial.outcome != "ok":
                failures.append(trial)
        total += 1
    more = f", and {len(damaged) - 1:,} more" if len(damaged) > 1 else ""
    troubles = tuple(f"Skipped line {n} of {file.path}{more}: not a trial." for n in damaged[:1])
    torn = f"Skipped the last line of {file.path}: it is half-written." if rest.strip() else None
    return Excerpt(tuple(trials), tuple(failures), total, troubles, torn)


def _is_whole_success(line: bytes) -> bool:
    """By its looks: parsing the other problems' lines would take most of the time."""
    return (
        line.startswith(b'{"config":')
        and line.endswith(b"}")
        and line.count(b'"outcome":"ok"') == line.count(b'"problem":"') == 1
        and line.count(b"{") == line.count(b"}")
    )


def _parse(line: bytes) -> Trial | None:
    try:
        trial = Trial.model_validate_json(line)
    except pydantic.ValidationError:
        return None
    return trial if trial.timing is None or has_sound_times(trial.time_us) else None
