"""The parts that the reports of `tune` and `bench` have in common."""

from collections.abc import Iterator

from attntune.analysis import labels, workload
from attntune.backends import registry
from attntune.cli.output import microseconds, percent, show
from attntune.dispatch.table import DispatchTable
from attntune.export.builder import outvoted
from attntune.store.records import ProblemResult, Run

INTERRUPTED = 130
_TIMING_HEADERS = (">Time (us)", ">TFLOP/s", ">GB/s", ">Noise")


def heading(run: Run) -> str:
    environment = run.environment
    source = "REPLAYED from a recording of an" if run.replayed else "measured on an"
    return (
        f"{run.study}: {source} {environment.gpu.name} ({run.regime} regime, "
        f"driver {environment.driver or 'unknown'}, NVRTC {environment.nvrtc})"
    )


def shows_errors(run: Run) -> bool:
    return any(result.trades_accuracy for result in run.problems)


def error_cell(error: float | None) -> str:
    return "-" if error is None else labels.error(error)


def winner_columns(run: Run) -> tuple[list[str], list[list[str]]]:
    """The headers of the timing and error columns, and each problem's cells up to those."""
    headers, rows = list(_TIMING_HEADERS), list(map(_winner_cells, run.problems))
    capped = any(result.max_error for result in run.problems)
    if shows_errors(run):
        headers += [">Error", ">Cap"] if capped else [">Error"]
        for result, row in zip(run.problems, rows, strict=True):
            row.append(error_cell(result.winner.relative_error) if result.winner else "")
            row += [error_cell(result.max_error)] if capped else []
    return headers, rows


def _winner_cells(result: ProblemResult) -> list[str]:
    if result.winner is None or result.winner.timing is None:
        return [result.name, result.status, *("" for _ in _TIMING_HEADERS)]
    timing = result.winner.timing
    return [
        result.name,
        registry.summary(result.winner.config),
        microseconds(timing.time_us),
        f"{result.problem.tflops(timing.time_us):.0f}",
        f"{result.problem.gbs(timing.time_us):,.0f}",
        percent(timing.noise),
    ]


def show_troubles(run: Run) -> None:
    for result in run.problems:
        if result.status != "done":
            show(f"{result.name} {result.status}: {result.reason}")
        elif (clock := run.unexpected(result.clock)) and clock.throttle_reasons:
            reasons = ", ".join(clock.throttle_reasons)
            show(f"{result.name}: the GPU was throttled ({reasons}) at {clock.sm_mhz} MHz")
    if run.regime == "sustained" and (load := labels.load(run.problems)):
        show(load)


def show_workload(run: Run, table: DispatchTable | None = None) -> None:
    """What the run means for the study as a whole. A bench run gives the `table` that it timed."""
    if others := outvoted(run):
        show(
            "These problems share their table entry with one that has another winner, and get "
            f"that winner: {', '.join(others)}."
        )
    for sentence in workload.sentences(run, table, others):
        show(sentence)


def over_cap_notes(run: Run) -> Iterator[str]:
    for result in run.problems:
        error, cap = result.winner and result.winner.relative_error, result.max_error
        if error and cap and result.over_cap:
            yield (
                f"{result.name} is over its cap: its error is {labels.exact_error(error)}, and "
                f"max_error is {labels.exact_error(cap)}. Tune this study, or raise max_error."
            )


def exit_status(run: Run) -> int:
    """A problem that is too big for this GPU fails the run only if nothing else was done."""
    statuses = {result.status for result in run.problems}
    return int("failed" in statuses or "done" not in statuses or any(over_cap_notes(run)))
