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
        typer.Option(
            metavar="FILE",
            help="A `config.json` of Transformers or diffusers, or the folder that holds it.",
        ),
    ],
    trace: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="The prompt and output lengths of requests, as CSV, JSON Lines or JSON.",
        ),
    ] = None,
    purpose: Annotated[
        str | None,
        typer.Option(
            "--for",
            metavar="serving|training|inference",
            help="The kind of study. The default is serving for a decoder, and inference for "
            "other models.",
        ),
    ] = None,
    tp: Annotated[
        int,
        typer.Option(
            metavar="N",
            min=1,
            help="Tune one GPU's heads, under tensor parallelism over this many GPUs.",
        ),
    ] = 1,
    page_size: Annotated[
        str | None, typer.Option(metavar="N", help="The KV cache's page size. The default is 16.")
    ] = None,
    kv_dtype: Annotated[
        str | None,
        typer.Option(
            metavar="TYPE", help="The KV cache's type, such as `fp8`. The default is the config's."
        ),
    ] = None,
    max_batch: Annotated[
        str | None,
        typer.Option(
            metavar="N",
            help="The most requests that are served at once, up to 4,096. The default is 256.",
        ),
    ] = None,
    chunk: Annotated[
        str | None,
        typer.Option(
            metavar="N",
            help="The tokens of a step, up to 1M. The default is 8k in serving, and 16k in "
            "training.",
        ),
    ] = None,
    size: Annotated[
        str | None,
        typer.Option(metavar="HxW[xFRAMES]", help="The size of an image or a video, in pixels."),
    ] = None,
) -> None:
    """Print a study for a model's attention layers and your traffic. Needs no GPU.

    ```sh
    attntune study --model config.json --trace requests.csv --tp 4 > mine.toml
    ```

    Nothing is downloaded. What it assumed or left out is at the top of the study, and on stderr. An
    option that would do nothing for the model or the kind of study is refused.
    """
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
