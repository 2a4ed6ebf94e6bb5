"""The `attntune` command. Each command imports what it needs, so that all start quickly."""

import errno
import io
import logging
import sys
from typing import Annotated

import typer

import attntune
from attntune.cli import (
    bench,
    check,
    compare,
    dashboard,
    doctor,
    export,
    lookup,
    new_kernel,
    nightly,
    report,
    study,
    tune,
)
from attntune.cli.output import say
from attntune.errors import AttntuneError, InputError
from attntune.gpu.driver import NoHardwareError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    tune.tune,
    bench.bench,
    check.check,
    study.study,
    new_kernel.new_kernel,
    lookup.lookup,
    nightly.nightly,
    compare.compare,
    export.export,
    dashboard.dashboard,
    report.report,
    doctor.doctor,
):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"attntune {attntune.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Finds the fastest attention kernel for your GPU and your shapes.

    Progress and notes go to stderr, so stdout has only the result. With `--json`, it has only JSON.

    ## Exit status

    - **0:** Done, though a problem that is too big for the GPU's memory may have been skipped.
    - **1:** There is a regression, a refusal under `lookup --strict`, or a `bench` over
      `max_error`. Or a problem was left without a correct kernel within its cap, or no problem was
      done.
    - **2:** The input is bad, or a file could not be written.
    - **3:** There is no usable GPU or nothing to replay, or the last card of some kind was lost.
    - **130:** The command was interrupted.

    ## Environment variables

    - `ATTNTUNE_TABLE` is the table or exported folder that `attention()` uses. Commands take
      `--table` instead.
    - `ATTNTUNE_RECORD` is a study file in which to record a program's calls.
    - `ATTNTUNE_CACHE` is the compile cache, `~/.cache/attntune` by default. Any number of processes
      can share it, and it is safe to delete. Beyond 1 GiB, the least recently used kernels are
      removed.
    """


class _Warnings(logging.Handler):
    """Says each warning once, above any progress bar."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (text := record.getMessage()) not in self._said:
            self._said.add(text)
            say(text)


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the locale's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    logger, handler = logging.getLogger("attntune"), _Warnings()
    logger.addHandler(handler)
    try:
        app(arguments, prog_name="attntune")
    except NoHardwareError as error:
        say(f"Error: {error} Run this on one that has; here, `attntune tune` replays a recording.")
        sys.exit(error.exit_status)
    except AttntuneError as error:
        say(f"Error: {error}")
        sys.exit(error.exit_status)
    except OSError as error:
        say(f"Error: {error}. Check the path, its permissions and the free space.")
        sys.exit(InputError.exit_status)
    except RuntimeError as error:
        if getattr(error.__context__, "errno", None) != errno.ELOOP:  # pathlib's, before 3.13
            raise
        say(f"Error: {error}. Check the path.")
        sys.exit(InputError.exit_status)
    except ModuleNotFoundError as error:
        say(f"Error: {error}. Install attntune again, with its dependencies.")
        sys.exit(InputError.exit_status)
    finally:
        logger.removeHandler(handler)
