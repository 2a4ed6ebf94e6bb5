import pytest

from attntune import paths
from attntune.analysis.suites import Filters, select
from attntune.analysis.throughput import points_of
from attntune.analysis.views.blocks import Chart, Stats, Table
from attntune.analysis.views.curves import METRICS, curve_figure
from attntune.analysis.views.curves import curves as curve_blocks
from attntune.analysis.views.overview import overview
from attntune.analysis.views.sources import provenance
from attntune.gpu.nvml import Clock
from attntune.store.catalog import Catalog
from tests.support import samples, serving
from tests.support.folders import LONG, SHORT, benched, tuned, write


def selected(results, **filters):
    return select(Catalog(results, shipped=False), Filters(**filters))


def curves(results, metric="time", **filters):
    points = points_of(selected(results, **filters))
    return curve_figure(points, METRICS[metric], "seqlen")


def headline(results):
    blocks = overview(selected(results), samples.EPOCH)
    return {s.label: s.value for b in blocks if isinstance(b, Stats) for s in b.stats}


def test_replays_are_marked_and_stay_out_of_a_measured_headline(tmp_path):
    write(tmp_path, [tuned(SHORT, 10, 40)], 0, replay_of="recording")
    assert headline(tmp_path)["Over the untuned default (replayed)"].startswith("4.000")
    assert [trace.name for trace in curves(tmp_path).data] == ["attntune (replayed)"]
    write(tmp_path, [tuned(SHORT, 10, 20)], 1)
    assert headline(tmp_path)["Over the untuned default (measured)"].startswith("2.000")


def test_the_overview_owns_up_to_what_flatters_a_speedup(tmp_path):
    race = benched(SHORT, 10, fa3=None, fa2=30)
    race = race.model_copy(update={"clock": Clock(1200, ("power cap",))})
    old = samples.environment(source_hashes={"prefill_wgmma": "old"})
    write(tmp_path, [race], kind="bench", environment=old)
    blocks = overview(selected(tmp_path), samples.EPOCH)
    (caveats,) = (b.frame for b in blocks if isinstance(b, Table) and b.name == "caveats")
    text = " ".join(caveats["Caveat"])
    assert "FA3 not timed" in text and "throttled" in text and "other kernel sources" in text


def test_a_peer_keeps_its_colour_whoever_else_is_there(tmp_path):
    write(tmp_path, [benched(SHORT, 1, fa3=2, cudnn=3, novel=4)], 0, kind="bench", study="a")
    write(tmp_path, [benched(LONG, 1, novel=2, cudnn=3)], 1, kind="bench", study="b")
    first, second = (
        {trace.name: trace.marker.color for trace in curves(tmp_path, studies=[study]).data}
        for study in "ab"
    )
    assert len(set(first.values())) == 4 and second.items() < first.items()


def test_gpus_stand_side_by_side_on_one_scale_with_noise_and_units(tmp_path):
    noisy = samples.measurement(samples.config(), 1).model_copy(
        update={"timing": samples.timing(10, noise=0.05)}
    )
    write(tmp_path, [tuned(SHORT, 10).model_copy(update={"winner": noisy})])
    write(tmp_path, [tuned(SHORT, 8)], gpu=samples.H200)
    figure = curves(tmp_path)
    layout = figure.layout
    assert [(t.xaxis, t.y[0], t.error_y.array[0]) for t in figure.data] == [
        ("x", 10, 0.5),
        ("x2", 8, 0),
    ]
    assert layout.yaxis2.matches == "y" and layout.yaxis2.domain == layout.yaxis.domain
    assert "H200" in layout.annotations[1].text
    assert "(µs)" in layout.yaxis.title.text and "(tokens)" in layout.xaxis.title.text


def test_what_ran_on_one_gpu_of_two_gets_no_empty_panel_beside_it(tmp_path):
    dims = [tuned(samples.problem(head_dim=dim), 5) for dim in range(8, 168, 8)]
    write(tmp_path, [tuned(SHORT, 10)], 0, study="both")
    write(tmp_path, [tuned(SHORT, 8)], 1, study="both", gpu=samples.H200)
    write(tmp_path, dims, 2, study="one")
    blocks = curve_blocks(points_of(selected(tmp_path)))
    both, one = (block.figure for block in blocks if isinstance(block, Chart))
    titles = [[n.text.removesuffix("</b>") for n in f.layout.annotations] for f in (both, one)]
    gpus = [[title.split(" · ")[1] for title in row] for row in titles]
    assert gpus == [["H100 80GB", "H200"], ["H100 80GB"] * 16]
    assert (len(both.data), len(one.data)) == (2, 16)
    assert blocks[1].text.startswith("17 of 21 kinds")


def test_decode_is_drawn_as_bandwidth_against_keys_and_unlike_problems_stay_apart(tmp_path):
    serving.write_serving(tmp_path)
    blocks = curve_blocks(points_of(selected(tmp_path)))
    prefill, decode = (block.figure for block in blocks if isinstance(block, Chart))
    assert "TFLOP/s" in prefill.layout.yaxis.title.text and len(prefill.layout.annotations) == 4
    assert "Key length" in decode.layout.xaxis.title.text and len(decode.layout.annotations) == 6
    first = {trace.name: trace for trace in decode.data if trace.xaxis == "x"}
    short = serving.PROBLEMS["b1-short"]
    moved = 2 * 128 * (2 * 32 + 2 * 8 * 1024)
    assert first["attntune"].x == (1024, 32768, None)
    assert first["attntune"].y[0] == pytest.approx(moved / serving.time_us(short) / 1e3)
    assert first["measured read bandwidth"].y == (3000, 3000)
    assert len({trace.line.color for trace in first.values()}) == 6


def test_filters_tell_ops_caches_and_windows_apart(tmp_path):
    serving.write_serving(tmp_path)
    selection = selected(tmp_path)
    assert [selection.facet_values(name) for name in ("op", "dtype", "mask")] == [
        ["decode", "prefill"],
        ["bf16", "bf16, e4m3 cache"],
        ["causal", "window"],
    ]


def test_no_shipped_suite_is_left_out_of_the_first_page(tmp_path):
    write(tmp_path, [tuned(SHORT, 10)], replay_of="recording")
    assert select(Catalog(tmp_path), Filters()).left_out == 0


def test_results_of_several_gpus_say_so(tmp_path, monkeypatch):
    for day, gpu in enumerate((samples.H100, samples.H200)):
        write(tmp_path, [benched(SHORT, 10, fa3=20)], day, kind="bench", gpu=gpu)
    assert "Over the fastest peer, on 2 GPUs" in headline(tmp_path)
    monkeypatch.setattr(paths, "REFERENCE", tmp_path)
    assert "from the H100 80GB and the H200." in provenance(Catalog(tmp_path / "empty"))


def test_panels_with_peers_come_first_and_sustained_ones_after_burst_ones(tmp_path):
    write(tmp_path, [tuned(SHORT, 10)], 0, study="a")
    write(tmp_path, [benched(LONG, 10, fa3=20)], 1, kind="bench", study="b", regime="sustained")
    write(tmp_path, [benched(LONG, 10, fa3=20)], 2, kind="bench", study="c")
    titles = [note.text.partition(":")[0] for note in curves(tmp_path).layout.annotations]
    assert titles == ["<b>c", "<b>b (sustained)", "<b>a"]
