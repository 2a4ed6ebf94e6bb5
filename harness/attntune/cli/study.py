"""`attntune study`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from attntune.cli.output import say
from attntune.errors import InputError
from attntune.workloads import values

T = TypeVar("T")
_MAX_BATCH, _MAX_CHUNK = 4096, 1 << 20


def study(
    model: Annotated[
        Path,
        typer.Option(metavar="FILE", help="A Hugging Face config.json, or the folder with it."),
    ],
    trace: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="CSV or JSON Lines of prompt and output lengths."),
    ] = None,
    purpose: Annotated[
        str | None,
        typer.Option(
            "--for",
            metavar="serving|training|inference",
            help="Serving for a decoder by default, and else inference.",
        ),
    ] = None,
    tp: Annotated[
        int, typer.Option(metavar="N", min=1, help="Split the heads over this many GPUs.")
    ] = 1,
    page_size: Annotated[
        str | None, typer.Option(metavar="N", help="The KV cache's; 16 by default.")
    ] = None,
    kv_dtype: Annotated[
        str | None, typer.Option(metavar="TYPE", help="Such as fp8; else the config's.")
    ] = None,
    max_batch: Annotated[
        str | None, typer.Option(metavar="N", help="Requests served at once; 256 by default.")
    ] = None,
    chunk: Annotated[
        str | None,
        typer.Option(metavar="N", help="Tokens in a step: 8k in serving, 16k in training."),
    ] = None,
    size: Annotated[
        str | None, typer.Option(metavar="HxW[xFRAMES]", help="Of an image or video, in pixels.")
    ] = None,
) -> None:
    """Print a study for a model's attention layers and your traffic. Needs no GPU."""
    from attntune.workloads.model_study import Options, draft_study
    from attntune.workloads.models.layer import MediaSize
    from attntune.workloads.models.reader import read_model
    from attntune.workloads.traces import read_trace

    options = Options(
        _parsed("--for", purpose, values.purpose),
        tp,
        _parsed("--page-size", page_size, values.count),
        None
        if (kv_dtype or "").lower() == "auto"
        else _parsed("--kv-dtype", kv_dtype, values.kv_dtype),
        _count_up_to(_MAX_BATCH, "--max-batch", max_batch),
        _count_up_to(_MAX_CHUNK, "--chunk", chunk),
    )
    sides = _parsed("--size", size, values.media_size)
    read = read_model(model, MediaSize(*sides) if sides else None)
    draft = draft_study(read, read_trace(trace) if trace else None, options)
    sys.stdout.buffer.write(draft.text.encode())  # TOML is UTF-8, whatever the locale
    for remark in draft.remarks:
        say(remark)


def _parsed(flag: str, text: str | None, parse: Callable[[object], T]) -> T | None:
    try:
        return None if text is None else parse(text)
    except InputError as error:
        raise InputError(f"{flag}: {error}") from None


def _count_up_to(most: int, flag: str, text: str | None) -> int | None:
    if (count := _parsed(flag, text, values.count)) and count > most:
        raise InputError(f"{flag}: the limit is {most:,}.")
    return count
