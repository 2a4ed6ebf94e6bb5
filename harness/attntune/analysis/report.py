"""What the report holds: any verdicts, the overview, performance, accuracy and changes."""

from collections.abc import Iterator, Sequence
from datetime import datetime

import pandas as pd

from attntune.analysis import html, labels, summary
from attntune.analysis.history import (
    compare_runs,
    measured_runs,
    newest_finished,
    predecessor,
    timeline,
)
from attntune.analysis.regressions import Judged
from attntune.analysis.suites import MAX_SUITES, Filters, Selection, grouped, select
from attntune.analysis.throughput import points_of
from attntune.analysis.views import accuracy, history, performance, search
from attntune.analysis.views.blocks import Block, Chart, Heading, Note, Table
from attntune.analysis.views.curves import curves
from attntune.analysis.views.overview import overview
from attntune.analysis.views.sources import provenance
from attntune.store.catalog import Catalog

_MAX_ACCURACY_PLOTS = 12  # each reads a run's trials


def report_html(catalog: Catalog, now: datetime, judged: Sequence[Judged] = ()) -> str:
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
        f"Verdicts: {summary.headline(judged)}": list(_verdicts(judged)),
        "Overview": overview(selection, now),
        "Performance": where,
        "Accuracy": list(_accuracy(catalog, selection)),
        "Changes": list(_changes(catalog)) or [Note("No study has been measured twice.")],
    }
    byline = f"{provenance(catalog)} Written {labels.moment(now)} UTC."
    filled = {title: blocks for title, blocks in sections.items() if blocks}
    return html.page(byline, catalog.troubles, filled)


def _verdicts(judged: Sequence[Judged]) -> Iterator[Block]:
    for section in map(summary.section_of, judged):
        yield Heading(section.title)
        yield from map(Note, section.lines)
        frame = pd.DataFrame(list(section.rows), columns=list(summary.HEADERS))
        yield Table("verdicts", frame, dict.fromkeys(summary.NUMBERS, "%s"))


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
