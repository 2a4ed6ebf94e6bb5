"""Error against time, for one problem's trials."""

from collections.abc import Sequence
from typing import Any

import plotly.graph_objects as go

from attntune.analysis import labels
from attntune.analysis.accuracy import BenchedPeers, front, with_errors
from attntune.analysis.views.style import BLUE, GREY, RED, axis, figure, lines, look_of, plain
from attntune.store.records import Measurement, ProblemResult, Trial

TITLE = "Error against time"
CAPTION = (
    "The error is that of the worst block of 16 rows, against the reference. No trial is both "
    "faster and more accurate than one on the front."
)
_HEIGHT_PX = 380
_LOG_FROM_RATIO = 30  # of the largest error to the least, as between 8-bit kernels and fp16 peers


def _trace(name: str, measured: Sequence[Measurement], **look: object) -> dict[str, Any]:
    errors = [m.relative_error or 0 for m in measured]
    return {
        "type": "scatter",
        "mode": "markers",
        "name": name,
        "x": [m.time_us for m in measured],
        "y": [100 * error for error in errors],
        "hovertext": [
            lines(labels.config(m.config), f"{m.time_us:,.2f} µs, error {labels.error(error)}")
            for m, error in zip(measured, errors, strict=True)
        ],
        "hoverinfo": "text",
    } | look


def _peer_traces(benched: BenchedPeers) -> list[dict[str, Any]]:
    traces = []
    for peer in benched.peers:
        assert peer.timing
        look, error = look_of(peer.name), peer.relative_error or 0
        name = labels.peer(peer.name)
        figures = f"{peer.timing.time_us:,.2f} µs, error {labels.error(error)}"
        point = {
            "x": [peer.timing.time_us],
            "y": [100 * error],
            "hovertext": [lines(name, figures, labels.run(benched.head))],
        }
        marker = {"color": look.colour, "symbol": look.symbol, "size": 11}
        traces.append(_trace(plain(name), (), marker=marker) | point)
    return traces


def accuracy_figure(
    trials: Sequence[Trial], result: ProblemResult, benched: BenchedPeers | None
) -> go.Figure:
    """The winner stands at its screening time, like the other trials, if this run screened it."""
    measured, cap = with_errors(trials), result.max_error
    within = [trial for trial in measured if not trial.exceeds(cap)]
    over = [trial for trial in measured if trial.exceeds(cap)]
    winners: list[Measurement] = []
    if winner := result.winner:
        winners.append(next((t for t in measured if t.config == winner.config), winner))
    steps = {"color": BLUE, "shape": "hv", "width": 2}
    cross = {"color": RED, "size": 6, "symbol": "x-thin", "line": {"color": RED, "width": 1.2}}
    traces = [
        _trace("trial", within, marker={"color": GREY, "size": 5, "opacity": 0.55}),
        _trace("over the cap", over, marker=cross, opacity=0.7),
        _trace("front", front(measured), mode="lines+markers", line=steps)
        | {"marker": {"color": BLUE, "size": 11, "symbol": "circle-open"}},
        *(_peer_traces(benched) if benched else ()),
        _trace("winner", winners, marker={"color": BLUE, "size": 17, "symbol": "star"}),
    ]
    traces = [trace for trace in traces if trace["x"]]
    if cap:
        times_us = [time_us for trace in traces for time_us in trace["x"]]
        level = {"x": [0.97 * min(times_us), 1.03 * max(times_us)], "y": [100 * cap] * 2}
        line = {"color": RED, "dash": "dash", "width": 1.5}
        name = f"max_error {labels.exact_error(cap)}"
        traces.append(_trace(name, (), mode="lines", line=line, hoverinfo="skip") | level)

    errors = [error for trace in traces for error in trace["y"]]
    scale: dict[str, Any] = {"range": [0, 1.1 * max(errors) or 1]}
    if 0 < _LOG_FROM_RATIO * min(errors) < max(errors):
        scale = {"type": "log", "dtick": "D2", "minorloglabels": "complete"}
    yaxis = axis("Relative error (%)", tickformat="~f", **scale)
    xaxis = axis("Time (µs)", tickformat=",~f")
    return figure(traces, _HEIGHT_PX, xaxis=xaxis, yaxis=yaxis, showlegend=True)
