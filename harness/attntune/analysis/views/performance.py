"""Performance: where are we fast?"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import plotly.graph_objects as go

from attntune.analysis import labels
from attntune.analysis.suites import Selection, grouped
from attntune.analysis.throughput import Point, roof_of, share_of_roof, sweeps
from attntune.analysis.views.blocks import (
    COUNT,
    PERCENT,
    TEXT,
    TIME,
    WHOLE,
    Block,
    Chart,
    Heading,
    Note,
    Table,
)
from attntune.analysis.views.panels import Panel, panel_grid
from attntune.analysis.views.style import GREY, axis, lines, look_of, plain, rank_of


@dataclass(frozen=True)
class Metric:
    name: str
    title: str
    of: Callable[[Point], float]
    log: bool = False


METRICS = {
    "tflops": Metric("TFLOP/s", "Throughput (TFLOP/s)", lambda point: point.tflops),
    "time": Metric("Time", "Time (µs)", lambda point: point.time_us, log=True),
    "bandwidth": Metric("GB/s", "Traffic (GB/s)", lambda point: point.bandwidth_gbs),
}
SIZES = {"seqlen": "Query length", "kv_len": "Key length", "batch": "Batch"}
_COLUMNS, _MAX_PANELS = 3, 18
_MAX_ROOFLINE_POINTS = 240  # beyond it, peers wait for a click on the legend


def curves(points: list[Point], metric: str, along: str) -> list[Block]:
    kinds = sorted(grouped(points, _kind).items())
    limit = max(1, _MAX_PANELS // len(grouped(points, _gpu)))
    shown = [point for _, group in kinds[:limit] for point in group]
    cut = f"{limit} of {len(kinds)} kinds of problem are drawn. The table below has all."
    return [
        Heading(
            f"{METRICS[metric].name} against {SIZES[along].lower()}",
            "Lines join problems with the same heads, so batch and length may both "
            "change along one. Whiskers show the noise, and mostly lie inside the markers.",
        ),
        *([Note(cut)] if len(kinds) > limit else []),
        Chart(f"{metric} by {along}", curve_figure(shown, METRICS[metric], along)),
    ]


def limits(points: list[Point]) -> list[Block]:
    roofed = [point for point in points if share_of_roof(point)]
    lacking = sum(p.contender == labels.OURS and not share_of_roof(p) for p in points)
    blocks: list[Block] = [
        Heading(
            "Roofline",
            "The tensor cores' peak at the recorded clock, and the read bandwidth measured in the "
            "same run. Bytes count Q, K, V and the output once; FLOPs count unmasked pairs.",
        )
    ]
    if lacking:
        problems = labels.counted(lacking, "problem")
        blocks.append(Note(f"Not drawn: {problems} without a recorded clock, bandwidth or peak."))
    if roofed:
        blocks.append(Chart("roofline", roofline_figure(roofed)))
    return [*blocks, Heading("All timings"), timing_table(points)]


def untimed_peers(selection: Selection) -> list[Block]:
    absent = [
        (suite.label, finding.result.name, peer)
        for suite in selection.suites
        for finding in suite.benched
        for peer in finding.result.peers
        if peer.timing is None
    ]
    groups = grouped(absent, lambda item: (item[0], labels.peer(item[2].name), item[2].reason))
    rows = [
        (suite, peer, group[0][1] if len(group) == 1 else f"{len(group):,} problems", reason)
        for (suite, peer, reason), group in groups.items()
    ]
    table = Table.of("untimed peers", dict.fromkeys(("Suite", "Peer", "On", "Why"), TEXT), rows)
    return [Heading("Peers that were not timed"), table] if rows else []


def _kind(point: Point) -> tuple[str, str, str, str, int]:
    problem, head = point.problem, point.finding.head
    study = labels.marked(labels.clipped(head.info.study, 20), head)
    return (study, problem.op, problem.dtype, labels.mask(problem), problem.head_dim)


def _gpu(point: Point) -> str:
    return point.gpu


def curve_figure(points: list[Point], metric: Metric, along: str) -> go.Figure:
    """A panel for each study and kind of problem. Several GPUs stand side by side, on one scale."""
    gpus = sorted(grouped(points, _gpu))
    kinds = sorted(grouped(points, _kind).items())
    several_ops = len({op for (_, op, *_), _ in kinds}) > 1
    top = 1.06 * max(map(metric.of, points))
    scale: dict[str, Any] = {"type": "log", "dtick": "D2"} if metric.log else {"range": [0, top]}
    if metric.log and top > 300 * min(map(metric.of, points)):
        scale["dtick"] = 1
    yaxis = axis(metric.title, tickformat=",~f", **scale)
    xaxes = {
        study: _size_axis(along, [getattr(point.problem, along) for point in group])
        for study, group in grouped(points, lambda point: _kind(point)[0]).items()
    }

    panels = []
    for (study, op, dtype, mask, head_dim), group in kinds:
        title = f"{study}: {op + ' ' if several_ops else ''}{dtype} d{head_dim} {mask}"
        for gpu in gpus:
            traces = [
                _trace(sweeps(series, along), lambda p: getattr(p.problem, along), metric.of)
                for series in _series([point for point in group if _gpu(point) == gpu])
            ]
            name = f"{title} · {gpu}" if len(gpus) > 1 else title
            panels.append(Panel(name, traces or [_EMPTY], xaxes[study], yaxis))
    columns = len(gpus) if len(gpus) > 1 else 2 if len(panels) == 4 else _COLUMNS
    rows = [panels[first : first + columns] for first in range(0, len(panels), columns)]
    return panel_grid(rows, 200 if len(rows) > 1 else 320, share_y=True)


# Plotly draws no axes for a panel without a trace.
_EMPTY = {"type": "scatter", "name": "", "x": [None], "y": [None], "showlegend": False}


def _size_axis(along: str, sizes: list[int]) -> dict[str, Any]:
    low, high = (math.log2(max(1, size)) for size in (min(sizes), max(sizes)))
    powers = range(math.floor(low), math.ceil(high) + 1, 1 if high - low < 6 else 2)
    ticks = [1 << power for power in powers] if high - low >= 1 else sorted({*sizes})
    return axis(
        f"{SIZES[along]} ({'sequences' if along == 'batch' else 'tokens'})",
        type="log",
        range=[(low - 0.5) * math.log10(2), (high + 0.5) * math.log10(2)],
        tickvals=ticks,
        ticktext=[labels.tokens(tick) for tick in ticks],
    )


def _series(points: list[Point]) -> list[list[Point]]:
    """By contender, ours last so that it lies on top."""
    groups = grouped(points, lambda p: (p.contender, p.finding.head.origin == "replayed"))
    return [groups[key] for key in sorted(groups, key=lambda key: (-rank_of(key[0]), key[1]))]


def _trace(
    segments: list[list[Point]], x: Callable[[Point], float], y: Callable[[Point], float]
) -> dict[str, Any]:
    first = segments[0][0]
    look, head = look_of(first.contender), first.finding.head
    path = [point for segment in segments for point in (*segment, None)]
    errors = [y(point) * point.timing.noise if point else 0 for point in path]
    symbol = look.symbol + ("-open" if head.origin == "replayed" else "")
    return {
        "type": "scatter",
        "mode": "lines+markers",
        "name": plain(labels.marked(labels.peer(first.contender), head)),
        "legendrank": rank_of(first.contender) + 1,
        "x": [point and x(point) for point in path],
        "y": [point and y(point) for point in path],
        "error_y": {"array": errors, "color": look.colour, "thickness": 1, "width": 3},
        "line": {"color": look.colour, "width": 1.5},
        "marker": {"color": look.colour, "symbol": symbol, "size": 8},
        "hovertext": [_hover(point) if point else "" for point in path],
        "hoverinfo": "text",
    }


def _hover(point: Point) -> str:
    share = share_of_roof(point)
    return lines(
        f"{labels.peer(point.contender)} on {point.finding.result.name}",
        f"{point.suite}: {point.problem.label}",
        f"{point.time_us:,.2f} µs ± {point.timing.noise:.2%}",
        f"{point.tflops:,.0f} TFLOP/s, {point.bandwidth_gbs:,.0f} GB/s",
        f"{share:.0%} of its roof" if share else "",
    )


def roofline_figure(points: list[Point]) -> go.Figure:
    """Each run's roof is drawn at its highest clock; a point's share is of its own roof."""
    intensities = [point.flop_per_byte for point in points]
    panels = []
    for gpu, group in sorted(grouped(points, _gpu).items()):
        roofs = {
            max(filter(None, (roof_of(p.finding) for p in run)), key=lambda roof: roof.sm_mhz)
            for run in grouped(group, lambda point: point.finding.head).values()
        }
        ridges = [roof.ridge_flop_per_byte for roof in roofs]
        left, right = min(*intensities, *ridges) / 1.5, max(*intensities, *ridges) * 1.5
        traces: list[dict[str, Any]] = []
        for roof in roofs:
            xs = [left, roof.ridge_flop_per_byte, right]
            line = {"type": "scatter", "mode": "lines", "line": {"color": GREY, "width": 1.5}}
            ys = [roof.tflops_at(x) for x in xs]
            traces.append(line | {"name": "roof", "x": xs, "y": ys, "hoverinfo": "skip"})
        for series in _series(group):
            trace = _trace([series], lambda p: p.flop_per_byte, lambda p: p.tflops)
            shown = len(points) <= _MAX_ROOFLINE_POINTS or series[0].contender == labels.OURS
            markers = {"mode": "markers", "error_y": None, "visible": shown or "legendonly"}
            traces.append(trace | markers)
        peak, clock = _span([r.peak_tflops for r in roofs]), _span([r.sm_mhz for r in roofs])
        bandwidth = _span([roof.bandwidth_gbs for roof in roofs])
        title = f"{gpu}: {peak} TFLOP/s at {clock} MHz, {bandwidth} GB/s"
        log = {"type": "log", "dtick": "D2", "tickformat": ",~f", "minorloglabels": "complete"}
        xaxis = axis("Arithmetic intensity (FLOP/byte)", **log)
        narrow = max(r.peak_tflops for r in roofs) < 8 * min(point.tflops for point in points)
        yaxis = axis("Throughput (TFLOP/s)", **log | ({"dtick": "D1"} if narrow else {}))
        panels.append(Panel(title, traces, xaxis, yaxis))
    return panel_grid([panels[i : i + 2] for i in range(0, len(panels), 2)], 340, share_y=True)


def _span(values: list[float]) -> str:
    return " to ".join(dict.fromkeys(f"{value:,.0f}" for value in (min(values), max(values))))


def timing_table(points: list[Point]) -> Table:
    rows = []
    for point in points:
        problem, finding, share = point.problem, point.finding, share_of_roof(point)
        rows.append(
            (
                *(point.suite, finding.result.name, labels.peer(point.contender), point.time_us),
                *(100 * point.timing.noise, point.tflops, point.bandwidth_gbs),
                *(share and 100 * share, problem.batch, problem.seqlen, problem.kv_len),
                *(problem.head_dim, point.gpu),
            )
        )
    columns = {"Suite": TEXT, "Problem": TEXT, "Kernel": TEXT, "Time (µs)": TIME}
    columns |= {"Noise (%)": PERCENT, "TFLOP/s": WHOLE, "GB/s": WHOLE, "Of roof (%)": WHOLE}
    columns |= dict.fromkeys(("Batch", "Queries", "Keys", "Head dim"), COUNT) | {"GPU": TEXT}
    return Table.of("timings", columns, rows, downloadable=True)
