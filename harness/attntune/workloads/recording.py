"""With ATTNTUNE_RECORD=study.toml, a program's own calls become a study, weighted by count."""

import functools
import logging
import multiprocessing.util
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from attntune.errors import InputError
from attntune.problem import Problem

if TYPE_CHECKING:
    from attntune.workloads.steps import Step

RECORD_VARIABLE = "ATTNTUNE_RECORD"
SAVE_INTERVAL_S = 2.0
_MAX_UNSAVED_SHAPES = 20_000  # they are then merged by key, and the commonest half are kept
_log = logging.getLogger("attntune")


class Recorder:
    """Counts calls, and adds them to the file every few seconds and at exit."""

    def __init__(self, path: Path) -> None:
        # Imported only while recording, and here, as an import on the thread could deadlock a fork.
        from attntune.workloads.recorded_study import RecordedStudy
        from attntune.workloads.steps import StepSample

        self.path, self._study, self._new_sample = path, RecordedStudy(path), StepSample
        self.counts_calls = True  # a server that reports its steps turns this off
        self._warned: set[str] = set()
        self._start()

    def _start(self) -> None:
        """Runs once in each process: a forked child needs its own thread, and fresh counts."""
        self._counting, self._saving = threading.RLock(), threading.Lock()
        self._unsaved: Counter[Problem] = Counter()
        self._steps = self._new_sample()
        self._process = os.getpid()
        threading.Thread(target=self._keep_saving, name="attntune-record", daemon=True).start()
        # Unlike atexit, this also runs in multiprocessing's workers, and only in this process.
        multiprocessing.util.Finalize(None, self.save, exitpriority=0)

    def counter(self, problem: Problem) -> Callable[[], None] | None:
        """A function that counts one call of the problem. It has no state of its own."""
        return functools.partial(self._count, problem) if self.counts_calls else None

    def count_step(self, step: "Step", calls: float) -> None:
        if self._process != os.getpid():
            self._start()
        with self._counting:
            self._steps.add(step, calls)

    def _count(self, problem: Problem, calls: int = 1) -> None:
        if self._process != os.getpid():
            self._start()
        with self._counting:
            self._unsaved[problem] += calls
            if len(self._unsaved) > _MAX_UNSAVED_SHAPES:
                kept = _by_key(self._unsaved).most_common(_MAX_UNSAVED_SHAPES // 2)
                self._unsaved = Counter(dict(kept))

    def _keep_saving(self) -> None:
        while True:
            time.sleep(SAVE_INTERVAL_S)
            self.save(last=False)

    def save(self, *, last: bool = True) -> None:
        """Writes the new calls. If that fails they are kept or, on the `last` try, logged."""
        with self._saving:
            with self._counting:
                calls, self._unsaved = self._unsaved, Counter()
                sample, self._steps = self._steps, self._new_sample()
            calls, steps = _by_key(calls), sample.weighted()
            if not (calls or steps):
                return
            try:
                path = self._study.add(calls, steps)
            except (OSError, InputError) as error:
                if last:
                    self._warn(
                        f"Cannot write {self.path} ({error}). Save this as a study:\n"
                        f"{self._study.text(calls, steps)}"
                    )
                    return
                self._warn(f"Cannot write {self.path} for now. The calls are still counted.")
                for problem, count in calls.items():
                    self._count(problem, count)
                for step, weight in steps:
                    self.count_step(step, weight)
                return
            if path != self.path:
                self._warn(f"{self.path} is not an unedited recording, so the calls are in {path}.")

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _log.warning("%s", message)


def active_recorder() -> Recorder | None:
    name = os.environ.get(RECORD_VARIABLE)
    return _recorder(name) if name else None


@functools.cache
def _recorder(name: str) -> Recorder:
    path = Path(name).expanduser().resolve()
    if (path.exists() and not path.is_file()) or not os.access(path.parent, os.W_OK):
        raise InputError(
            f"{RECORD_VARIABLE} is {name!r}, where no study can be written. "
            "Name a file in a folder that exists and that you may write to."
        )
    return Recorder(path)


def _by_key(calls: Counter[Problem]) -> Counter[Problem]:
    """Merges the calls that share a table key into their commonest, and drops empty calls."""
    commonest: dict[Problem, Problem] = {}
    merged: Counter[Problem] = Counter()
    for problem, count in calls.most_common():
        if problem.kv_len and problem.tokens != 0:
            merged[commonest.setdefault(problem.key, problem)] += count
    return merged
