"""Time or a rate against a size, in a panel for each kind of problem."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

import plotly.graph_objects as go

from attntune.analysis import labels
from attntune.analysis.suites import grouped
from attntune.analysis.throughput import Point, length_axis, share_of_roof, sweeps
from attntune.analysis.views.blocks import Block, Chart, Heading, Note
from attntune.analysis.views.panels import Panel, panel_grid
from attntune.analysis.views.style import GREY, axis, lines, look_of, plain, rank_of
from attntune.problem import Op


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
_COLUMNS, _MAX_PANELS = 3, 18
_UNPAGED_PEERS = ("fa3", "cudnn", "fa2")


def curves(points: list[Point], metric: str = AUTO, along: str = AUTO) -> list[Block]:
    by_op = grouped(points, lambda point: point.problem.served_as)
    name_gpus = len(_gpus(points)) > 1
    blocks: list[Block] = []
    for op in get_args(Op):
        if own := by_op.get(op):
            usual = "bandwidth" if op == "decode" else "tflops"
            size = length_axis(own[0].problem) if along == AUTO else along
            blocks += _of_op(op, own, usual if metric == AUTO else metric, size, name_gpus)
    return blocks


def _of_op(op: Op, points: list[Point], metric: str, along: str, name_gpus: bool) -> list[Block]:
    """Kinds that ran on the same GPUs share a chart, so that no panel is empty."""
    kinds = [group for _, group in _kinds(points, along)]
    panel_counts = itertools.accumulate(len(_gpus(group)) for group in kinds)
    drawn = kinds[: max(1, sum(count <= _MAX_PANELS for count in panel_counts))]
    cut = f"{len(drawn)} of {len(kinds)} kinds of problem are drawn: filter for the others."
    title = f"{op.capitalize()}: {METRICS[metric].name} against {SIZES[along].lower()}"
    blocks: list[Block] = [
        Heading(title.replace(": Time", ": time"), _caption(op, [*itertools.chain(*drawn)])),
        *([Note(cut)] if len(drawn) < len(kinds) else []),
    ]
    for gpus, alike in grouped(drawn, _gpus).items():
        name = f"{op} {metric} by {along}" + (f" on {', '.join(gpus)}" if name_gpus else "")
        figure = curve_figure([*itertools.chain(*alike)], METRICS[metric], along, name_gpus)
        blocks.append(Chart(name, figure))
    return blocks


def _caption(op: Op, points: list[Point]) -> str:
    joined = (
        "Lines join problems with the same heads, so batch and length may both change along one."
    )
    uneven = any(point.problem.ragged or point.problem.kv_lens for point in points)
    copied = any(p.problem.page_size and p.contender in _UNPAGED_PEERS for p in points)
    rounded = any(p.problem.quantize and p.contender != labels.OURS for p in points)
    dropped = any(p.problem.dropout and p.contender != labels.OURS for p in points)
    sentences = (
        joined if op != "decode" else "",
        "FLOPs count five products, however many a kernel does." if op == "backward" else "",
        "A ragged or uneven batch stands at its longest sequence." if uneven else "",
        "On a paged problem, FA3, cuDNN and FA2 may get an unpaged copy." if copied else "",
        "Where attntune quantizes, the peers compute in 16 bits." if rounded else "",
        "The peers draw their own dropout masks, so they were checked without." if dropped else "",
        "Whiskers show the noise, and mostly lie inside the markers.",
    )
    return " ".join(filter(None, sentences))


class _Kind(NamedTuple):
    """What the points of a panel share. A study's panels are in this order."""

    study: str
    dtype: str
    mask: str
    head_dim: int
    title: str
    features: tuple[str, ...]
    sizes: tuple[int, ...]
    size_words: tuple[str, ...]


def _kinds(points: list[Point], along: str) -> list[tuple[_Kind, list[Point]]]:
    """Few are drawn, so studies with peers lead, and of those the 16-bit and burst ones."""

    def rank(study: list[Point]) -> tuple[bool, ...]:
        alone = all(point.contender == labels.OURS for point in study)
        eight_bit = all(point.problem.eight_bit for point in study)
        return (alone, eight_bit, study[0].finding.head.info.regime != "burst")

    ranks = {name: rank(study) for name, study in grouped(points, _study).items()}
    kinds = grouped(points, lambda point: _kind(point, along))
    return sorted(kinds.items(), key=lambda item: (ranks[item[0].study], item[0]))


