"""`attntune tune`."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Annotated

import typer

from attntune import paths
from attntune.analysis.compare import fastest_peer
from attntune.analysis.labels import counted
from attntune.backends import registry
from attntune.backends.space import load_checked_study
from attntune.cli.options import (
    RegimeOption,
    ResultsOption,
    SchedulerOption,
    StudyArgument,
    WithoutOption,
)
from attntune.cli.output import microseconds, percent, say, show, show_table
from attntune.cli.run_text import (
    INTERRUPTED,
    exit_status,
    heading,
    show_troubles,
    show_workload,
    winner_columns,
)
from attntune.dispatch.resolve import TABLE_VARIABLE
from attntune.errors import InputError, NoGpuError
from attntune.store.records import ProblemResult, Run, Trial
from attntune.workloads.values import duration_s

_MOST_NAMED = 4  # problems in one sentence


def tune(
    study: StudyArgument = "quick",
    budget: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="The time to spend, such as `90s` or `10m`. The default is the study's.",
        ),
    ] = None,
    device: Annotated[
        str,
        typer.Option(
            metavar="auto|N|all|replay",
            help="One GPU by its number, all GPUs, or a recording. `auto` picks a GPU, and "
            "replays if there is none.",
        ),
    ] = "auto",
    regime: RegimeOption = None,
    scheduler: SchedulerOption = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the study's unfinished run.")
    ] = False,
    exhaustive: Annotated[
        bool, typer.Option("--exhaustive", help="Time every legal config, with no budget.")
    ] = False,
    without: WithoutOption = None,
    results: ResultsOption = paths.DEFAULT_RESULTS,
) -> None:
    """Search for each problem's fastest correct kernel, and update the dispatch table.

    It stores the run, and prints each problem's winner with its time, its noise and its gain over
    the untuned default. A problem in 8 bits or with a `max_error` adds the errors and the caps. The
    output ends with the *weighted time*, which is the time of an average call by the study's
    weights. That is given for the new table, the old table and each problem's fastest peer, all
    from the same races.

    ### The budget

    The budget covers compiling, screening and confirming, and the run ends early if it has tried
    every config. Confirming takes about 2 s a problem, or 10 s in the sustained regime. It is never
    skipped, so a very short budget is overrun. Up to 32 problems are tuned at a time, and those
    that the budget never reaches are reported as failed.

    The installed libraries race too, and may take an entry. They get a quarter of the budget. After
    that, each tries only one config, and the run takes longer by the excess. With a library that
    compiles, that can be minutes the first time.

    The output says whether more budget is likely to pay. It is unlikely to gain 1% once a problem
    has had as many trials as its knobs have values, and the later half of them has not improved the
    best time by 1%.

    ### Resuming

    `--resume` continues the study's newest run after Ctrl-C, a kill, a lost GPU or a failure to
    write the table. It keeps the finished trials, and uses what is left of the budget unless
    `--budget` sets a new total. Any number of cards of the same kind can continue the run. If no
    run is unfinished, a new one starts.

    It refuses if the regime, the kind of GPU, the driver, NVRTC, the kernel sources, the problems
    or the knobs have changed. Under another `max_error`, it keeps the trials and chooses the
    winners again. Winners reach the table only when a run completes, but failed configs leave the
    table at once.

    ### Replay

    With `--device replay`, or on a machine without NVIDIA hardware, the search runs against a
    *recording*, which is a run made with `--exhaustive`. It takes the newest one in the results
    folder that has the study's regime and all of its problems. Otherwise it takes the shipped one,
    which covers only `quick` in the burst regime.

    Every time shown was measured when recording, and each trial costs the budget what it cost then.
    The winners are compiled with the local NVRTC. A GPU with a broken driver is an error, and never
    leads to a replay.
    """
    from attntune.cli.progress import LiveProgress
    from attntune.search.options import Options
    from attntune.search.tuner import tune_on

    if exhaustive and budget is not None:
        raise InputError("--exhaustive times every config, however long it takes. Drop --budget.")
    budget_s = None if budget is None else duration_s(budget)
    options = Options(results, budget_s, exhaustive, resume, without=tuple(without or ()))
    loaded = load_checked_study(study).in_regime(regime)
    try:
        with closing(LiveProgress()) as progress:
            outcome = tune_on(loaded, device.lower(), scheduler, options, progress)
    except KeyboardInterrupt:
        say("Interrupted. Finished trials are kept: add --resume to go on.")
        raise typer.Exit(INTERRUPTED) from None

    runs = [folder.read() for folder in outcome.folders]
    for folder, run in zip(outcome.folders, runs, strict=True):
        _show_run(run, folder.tried())
        show(f"Run: {folder.path}")
    marked = " (its new entries are marked as replayed)" if runs[0].replayed else ""
    show(f"For attention() to use the table{marked}:")
    show(f"export {TABLE_VARIABLE}={shlex.quote(str(paths.table_in(results).resolve()))}")
    if outcome.lost_a_kind:
        raise NoGpuError("The run of the lost GPU is unfinished: add --resume once it is back.")
    raise typer.Exit(max(map(exit_status, runs)))


def _show_run(run: Run, tried: Iterable[Trial]) -> None:
    show(heading(run))
    headers, rows = winner_columns(run)
    show_table(
        ("Problem", "Winner", *headers, ">Gain", ">Tried"),
        ([*row, _gain(r), f"{r.candidates:,}"] for r, row in zip(run.problems, rows, strict=True)),
    )
    _show_peers(run)
    show_troubles(run)
    caps = {result.name: result.max_error for result in run.problems}
    failures = Counter(
        "over max_error" if t.timing else t.outcome.replace("_", " ")
        for t in tried
        if t.timing is None or t.exceeds(caps.get(t.problem))
    )
    over_cap = failures.pop("over max_error", 0)
    causes = ", ".join(f"{count:,} {outcome}" for outcome, count in failures.most_common())
    show(f"Gain is over the untuned default. Failed candidates: {causes or 'none'}.")
    if blank := sum(result.winner is not None and not _gain(result) for result in run.problems):
        source = "The recording" if run.replayed else "The run"
        show(f"{source} has no time for the default of {counted(blank, 'problem')}.")
    if any(caps.values()):
        show(f"Candidates over max_error: {over_cap:,}. The default can be one of them.")
    for sentence in _why_it_stopped(run):
        show(sentence)
    if gaps := [result.self_gap for result in run.problems if result.self_gap is not None]:
        show(f"A kernel timed against itself differed by at most {percent(max(gaps))}.")
    show_workload(run)


def _show_peers(run: Run) -> None:
    rows = []
    for result in run.problems:
        peer, winner, library = fastest_peer(result), result.winner, result.library
        if peer and peer.timing and winner:
            runs, time_us = registry.summary((library or winner).config), peer.timing.time_us
            rows.append(
                (
                    result.name,
                    peer.way or "",
                    microseconds(time_us),
                    f"{time_us / winner.time_us:.3f}x",
                    runs,
                )
            )
    if rows:
        show_table(
            ("Problem", "Fastest library", ">Time (us)", ">Winner's speed-up", "attention() runs"),
            rows,
        )
    peers = [peer for result in run.problems for peer in result.peers]
    timed = {peer.name for peer in peers if peer.timing}
    for name, reason in {p.name: p.reason for p in peers if p.name not in timed}.items():
        show(f"{name} not timed: {reason}")
    for result in run.problems:
        if result.winner and result.winner.serves and not result.fallback:
            show(f"{result.name} gets no table entry, since none of our own kernels ran beside it.")


def _why_it_stopped(run: Run) -> Iterator[str]:
    ends = {result.name: result.search for result in run.problems if result.search}
    exhausted = [name for name, end in ends.items() if end.stopped_by == "exhausted"]
    unsettled = [name for name, end in ends.items() if end.more_may_pay]
    settled = [name for name in ends if name not in {*exhausted, *unsettled}]
    for names, sentence in (
        (exhausted, "Every legal config was tried for {}, so more budget cannot help."),
        (settled, "The budget ended the search of {}. More is unlikely to gain 1%."),
        (unsettled, "The budget ended the search of {} before it settled. More may pay."),
    ):
        if len(names) > _MOST_NAMED:
            yield sentence.format(f"{len(names)} of {len(run.problems)} problems")
        elif names:
            yield sentence.format(", ".join(names))


def _gain(result: ProblemResult) -> str:
    if result.winner is None or result.default is None or result.default.timing is None:
        return ""
    return f"{result.default.time_us / result.winner.time_us:.3f}x"
