"""The study file that recorded calls are added to."""

import contextlib
import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from attntune.errors import InputError
from attntune.files import read_bytes, write_atomically
from attntune.problem import MAX_DECODE_TOKENS, Problem, length_class
from attntune.workloads import writing
from attntune.workloads.steps import MAX_STEPS, Step, StepSample, WeightedSteps
from attntune.workloads.study import MAX_PROBLEMS, MAX_STUDY_MIB, SCHEMA_VERSION, parse_study

_LOCK_LIMIT_S = 60
_HEAD = f"""\
# A weight is a number of calls. Later programs add theirs, unless this file is edited.
# Beyond {MAX_PROBLEMS:,} shapes, the rarest are left out.
schema_version = {SCHEMA_VERSION}
"""
# Saving runs inside the user's program, so it changes only the weights of the file's workloads. The
# rest of each, its body, is rendered or parsed once. Only a server's steps have names.
_WORKLOAD_START = "\n[[workload]]\nweight = "
_WORKLOAD = re.compile(rf"{re.escape(_WORKLOAD_START)}([\d.]+)\n((?:.+\n)+)")
_STEP_START = "name = "


class RecordedStudy:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._keys: dict[str, Problem] = {}  # the table key of each call's body in the file
        self._steps: dict[str, Step] = {}  # by their bodies too

    def add(self, calls: Counter[Problem], steps: WeightedSteps) -> Path:
        """Adds calls and steps to the file under a lock, and returns the path that was written."""
        with FileLock(self._path.with_name(f".{self._path.name}.lock"), _LOCK_LIMIT_S):
            path, earlier = _find_recording(self._path)
            write_atomically(path, _with_checksum(self.text(calls, steps, earlier)).encode())
        return path

    def text(self, calls: Counter[Problem], steps: WeightedSteps, earlier: str = "") -> str:
        """The `earlier` study with these calls and steps added.

        Calls that share a table key become one workload, with the lengths of the commonest.
        """
        weights: Counter[Problem] = Counter()
        bodies: dict[Problem, str | Problem] = {}  # a new one is rendered only if it is kept
        steps = list(steps)
        for weight, body in _WORKLOAD.findall(earlier):
            if body.startswith(_STEP_START):
                steps.append((self._steps.get(body) or Step.of(self._parsed(body)), float(weight)))
            else:
                key = self._keys.get(body) or self._parsed(body).key
                weights[key] += int(weight)
                bodies.setdefault(key, body)
        for problem, count in calls.items():
            key = (workload := as_workload(problem)).key
            if count > weights[key]:
                bodies[key] = workload
            weights[key] += count

        head = _HEAD + 'search_by = "time"\n' * bool(steps)
        parts, self._keys = [head, *self._step_parts(steps)], {}
        room = (MAX_STUDY_MIB << 20) - 1024 - sum(map(len, parts[1:]))
        for key, weight in weights.most_common(MAX_PROBLEMS - len(self._steps)):
            body = _rendered(found) if isinstance(found := bodies[key], Problem) else found
            part = f"{_WORKLOAD_START}{weight}\n{body}"
            if (room := room - len(part)) < 0:
                break
            parts.append(part)
            self._keys[body] = key
        return "".join(parts)

    def _step_parts(self, steps: WeightedSteps) -> Iterator[str]:
        sample = StepSample()
        for step, weight in steps:
            sample.add(step, weight)
        known, self._steps = {step: body for body, step in self._steps.items()}, {}
        for step, weight in sample.weighted(MAX_STEPS):
            body = known.get(step) or _rendered(step.problem, name=step.name)
            self._steps[body] = step
            yield f"{_WORKLOAD_START}{weight:.2f}\n{body}"

    def _parsed(self, body: str) -> Problem:
        return parse_study(f"[[workload]]\n{body}", self._path).cases[0].problem


def _rendered(problem: Problem, **first: str) -> str:
    return writing.workload(first | writing.workload_keys(problem)).partition("\n")[2]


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


def _find_recording(wanted: Path) -> tuple[Path, str]:
    """The first of study.toml, study-2.toml and so on that is free or an unedited recording."""
    path, number = wanted, 1
    while path.exists():
        with contextlib.suppress(InputError):  # a file that cannot be read is not ours to replace
            text = read_bytes(path, MAX_STUDY_MIB).decode("utf-8-sig", "replace")
            text = text.replace("\r\n", "\n")
            unedited = text == _with_checksum(text.partition("\n")[2])
            if not text.strip() or (unedited and f"schema_version = {SCHEMA_VERSION}\n" in text):
                return path, text
        number += 1
        path = wanted.with_stem(f"{wanted.stem}-{number}")
    return path, ""


def _with_checksum(text: str) -> str:
    digest = hashlib.sha256(text.encode()).hexdigest()[:12]
    return f"# Recorded by attntune, checksum {digest}.\n{text}"
