"""Backward and dropout problems, kept apart from the inference that has their shape."""

import pytest

from attntune.analysis import labels
from attntune.analysis.history import timeline
from attntune.analysis.suites import Filters, select
from attntune.analysis.throughput import points_of
from attntune.analysis.typed_shape import typed_problem
from attntune.store.catalog import Catalog
from tests.support import folders, samples, training_runs
from tests.support.views import overview_of


@pytest.fixture
def catalog(tmp_path):
    training_runs.write_runs(tmp_path)
    return Catalog(tmp_path)


def test_each_has_its_own_suite_and_backward_stays_out_of_the_headline(catalog):
    selection = select(catalog, Filters())
    assert [suite.label.removeprefix("sample") for suite in selection.suites] == [
        "",
        " [backward]",
        " [backward, deterministic]",
        " [dropout]",
    ]
    assert f"{labels.times(1.414)} on 16-bit forward" in overview_of(catalog.results).text
    backward = overview_of(catalog.results, facets={"op": ["backward"]})
    assert "mean speed-up is 3.46" in backward.text


def test_a_study_that_is_named_after_its_problems_gets_no_tag(tmp_path):
    problem = training_runs.PROBLEMS["backward"]
    folders.write(
        tmp_path, [samples.result(problem, training_runs.config_for(problem))], study="backward"
    )
    assert [suite.label for suite in select(Catalog(tmp_path), Filters()).suites] == ["backward"]


def test_each_has_its_own_rate_and_history(catalog):
    plain, backward, *_ = (points_of(suite)[0] for suite in select(catalog, Filters()).suites)
    assert backward.tflops == pytest.approx(2.5 * plain.tflops)
    for name, problem in training_runs.PROBLEMS.items():
        steps = timeline(catalog, catalog.heads, problem)
        assert {step.finding.result.name for step in steps} == {name}


def test_a_typed_problem_has_the_key_of_a_training_one():
    shape = {"dtype": "bf16", "mask": "full", "batch": "1", "seqlen": "1k", "heads": "2"}
    shape |= {"head_dim": "64"}
    assert typed_problem(shape, ["dropout"]).key == training_runs.PROBLEMS["dropped"].key
    backward = typed_problem(shape | {"op": "backward"}, ["deterministic"])
    assert backward == training_runs.PROBLEMS["repeatable"]


@pytest.mark.parametrize(
    ("study", "label"),
    [("deterministic", "deterministic [backward]"), ("backward", "backward [deterministic]")],
)
def test_a_suites_label_does_not_repeat_its_studys_name(tmp_path, study, label):
    problem = samples.problem(op="backward", deterministic=True)
    folders.write(tmp_path, [folders.tuned(problem, 10)], study=study)
    assert [suite.label for suite in select(Catalog(tmp_path), Filters()).suites] == [label]
