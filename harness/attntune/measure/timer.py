"""The timer: CUDA-graph replays between events, interleaved. In a burst, rests lie between."""

import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from attntune.gpu.nvml import Clock, Monitor
from attntune.gpu.stream import Event, Stream
from attntune.measure.stats import summarize
from attntune.measure.sustained import (
    SUSTAINED_CONFIRM,
    SUSTAINED_SCREEN,
    Contender,
    SustainedProtocol,
    SustainedTimer,
)
from attntune.store.records import Timing
from attntune.workloads.values import Regime

Replay = Callable[[], None]
# Captures this many launches, rotating through the input copies, and returns their replay.
Capture = Callable[[int], Replay]

_TYPICAL_ROUNDS = 13


@dataclass(frozen=True)
class Protocol:
    sample_us: float
    rest_s: float  # at least; the GPU also rests for as long as it has just worked
    min_rounds: int
    max_rounds: int
    wanted_noise: float = 0.001
    allowance_s: float = math.inf  # past it, no round beyond min_rounds starts

    def round_s(self, call_us: float) -> float:
        """About how long one contender's turn takes."""
        work_s = 2e-6 * max(self.sample_us, call_us)
        return work_s + max(work_s, self.rest_s)

    def typical_s(self, candidates: int, call_us: float) -> float:
        return candidates * min(_TYPICAL_ROUNDS, self.max_rounds) * self.round_s(call_us)

    def longest_s(self, candidates: int, call_us: float) -> float:
        return candidates * (self.max_rounds + 2) * self.round_s(call_us)


SCREEN = Protocol(sample_us=1000, rest_s=0.002, min_rounds=3, max_rounds=3)
CONFIRM = Protocol(sample_us=2500, rest_s=0.020, min_rounds=9, max_rounds=25)
# For hundreds of problems, where a difference of 1% does not matter.
SURVEY = Protocol(sample_us=1000, rest_s=0.004, min_rounds=5, max_rounds=9, wanted_noise=0.004)
AnyProtocol = Protocol | SustainedProtocol


def screening(regime: Regime) -> AnyProtocol:
    return SCREEN if regime == "burst" else SUSTAINED_SCREEN


def confirming(regime: Regime, allowance_s: float = math.inf) -> AnyProtocol:
    """A sustained race has no extra rounds for an allowance to cut."""
    return replace(CONFIRM, allowance_s=allowance_s) if regime == "burst" else SUSTAINED_CONFIRM


@dataclass(frozen=True)
class Race:
    timings: list[Timing]
    clock: Clock | None


class Timer:
    def __init__(self, stream: Stream, monitor: Monitor) -> None:
        self._stream, self._monitor = stream, monitor
        self._start, self._end = Event(), Event()
        self._random = random.Random()
        self._sustained = SustainedTimer(stream, monitor, self._random)

    def race(self, captures: Sequence[Capture], copies: int, protocol: AnyProtocol) -> Race:
        if isinstance(protocol, Protocol):
            return self._burst_race(captures, copies, protocol)
        graphs = [self._sized_graph(capture, copies, CONFIRM) for capture in captures]
        contenders = [Contender(*graph, self._sample_us(graph[0], 0)) for graph in graphs]
        samples, clock = self._sustained.race(contenders, protocol)
        return Race([summarize(own) for own in samples], clock)

    def _burst_race(self, captures: Sequence[Capture], copies: int, protocol: Protocol) -> Race:
        began = time.monotonic()
        graphs = [self._sized_graph(capture, copies, protocol) for capture in captures]
        samples: list[list[float]] = [[] for _ in graphs]
        for rounds in range(1, protocol.max_rounds + 1):
            for index in self._random.sample(range(len(graphs)), len(graphs)):
                replay, launches = graphs[index]
                samples[index].append(self._sample_us(replay, protocol.rest_s) / launches)
            if rounds >= protocol.min_rounds and (
                time.monotonic() - began > protocol.allowance_s
                or all(summarize(own).noise <= protocol.wanted_noise for own in samples)
            ):
                break
        clock = self._clock_under(graphs[0][0]) if len(graphs) > 1 else None
        return Race([summarize(own) for own in samples], clock)

    def _sized_graph(self, capture: Capture, copies: int, protocol: Protocol) -> tuple[Replay, int]:
        """Whole rotations that last about one sample."""
        replay = capture(copies)
        rotations = round(protocol.sample_us / self._sample_us(replay, 0))
        if rotations <= 1:
            return replay, copies
        return capture(rotations * copies), rotations * copies

    def _sample_us(self, replay: Replay, rest_s: float) -> float:
        # The untimed replay wakes the GPU, and keeps it busy while the host queues the timed one.
        replay()
        self._start.record(self._stream.handle)
        replay()
        self._end.record(self._stream.handle)
        self._stream.synchronize()
        elapsed_us = self._end.microseconds_since(self._start)
        # Without a rest the card meets its power limit within 0.1 s, and slows by a tenth.
        time.sleep(max(rest_s, 2e-6 * elapsed_us))
        return elapsed_us

    def _clock_under(self, replay: Replay) -> Clock | None:
        """Read in a turn of its own, because NVML can hold up the driver."""
        replay()
        replay()
        clock = self._monitor.clock()
        self._stream.synchronize()
        return clock
