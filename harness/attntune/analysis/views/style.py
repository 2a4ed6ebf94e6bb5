"""The look of all figures. The colours follow Okabe and Ito's set for colour-blind readers.

Backgrounds are clear and text takes the page's colour, so one figure serves light and dark.
"""

import html
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

import plotly.graph_objects as go

from attntune.analysis import labels
from attntune.analysis.standings import DEFAULT, OTHER_SOURCES

BLUE, ORANGE, GREEN, PINK = "#0B7FC7", "#E69F00", "#009E73", "#CC79A7"
SKY, RED, OLIVE, GREY = "#56B4E9", "#D55E00", "#A89F00", "#8A8F98"
GRID, CLEAR = "rgba(128,128,128,0.22)", "rgba(0,0,0,0)"
# Light to dark in one hue, with neither end lost against a white or a black page.
FAST_TO_SLOW = ((0, "#0B5FA5"), (0.5, "#6FB1DE"), (1, "#D5DCE3"))
PLOTLY_CONFIG = {"displayModeBar": False, "responsive": True, "showSendToCloud": False}
LEGEND_BELOW = {"orientation": "h", "x": 0, "y": 0, "yanchor": "bottom", "bgcolor": CLEAR}
LEGEND_BELOW |= {"xref": "container", "yref": "container"}
_LETTER_PX = 6.6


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
    "fa4": Look(ORANGE, "star"),
    "vllm_fa3": Look(OLIVE, "square"),
    "flex": Look(RED, "x"),
    "sdpa_efficient": Look(SKY, "hourglass"),
    DEFAULT: Look(GREY, "x"),
    OTHER_SOURCES: Look(GREY, "x"),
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


def link(page: str, **query: str | list[str]) -> str:
    """For a point's `customdata`."""
    return f"{page}?{urlencode(query, doseq=True)}"


def dots(name: str, look: Look, size: int = 9, **trace: object) -> dict[str, Any]:
    marker = {"color": look.colour, "symbol": look.symbol, "size": size, "opacity": 0.85}
    base = {"type": "scatter", "mode": "markers", "name": plain(name), "hoverinfo": "text"}
    return base | {"marker": marker} | trace


def axis(title: str = "", **settings: object) -> dict[str, Any]:
    base = {"gridcolor": GRID, "linecolor": GRID, "zeroline": False, "automargin": False}
    return base | {"title": {"text": plain(title), "standoff": 14}} | settings


def margins(names: Iterable[str] = (), **sides_px: int) -> dict[str, int]:
    """With room on the left for these names. Margins that Plotly finds itself cost a redraw."""
    left_px = max([60, *(20 + round(_LETTER_PX * len(name)) for name in names)])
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
        "dragmode": False,  # so that a finger on a chart scrolls the page
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "bgcolor": CLEAR},
    }
    return go.Figure({"data": traces, "layout": base | layout})


def rows_figure(
    rows: Sequence[tuple[str, str]],
    traces: list[dict[str, Any]],
    xaxis: dict[str, Any],
    rule_at: float | None = None,
) -> go.Figure:
    """A row at y = 0, 1, ... for each name and remark.

    Those stand above their row and not beside it, so that it keeps its width on a phone.
    """
    place = {"xref": "paper", "x": 0, "xanchor": "left", "yanchor": "bottom", "showarrow": False}
    titles = [
        place | {"y": y - 0.2, "text": f"<b>{plain(labels.clipped(name, 40))}</b>  {plain(remark)}"}
        for y, (name, remark) in enumerate(rows)
    ]
    rule = {"type": "line", "x0": rule_at, "x1": rule_at, "line": {"color": GREY, "width": 2}}
    extent: dict[str, Any] = {"range": [len(rows) - 0.6, -0.8], "tickvals": list(range(len(rows)))}
    return figure(
        traces,
        96 + 42 * len(rows),
        margin=margins(l=8, r=12, t=28),
        showlegend=True,
        xaxis=xaxis | {"showgrid": True},
        yaxis=axis(showticklabels=False, showgrid=True, **extent),
        annotations=titles,
        shapes=[rule | {"y0": y - 0.25, "y1": y + 0.3} for y in range(len(rows)) if rule_at],
    )
