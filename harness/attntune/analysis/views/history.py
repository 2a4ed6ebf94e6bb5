"""History: did anything get worse, in which run, and why?"""

from collections import Counter
from collections.abc import Iterator, Sequence
from urllib.parse import urlencode

import pandas as pd
import plotly.graph_objects as go

from attntune.analysis import labels, summary
from attntune.analysis.history import RUN_MARGIN, changes_between
from attntune.analysis.labels import counted
from attntune.analysis.regressions import Judged
from attntune.analysis.suites import Finding
from attntune.analysis.verdicts import REGRESSIONS, Cell, CellVerdict, Row
from attntune.analysis.views.blocks import Block, Caption, Chart, Fold, Note, Table
from attntune.analysis.views.style import (
    BLUE,
    GREEN,
    LEGEND_BELOW,
    ORANGE,
    PINK,
    RED,
    figure,
    lines,
    link,
    margins,
    named_ticks,
)
from attntune.analysis.views.timeline import runs_table
from attntune.store.catalog import Catalog, RunHead

_OPEN_ROWS = 20
_QUIET, _FAINT = "rgba(128,128,128,0.3)", "rgba(128,128,128,0.1)"
# Its words, its colour, and a sign, so that colour is not the only cue.
_LOOKS: dict[CellVerdict, tuple[str, str, str]] = {
    "slower": ("slower", RED, "▲"),
    "less_correct": ("less correct", "#8F1D00", "✕"),
    "failed": ("failed", "#8F1D00", "✕"),
    "accepted": ("accepted", PINK, "="),
    "mended": ("mended", GREEN, "✓"),
    "slower_machine": ("slower machine", ORANGE, "~"),
    "disturbed": ("disturbed", "#F0D264", "!"),
    "faster": ("faster", BLUE, "▼"),
    "same": ("same", _QUIET, ""),
    "no_baseline": ("first timing", _FAINT, "·"),
    "unchecked": ("not timed", _FAINT, "?"),
}
_MEANINGS: dict[CellVerdict, str] = {
    "slower_machine": "A fixed control kernel slowed down too, so the machine is to blame.",
    "disturbed": "The GPU was throttled or shared, so this time is not judged.",
    "accepted": "The regression was accepted, and is the new baseline.",
}


def _day(head: RunHead) -> str:
    return labels.moment(head.info.started_at).partition(" ")[0]


def title(head: RunHead) -> str:
    return labels.marked(f"{head.info.study} on the {labels.gpu(head.gpu)}", head)


def verdict(catalog: Catalog, heads: Sequence[RunHead], rows: Sequence[Row]) -> str:
    nights = all(head.info.nightly for head in heads)
    span = f"the last {counted(len(heads), 'night' if nights else 'run')}"
    name = title(heads[-1])
    if standing := [row for row in rows if row.regression]:
        row = standing[0]
        first, last = row.regression[0], row.regression[-1]
        result = catalog.result_for(last.head, row.problem)
        since = result.watch.since if result and result.watch else None
        began = next((head for head in catalog.heads if head.info.id == since), first.head)
        when = _day(began) + " at the latest" * bool(since and began.info.id != since)
        how = _LOOKS[last.verdict][0]
        if last.verdict == "slower" and last.change:
            how = f"{last.change:.1%} slower"
        worst = f"{'Worst is ' if len(standing) > 1 else 'It is '}{row.name}"
        return (
            f"{name}: {len(standing):,} of {counted(len(rows), 'problem')} got worse. "
            f"{worst}, {how} since {when}. {_blame(catalog, row, last)}"
        )
    cells = [cell for row in rows for cell in row.cells]
    if all(cell.verdict in ("no_baseline", "unchecked") for cell in cells):
        return f"{name}: there is nothing to compare yet, as no kind of run has been repeated."
    text = f"{name}: nothing is worse than its baseline after {span}."
    if past := sum(row.notable.verdict in REGRESSIONS for row in rows):
        text += f" {counted(past, 'problem')} had a regression earlier."
    if upset := {cell.head for cell in cells if cell.verdict in ("disturbed", "slower_machine")}:
        text += f" The machine was slow or disturbed in {counted(len(upset), 'run')}."
    return text


def _findings(catalog: Catalog, row: Row, cell: Cell) -> tuple[Finding | None, Finding | None]:
    """The baseline that the cell was held to, if its run is still there, and the cell's own."""

    def finding(head: RunHead | None) -> Finding | None:
        result = head and catalog.result_for(head, row.problem)
        return Finding(head, result) if head and result else None

    own, baseline = finding(cell.head), cell.baseline
    if cell.head.info.nightly:  # each night hands its baseline to the next
        nights = [c.head for c in row.cells[: row.cells.index(cell)] if c.head.info.nightly]
        source = finding(nights[-1]) if nights else own
        held = source and source.result.watch and source.result.watch.baseline
        baseline = next((h for h in catalog.heads if held and h.info.id == held.run), None)
    return finding(baseline if baseline != cell.head else None), own


def _blame(catalog: Catalog, row: Row, cell: Cell) -> str:
    before, after = _findings(catalog, row, cell)
    watch = after.result.watch if after else None
    changes = [str(change) for change in changes_between(before, after)] if before and after else []
    causes = watch.causes if watch and watch.regressed else changes
    detail = (watch.detail if watch else None) or (after.result.reason if after else None)
    sentences = [f"Detail: {labels.reason(detail)}."] if detail else []
    if causes:
        sentences.append(f"What changed: {'; '.join(causes)}.")
    elif cell.verdict in REGRESSIONS:
        sentences.append("Nothing that is recorded changed.")
    return " ".join(sentences)


