"""With ATTNTUNE_RECORD=study.toml, a program's own calls become a study, weighted by count."""

import functools
import hashlib
import itertools
import logging
import multiprocessing.util
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import cast

from attntune.errors import InputError
from attntune.files import read_text, write_atomically
from attntune.problem import MAX_DECODE_TOKENS, Problem, length_class
from attntune.workloads import writing
from attntune.workloads.study import MAX_PROBLEMS, SCHEMA_VERSION, load_study

RECORD_VARIABLE = "ATTNTUNE_RECORD"
_LOCK_LIMIT_S = 60
_ABOUT = "A weight is a number of calls. Later programs add theirs, unless this file is edited."
_log = logging.getLogger("attntune")


class Recorder:
    def __init__(self, path: Path) -> None:
        from filelock import FileLock  # slow to import, and needed only while recording

        self.path = path
        self._lock = FileLock(path.with_name(f".{path.name}.lock"), timeout=_LOCK_LIMIT_S)
        self._counts: dict[Problem, itertools.count[int]] = {}

    def counter(self, problem: Problem) -> Callable[[], None]:
        """To be called once for each call. It is one C function, so threads lose no count."""
        return cast(
            Callable[[], None], self._counts.setdefault(problem, itertools.count()).__next__
        )

    def save(self) -> None:
        """Adds the calls to the file's, and ends this recording. It runs at exit."""
        counts, self._counts = self._counts, {}
        calls = [
            (as_workload(problem), count)
            for problem, counter in list(counts.items())
            if (count := next(counter)) and problem.kv_len and problem.tokens != 0
        ]
        if not calls:
            return
        try:
            with self._lock:
                path, earlier = _place(self.path)
                write_atomically(path, _sealed(_study_text([*earlier, *calls])).encode())
        except OSError as error:
            text = _study_text(calls)
            _log.warning("Cannot write %s (%s). Save this as a study:\n%s", self.path, error, text)
            return
        if path != self.path:
            _log.warning(
                "%s is not an unedited recording, so the calls are in %s.", self.path, path
            )


def active_recorder() -> Recorder | None:
    name = os.environ.get(RECORD_VARIABLE)
    return _recorder(name, os.getpid()) if name else None


@functools.cache
def _recorder(name: str, process: int) -> Recorder:
    """A forked child gets its own, and does not write its parent's calls again."""
    path = Path(name).expanduser().resolve()
    if (path.exists() and not path.is_file()) or not os.access(path.parent, os.W_OK):
        raise InputError(
            f"{RECORD_VARIABLE} is {name!r}, where no study can be written. "
            "Name a file in a folder that exists and that you may write to."
        )
    recorder = Recorder(path)
    # Unlike atexit, this also runs in multiprocessing's workers, and only in this process.
    multiprocessing.util.Finalize(None, recorder.save, exitpriority=0)
    return recorder


def as_workload(problem: Problem) -> Problem:
    """Lengths for a call whose own stayed on the GPU, chosen so that it keeps its key.

    No study has the key of a ragged prefill over an unpaged 16-bit cache, nor that of a call whose
    max_seqlen_q is far from what its tokens allow. Those get the nearest that a study can have.
    """
    seqlen, kv_len, seqlens, kv_lens = problem.seqlen, problem.kv_len, None, None
    if problem.tokens:
        seqlens = problem.seqlens or _spread(problem.tokens, problem.batch, seqlen)
        kv_lens = problem.kv_lens or (seqlens if kv_len == seqlen else None)
        seqlen, kv_len = max(seqlens), max(kv_lens or (kv_len,))
    elif problem.cached and not replace(problem, cached=False).cached:
        kv_lens = (kv_len,) * problem.batch
    return replace(
        problem,
        op="prefill" if problem.op == "decode" and seqlen > MAX_DECODE_TOKENS else problem.op,
        seqlen=seqlen,
        kv_len=kv_len,
        seqlens=seqlens,
        kv_lens=kv_lens or problem.kv_lens,
        tokens=None,
        cached=False,
    )


def _spread(tokens: int, batch: int, hint: int) -> tuple[int, ...]:
    """One sequence about as long as the hint, and the other tokens shared evenly."""
    least = hint if hint <= MAX_DECODE_TOKENS else length_class(hint) // 2 + 1
    longest = max(least, min(hint, tokens - (batch - 1)), -(-tokens // batch))
    longest = min(longest, tokens)
    each, more = divmod(tokens - longest, max(1, batch - 1))
    return (longest, *(each + (index < more) for index in range(batch - 1)))


def _place(wanted: Path) -> tuple[Path, list[tuple[Problem, int]]]:
    """The first of study.toml, study-2.toml and so on that is free or an unedited recording."""
    path, number = wanted, 1
    while path.exists():
        try:
            text = read_text(path)
            if not text.strip():
                break
            if text == _sealed(text.partition("\n")[2]):
                return path, [(case.problem, int(case.weight)) for case in load_study(path).cases]
        except InputError:
            pass  # unreadable, or from a newer attntune: not ours to replace
        number += 1
        path = wanted.with_stem(f"{wanted.stem}-{number}")
    return path, []


def _sealed(body: str) -> str:
    digest = hashlib.sha256(body.encode()).hexdigest()[:12]
    return f"# Recorded by attntune, checksum {digest}.\n{body}"


def _study_text(calls: Iterable[tuple[Problem, int]]) -> str:
    """Calls that share a table entry are one workload, with the lengths of the commonest."""
    by_key: dict[Problem, tuple[Problem, int]] = {}
    for problem, count in sorted(calls, key=lambda call: -call[1]):
        commonest, total = by_key.get(problem.key, (problem, 0))
        by_key[problem.key] = (commonest, total + count)
    ranked = sorted(by_key.values(), key=lambda call: (-call[1], call[0].label))
    text = writing.comment(_ABOUT)
    if len(ranked) > MAX_PROBLEMS:
        text += writing.comment(f"The {len(ranked) - MAX_PROBLEMS:,} rarest shapes are left out.")
    text += writing.assignments({"schema_version": SCHEMA_VERSION})
    for problem, count in ranked[:MAX_PROBLEMS]:
        text += "\n" + writing.workload({"weight": count} | writing.workload_keys(problem))
    return text
