"""The frame of every page: links, where the data is from, what is wrong, and what is running."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import streamlit as st

from attntune import paths
from attntune.analysis.suites import PROBLEM_FACETS
from attntune.analysis.views.sources import live_line, provenance
from attntune.cli.dashboard import RESULTS_VARIABLE, TABLE_FILE_VARIABLE
from attntune.store.activity import live_runs
from attntune.store.catalog import Catalog
from parts import controls

PAGES = ("overview", "performance", "search", "history", "dispatch")
_FILTERED_PAGES = PAGES[:2]
_FILTERS = ("gpu", "study", "regime", *PROBLEM_FACETS)
_LIVE_POLL_S, _IDLE_POLL_S, _MAX_TROUBLES = 2, 6, 10
_STYLE = """<style>
[data-testid=stMainBlockContainer] { padding: 3rem 3rem 4rem }
[data-testid=stMetricValue] { font-size: 1.75rem }
[data-testid=stMetricLabel] * { white-space: normal !important }
[data-testid=stColumn]:has([data-testid=stMetric]) { min-width: 14rem }
[data-testid=stColumn]:has([data-testid=stPlotlyChart]) { min-width: min(27rem, 100%) }
[data-testid=stText] span { white-space: pre-wrap; overflow-wrap: anywhere }
</style>"""


def table_file() -> Path | None:
    name = os.environ.get(TABLE_FILE_VARIABLE)
    return Path(name) if name else None


def _open_catalog() -> Catalog:
    shipped = {"true": True, "false": False}.get(st.query_params.get("shipped", ""))
    return Catalog(Path(os.environ.get(RESULTS_VARIABLE) or paths.DEFAULT_RESULTS), shipped)


@contextmanager
def page(name: str, question: str) -> Iterator[Catalog]:
    catalog = _open_catalog()
    st.html(_STYLE)
    with st.sidebar:
        st.header("attntune", anchor=False)
        _links(name)
    st.header(f"{name.capitalize()}: {question}", anchor=False)
    if name != "dispatch":
        st.text(provenance(catalog))
    st.session_state["just drawn"] = True
    poll_s = _LIVE_POLL_S if live_runs(catalog) else _IDLE_POLL_S
    st.fragment(_watch, run_every=poll_s)(_fingerprint(catalog, name), name)
    troubles = st.container()

    yield catalog

    if name != "dispatch":
        with st.sidebar:
            controls.switch("Shipped results", "shipped", catalog.with_shipped)
    if catalog.troubles:  # known only now, since runs are read as the page needs them
        with troubles.container(border=True):
            st.warning("Some results could not be read. The rest are shown.")
            for sentence in catalog.troubles[:_MAX_TROUBLES]:
                st.text(sentence)
            if rest := catalog.troubles[_MAX_TROUBLES:]:
                st.expander(f"{len(rest):,} more").text("\n".join(rest))


def _links(current: str) -> None:
    with st.container(gap="xsmall"):
        for name in PAGES:
            alike = name in _FILTERED_PAGES and current in _FILTERED_PAGES
            keys = ("shipped", *(_FILTERS if alike else ()))
            kept = {key: st.query_params.get_all(key) for key in keys if key in st.query_params}
            st.page_link(f"views/{name}.py", query_params=kept, width="stretch")


def _fingerprint(catalog: Catalog, name: str) -> int:
    """It changes when the page would. Only the search page shows trials."""
    live = [(a.head, a.written_ns if name == "search" else 0) for a in live_runs(catalog)]
    table = table_file() or paths.table_in(catalog.results)
    try:
        table_ns = table.stat().st_mtime_ns
    except OSError:
        table_ns = 0
    return hash((*catalog.heads, *live, table_ns))


def _watch(drawn: int, name: str) -> None:
    catalog = _open_catalog()
    # A busy run always has something newer, so checking during the page's own run would never
    # let it finish.
    if not st.session_state.pop("just drawn", False) and _fingerprint(catalog, name) != drawn:
        st.rerun()
    for activity in live_runs(catalog):
        with st.container(border=True, horizontal=True, vertical_alignment="center"):
            st.badge("Tuning now", color="blue")
            st.text(live_line(activity))
            watched = {"run": activity.head.info.id}
            st.page_link("views/search.py", label="Watch its search", query_params=watched)
