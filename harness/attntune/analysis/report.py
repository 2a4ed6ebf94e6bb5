"""The overview, performance, accuracy and changes as one HTML file that needs no network."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from html import escape

import pandas as pd
import plotly.io
import plotly.offline

from attntune.analysis import labels
from attntune.analysis.history import (
    compare_runs,
    measured_runs,
    newest_finished,
    predecessor,
    timeline,
)
from attntune.analysis.suites import MAX_SUITES, Filters, Selection, grouped, select
from attntune.analysis.throughput import points_of
from attntune.analysis.views import accuracy, history, performance, search
from attntune.analysis.views.blocks import Beside, Block, Chart, Heading, Note, Stats, Table
from attntune.analysis.views.curves import curves
from attntune.analysis.views.overview import overview
from attntune.analysis.views.sources import provenance
from attntune.analysis.views.style import PLOTLY_CONFIG
from attntune.store.catalog import Catalog

_MAX_ACCURACY_PLOTS = 12  # each reads a run's trials
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
)
_STYLE = """
:root { color-scheme: light dark; --text: #24292f; --page: #fff; --line: #8883; --soft: #656d76 }
@media (prefers-color-scheme: dark) { :root { --text: #e6e8eb; --page: #0e1117; --soft: #a3aab3 } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--text); background: var(--page);
  max-width: 1240px; margin: 2rem auto; padding: 0 1.5rem }
h2 { margin-top: 3rem; border-bottom: 1px solid var(--line) }
h3 { margin: 1.8rem 0 .2rem }
p { margin: .4rem 0; white-space: pre-wrap; overflow-wrap: anywhere }
nav a { margin-right: 1rem; color: inherit }
.soft { color: var(--soft); font-size: 14px }
.trouble { border-left: 4px solid #e69f00; padding-left: .8rem }
.row { display: flex; flex-wrap: wrap; gap: 1rem; margin: .8rem 0 }
.half { flex: 1 1 460px; min-width: 0 }
.stat { flex: 1 1 180px; border: 1px solid var(--line); border-radius: 8px; padding: .7rem 1rem }
.stat b { display: block; font-size: 28px; font-weight: 500 }
.scroll { max-height: 440px; overflow: auto; margin: .8rem 0; border: 1px solid var(--line) }
table { border-collapse: collapse; width: 100%; font-size: 14px }
th, td { text-align: left; padding: .25rem .6rem; border-bottom: 1px solid var(--line) }
th { position: sticky; top: 0; background: var(--page) }
.number { text-align: right; font-variant-numeric: tabular-nums }
.infolayer text, .cartesianlayer .xaxislayer-above text, .cartesianlayer .yaxislayer-above text,
.cartesianlayer .overaxes-above text { fill: var(--text) !important }
@media print { .scroll { max-height: none } }
"""


def report_html(catalog: Catalog, now: datetime) -> str:
    selection = select(catalog, Filters())
    where: list[Block] = [Note("There are no timings.")]
    if points := points_of(selection):
        where = [
            *curves(points),
            *curves(points, "time"),
            *performance.limits(points),
            *performance.untimed_peers(selection),
        ]
    sections = {
        "Overview": overview(selection, now),
        "Performance": where,
        "Accuracy": list(_accuracy(catalog, selection)),
        "Changes": list(_changes(catalog)) or [Note("No study has been measured twice.")],
    }
    sections = {title: blocks for title, blocks in sections.items() if blocks}
    links = "".join(f'<a href="#{title.lower()}">{title}</a>' for title in sections)
    body = "".join(
        f'<h2 id="{title.lower()}">{title}</h2>\n{_html(blocks)}'
        for title, blocks in sections.items()
    )
    troubles = "".join(_paragraph(sentence, "trouble") for sentence in catalog.troubles)
    written = f"{provenance(catalog)} Written {labels.moment(now)} UTC."
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>attntune report</title><style>{_STYLE}</style>\n"
        f"<script>{plotly.offline.get_plotlyjs()}</script></head>\n"
        f"<body><h1>attntune report</h1>{_paragraph(written, 'soft')}<nav>{links}</nav>\n"
        f"{troubles}{body}</body></html>\n"
    )


def _accuracy(catalog: Catalog, selection: Selection) -> Iterator[Block]:
    """For the tuned problems that have a cap, and then those in 8 bits."""
    tuned = [(s, f) for s in selection.suites for f in s.tuned if f.result.trades_accuracy]
    tuned.sort(key=lambda item: item[1].result.max_error is None)
    if tuned:
        yield Heading(accuracy.TITLE, accuracy.CAPTION)
    if len(tuned) > _MAX_ACCURACY_PLOTS:
        drawn = f"{_MAX_ACCURACY_PLOTS} of {len(tuned):,} problems are drawn"
        yield Note(f"{drawn}. The dashboard's search page has all.")
    for suite, finding in tuned[:_MAX_ACCURACY_PLOTS]:
        found = search.Search.read(catalog, finding.head, finding.result)
        blocks = [b for b in search.error_against_time(found) if not isinstance(b, Heading)]
        name, shape = finding.result.name, finding.result.problem.label
        yield Heading(f"{suite.label}: {name}", "" if name == shape else shape)
        yield from blocks or [Note("Its run has no trials, or they have been pruned.")]


def _changes(catalog: Catalog) -> Iterator[Block]:
    """For each suite, its newest run against the one before, and the worst problem's history."""
    suites = grouped(measured_runs(catalog), lambda h: (h.info.study, h.gpu, h.info.regime))
    for (study, gpu, regime), heads in sorted(list(suites.items())[:MAX_SUITES]):
        after = newest_finished(heads)
        if before := predecessor(heads, after):
            pair = compare_runs(catalog, before, after)
            yield Heading(
                labels.marked(f"{study} on {labels.gpu(gpu)}", after), history.COMPARISON_RULE
            )
            yield Note(f"Before: {labels.run(before)}\nAfter: {labels.run(after)}")
            yield from history.comparison(pair)
            if pair.shifts:
                worst = pair.shifts[0].after.result
                yield Note(f"{worst.name}, which fared worst, over all runs:")
                steps = timeline(catalog, gpu, worst.problem, regime)
                yield Chart("timeline", history.timeline_figure(steps))


def _paragraph(text: str, style: str = "") -> str:
    return f'<p class="{style}">{escape(text)}</p>\n' if text else ""


def _html(blocks: Iterable[Block]) -> str:
    return "".join(map(_block_html, blocks))


def _block_html(block: Block) -> str:
    match block:
        case Heading(title, caption):
            return f"<h3>{escape(title)}</h3>\n{_paragraph(caption, 'soft')}"
        case Note(text):
            return _paragraph(text)
        case Stats(stats):
            cards = "".join(
                f'<div class="stat">{escape(stat.label)}<b>{escape(stat.value)}</b>'
                f'<span class="soft">{escape(stat.detail)}</span></div>'
                for stat in stats
            )
            return f'<div class="row">{cards}</div>\n'
        case Chart(_, figure):
            settings = {"full_html": False, "include_plotlyjs": False, "config": PLOTLY_CONFIG}
            height = f"{figure.layout.height}px"
            return str(plotly.io.to_html(figure, default_height=height, **settings))
        case Table():
            return _table_html(block)
        case Beside(left, right):
            halves = "".join(f'<div class="half">{_html(half)}</div>' for half in (left, right))
            return f'<div class="row">{halves}</div>\n'


def _table_html(table: Table) -> str:
    specs = [table.formats.get(header) for header in table.frame.columns]

    def row(tag: str, texts: Iterable[str]) -> str:
        cells = (
            f"<{tag}{' class=number' if spec else ''}>{escape(text)}</{tag}>"
            for spec, text in zip(specs, texts, strict=True)
        )
        return f"<tr>{''.join(cells)}</tr>\n"

    body = "".join(
        row(
            "td",
            ("" if pd.isna(v) else (s or "%s") % v for s, v in zip(specs, values, strict=True)),
        )
        for values in table.frame.itertuples(index=False)
    )
    return f'<div class="scroll"><table>{row("th", table.frame.columns)}{body}</table></div>\n'
