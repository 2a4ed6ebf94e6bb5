import streamlit as st

from attntune.analysis.throughput import points_of
from attntune.analysis.views import performance
from attntune.analysis.views.curves import AUTO, METRICS, SIZES, curves
from attntune.analysis.views.sources import selection_notes
from parts import controls
from parts.draw import draw
from parts.page import page

with page("performance", "where?") as catalog:
    selection = controls.filtered(catalog)
    draw(selection_notes(selection))
    if points := points_of(selection):
        with st.container(horizontal=True, gap="large"):
            names = {key: metric.name for key, metric in METRICS.items()}
            metric = controls.buttons("Show", "metric", {AUTO: "Auto"} | names)
            along = controls.buttons("Against", "against", {AUTO: "Auto"} | SIZES)
        draw(curves(points, metric, along))
        draw(performance.limits(points))
        draw(performance.untimed_peers(selection))
    elif selection.suites:
        st.text("None of these problems has a time. The overview says why.")
