"""When one timing beats another, and by how much."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from attntune.store.records import PeerResult, ProblemResult, Timing

Comparison = Literal["faster", "slower", "tie"]

TREE_MARGIN = 0.01  # for two kernel trees
_STANDARD_ERRORS = 2
_CHANCE = 0.02  # of winning so many rounds with no real lead: 8 of 9 pass, and 19 of 25


class Timed(Protocol):
    @property
    def time_us(self) -> float: ...
    @property
    def noise(self) -> float: ...


def compare(subject: Timed, other: Timed, margin: float) -> Comparison:
    """A difference counts only beyond both the margin and the noise."""
    needed = max(margin, _STANDARD_ERRORS * math.hypot(subject.noise, other.noise))
    if other.time_us > subject.time_us * (1 + needed):
        return "faster"
    return "slower" if subject.time_us > other.time_us * (1 + needed) else "tie"


def wins_paired(subject: Timing, other: Timing, margin: float) -> bool:
    """For two candidates of one race: faster in the median, and in too many rounds to be luck."""
    rounds = list(zip(subject.samples_us, other.samples_us, strict=False))
    wins = sum(ours < theirs for ours, theirs in rounds)
    as_lucky = sum(math.comb(len(rounds), count) for count in range(wins, len(rounds) + 1))
    return as_lucky <= _CHANCE * 2 ** len(rounds) and compare(subject, other, margin) == "faster"


def fastest_peer(result: ProblemResult) -> PeerResult | None:
    timed = [(peer.timing.time_us, index) for index, peer in enumerate(result.peers) if peer.timing]
    return result.peers[min(timed)[1]] if timed else None


def speedup(result: ProblemResult) -> float | None:
    """Over the fastest peer, or over the other kernel tree."""
    rival = result.against or fastest_peer(result)
    if rival is None or rival.timing is None or result.winner is None:
        return None
    return rival.timing.time_us / result.winner.time_us


@dataclass(frozen=True)
class SuiteSpeedup:
    geometric_mean: float
    worst: float
    worst_problem: str
    problems: int
    slower: int  # of those


def suite_speedup(results: Iterable[ProblemResult]) -> SuiteSpeedup | None:
    return _suite([(ratio, result.name) for result in results if (ratio := speedup(result))])


def training_speedup(results: Iterable[ProblemResult]) -> SuiteSpeedup | None:
    """Of forward plus backward, for the shapes that have both. Each pass has its fastest rival."""
    times = {
        result.problem: (result.name, result.winner.time_us, result.winner.time_us * ratio)
        for result in results
        if result.winner and (ratio := speedup(result))
    }
    ratios = []
    for problem, (name, ours_us, theirs_us) in times.items():
        if problem.op == "backward" and (forward := times.get(replace(problem, op="prefill"))):
            ratios.append(((theirs_us + forward[2]) / (ours_us + forward[1]), name))
    return _suite(ratios)


def _suite(ratios: list[tuple[float, str]]) -> SuiteSpeedup | None:
    if not ratios:
        return None
    mean = statistics.geometric_mean(ratio for ratio, _ in ratios)
    return SuiteSpeedup(mean, *min(ratios), len(ratios), sum(r < 1 for r, _ in ratios))