def grid(
    heads: Sequence[RunHead],
    rows: Sequence[Row],
    chosen: Cell | None = None,
    row: Row | None = None,
) -> Iterator[Block]:
    """The frame marks the `chosen` cell of `row`."""
    if not rows:
        return
    yield Chart("verdicts", _grid_figure(heads, rows[:_OPEN_ROWS], chosen, row))
    yield Caption(
        "Each cell compares a run with the problem's baseline. That is its first time, until a run "
        "is clearly faster or is accepted. "
        f"Slower means by over {RUN_MARGIN:.0%} and by over twice the noise."
    )
    if rest := rows[_OPEN_ROWS:]:
        yield Fold(
            f"The other {counted(len(rest), 'problem')}, worst first",
            lambda: [Chart("more verdicts", _grid_figure(heads, rest, chosen, row))],
        )


def _grid_figure(
    heads: Sequence[RunHead], rows: Sequence[Row], chosen: Cell | None, chosen_row: Row | None
) -> go.Figure:
    by_head = [{cell.head: cell for cell in row.cells} for row in rows]
    cells = [[own.get(head) for head in heads] for own in by_head]
    seen = Counter(cell.verdict for row in rows for cell in row.cells)
    order, info = list(_LOOKS), heads[0].info
    series = {"gpu": heads[0].gpu, "study": info.study, "regime": info.regime}
    row_links = [link("history", **series, problem=row.name) for row in rows]
    runs = {head: urlencode({"run": head.info.id}) for head in heads}
    names = {head: labels.run(head) for head in heads}

    def hover(row: Row, cell: Cell) -> str:
        change = "" if cell.change is None else f", {cell.change:+.1%}"
        return lines(row.name, _LOOKS[cell.verdict][0] + change, names[cell.head])

    heat = {
        "type": "heatmap",
        "z": [[c and order.index(c.verdict) for c in row] for row in cells],
        "zmin": 0,
        "zmax": len(order) - 1,
        "colorscale": [colour for _, colour, _ in _LOOKS.values()],
        "showscale": False,
        "text": [[_LOOKS[c.verdict][2] if c else "" for c in row] for row in cells],
        "texttemplate": "%{text}" if len(heads) <= 60 else "",
        "textfont": {"size": 10},
        "hovertext": [
            [c and hover(row, c) for c in own] for row, own in zip(rows, cells, strict=True)
        ],
        "customdata": [
            [c and f"{start}&{runs[c.head]}" for c in own]
            for start, own in zip(row_links, cells, strict=True)
        ],
        "hoverinfo": "text",
        "hoverongaps": False,
        "xgap": 1 if len(heads) <= 90 else 0,
        "ygap": 2,
    }
    key = {"type": "scatter", "mode": "markers", "x": [None], "y": [None]}
    legend = [
        key
        | {"name": f"{sign} {words}", "marker": {"color": colour, "symbol": "square", "size": 12}}
        for name, (words, colour, sign) in _LOOKS.items()
        if name in seen
    ]
    shapes = []
    if chosen and chosen_row and chosen_row in rows:
        x, y = heads.index(chosen.head), rows.index(chosen_row)
        frame = {"x0": x - 0.5, "x1": x + 0.5, "y0": y - 0.5, "y1": y + 0.5}
        shapes.append(frame | {"type": "rect", "line": {"color": BLUE, "width": 2.5}})
    ticks = range(len(heads) - 1, -1, -max(1, -(-len(heads) // 5)))
    dates = {"tickvals": list(ticks), "ticktext": [_day(heads[x])[5:] for x in ticks]}
    row_names = labels.distinctive([row.name for row in rows], 24)
    return figure(
        [heat, *legend],
        120 + 22 * len(rows),
        margin=margins(row_names, t=8, b=96, r=18),
        legend=LEGEND_BELOW,
        showlegend=True,
        xaxis=named_ticks([], range=[-0.5, len(heads) - 0.5]) | dates,
        yaxis=named_ticks(row_names, range=[len(rows) - 0.5, -0.5]),
        shapes=shapes,
    )


def cause(catalog: Catalog, row: Row, cell: Cell) -> Iterator[Block]:
    """One cell: its verdict, what changed, and its run beside its baseline's."""
    facts = [f"{cell.time_us:,.2f} µs"] if cell.time_us else []
    if cell.change is not None:
        facts.append(f"{cell.change:+.1%} on its baseline of {cell.baseline_us:,.2f} µs")
    sentences = (
        f"{row.name} on {_day(cell.head)}: {', '.join((_LOOKS[cell.verdict][0], *facts))}.",
        _MEANINGS.get(cell.verdict),
        _blame(catalog, row, cell),
    )
    yield Note(" ".join(filter(None, sentences)))
    yield runs_table("baseline and run", filter(None, _findings(catalog, row, cell)))


def comparison(judged: Judged) -> list[Block]:
    """As `attntune compare` and a nightly word it: the tally first, and the table last."""
    section = summary.section_of(judged)
    frame = pd.DataFrame(list(section.rows), columns=list(summary.HEADERS))
    return [*map(Note, section.lines), Table("verdicts", frame)]
