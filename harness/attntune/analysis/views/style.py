"""The look of all figures. The colours follow Okabe and Ito's set for colour-blind readers.

Backgrounds are clear and text takes the page's colour, so one figure serves light and dark.
"""

import html
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import plotly.graph_objects as go

from attntune.analysis import labels
from attntune.analysis.standings import DEFAULT

BLUE, ORANGE, GREEN, PINK = "#0B7FC7", "#E69F00", "#009E73", "#CC79A7"
SKY, RED, OLIVE, GREY = "#56B4E9", "#D55E00", "#A89F00", "#8A8F98"
GRID, CLEAR = "rgba(128,128,128,0.22)", "rgba(0,0,0,0)"
# Light to dark in one hue, with neither end lost against a white or a black page.
FAST_TO_SLOW = ((0, "#0B5FA5"), (0.5, "#6FB1DE"), (1, "#D5DCE3"))
PLOTLY_CONFIG = {"displaylogo": False, "responsive": True, "showSendToCloud": False}
_BAR_ROW_PX, _LETTER_PX = 22, 6.6


@dataclass(frozen=True)
class Look:
    colour: str
    symbol: str  # so that colour is never the only cue


_LOOKS = {
    labels.OURS: Look(BLUE, "circle"),
    "fa3": Look(ORANGE, "square"),
    "cudnn": Look(GREEN, "diamond"),
    "fa2": Look(PINK, "triangle-up"),
    "flashinfer": Look(SKY, "triangle-down"),
    "xqa": Look(RED, "cross"),
    DEFAULT: Look(GREY, "x"),
}
_SPARE_SYMBOLS = ("star", "hexagon", "pentagon", "hourglass", "bowtie")


def look_of(contender: str) -> Look:
    """It follows from the name alone, so no filter changes it."""
    spare = _SPARE_SYMBOLS[zlib.crc32(contender.encode()) % len(_SPARE_SYMBOLS)]
    return _LOOKS.get(contender, Look(OLIVE, spare))


def rank_of(contender: str) -> int:
    return list(_LOOKS).index(contender) if contender in _LOOKS else len(_LOOKS)


def plain(text: str) -> str:
    """Plotly reads tags, $...$ and %{...} in any label."""
    return html.escape(text, quote=False).replace("$", "&#36;").replace("%{", "&#37;{")


def lines(*texts: str) -> str:
    return "<br>".join(plain(text) for text in texts if text)


def axis(title: str = "", **settings: object) -> dict[str, Any]:
    base = {"gridcolor": GRID, "linecolor": GRID, "zeroline": False, "automargin": False}
    return base | {"title": {"text": plain(title), "standoff": 14}} | settings


def margins(names: Iterable[str] = (), **sides_px: int) -> dict[str, int]:
    """With room on the left for these names. Margins that Plotly finds itself cost a redraw."""
    left_px = max([76, *(20 + round(_LETTER_PX * len(name)) for name in names)])
    return {"l": left_px, "r": 16, "t": 36, "b": 56, "pad": 4} | sides_px


def named_ticks(names: list[str], **settings: Any) -> dict[str, Any]:
    """An axis of the positions 0, 1, ...: as categories, equal names would merge."""
    texts = [plain(name) for name in names]
    return axis(showgrid=False, tickvals=list(range(len(names))), ticktext=texts, **settings)


def figure(traces: list[dict[str, Any]], height_px: int, **layout: object) -> go.Figure:
    base = {
        "template": {},
        "height": height_px,
        "margin": margins(),
        "paper_bgcolor": CLEAR,
        "plot_bgcolor": CLEAR,
        "hovermode": "closest",
        "hoverlabel": {"align": "left"},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "bgcolor": CLEAR},
    }
    return go.Figure({"data": traces, "layout": base | layout})


@dataclass(frozen=True)
class Bar:
    label: str
    value: float
    error: float
    text: str
    hover: str
    group: str
    colour: str


def ranked_bars(bars: list[Bar], base: float, title: str) -> go.Figure:
    """From the top down, each reaching from `base`, with its figure in a column at the right."""
    traces = []
    for group in dict.fromkeys(bar.group for bar in bars):
        rows, own = zip(*((i, b) for i, b in enumerate(bars) if b.group == group), strict=True)
        error = {"array": [bar.error for bar in own], "color": GREY, "thickness": 1, "width": 2}
        traces.append(
            {
                "type": "bar",
                "orientation": "h",
                "name": plain(group),
                "y": rows,
                "x": [bar.value - base for bar in own],
                "base": base,
                "width": 0.7,
                "marker": {"color": own[0].colour},
                "error_x": error,
                "hovertext": [bar.hover for bar in own],
                "hoverinfo": "text",
            }
        )
    extent = [len(bars) - 0.5, -0.5]
    figures = named_ticks([bar.text for bar in bars], range=extent, overlaying="y", side="right")
    rule = {"type": "line", "x0": base, "x1": base, "yref": "y domain", "y0": 0, "y1": 1}
    # Plotly draws no axis that lacks a trace.
    traces.append({"type": "scatter", "x": [None], "y": [0], "yaxis": "y2", "showlegend": False})
    return figure(
        traces,
        100 + _BAR_ROW_PX * len(bars),
        margin=margins((bar.label for bar in bars), r=64),
        barmode="overlay",
        showlegend=True,
        xaxis=axis(title, showgrid=True),
        yaxis=named_ticks([bar.label for bar in bars], range=extent, fixedrange=True),
        yaxis2=figures | {"fixedrange": True},
        shapes=[rule | {"line": {"color": GREY, "width": 1}}],
    )
