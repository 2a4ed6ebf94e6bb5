"""A folder with runs of both regimes: nothing that is drawn joins them."""

import pytest

from attntune.analysis import history, labels
from attntune.analysis.throughput import points_of
from attntune.store.catalog import Catalog
from tests.support import folders
from tests.support.folders import SHORT
from tests.support.views import overview_of, selected


@pytest.fixture
def catalog(tmp_path):
    for day, (regime, time_us) in enumerate([("burst", 10), ("sustained", 16)] * 2):
        race = folders.benched(SHORT, time_us, fa3=20)
        folders.write(tmp_path, [race], day, kind="bench", regime=regime)
    return Catalog(tmp_path)


def test_each_regime_has_its_own_suite_points_and_headline(catalog):
    ours = [p for p in points_of(*selected(catalog.results).suites) if p.contender == labels.OURS]
    assert {(p.suite.label, p.time_us) for p in ours} == {
        ("sample", 10),
        ("sample (sustained)", 16),
    }
    both = overview_of(catalog.results).text
    assert f"{labels.times(2)} on 16-bit forward passes in bursts (1 problem)" in both
    assert "mean speed-up is 1.25" in overview_of(catalog.results, regimes=["sustained"]).text


def test_history_keeps_to_one_regime(catalog):
    for runs, time_us in zip(history.series(catalog), (16, 10), strict=True):
        steps = history.timeline(catalog, runs, SHORT)
        assert [step.finding.timing.time_us for step in steps] == [time_us] * 2
    heads = history.measured_runs(catalog)
    assert ["sustained" in labels.run(head) for head in heads[:2]] == [True, False]
