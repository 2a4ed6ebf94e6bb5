"""`attntune nightly`."""

import signal
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated

import typer

from attntune import paths
from attntune.backends.space import load_checked_study
from attntune.cli.options import ForceOption, ResultsOption, SchedulerOption
from attntune.cli.output import say, show
from attntune.cli.run_text import INTERRUPTED, exit_status
from attntune.errors import InputError, NoGpuError
from attntune.export.outputs import Outputs
from attntune.files import write_atomically
from attntune.store.folder import now
from attntune.workloads.study import common_regime
from attntune.workloads.values import duration_s


def nightly(
    studies: Annotated[
        list[str],
        typer.Argument(metavar="STUDY", help="TOML files, or the names of shipped studies."),
    ],
    budget: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="The time for the whole command, such as `2h`. The default is the sum of the "
            "studies' budgets.",
        ),
    ] = None,
    device: Annotated[
        str,
        typer.Option(
            metavar="auto|N|all", help="One GPU by its number, or all GPUs. It never replays."
        ),
    ] = "auto",
    scheduler: SchedulerOption = None,
    accept: Annotated[
        bool, typer.Option("--accept", help="Make the regressed figures the new baseline.")
    ] = False,
    keep: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            help="Delete the trial logs of all but the newest N nightly runs of each kind of GPU.",
        ),
    ] = None,
    force: ForceOption = False,
    results: ResultsOption = paths.DEFAULT_RESULTS,
) -> None:
    """Re-time the table, continue earlier searches, and report regressions. Needs a GPU.

    It is meant for a timer or CI. It prints a Markdown summary, writes `summary.md` and
    `report.html` to the results folder, and exits with 1 on a regression. All of the studies go
    into one run for each kind of GPU, so they must share a regime. After Ctrl-C or SIGTERM, the
    next run uses the finished trials.
    """
    began = time.monotonic()
    from attntune.analysis.regressions import Judged
    from attntune.analysis.report import report_html
    from attntune.analysis.summary import markdown
    from attntune.cli.progress import LiveProgress
    from attntune.search.nightly import run_night
    from attntune.search.options import Options
    from attntune.search.previous_runs import prune
    from attntune.search.runners import open_runners
    from attntune.store.catalog import Catalog

    options = Options(results, None if budget is None else duration_s(budget), accept=accept)
    loaded = [load_checked_study(study) for study in dict.fromkeys(studies)]
    names = [study.name for study in loaded]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"Two of the studies are named {twice!r}. Give each its own `name`.")
    common_regime(loaded)  # refuses a mixture before any GPU is opened
    if device.lower() == "replay":
        raise InputError("A nightly measures, and never replays. Drop --device replay.")

    try:
        with (
            _interrupted_by_sigterm(),
            closing(LiveProgress()) as progress,
            open_runners(device.lower(), scheduler, progress) as runners,
        ):
            outcome = run_night(loaded, runners, options, progress, time.monotonic() - began)
    except KeyboardInterrupt:
        say("Interrupted. Finished trials are kept, and the next night starts from them.")
        raise typer.Exit(INTERRUPTED) from None

    judged = [Judged(folder.read(), "its baselines") for folder in outcome.folders]
    text = markdown(judged, outcome.notes)

    errors: list[Exception] = []

    @contextmanager
    def reporting_errors() -> Iterator[None]:
        """A step that fails stops neither the later steps nor the night's verdict."""
        try:
            yield
        except (OSError, InputError) as error:
            say(f"Error: {error}")
            errors.append(error)

    def write(name: str, contents: str) -> None:
        with Outputs(results, force) as outputs:
            outputs.write(name, contents.encode(errors="replace"))
        say(f"{Path(name).stem.capitalize()}: {results / name}")

    with reporting_errors():
        show(text)
    if keep is not None:  # before the files are written, as it may free the space that they need
        with reporting_errors():
            prune(results, keep)
    for folder in outcome.folders:
        with reporting_errors():
            write_atomically(folder.path / "summary.md", text.encode(errors="replace"))
    with reporting_errors():
        write("summary.md", text)
    with reporting_errors():
        write("report.html", report_html(Catalog(results), now(), judged))
    if outcome.table_error:
        say(f"Error: {outcome.table_error}")
    else:
        say(f"Table: {paths.table_in(results)}")

    if any(item.regressions for item in judged):
        say("A regression is reported each night until it is mended, or taken with --accept.")
        raise typer.Exit(1)
    if outcome.lost_a_kind:
        raise typer.Exit(NoGpuError.exit_status)
    unwritten = InputError.exit_status if errors or outcome.table_error else 0
    raise typer.Exit(max(exit_status(item.run) for item in judged) or unwritten)


@contextmanager
def _interrupted_by_sigterm() -> Iterator[None]:
    """Treats SIGTERM as Ctrl-C, since systemd and CI runners stop a job with it."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
