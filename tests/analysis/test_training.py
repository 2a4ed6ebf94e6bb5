"""Backward and dropout problems, kept apart from the inference that has their shape."""

import pytest

from attntune.analysis.history import timeline
from attntune.analysis.suites import Filters, select
from attntune.analysis.throughput import points_of
from attntune.analysis.typed_shape import typed_problem
from attntune.analysis.views.blocks import Chart
from attntune.analysis.views.curves import curves
from attntune.analysis.views.overview import overview
from attntune.store.catalog import Catalog
from tests.support import folders, samples, training_runs


@pytest.fixture
def catalog(tmp_path):
    training_runs.write_runs(tmp_path)
    return Catalog(tmp_path)


def headline(selection):
    stat = overview(selection, samples.EPOCH)[0].stats[0]
    return stat.label, stat.value[:5]


def test_each_has_its_own_suite_and_backward_stays_out_of_the_headline(catalog):
    selection = select(catalog, Filters())
    assert [suite.label.removeprefix("sample") for suite in selection.suites] == [
        "",
        " [backward]",
        " [backward, deterministic]",
        " [dropout]",
    ]
    assert headline(selection) == ("Over the fastest peer, forward", "1.414")
    backward = select(catalog, Filters(facets={"op": ["backward"]}))
    assert headline(backward) == ("Over the fastest peer, backward", "3.464")


def test_a_study_that_is_named_after_its_problems_gets_no_tag(tmp_path):
    problem = training_runs.PROBLEMS["backward"]
    folders.write(
        tmp_path, [samples.result(problem, training_runs.config_for(problem))], study="backward"
    )
    assert [suite.label for suite in select(Catalog(tmp_path), Filters()).suites] == ["backward"]


def test_each_has_its_own_panel_and_history(catalog):
    blocks = curves(points_of(select(catalog, Filters())))
    forward, backward = (block.figure for block in blocks if isinstance(block, Chart))
    for figure, words in ((forward, "dropout 0.2"), (backward, "deterministic")):
        assert sum(words in note.text for note in figure.layout.annotations) == 1
    ours = [next(t.y[0] for t in f.data if t.name == "attntune") for f in (forward, backward)]
    assert ours[1] == pytest.approx(2.5 * ours[0])
    for name, problem in training_runs.PROBLEMS.items():
        steps = timeline(catalog, samples.H100.name, problem)
        assert {step.finding.result.name for step in steps} == {name}


def test_a_typed_problem_has_the_key_of_a_training_one():
    shape = {"dtype": "bf16", "mask": "full", "batch": "1", "seqlen": "1k", "heads": "2"}
    shape |= {"head_dim": "64"}
    assert typed_problem(shape, ["dropout"]).key == training_runs.PROBLEMS["dropped"].key
    backward = typed_problem(shape | {"op": "backward"}, ["deterministic"])
    assert backward == training_runs.PROBLEMS["repeatable"]
