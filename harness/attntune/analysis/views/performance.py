"""Performance: where are we fast?"""

from typing import Any

import plotly.graph_objects as go

from attntune.analysis import labels
from attntune.analysis.suites import Selection, grouped
from attntune.analysis.throughput import Point, roof_of, share_of_roof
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
from attntune.analysis.views.curves import by_contender, point_trace
from attntune.analysis.views.panels import Panel, panel_grid
from attntune.analysis.views.style import GREY, axis

_MAX_ROOFLINE_POINTS = 240  # beyond it, peers wait for a click on the legend


def limits(points: list[Point]) -> list[Block]:
    roofed = [point for point in points if share_of_roof(point)]
    lacking = sum(p.contender == labels.OURS and not share_of_roof(p) for p in points)
    blocks: list[Block] = [
        Heading(
            "Roofline",
            "The tensor cores' peak at the recorded clock, and the read bandwidth measured in the "
            "same run. Bytes count Q, the output, and the K and V that a query sees, once, and a "
            "backward pass adds their gradients; FLOPs count unmasked pairs.",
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


def roofline_figure(points: list[Point]) -> go.Figure:
    """Each run's roof is drawn at its highest clock; a point's share is of its own roof."""
    intensities = [point.flop_per_byte for point in points]
    panels = []
    for gpu, group in sorted(grouped(points, _roof_name).items()):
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
        for series in by_contender(group):
            trace = point_trace([series], lambda p: p.flop_per_byte, lambda p: p.tflops)
            shown = len(points) <= _MAX_ROOFLINE_POINTS or series[0].contender == labels.OURS
            markers = {"mode": "markers", "error_y": None, "visible": shown or "legendonly"}
            traces.append(trace | markers)
        peak, clock = (
            labels.span([r.peak_tflops for r in roofs]),
            labels.span([r.sm_mhz for r in roofs]),
        )
        bandwidth = labels.span([roof.bandwidth_gbs for roof in roofs])
        title = f"{gpu}: {peak} TFLOP/s at {clock} MHz, {bandwidth} GB/s"
        log = {"type": "log", "dtick": "D2", "tickformat": ",~f", "minorloglabels": "complete"}
        xaxis = axis("Arithmetic intensity (FLOP/byte)", **log)
        span = max(r.peak_tflops for r in roofs) / min(point.tflops for point in points)
        ticks = "D1" if span < 8 else "D2" if span < 300 else 1
        yaxis = axis("Throughput (TFLOP/s)", **log | {"dtick": ticks})
        panels.append(Panel(title, traces, xaxis, yaxis))
    return panel_grid([panels[i : i + 2] for i in range(0, len(panels), 2)], 340, share_y=True)


def _roof_name(point: Point) -> str:
    name = f"{point.gpu}, 8-bit" if point.problem.eight_bit else point.gpu
    return f"{name}, sustained" if point.finding.head.info.regime == "sustained" else name


def timing_table(points: list[Point]) -> Table:
    rows = []
    for point in points:
        problem, finding, share = point.problem, point.finding, share_of_roof(point)
        rows.append(
            (
                *(point.suite, finding.result.name, labels.peer(point.contender), point.time_us),
                *(100 * point.timing.noise, point.tflops, point.bandwidth_gbs),
                point.relative_error and 100 * point.relative_error,
                *(share and 100 * share, problem.batch, problem.seqlen, problem.kv_len),
                *(problem.head_dim, point.gpu, problem.served_as, problem.label),
            )
        )
    columns = {"Suite": TEXT, "Problem": TEXT, "Kernel": TEXT, "Time (µs)": TIME}
    columns |= {"Noise (%)": PERCENT, "TFLOP/s": "%.1f", "GB/s": WHOLE}
    columns |= {"Error (%)": "%.3f", "Of roof (%)": WHOLE}
    columns |= dict.fromkeys(("Batch", "Queries", "Keys", "Head dim"), COUNT)
    columns |= dict.fromkeys(("GPU", "Op", "Shape"), TEXT)
    return Table.of("timings", columns, rows, downloadable=True)
