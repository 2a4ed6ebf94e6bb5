"""Small multiples. Plotly's make_subplots takes longer than all the rest of a page."""

from dataclasses import dataclass, field
from typing import Any

import plotly.graph_objects as go

from attntune.analysis.views.style import CLEAR, figure, margins, plain

_GAP_PX, _TOP_PX, _BOTTOM_PX, _GAP_SHARE = 92, 68, 56, 0.07
_SUBTITLE_PX = 18


@dataclass(frozen=True)
class Panel:
    title: str
    traces: list[dict[str, Any]]
    xaxis: dict[str, Any]
    yaxis: dict[str, Any]
    notes: list[dict[str, Any]] = field(default_factory=list)  # Plotly annotations
    subtitle: str = ""


def panel_grid(rows: list[list[Panel]], panel_px: int, *, share_y: bool) -> go.Figure:
    """Traces of one name share a legend entry. With `share_y`, each row has one scale."""
    columns = max(map(len, rows))
    subtitle_px = _SUBTITLE_PX * any(panel.subtitle for row in rows for panel in row)
    gap_px, top_px = _GAP_PX + subtitle_px, _TOP_PX + subtitle_px
    plot_px = len(rows) * (panel_px + gap_px) - gap_px
    width = (1 - _GAP_SHARE * (columns - 1)) / columns
    traces, annotations, listed = [], [], set()
    axes: dict[str, object] = {}
    for row_index, row in enumerate(rows):
        top = 1 - row_index * (panel_px + gap_px) / plot_px
        first = len(axes) // 2 + 1
        for column, panel in enumerate(row):
            x, y = (_axis_id(letter, first + column) for letter in "xy")
            left = column * (width + _GAP_SHARE)
            across = {"domain": [left, min(1, left + width)], "anchor": y}
            up = {"domain": [max(0, top - panel_px / plot_px), top], "anchor": x}
            shared = {"matches": _axis_id("y", first)} if share_y and column else {}
            axes[f"xaxis{x[1:]}"] = panel.xaxis | across
            axes[f"yaxis{y[1:]}"] = panel.yaxis | up | shared | ({"title": None} if column else {})
            for trace in panel.traces:
                name = trace["name"]
                legend = {"legendgroup": name, "showlegend": name not in listed}
                traces.append(legend | trace | {"xaxis": x, "yaxis": y})
                listed.add(name)
            below = f"<br>{plain(panel.subtitle)}&nbsp;" if subtitle_px else ""
            text = f"<b>{plain(panel.title)}</b>{below}"
            title = {"text": text, "x": 0, "y": 1, "xanchor": "left", "align": "left"}
            place = {"xref": f"{x} domain", "yref": f"{y} domain", "yanchor": "bottom"}
            annotations += [place | {"showarrow": False} | note for note in (title, *panel.notes)]
    legend_place = {
        "x": 0,
        "y": 1 + (28 + subtitle_px) / plot_px,
        "yanchor": "bottom",
        "bgcolor": CLEAR,
    }
    return figure(
        traces,
        plot_px + top_px + _BOTTOM_PX,
        margin=margins(t=top_px, b=_BOTTOM_PX),
        legend={"orientation": "h"} | legend_place,
        annotations=annotations,
        **axes,
    )


def _axis_id(letter: str, number: int) -> str:
    return letter if number == 1 else f"{letter}{number}"
