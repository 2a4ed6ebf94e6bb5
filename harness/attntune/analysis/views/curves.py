"""Time or a rate against a size, in a panel for each kind of problem."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import plotly.graph_objects as go

from attntune.analysis import labels
from attntune.analysis.suites import grouped
from attntune.analysis.throughput import Point, length_axis, share_of_roof, sweeps
from attntune.analysis.views.blocks import Block, Caption, Chart, Fold, Grid
from attntune.analysis.views.style import (
    GREY,
    LEGEND_BELOW,
    axis,
    figure,
    lines,
    link,
    look_of,
    margins,
    plain,
    rank_of,
    rows_figure,
)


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
AUTO = "auto"  # as a metric or a size: the one that suits each op
_OPEN_PANELS = 6
_TITLE_FONT = {"size": 13, "weight": 400}
_UNPAGED_PEERS = ("fa3", "cudnn", "fa2")


def curves(points: list[Point], metric: str = AUTO, along: str = AUTO) -> Iterator[Block]:
    """Every point is drawn: on a curve, or else in a row of its own."""
    for op, own in grouped(points, lambda point: point.problem.served_as).items():
        usual = "bandwidth" if op == "decode" else "tflops"
        size = length_axis(own[0].problem) if along == AUTO else along
        yield from _of_op(op, own, METRICS[usual if metric == AUTO else metric], size)


def _of_op(op: str, points: list[Point], metric: Metric, along: str) -> Iterator[Block]:
    several_gpus = len({point.finding.head.gpu for point in points}) > 1

    def on_gpu(point: Point) -> str:
        return labels.gpu(point.finding.head.gpu) if several_gpus else ""

    points = sorted(points, key=lambda point: (point.problem.head_dim, on_gpu(point)))
    kinds = grouped(points, lambda point: _kind(point, along))
    swept = {k: g for k, g in kinds.items() if len({getattr(p.problem, along) for p in g}) > 1}
    yield Caption(_caption(points, has_curves=bool(swept)))
    top = 1.1 * max(*map(metric.of, points), *_ceilings(points, metric), 0)
    scale: dict[str, Any] = {"type": "log", "dtick": "D2"} if metric.log else {"range": [0, top]}
    if metric.log:  # all panels share one scale
        least = min(map(metric.of, points))
        scale["range"] = [math.log10(least / 1.2), math.log10(1.1 * top)]
        scale |= {"dtick": 1} if top > 300 * least else {"minorloglabels": "complete"}
    values = axis(metric.title, tickformat=",~f", **scale)

    panels = [
        (" · ".join(filter(None, (title, gpu))), subtitle, own)
        for (title, subtitle), group in swept.items()
        for gpu, own in grouped(group, on_gpu).items()
    ]

    def grid(part: Sequence[tuple[str, str, list[Point]]]) -> list[Block]:
        figures = ((t + s, _panel(t, s, own, metric, along, values)) for t, s, own in part)
        return [Grid([Chart(f"{op} {name}", drawn) for name, drawn in figures])] if part else []

    yield from grid(panels[:_OPEN_PANELS])
    if rest := panels[_OPEN_PANELS:]:
        yield Fold(f"More {op} curves ({len(rest)})", lambda: grid(rest))
    if lone := [point for kind, group in kinds.items() if kind not in swept for point in group]:
        rows = sorted({(point.finding.result.name, on_gpu(point)) for point in lone})
        place = {row: y for y, row in enumerate(rows)}
        traces = [
            point_trace([series], metric.of, lambda p: place[p.finding.result.name, on_gpu(p)])
            | {"mode": "markers", "error_y": None}
            for series in by_contender(lone)
        ]
        yield Chart(f"{op} rows", rows_figure(rows, traces, values))


def _caption(points: list[Point], *, has_curves: bool) -> str:
    op = points[0].problem.served_as
    joined = has_curves and op != "decode"
    uneven = has_curves and any(point.problem.ragged or point.problem.kv_lens for point in points)
    peers = [point for point in points if point.contender != labels.OURS]
    copied = any(p.problem.page_size and p.contender in _UNPAGED_PEERS for p in peers)
    dropped = any(p.problem.dropout for p in peers)
    sentences = (
        f"{op.capitalize()}.",
        "A line joins problems with the same heads, whatever their batch." * joined,
        "FLOPs count five products, however many a kernel does." * (op == "backward"),
        "A ragged or uneven batch is plotted at its longest sequence." * uneven,
        "On a paged problem, FA3, cuDNN and FA2 may get an unpaged copy." * copied,
        "The peers draw their own dropout masks, so they were checked without." * dropped,
    )
    return " ".join(filter(None, sentences))


def _kind(point: Point, along: str) -> tuple[str, str]:
    """A panel's title and subtitle. A decode's rate hangs on all its sizes, so they stay fixed."""
    problem = point.problem
    words = list(labels.features(problem))
    if problem.served_as == "decode":
        held = {
            "batch": f"batch {problem.batch}",
            "kv_len": f"{labels.tokens(problem.kv_len)} keys",
            "seqlen": f"{problem.seqlen} queries" if problem.seqlen > 1 else "",
        }
        del held[along]
        words = [f"{problem.heads}/{problem.kv_heads} heads", *filter(None, held.values()), *words]
    if cap := point.finding.result.max_error:
        words.append(f"max_error {labels.error(cap)}")
    return labels.kind(problem), ", ".join(words)


def _panel(
    title: str, subtitle: str, points: list[Point], metric: Metric, along: str, yaxis: object
) -> go.Figure:
    traces = [
        point_trace(sweeps(series, along), lambda p: getattr(p.problem, along), metric.of)
        for series in by_contender(points)
    ]
    roof = {"type": "line", "xref": "x domain", "x0": 0, "x1": 1}
    roof_line = {"color": GREY, "dash": "dash", "width": 1}
    roof_label = {"text": "measured read bandwidth", "textposition": "start", "yanchor": "bottom"}
    legend_px = 20 * -(-len(traces) // (2 if points[0].problem.quantize else 3))
    heading = f"<b>{plain(title)}</b><br>{plain(subtitle)}"
    return figure(
        traces,
        290 + legend_px,
        title={"text": heading, "x": 0, "y": 0.95, "yanchor": "top", "font": _TITLE_FONT},
        margin=margins(t=48, r=8, b=60 + legend_px),
        showlegend=True,
        legend=LEGEND_BELOW | {"font": {"size": 11}},
        xaxis=_size_axis(along, [getattr(point.problem, along) for point in points]),
        yaxis=yaxis,
        shapes=[
            roof
            | {
                "y0": y,
                "y1": y,
                "line": roof_line,
                "label": roof_label | {"font": {"size": 10, "color": GREY}},
            }
            for y in _ceilings(points, metric)
        ],
    )


def _ceilings(points: list[Point], metric: Metric) -> list[float]:
    """The highest read bandwidth that the decodes' own runs measured."""
    runs = {p.finding.head for p in points if p.problem.served_as == "decode"}
    levels = sorted(head.info.bandwidth_gbs for head in runs if head.info.bandwidth_gbs)
    return levels[-1:] if metric is METRICS["bandwidth"] else []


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


