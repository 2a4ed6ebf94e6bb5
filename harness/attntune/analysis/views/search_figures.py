"""The figures of one problem's search. Their times are screening times, unless marked confirmed."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go

from attntune.analysis import labels
from attntune.analysis.knobs import Importance, best_by_pair, improvements, varied_knobs
from attntune.analysis.suites import grouped
from attntune.analysis.views.panels import Panel, panel_grid
from attntune.analysis.views.style import (
    BLUE,
    FAST_TO_SLOW,
    GREY,
    RED,
    axis,
    figure,
    lines,
    named_ticks,
    plain,
)
from attntune.families.base import spell
from attntune.store.records import ProblemResult, Trial

_HEIGHT_PX = 340
_TIME = "Screening time (µs)"
_RESOURCES: dict[str, Callable[[Trial], float | None]] = {
    "Registers per thread at launch": lambda trial: trial.registers,
    "Shared memory per block (KiB)": lambda trial: trial.smem_bytes and trial.smem_bytes / 1024,
}


def _dots(trials: Sequence[Trial], x: Callable[[Trial], float | None]) -> dict[str, Any]:
    return {
        "type": "scatter",
        "mode": "markers",
        "name": "trial",
        "x": [x(trial) for trial in trials],
        "y": [trial.time_us for trial in trials],
        "marker": {"color": GREY, "size": 5, "opacity": 0.55},
        "hovertext": [lines(labels.config(t.config), f"{t.time_us:,.2f} µs") for t in trials],
        "hoverinfo": "text",
    }


def progress_figure(timed: Sequence[Trial], result: ProblemResult) -> go.Figure:
    leaders, end_s = improvements(timed), max(trial.at_s for trial in timed)
    best = {
        "type": "scatter",
        "mode": "lines",
        "name": "best so far",
        "x": [*(trial.at_s for trial in leaders), end_s],
        "y": [trial.time_us for trial in (*leaders, leaders[-1])],
        "line": {"color": BLUE, "shape": "hv", "width": 2.5},
        "hoverinfo": "skip",
    }
    traces = [_dots(timed, lambda trial: trial.at_s), best]
    if result.default and result.default.timing:
        level = {"x": [timed[0].at_s, end_s], "y": [result.default.time_us] * 2}
        line = {"color": GREY, "dash": "dash", "width": 1.5}
        traces.append(best | level | {"name": "default, confirmed", "line": line})
    return figure(traces, _HEIGHT_PX, xaxis=axis("Time into the run (s)"), yaxis=axis(_TIME))


def importance_figure(importance: Importance) -> go.Figure:
    shares = [100 * share for share in importance.shares.values()]
    bars = {
        "type": "bar",
        "orientation": "h",
        "x": shares,
        "y": list(range(len(shares))),
        "marker": {"color": BLUE},
        "hovertemplate": "%{x:.1f}%<extra></extra>",
    }
    names = [labels.knob(name) for name in importance.shares]
    return figure(
        [bars],
        _HEIGHT_PX,
        xaxis=axis("Share of the variance in log time (%)", showgrid=True, rangemode="tozero"),
        yaxis=named_ticks(names, autorange="reversed"),
    )


def parallel_figure(timed: Sequence[Trial]) -> go.Figure:
    slowest_first = sorted(timed, key=lambda trial: -trial.time_us)
    times_us = [trial.time_us for trial in slowest_first]
    # Or all trials that share two values would be one line.
    offsets = np.random.default_rng(0).uniform(-0.025, 0.025, len(timed)).round(4).tolist()
    dimensions: list[dict[str, Any]] = [
        {
            "label": plain(labels.knob(name)),
            "values": [
                values.index(trial.config.knobs[name]) + (len(values) - 1) * offset
                for trial, offset in zip(slowest_first, offsets, strict=True)
            ],
            "range": [-0.08 * (len(values) - 1), 1.08 * (len(values) - 1)],
            "tickvals": list(range(len(values))),
            "ticktext": [plain(spell(value)) for value in values],
        }
        for name, values in varied_knobs(timed).items()
    ]
    dimensions.append({"label": "time (µs)", "values": times_us, "tickformat": ",.4~r"})
    # Plotly draws the highest colour value on top, and the fastest lines belong there.
    line = {
        "color": [-time_us for time_us in times_us],
        "cmin": -float(np.median(times_us)),
        "cmax": -times_us[-1],
        "colorscale": [(0, "#A9AEB5"), (0.75, "#9DBFD8"), (1, "#0068B8")],
    }
    fonts = {"labelfont": {"size": 13}, "tickfont": {"size": 12}}
    trace = {"type": "parcoords", "dimensions": dimensions, "line": line} | fonts
    return figure([trace], 380, margin={"l": 56, "r": 56, "t": 56, "b": 24})


def heat_figure(trials: Sequence[Trial], across: str, up: str) -> go.Figure:
    knobs, cells = varied_knobs(trials), best_by_pair(trials, across, up)
    grid = [[cells.get((x, y)) for x in knobs[across]] for y in knobs[up]]
    best_us = min(trial.time_us for trial in trials)
    digits = 2 if best_us < 20 else 1 if best_us < 1000 else 0
    heat = {
        "type": "heatmap",
        "z": [[c and c.best_us and 100 * (c.best_us / best_us - 1) for c in row] for row in grid],
        "text": [
            ["" if not c else f"{c.best_us:,.{digits}f}" if c.best_us else "failed" for c in row]
            for row in grid
        ],
        "hovertext": [[labels.counted(c.trials, "trial") if c else "" for c in r] for r in grid],
        "texttemplate": "%{text}",
        "textfont": {"size": 13},
        "hoverinfo": "text",
        "hoverongaps": False,
        "colorscale": FAST_TO_SLOW,
        "colorbar": {"title": {"text": "Slower than best (%)", "side": "right"}, "thickness": 12},
        "xgap": 2,
        "ygap": 2,
    }
    xaxis, yaxis = (
        named_ticks([spell(value) for value in knobs[name]], title=labels.knob(name))
        for name in (across, up)
    )
    height_px = max(260, 100 + 44 * len(grid))
    return figure([heat], height_px, xaxis=xaxis, yaxis=yaxis, margin={"t": 12, "l": 8, "b": 8})


def resource_figure(timed: Sequence[Trial], result: ProblemResult) -> go.Figure:
    winners = [trial for trial in timed if result.winner and trial.config == result.winner.config]
    star = {"name": "winner", "marker": {"color": BLUE, "size": 13, "symbol": "star"}}
    panels = [
        Panel("", [_dots(timed, x), _dots(winners, x) | star], axis(title), axis(_TIME))
        for title, x in _RESOURCES.items()
    ]
    return panel_grid([panels], 240, share_y=True)


def failure_figure(failures: Sequence[Trial]) -> go.Figure:
    groups = grouped(failures, lambda trial: trial.outcome.replace("_", " "))
    names = sorted(groups, key=lambda name: -len(groups[name]))
    counts = [len(groups[name]) for name in names]
    bars = {"type": "bar", "orientation": "h", "x": counts, "y": list(range(len(names)))}
    return figure(
        [bars | {"marker": {"color": RED}, "width": 0.6, "hoverinfo": "x"}],
        84 + 30 * len(names),
        margin={"t": 4, "l": 8, "r": 16, "b": 8},
        xaxis=axis("Trials", showgrid=True, **({"dtick": 1} if counts[0] < 8 else {})),
        yaxis=named_ticks(names, autorange="reversed"),
    )
