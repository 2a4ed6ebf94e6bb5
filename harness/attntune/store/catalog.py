"""An index of a results folder that stays quick with years of runs in it.

A year of run.json files is some 100 MB. So only their heads are read up front, and a whole run, or
one problem's line of it, when something asks. Nothing here locks or writes a file.
"""

import functools
import json
import math
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import pydantic

from attntune import paths
from attntune.errors import InputError
from attntune.problem import Problem
from attntune.store.folder import RUN_FILE, RunFolder
from attntune.store.records import ProblemResult, Run

Origin = Literal["measured", "shipped", "replayed"]

# The layout of RunFolder.write. A file in any other is parsed whole.
_PROBLEMS_START, _PROBLEMS_END = b',\n "problems": [\n{"name":', b"}\n]}\n"
_NAME = re.compile(rb'\n\{"name":("(?:[^"\\]|\\.)*")')
_HEAD_BYTES = 8192
_CHECK_ALL_BELOW_BYTES = 4 << 20


@dataclass(frozen=True)
class FileVersion:
    """As a cache key, it misses once the file has been replaced or has grown."""

    path: Path
    inode: int
    modified_ns: int
    size_bytes: int

    @staticmethod
    def of(path: Path) -> "FileVersion":
        status = path.stat()
        return FileVersion(path, status.st_ino, status.st_mtime_ns, status.st_size)


@dataclass(frozen=True)
class RunHead:
    file: FileVersion
    origin: Origin
    info: Run = field(compare=False)  # without its problems
    line_per_problem: bool

    @property
    def folder(self) -> Path:
        return self.file.path.parent

    @property
    def gpu(self) -> str:
        return self.info.environment.gpu.name


class Catalog:
    """The runs that can be read, oldest first, and a sentence for each thing that could not be."""

    def __init__(self, results: Path, shipped: bool | None = None) -> None:
        """Unless told, it includes the shipped runs until the folder has a measured one."""
        self.results = results
        self.troubles: list[str] = []
        own = self._scan(results)
        self.has_own = bool(own)
        has_measured = any(h.origin != "replayed" and h.info.status == "complete" for h in own)
        self.with_shipped = not has_measured if shipped is None else shipped
        below = self._scan(paths.REFERENCE, "shipped") if self.with_shipped else []
        unique = {head.info.id: head for head in (*below, *own)}
        self.heads = sorted(unique.values(), key=lambda head: head.info.started_at)

    def complain(self, sentence: str) -> None:
        if sentence not in self.troubles:
            self.troubles.append(sentence)

    def run(self, head: RunHead) -> Run | None:
        run = _whole_run(head.file)
        if isinstance(run, str):
            self.complain(run)
            return None
        return run

    def problem_names(self, head: RunHead) -> frozenset[str]:
        if head.line_per_problem and (names := _problem_names(head.file)):
            return names
        run = self.run(head)
        return frozenset(result.name for result in run.problems) if run else frozenset()

    def result_for(self, head: RunHead, problem: Problem) -> ProblemResult | None:
        """Matched by shape, since names change and are reused."""
        if head.line_per_problem:
            try:
                return _result_line(head.file, problem)
            except (OSError, ValueError):
                pass  # reading the whole file finds the words for it
        run = self.run(head)
        return next((r for r in run.problems if r.problem == problem), None) if run else None

    def _scan(self, results: Path, origin: Origin = "measured") -> list[RunHead]:
        heads = []
        for file in self._run_files(results):
            head = _head(file, origin)
            if isinstance(head, str):
                self.complain(head)
            else:
                heads.append(head)
        if sum(head.file.size_bytes for head in heads) < _CHECK_ALL_BELOW_BYTES:
            return [head for head in heads if self.run(head)]
        return heads

    def _run_files(self, results: Path) -> list[FileVersion]:
        runs, files = results / "runs", []
        try:
            single = (results / RUN_FILE).exists()
            folders = [results] if single else [runs / name for name in sorted(os.listdir(runs))]  # noqa: PTH208 (Paths sort slowly)
        except FileNotFoundError:
            return []
        except OSError as error:
            self.complain(f"Cannot list {runs}: {error.strerror}.")
            return []
        for folder in folders:
            try:
                files.append(FileVersion.of(folder / RUN_FILE))
            except (FileNotFoundError, NotADirectoryError):
                continue  # not a run, or one that is being created
            except OSError as error:
                self.complain(f"Cannot read {folder / RUN_FILE}: {error.strerror}.")
        return files


def has_sound_times(*times_us: float) -> bool:
    return all(0 < time_us < math.inf for time_us in times_us)


def _checked(result: ProblemResult, file: Path) -> ProblemResult:
    """Times are divided by, and their logarithms taken."""
    timed = (result.winner, result.default, *result.peers)
    if not has_sound_times(*(item.timing.time_us for item in timed if item and item.timing)):
        raise InputError(
            f"{file} gives {result.name} a time that is not above zero. "
            "Restore the file, or move its folder away."
        )
    return result


def checked_run(folder: RunFolder) -> Run:
    run = folder.read()
    for result in run.problems:
        _checked(result, folder.path / RUN_FILE)
    return run


@functools.lru_cache(maxsize=96)
def _whole_run(file: FileVersion) -> Run | str:
    try:
        return checked_run(RunFolder(file.path.parent))
    except InputError as error:
        return str(error)


@functools.lru_cache(maxsize=1 << 14)
def _head(file: FileVersion, origin: Origin) -> RunHead | str:
    quick = _quick_head(file.path)
    run = quick or _whole_run(file)
    if isinstance(run, str):
        return run
    info = run.model_copy(update={"problems": ()})
    return RunHead(file, "replayed" if run.replayed else origin, info, quick is not None)


def _quick_head(path: Path) -> Run | None:
    try:
        with path.open("rb") as file:
            head, found, _ = file.read(_HEAD_BYTES).partition(_PROBLEMS_START)
            file.seek(-len(_PROBLEMS_END), os.SEEK_END)
            if found and file.read() == _PROBLEMS_END:
                run = Run.model_validate_json(head + b', "problems": []}')
                return run if "schema_version" in run.model_fields_set else None
    except (OSError, pydantic.ValidationError):
        pass
    return None


@functools.lru_cache(maxsize=256)
def _problem_names(file: FileVersion) -> frozenset[str] | None:
    try:
        return frozenset(json.loads(b"[%s]" % b",".join(_NAME.findall(file.path.read_bytes()))))
    except (OSError, ValueError):
        return None


@functools.lru_cache(maxsize=1 << 12)
def _result_line(file: FileVersion, problem: Problem) -> ProblemResult | None:
    """Parses only the lines that mention the problem's sizes."""
    data = file.path.read_bytes()
    sizes = ("seqlen", "batch", "heads", "head_dim", "kv_len")
    first, *others = (f'"{size}":{getattr(problem, size)}'.encode() for size in sizes)
    end = 0
    while (found := data.find(first, end)) >= 0:
        end = data.index(b"\n", found)
        line = data[data.rfind(b"\n", 0, found) + 1 : end].removesuffix(b",")
        if all(other in line for other in others):
            result = ProblemResult.model_validate_json(line)
            if result.problem == problem:
                return _checked(result, file.path)
    return None
