"""Error against time, and 8-bit problems kept apart from their 16-bit twins."""

import pytest

from attntune.analysis import labels
from attntune.analysis.accuracy import front
from attntune.analysis.history import timeline
from attntune.analysis.report import report_html
from attntune.analysis.suites import Filters, select
from attntune.analysis.throughput import points_of, roof_of
from attntune.analysis.typed_shape import typed_problem
from attntune.analysis.views import search
from attntune.analysis.views.blocks import Chart
from attntune.store.catalog import Catalog
from tests.support import caps, folders, samples
from tests.support.views import overview_of


@pytest.fixture
def catalog(tmp_path):
    caps.write_runs(tmp_path)
    return Catalog(tmp_path)


def plotted(catalog, result):
    blocks = search.outcome(search.Search.read(catalog, catalog.heads[0], result))
    chart = next(b for b in blocks if isinstance(b, Chart) and b.name == "error against time")
    return {t.name: list(zip(t.x, t.y, strict=True)) for t in chart.figure.data}


def test_the_front_leaves_out_what_is_slower_and_no_more_accurate():
    trials = caps.trials()
    beaten = trials[2].model_copy(update={"timing": samples.timing(210)})
    assert front([beaten, folders.trial("rounded", None), *trials]) == trials[::-1]


def test_the_plot_has_the_winner_the_cap_the_front_and_the_peers(catalog):
    traces = plotted(catalog, caps.result())
    assert traces["winner"] == [(204, 3)]
    assert traces["over the cap"] == [(188, 4), (172, 5)]
    assert (len(traces["trial"]), len(traces["front"])) == (3, 5)
    assert {y for _, y in traces["max_error 3%"]} == {3}
    assert traces["FA3"] == [(250, 0.2)]


def test_a_problem_with_nothing_under_its_cap_is_still_plotted(catalog):
    traces = plotted(catalog, caps.result(cap=0.01, winner=None, status="failed"))
    assert set(traces) == {"over the cap", "front", "FA3", "max_error 1%"}


def test_the_report_plots_the_problems_that_trade_accuracy(catalog):
    assert report_html(catalog, samples.EPOCH).count('"name": "over the cap"') == 1


def test_a_quantized_problem_has_its_own_suite_filter_roof_and_history(catalog):
    selection = select(catalog, Filters())
    assert [suite.label for suite in selection.suites] == ["sample", "sample [bf16 as int8]"]
    assert selection.facet_values("dtype") == ["bf16", "bf16 as int8"]
    page = overview_of(catalog.results)
    assert "1.000\N{MULTIPLICATION SIGN} on 16-bit forward" in page.text
    assert "On 1 problem it computes in 8 bits and the peers in 16" in page.text
    assert ["over 16-bit peers" in row for row in page.rows()] == [False, True]
    plain, _, rounded, peer = (roof_of(point) for point in points_of(*selection.suites))
    assert rounded.peak_tflops == 2 * plain.peak_tflops == 2 * peer.peak_tflops
    steps = timeline(catalog, catalog.heads, folders.SHORT)
    assert {step.finding.result.name for step in steps} == {"plain"}


@pytest.mark.parametrize(
    ("typed", "precision"),
    [
        ({"dtype": "fp16", "quantize": "fp8"}, "fp16 as fp8"),
        ({"dtype": "e4m3", "out_dtype": "fp16"}, "e4m3 to fp16"),
        ({"dtype": "e4m3", "out_dtype": "bf16"}, "e4m3"),
    ],
)
def test_a_typed_problem_can_be_in_8_bits(typed, precision):
    shape = {"mask": "full", "batch": "1", "seqlen": "1k", "heads": "2", "head_dim": "64"}
    assert labels.precision(typed_problem(shape | typed)) == precision
