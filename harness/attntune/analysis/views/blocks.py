"""The parts of a page. Their strings are plain text, which whoever draws them must keep so."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pandas as pd
import plotly.graph_objects as go


@dataclass(frozen=True)
class Heading:
    """The program's own words only: Streamlit reads headings and captions as Markdown."""

    title: str
    caption: str = ""


@dataclass(frozen=True)
class Note:
    text: str


@dataclass(frozen=True)
class Stat:
    label: str  # the program's own words, like the value
    value: str
    detail: str


@dataclass(frozen=True)
class Stats:
    stats: Sequence[Stat]


@dataclass(frozen=True)
class Chart:
    name: str
    figure: go.Figure


@dataclass(frozen=True)
class Table:
    name: str
    frame: pd.DataFrame
    formats: Mapping[str, str] = field(default_factory=dict)  # printf-style, by column
    downloadable: bool = False

    @staticmethod
    def of(
        name: str,
        columns: Mapping[str, str],
        rows: Sequence[Sequence[object]],
        *,
        downloadable: bool = False,
    ) -> "Table":
        """`columns` gives each header its number format, or "" for text."""
        formats = {header: spec for header, spec in columns.items() if spec}
        frame = pd.DataFrame(rows, columns=list(columns))
        for header, spec in formats.items():
            frame[header] = frame[header].astype("Int64" if spec == COUNT else float)
        return Table(name, frame, formats, downloadable)

    def csv(self) -> bytes:
        return self.frame.to_csv(index=False).encode()


@dataclass(frozen=True)
class Beside:
    left: Sequence["Block"]
    right: Sequence["Block"]


Block = Heading | Note | Stats | Chart | Table | Beside

TEXT, COUNT, WHOLE, TIME, RATIO, PERCENT = "", "%d", "%.0f", "%.2f", "%.3f", "%.2f"


def times(ratio: float) -> str:
    return f"{ratio:.3f}\N{MULTIPLICATION SIGN}"
