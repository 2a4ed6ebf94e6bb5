"""`attntune study`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from attntune.cli.output import say


def study(
    model: Annotated[
        Path,
        typer.Option(metavar="FILE", help="A Hugging Face config.json, or the folder with it."),
    ],
    trace: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="CSV or JSON Lines of prompt and output lengths."),
    ] = None,
    tp: Annotated[
        int, typer.Option(metavar="N", min=1, help="Split the heads over this many GPUs.")
    ] = 1,
) -> None:
    """Print a study for a model's attention layers and your traffic. Needs no GPU."""
    from attntune.workloads.model_study import draft_study
    from attntune.workloads.models.reader import read_model
    from attntune.workloads.traces import read_trace

    draft = draft_study(read_model(model), read_trace(trace) if trace else None, tp)
    sys.stdout.buffer.write(draft.text.encode())  # TOML is UTF-8, whatever the locale
    for remark in draft.remarks:
        say(remark)
