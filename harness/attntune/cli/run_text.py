"""The parts that the reports of `tune` and `bench` have in common."""

from collections.abc import Iterable

from attntune.cli.output import microseconds, percent, show
from attntune.families import registry
from attntune.store.records import ProblemResult, Run

INTERRUPTED = 130
TIMING_HEADERS = (">Time (us)", ">TFLOP/s", ">GB/s", ">Noise")


def heading(run: Run) -> str:
    environment = run.environment
    source = "REPLAYED from a recording of an" if run.replayed else "measured on an"
    return (
        f"{run.study}: {source} {environment.gpu.name} ({run.regime} regime, "
        f"driver {environment.driver or 'unknown'}, NVRTC {environment.nvrtc})"
    )


def winner_cells(result: ProblemResult) -> list[str]:
    """The problem, its config, and the columns of TIMING_HEADERS."""
    if result.winner is None or result.winner.timing is None:
        return [result.name, result.status, *("" for _ in TIMING_HEADERS)]
    timing = result.winner.timing
    return [
        result.name,
        registry.summary(result.winner.config),
        microseconds(timing.time_us),
        f"{result.problem.tflops(timing.time_us):.0f}",
        f"{result.problem.gbs(timing.time_us):,.0f}",
        percent(timing.noise),
    ]


def show_troubles(results: Iterable[ProblemResult]) -> None:
    for result in results:
        if result.status != "done":
            show(f"{result.name} {result.status}: {result.reason}")
        elif result.clock and result.clock.throttle_reasons:
            reasons = ", ".join(result.clock.throttle_reasons)
            show(f"{result.name}: the GPU was throttled ({reasons}) at {result.clock.sm_mhz} MHz")


def exit_status(run: Run) -> int:
    """A problem that is too big for this GPU fails the run only if nothing else was done."""
    statuses = {result.status for result in run.problems}
    return int("failed" in statuses or "done" not in statuses)
