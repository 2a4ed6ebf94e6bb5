"""Widgets whose state is in the URL, so that a view can be shared.

The URL is the only truth: each widget is set from it before it is drawn, and writes to it when
changed. Lists show their options as plain text; buttons read Markdown, so they get no user's text.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import streamlit as st

from attntune.analysis import labels
from attntune.analysis.suites import PROBLEM_FACETS, Filters, Selection, select
from attntune.store.catalog import Catalog, RunHead

Item = TypeVar("Item")

_FACET_LABELS = {"op": "Op", "dtype": "Dtype", "head_dim": "Head dim", "mask": "Mask"}


def _bind(key: str, value: object, resets: Sequence[str] = ()) -> Callable[[], None]:
    """Sets the widget, and gives its callback."""
    st.session_state[key] = value

    def publish() -> None:
        chosen = st.session_state[key]
        st.query_params[key] = str(chosen).lower() if isinstance(chosen, bool) else chosen
        for other in resets:
            st.query_params.pop(other, None)

    return publish


def _wanted(key: str, options: Mapping[str, object], default: str | None) -> str:
    asked = st.query_params.get_all(key)
    known = [value for value in asked if value in options]
    if asked and not known:
        st.text(f"There is no {key} {asked[0]!r} here, so another is shown.")
    return known[0] if known else default or next(iter(options))


def one_of(
    label: str,
    key: str,
    options: Mapping[str, Item],
    *,
    default: str | None = None,
    shown: Callable[[str], str] = str,
    resets: Sequence[str] = (),
) -> Item:
    publish = _bind(key, _wanted(key, options, default), resets)
    return options[
        st.selectbox(label, list(options), format_func=shown, key=key, on_change=publish)
    ]


def name_of(
    label: str,
    key: str,
    names: Sequence[str],
    shown: Callable[[str], str] = str,
    resets: Sequence[str] = (),
) -> str:
    return one_of(label, key, {name: name for name in names}, shown=shown, resets=resets)


def run_of(
    label: str, key: str, heads: Sequence[RunHead], default: RunHead, resets: Sequence[str] = ()
) -> RunHead:
    by_id = {head.info.id: head for head in heads}
    names = {run_id: labels.run(head) for run_id, head in by_id.items()}
    return one_of(
        label, key, by_id, default=default.info.id, shown=names.__getitem__, resets=resets
    )


def buttons(label: str, key: str, names: Mapping[str, str]) -> str:
    wanted = _wanted(key, names, None)
    publish = _bind(key, wanted)
    st.segmented_control(
        label, list(names), required=True, format_func=names.__getitem__, key=key, on_change=publish
    )
    return wanted


def any_of(
    label: str,
    key: str,
    names: Sequence[str],
    shown: Callable[[str], str] = str,
    placeholder: str = "All",
) -> list[str]:
    """A value that only the URL has stays chosen: dropping it would show more than was asked."""
    wanted = list(dict.fromkeys(filter(None, st.query_params.get_all(key))))
    options, publish = list(dict.fromkeys([*names, *wanted])), _bind(key, wanted)
    st.multiselect(
        label, options, format_func=shown, placeholder=placeholder, key=key, on_change=publish
    )
    return wanted


def text(label: str, key: str, default: str, placeholder: str | None = None) -> str:
    wanted = st.query_params.get(key, default)
    st.text_input(label, placeholder=placeholder, key=key, on_change=_bind(key, wanted))
    return wanted


def switch(label: str, key: str, on: bool) -> None:
    st.toggle(label, key=key, on_change=_bind(key, on))


def filtered(catalog: Catalog) -> Selection:
    """The sidebar's filters, and what passes them."""
    with st.sidebar:
        gpus = any_of("GPU", "gpu", sorted({head.gpu for head in catalog.heads}), labels.gpu)
        studies = any_of("Study", "study", sorted({head.info.study for head in catalog.heads}))
        regimes = any_of("Regime", "regime", sorted({head.info.regime for head in catalog.heads}))
        everything = select(catalog, Filters(gpus, studies, regimes=regimes))
        facets = {
            name: any_of(_FACET_LABELS[name], name, everything.facet_values(name))
            for name in PROBLEM_FACETS
        }
    if not any(facets.values()):
        return everything
    return select(catalog, Filters(gpus, studies, facets, regimes))
