"""A folder with runs of both regimes: nothing that is drawn joins them."""

import pytest

from attntune.analysis import history, labels
from attntune.analysis.suites import Filters, select
from attntune.analysis.throughput import points_of
from attntune.analysis.views.blocks import Stats
from attntune.analysis.views.overview import overview
from attntune.errors import InputError
from attntune.store.catalog import Catalog
from tests.support import folders, samples
from tests.support.folders import SHORT


@pytest.fixture
def catalog(tmp_path):
    for day, (regime, time_us) in enumerate([("burst", 10), ("sustained", 16)] * 2):
        race = folders.benched(SHORT, time_us, fa3=20)
        folders.write(tmp_path, [race], day, kind="bench", regime=regime)
    return Catalog(tmp_path)


def test_each_regime_has_its_own_suite_points_and_headline(catalog):
    def headline(selection):
        stats = next(b for b in overview(selection, samples.EPOCH) if isinstance(b, Stats))
        return stats.stats[0].label, stats.stats[0].value[:-1]

    both = select(catalog, Filters())
    ours = {(p.suite, p.time_us) for p in points_of(both) if p.contender == labels.OURS}
    assert ours == {("sample", 10), ("sample (sustained)", 16)}
    assert headline(both) == ("Over the fastest peer, burst", "2.000")
    sustained = select(catalog, Filters(regimes=["sustained"]))
    assert headline(sustained) == ("Over the fastest peer, sustained", "1.250")


def test_history_keeps_to_one_regime(catalog):
    for regime, time_us in (("burst", 10), ("sustained", 16)):
        steps = history.timeline(catalog, samples.H100.name, SHORT, regime)
        assert [step.finding.timing.time_us for step in steps] == [time_us] * 2
    heads = history.measured_runs(catalog)
    assert history.predecessor(heads, heads[0]) == heads[2]
    assert ["sustained" in labels.run(head) for head in heads[:2]] == [True, False]
    with pytest.raises(InputError, match="do not compare"):
        history.compare_runs(catalog, heads[1], heads[0])