def _kind(point: Point, along: str) -> _Kind:
    """A decode's rate hangs on all its sizes, so its panel holds the others still."""
    problem = point.problem
    sizes: list[int] = []
    words = []
    if problem.served_as == "decode":
        held = {
            "batch": f"batch {problem.batch}",
            "kv_len": f"{labels.tokens(problem.kv_len)} keys",
            "seqlen": f"{problem.seqlen} queries" if problem.seqlen > 1 else "",
        }
        del held[along]
        sizes = [problem.heads, problem.kv_heads, *(getattr(problem, size) for size in held)]
        words = [f"{problem.heads}/{problem.kv_heads} heads", *filter(None, held.values())]
    cap = point.finding.result.max_error
    features = (*labels.features(problem), *([f"max_error {labels.error(cap)}"] if cap else []))
    return _Kind(
        *(_study(point), labels.dtypes(problem), labels.mask(problem), problem.head_dim),
        *(labels.kind(problem), features, tuple(sizes), tuple(words)),
    )


def _study(point: Point) -> str:
    head = point.finding.head
    return labels.marked(labels.clipped(head.info.study, 20), head)


def _gpus(points: list[Point]) -> tuple[str, ...]:
    return tuple(sorted({point.gpu for point in points}))


def curve_figure(
    points: list[Point], metric: Metric, along: str, name_gpus: bool = False
) -> go.Figure:
    """A panel for each study and kind of problem. Several GPUs stand side by side, on one scale."""
    gpus = _gpus(points)
    top = 1.06 * max(*map(metric.of, points), *_ceilings(points, metric), 0)
    scale: dict[str, Any] = {"type": "log", "dtick": "D2"} if metric.log else {"range": [0, top]}
    if metric.log and top > 300 * min(map(metric.of, points)):
        scale["dtick"] = 1
    yaxis = axis(metric.title, tickformat=",~f", **scale)
    xaxes = {
        study: _size_axis(along, [getattr(point.problem, along) for point in group])
        for study, group in grouped(points, _study).items()
    }

    panels = []
    for kind, group in _kinds(points, along):
        title, xaxis = f"{kind.study}: {kind.title}", xaxes[kind.study]
        for gpu in _gpus(group):
            own = [point for point in group if point.gpu == gpu]
            traces = [_ceiling_trace(level, xaxis) for level in _ceilings(own, metric)] + [
                point_trace(sweeps(series, along), lambda p: getattr(p.problem, along), metric.of)
                for series in by_contender(own)
            ]
            name = f"{title} · {gpu}" if name_gpus or len(gpus) > 1 else title
            subtitle = ", ".join((*kind.size_words, *kind.features))
            panels.append(Panel(name, traces, xaxis, yaxis, subtitle=subtitle))
    columns = len(gpus) if len(gpus) > 1 else 2 if len(panels) == 4 else _COLUMNS
    rows = [panels[first : first + columns] for first in range(0, len(panels), columns)]
    return panel_grid(rows, 200 if len(rows) > 1 else 320, share_y=True)


def _ceilings(points: list[Point], metric: Metric) -> list[float]:
    """The read bandwidths that the decodes' own runs measured."""
    if metric is not METRICS["bandwidth"]:
        return []
    runs = {p.finding.head for p in points if p.problem.served_as == "decode"}
    return sorted({head.info.bandwidth_gbs for head in runs if head.info.bandwidth_gbs})


def _ceiling_trace(level_gbs: float, xaxis: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "scatter",
        "mode": "lines",
        "name": "measured read bandwidth",
        "x": [10**end for end in xaxis["range"]],
        "y": [level_gbs] * 2,
        "line": {"color": GREY, "dash": "dash", "width": 1},
        "hoverinfo": "skip",
    }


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
    """By contender, ours last so that it lies on top."""
    groups = grouped(points, lambda p: (p.contender, p.finding.head.origin == "replayed"))
    return [groups[key] for key in sorted(groups, key=lambda key: (-rank_of(key[0]), key[1]))]


def point_trace(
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
        f"error {labels.error(point.relative_error)}" if point.relative_error else "",
        f"{share:.0%} of its roof" if share else "",
    )
