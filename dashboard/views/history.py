import streamlit as st

from attntune.analysis import labels
from attntune.analysis.history import (
    compare_runs,
    measured_runs,
    newest_finished,
    predecessor,
    timeline,
)
from attntune.analysis.suites import newest_findings
from attntune.analysis.views import history
from attntune.analysis.views.blocks import Heading
from attntune.store.catalog import Catalog, RunHead
from parts import controls
from parts.draw import draw
from parts.page import page


def choose_suite(heads: list[RunHead]) -> list[RunHead]:
    below = ["problem", "before", "after"]
    with st.sidebar:
        gpus = list(dict.fromkeys(head.gpu for head in heads))
        gpu = controls.name_of("GPU", "gpu", gpus, labels.gpu, ["study", "regime", *below])
        studies = list(dict.fromkeys(head.info.study for head in heads if head.gpu == gpu))
        study = controls.name_of("Study", "study", studies, resets=["regime", *below])
        own = [head for head in heads if (head.gpu, head.info.study) == (gpu, study)]
        regimes: list[str] = sorted({head.info.regime for head in own})
        regime = controls.name_of("Regime", "regime", regimes, resets=below)
    return [head for head in own if head.info.regime == regime]


def draw_timeline(catalog: Catalog, suite: list[RunHead]) -> None:
    regime = suite[0].info.regime
    caption = (
        f"Every measured run of this shape on this GPU in the {regime} regime, in any study. "
        "Replays are left out."
    )
    draw([Heading("One problem over the runs", caption)])
    problems = {f.result.name: f.result.problem for f in newest_findings(catalog, suite)}
    if not problems:
        st.text("This study has not finished a problem yet.")
        return
    with st.columns(2)[0]:
        problem = controls.one_of("Problem", "problem", problems)
    if problem.eight_bit:
        st.text(f"In 8 bits: {labels.precision(problem)}.")
    elif words := labels.training(problem):
        st.text(f"For training: {', '.join(words)}.")
    draw(history.over_time(timeline(catalog, suite[0].gpu, problem, regime)))


def draw_comparison(catalog: Catalog, heads: list[RunHead], newest: RunHead) -> None:
    draw([Heading("Two runs compared", history.COMPARISON_RULE)])
    if len(heads) < 2:
        st.text(f"There is only one measured run in the {newest.info.regime} regime.")
        return
    left, right = st.columns(2)
    with right:
        after = controls.run_of("After", "after", heads, newest)
    with left:
        usual = predecessor(heads, after) or next(head for head in heads if head != after)
        before = controls.run_of("Before", "before", heads, usual)
    draw(history.comparison(compare_runs(catalog, before, after)))


with page("history", "what changed?") as catalog:
    if heads := measured_runs(catalog):
        suite = choose_suite(heads)
        draw_timeline(catalog, suite)
        alike = [head for head in heads if head.info.regime == suite[0].info.regime]
        draw_comparison(catalog, alike, newest_finished(suite))
    else:
        st.text("There is no measured run. Replays do not enter the history.")
