import streamlit as st

from attntune.analysis import labels
from attntune.analysis.suites import of_kind
from attntune.analysis.views import search
from attntune.store.catalog import Catalog, RunHead
from parts import controls
from parts.draw import draw
from parts.page import page


def draw_heat_map(found: search.Search) -> None:
    draw([search.heat_heading(found)])
    first, second, _ = st.columns([1, 1, 2])
    with first:
        up = controls.name_of("Rows", "rows", found.knobs, labels.knob, resets=["columns"])
    with second:
        others = [knob for knob in found.knobs if knob != up]
        across = controls.name_of("Columns", "columns", others, labels.knob)
    draw([search.heat_map(found, across, up)])


def draw_search(catalog: Catalog, tunes: list[RunHead]) -> None:
    left, right = st.columns(2)
    with left:
        head = controls.run_of("Run", "run", tunes, tunes[0], ["problem", "rows", "columns"])
    run = catalog.run(head)
    if run is None or not run.problems:
        return
    with right:
        result = controls.one_of("Problem", "problem", {r.name: r for r in run.problems})
    found = search.Search.read(catalog, head, result)
    draw(search.outcome(found))
    if len(found.knobs) > 1:
        draw_heat_map(found)
    draw(search.details(found))


with page("search", "why this config?") as catalog:
    if tunes := of_kind(reversed(catalog.heads), "tune"):
        draw_search(catalog, tunes)
    else:
        st.text("There is no tune to show. Run `attntune tune`.")
