"""The batches that a server or a trainer makes of a trace's requests."""

import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from attntune.workloads.steps import Lengths

_LOAD_RATIO = 4  # from one load to the next lighter
_REQUESTS_PER_SLOT, _LEAST_REQUESTS, _MOST_REQUESTS = 6, 64, 2048
_MOST_BATCHES = 10_000  # of one load, which bounds the time that a replay takes
_MOST_DECODES_AT_ONCE = 256


class Batch(NamedTuple):
    q_lens: Lengths
    kv_lens: Lengths
    repeats: float = 1  # how many steps it stands for


@dataclass(frozen=True)
class Limits:
    requests: int  # that run at once
    step_tokens: int
    cache_tokens: int


def loads(max_batch: int) -> list[int]:
    """How many requests a server has at once when it is full, and ever less busy."""
    return [max_batch, *loads(max_batch // _LOAD_RATIO)] if max_batch else []


def served(prompts: Lengths, outputs: Lengths, limits: Limits) -> Iterator[Batch]:
    """Continuous batching with chunked prefill, over a sample of the requests.

    Running requests get their next token first, and prompts fill the rest of a step. A new request
    starts as soon as the limits allow. A run of decodes comes as one batch, at its middle.
    """
    count = np.clip(_REQUESTS_PER_SLOT * limits.requests, _LEAST_REQUESTS, _MOST_REQUESTS)
    picks = _sample(prompts, count)
    waiting = deque(
        zip(prompts[picks].tolist(), (prompts + outputs - 1)[picks].tolist(), strict=True)
    )
    # Of the running requests: the prompt's length, the last step's, and the tokens computed.
    running = np.zeros((0, 3), np.int64)
    for _ in range(_MOST_BATCHES):
        while waiting and _has_room(running, waiting[0][1], limits):
            running = np.vstack((running, (*waiting.popleft(), 0)))
        if not len(running):
            return
        prompt, last, done = running.T
        wanted = np.maximum(prompt - done, 1)  # decodes come first, as they started first
        q_lens = np.diff(np.minimum(wanted.cumsum(), limits.step_tokens), prepend=0)
        repeats = 1
        if (done >= prompt).all():
            repeats = min((last - done).min(), max(_MOST_DECODES_AT_ONCE, done.min() // 8))
        kv_lens = done + q_lens * ((repeats + 1) // 2)
        yield Batch(q_lens[q_lens > 0], kv_lens[q_lens > 0], float(repeats))
        done += q_lens * repeats
        running = running[done < last]


def _has_room(running: Lengths, tokens: int, limits: Limits) -> bool:
    prompt, last, done = running.T
    step_is_full = np.maximum(prompt - done, 1).sum() >= limits.step_tokens
    fits = len(running) < limits.requests and last.sum() + tokens <= limits.cache_tokens
    return not len(running) or bool(fits and not step_is_full)


def packed(lengths: Lengths, tokens: int, split: bool) -> Iterator[Batch]:
    """Endless batches of up to `tokens`. A sequence that overhangs is `split`, or else waits."""
    pack: list[int] = []
    room = tokens
    for length in itertools.cycle(lengths[_sample(lengths, _MOST_REQUESTS)].tolist()):
        while length > room and (pack or split):
            if split and room > 0:
                pack, length = [*pack, room], length - room
            yield Batch(np.array(pack), np.array(pack))
            pack, room = [], tokens
        pack.append(length)
        room -= length


def _sample(lengths: Lengths, count: int) -> Lengths:
    """The indices of evenly spaced quantiles, in a shuffled order that is always the same."""
    random = np.random.default_rng(0)
    some = random.integers(len(lengths), size=64 * count)  # a long trace is not sorted whole
    return random.permutation(some[np.argsort(lengths[some], kind="stable")][32::64])
