"""Times as rates, and the card's limits."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from attntune.analysis import labels
from attntune.analysis.standings import OTHER_SOURCES
from attntune.analysis.suites import Finding, Suite, grouped
from attntune.gpu.device import GpuKind
from attntune.gpu.nvml import Clock
from attntune.problem import Problem
from attntune.store.records import ProblemResult, Run, Timing

# Dense 16-bit tensor-core FLOP per clock and SM; 8 bits double it. It goes by the model, because
# cards of one architecture differ: an H20's SM has about a quarter of an H100's rate.
_FLOP_PER_CLOCK_PER_SM = dict.fromkeys(("H100", "H200", "H800", "GH200"), 4096)


@dataclass(frozen=True)
class Point:
    suite: Suite
    finding: Finding
    contender: str
    timing: Timing
    relative_error: float | None = None

    @property
    def problem(self) -> Problem:
        return self.finding.result.problem

    @property
    def time_us(self) -> float:
        return self.timing.time_us

    @property
    def eight_bit(self) -> bool:
        """Where attntune quantizes, its peers compute in 16 bits."""
        problem = self.problem
        return problem.eight_bit and (self.contender == labels.OURS or not problem.quantize)

    @property
    def tflops(self) -> float:
        return self.problem.tflops(self.time_us)

    @property
    def bandwidth_gbs(self) -> float:
        return self.problem.gbs(self.time_us)

    @property
    def flop_per_byte(self) -> float:
        return self.problem.flops / self.problem.moved_bytes


@dataclass(frozen=True)
class Roof:
    sm_mhz: int
    peak_tflops: float
    bandwidth_gbs: float

    @property
    def ridge_flop_per_byte(self) -> float:
        return self.peak_tflops * 1e3 / self.bandwidth_gbs

    def tflops_at(self, flop_per_byte: float) -> float:
        return min(self.peak_tflops, flop_per_byte * self.bandwidth_gbs / 1e3)


def roof_of(point: Point) -> Roof | None:
    """From that run's own clock and bandwidth. There is none without those, or a known peak."""
    info, clock = point.finding.head.info, point.finding.result.clock
    peak = _peak_tflops(info.environment.gpu, clock, point.eight_bit)
    if not (peak and clock and info.bandwidth_gbs and info.bandwidth_gbs > 0):
        return None
    return Roof(clock.sm_mhz, peak, info.bandwidth_gbs)


def _peak_tflops(gpu: GpuKind, clock: Clock | None, eight_bit: bool) -> float | None:
    per_clock = next(filter(None, map(_FLOP_PER_CLOCK_PER_SM.get, re.split(r"\W", gpu.name))), None)
    if not (per_clock and clock and clock.sm_mhz > 0 and gpu.sm_count > 0):
        return None
    return per_clock * (2 if eight_bit else 1) * gpu.sm_count * clock.sm_mhz / 1e6


def floor_us(run: Run, result: ProblemResult) -> float | None:
    """A model: the larger of the memory time and, if the peak rate is known, the compute time."""
    problem = result.problem
    if result.floor:
        memory_us = result.floor.time_us
    elif run.bandwidth_gbs:
        memory_us = problem.moved_bytes / run.bandwidth_gbs / 1e3
    else:
        return None
    peak = _peak_tflops(run.environment.gpu, result.clock, problem.eight_bit)
    return max(memory_us, problem.flops / peak / 1e6 if peak else 0)


def share_of_roof(point: Point) -> float | None:
    roof = roof_of(point)
    return point.tflops / roof.tflops_at(point.flop_per_byte) if roof and point.tflops else None


def points_of(*suites: Suite) -> list[Point]:
    """For each problem of each suite, one race: the newest with peers, else the newest."""
    points: list[Point] = []
    for suite in suites:
        timed = [finding for finding in suite.findings if finding.timing]
        timed.sort(key=lambda f: (bool(f.result.peers), f.head.info.started_at))
        for finding in {(f.result.problem, f.result.max_error): f for f in timed}.values():
            points += _race(suite, finding)
    return points


def _race(suite: Suite, finding: Finding) -> Iterator[Point]:
    result = finding.result
    rivals = (*((peer.name, peer) for peer in result.peers), (OTHER_SOURCES, result.against))
    for name, candidate in ((labels.OURS, result.winner), *rivals):
        if candidate and candidate.timing:
            yield Point(suite, finding, name, candidate.timing, candidate.relative_error)


def length_axis(problem: Problem) -> str:
    """The length that its time grows with."""
    return "kv_len" if problem.served_as == "decode" else "seqlen"


def sweeps(points: list[Point], along: str) -> list[list[Point]]:
    """The points that a line may join: those with the same heads, each x once.

    Batch may fall as length grows, as in a grid of equal token counts.
    """

    def kin(point: Point) -> tuple[object, ...]:
        problem = point.problem
        return (problem.heads, problem.kv_heads, problem.seqlen == problem.kv_len)

    def all_else(point: Point) -> tuple[object, ...]:
        problem = point.problem
        square = problem.seqlen == problem.kv_len and along != "batch"
        sizes = ("batch",) if square else ("batch", "seqlen", "kv_len")
        return tuple(getattr(problem, size) for size in sizes if size != along)

    ordered = sorted(points, key=lambda point: getattr(point.problem, along))
    lines = []
    for group in grouped(ordered, kin).values():
        distinct = len({getattr(point.problem, along) for point in group}) == len(group)
        lines += [group] if distinct else list(grouped(group, all_else).values())
    return lines
