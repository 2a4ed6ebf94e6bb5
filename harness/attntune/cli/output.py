"""Printing. Results go to stdout and all else to stderr; users' text is never read as markup."""

import json
import re
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

_UNBOUNDED_WIDTH = 1000
_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def _printable(text: str) -> str:
    """Control characters could rewrite the terminal, and lone surrogates cannot be encoded."""
    return _UNPRINTABLE.sub(lambda match: repr(match[0])[1:-1], text)


def say(text: str) -> None:
    print(_printable(text), file=sys.stderr, flush=True)


def show(text: str) -> None:
    print(_printable(text), flush=True)


def show_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def show_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A header that starts with `>` is for numbers, which align right and never wrap."""
    columns = [
        Column(header[1:], justify="right", no_wrap=True)
        if header.startswith(">")
        else Column(header, overflow="fold")
        for header in headers
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in rows:
        table.add_row(*(Text(_printable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else _UNBOUNDED_WIDTH).print(table)


def microseconds(time_us: float) -> str:
    return f"{time_us:,.2f}" if time_us < 100 else f"{time_us:,.1f}"


def percent(fraction: float) -> str:
    return f"{fraction:.2%}"