def by_contender(points: list[Point]) -> list[list[Point]]:
    """Ours comes last, so that it lies on top."""
    groups = grouped(points, contender).values()
    return sorted(groups, key=lambda group: -rank_of(group[0].contender))


def contender(point: Point) -> str:
    ours = point.contender == labels.OURS
    name = labels.subject([point.finding.result]) if ours else labels.peer(point.contender)
    if point.problem.quantize and not point.eight_bit:
        return f"{name} (16-bit)"
    return f"{name} (replayed)" if point.finding.head.origin == "replayed" else name


def point_trace(
    segments: list[list[Point]], x: Callable[[Point], float], y: Callable[[Point], float]
) -> dict[str, Any]:
    first = segments[0][0]
    look = look_of(first.contender)
    path = [point for segment in segments for point in (*segment, None)]
    errors = [y(point) * point.timing.noise if point else 0 for point in path]
    symbol = look.symbol + ("-open" if first.finding.head.origin == "replayed" else "")
    return {
        "type": "scatter",
        "mode": "lines+markers",
        "name": plain(contender(first)),
        "legendrank": rank_of(first.contender) + 1,
        "x": [point and x(point) for point in path],
        "y": [point and y(point) for point in path],
        "error_y": {"array": errors, "color": look.colour, "thickness": 1, "width": 3},
        "line": {"color": look.colour, "width": 1.5},
        "marker": {"color": look.colour, "symbol": symbol, "size": 8},
        "hovertext": [_hover(point) if point else "" for point in path],
        "hoverinfo": "text",
        "customdata": [
            p and link("performance", suite=p.suite.key, problem=p.finding.result.name)
            for p in path
        ],
    }


def _hover(point: Point) -> str:
    share = share_of_roof(point)
    return lines(
        f"{contender(point)} on {point.finding.result.name}",
        point.problem.label,
        f"{point.time_us:,.2f} µs ± {point.timing.noise:.2%}",
        f"{point.tflops:,.0f} TFLOP/s, {point.bandwidth_gbs:,.0f} GB/s",
        f"error {labels.error(point.relative_error)}" if point.relative_error else "",
        f"{share:.0%} of the GPU's limit" if share else "",
    )
