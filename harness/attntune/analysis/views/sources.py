"""Sentences on where a page's figures come from."""

from attntune.analysis import labels
from attntune.analysis.suites import MAX_SUITES, Selection
from attntune.analysis.views.blocks import Note
from attntune.store.activity import Activity
from attntune.store.catalog import Catalog

REPLAYED = "Replayed: these timings come from a recording, and nothing was measured in this run."
REGIMES = "Figures are from the burst regime, unless they are marked as sustained."


def provenance(catalog: Catalog) -> str:
    return f"{_runs_shown(catalog)} {REGIMES}" if catalog.heads else _runs_shown(catalog)


def _runs_shown(catalog: Catalog) -> str:
    own = sum(head.origin != "shipped" for head in catalog.heads)
    replays = sum(head.origin == "replayed" for head in catalog.heads)
    gpus = sorted({labels.gpu(head.gpu) for head in catalog.heads if head.origin == "shipped"})
    shipped = f"the shipped results from the {' and the '.join(gpus)}"
    if not catalog.has_own:
        shown = f"Showing {shipped}. " if gpus else ""
        return f"{shown}There are no runs to show in {catalog.results}; `attntune tune` makes one."
    text = f"{labels.counted(own, 'run')} in {catalog.results}"
    if replays:
        text += f" ({replays:,} replayed from a recording, not measured)"
    return text + (f", beside {shipped}." if gpus else ".")


def selection_notes(selection: Selection) -> list[Note]:
    if not selection.suites:
        return [Note("There are no finished results that pass these filters.")]
    if selection.left_out:
        left_out = labels.counted(selection.left_out, "other")
        return [Note(f"The {MAX_SUITES} suites run last are shown, and {left_out} left out.")]
    return []


def live_line(activity: Activity) -> str:
    head = activity.head
    study = labels.marked(head.info.study, head)
    return f"{study} on {labels.gpu(head.gpu)}, last written {activity.quiet_s:.0f} s ago"
