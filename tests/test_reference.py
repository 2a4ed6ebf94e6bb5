"""The shipped results, and the parts of the docs that are generated from them."""

import dataclasses
from pathlib import Path

import pytest

from attntune import paths
from attntune.backends.libraries import LIBRARIES
from attntune.dispatch.schema import TableFile, read_table_file
from attntune.dispatch.table import choose, shipped_table
from attntune.errors import InputError
from attntune.export.table import merged
from attntune.gpu.nvml import Clock
from attntune.store.folder import read_runs
from attntune.workloads.study import load_study
from benchmarks.write_docs import rewritten
from tests.support import folders, samples
from tests.support.samples import H100, H200

ROOT = Path(__file__).parents[1]
RUNS = [run for _, run in read_runs(paths.REFERENCE)]


def test_the_shipped_table_is_what_the_shipped_runs_give():
    assert read_table_file(paths.table_in(paths.REFERENCE)) == merged(TableFile(), RUNS)
    assert not any(run.replayed for run in RUNS)
    assert sum(file.stat().st_size for file in paths.REFERENCE.rglob("*")) < 8 << 20


@pytest.mark.parametrize(
    ("gpu", "studies"),
    [
        (H100, "quick coverage grid models varlen decode serving fp8 int8 backward"),
        (H100, "steps latent wide masks deterministic training"),
        (H200, "models decode steps latent wide masks backward deterministic training"),
    ],
)
def test_every_shipped_problem_is_tuned(gpu, studies):
    for study in studies.split():
        choices = [choose(shipped_table(), case.problem, gpu) for case in load_study(study).cases]
        assert {(choice.match, choice.borrowed) for choice in choices} == {("exact", False)}, study


def test_the_mma_runs_are_of_that_family_alone():
    runs = [run for _, run in read_runs(paths.REFERENCE / "mma")]
    assert {r.winner.config.family for run in runs for r in run.problems} == {"prefill_mma"}


@pytest.mark.parametrize(
    ("page", "blocks"),
    [
        ("README.md", ["headline"]),
        ("docs/performance.md", ["summary", "staleness"]),
        ("docs/reference/timings.md", ["hardware", "cases", "prefill_mma", "self gaps"]),
    ],
)
def test_the_docs_are_what_the_shipped_runs_give(page, blocks):
    text = (ROOT / page).read_text(encoding="utf-8")
    assert all(f"<!-- generated: {name} -->" in text for name in blocks)
    assert text == rewritten(text, paths.REFERENCE), "Run python benchmarks/write_docs.py."


def page_of(*blocks):
    return "".join(f"Prose.\n<!-- generated: {name} -->\nold\n<!-- end -->\n" for name in blocks)


def test_new_studies_gpus_and_regimes_appear_with_their_losses_and_errors(tmp_path):
    def bench(day, study, *results, **changes):
        folders.write(tmp_path, results, day, kind="bench", study=study, **changes)

    rounded = folders.benched(samples.problem(quantize="int8"), 10, "rounded", fa3=15)
    peers = (rounded.peers[0].model_copy(update={"relative_error": 0.03}),)
    failed = folders.unfinished(folders.LONG, "failed", "wrong")
    bench(0, "grid", folders.benched(folders.SHORT, 99, "short", fa3=1))
    bench(1, "grid", folders.benched(folders.SHORT, 10, "short", fa3=20))
    bench(2, "grid", folders.benched(folders.SHORT, 25, "short", fa3=20), regime="sustained")
    bench(3, "grid", folders.benched(folders.SHORT, 8, "short", fa3=24), failed, gpu=H200)
    bench(4, "int8", rounded.model_copy(update={"peers": peers}))

    text = rewritten(page_of("hardware", "summary", "cases"), tmp_path)
    assert (text.count("Prose."), "old" in text, text.count("\n### ")) == (3, False, 4)
    for line in (
        "| NVIDIA H200 | 132 | 580.0 | 13.0.88 | 1 |",
        "| `grid` | H100 80GB | burst | FA3 | 2.00 | 2.00 | 1 | 0 |",
        "| `grid` | H100 80GB | sustained | FA3 | 0.80 | 0.80 | 1 | 1 |",
        "| `grid` | H200 | burst | FA3 (1 of 2) | 3.00 | 3.00 | 1 of 2 | 0 |",
        "    attntune bench grid --regime sustained",
        f"| {failed.name} | failed | n/a | n/a | n/a | n/a |",
    ):
        assert line in text.splitlines()
    assert "| 10.0 (0.2%) |" in text and "| 15.0 (3%) | 1.50 |" in text
    assert rewritten(text, tmp_path) == text


def test_the_summary_has_a_row_for_both_passes_together(tmp_path):
    forward = folders.benched(folders.SHORT, 10, "forward", fa3=20)
    backward = folders.benched(folders.SHORT, 30, "backward", fa3=30).model_copy(
        update={"problem": dataclasses.replace(forward.problem, op="backward")}
    )
    folders.write(tmp_path, [forward, backward], kind="bench", study="training")
    row = "| `training`, forward plus backward | H100 80GB | burst | FA3 | 1.25 | 1.25 | 1 | 0 |"
    assert row in rewritten(page_of("summary"), tmp_path).splitlines()


def test_a_paged_study_is_also_given_without_the_peers_that_got_a_contiguous_copy(tmp_path):
    raced = folders.benched(samples.problem(page_size=16), 10, "paged", cudnn=8, vllm_fa3=12)
    peers = [p.model_copy(update={"config": LIBRARIES[p.name].configs()[0]}) for p in raced.peers]
    folders.write(
        tmp_path, [raced.model_copy(update={"peers": tuple(peers)})], kind="bench", study="s"
    )
    assert rewritten(page_of("summary"), tmp_path).splitlines()[5:7] == [
        "| `s` | H100 80GB | burst | cuDNN, vLLM's FA3 | 0.80 | 0.80 | 1 | 1 |",
        "| `s`, against peers that read the pages | H100 80GB | burst | vLLM's FA3 "
        "| 1.20 | 1.20 | 1 | 0 |",
    ]


def test_the_headline_has_each_studys_newest_bench_even_if_that_is_the_worse(tmp_path):
    for day, gpu, peer_us in ((0, H100, 20), (1, H200, 9)):
        result = folders.benched(folders.SHORT, 10, "short", fa3=peer_us)
        folders.write(tmp_path, [result], day, kind="bench", study="s", gpu=gpu)
    rows = [row for row in rewritten(page_of("headline"), tmp_path).splitlines() if "`s`" in row]
    assert rows == ["| `s` | H200 | burst | FA3 | 0.90 | 0.90 |"]


def test_entries_of_earlier_kernel_sources_are_counted(tmp_path):
    folders.write(tmp_path, [folders.tuned(folders.SHORT, 10)])
    assert "and none on earlier ones" in rewritten(page_of("staleness"), tmp_path)

    earlier = samples.environment(source_hashes={"prefill_wgmma": "older"})
    folders.write(tmp_path, [folders.tuned(folders.LONG, 10)], 1, environment=earlier)
    text = rewritten(page_of("staleness"), tmp_path)
    assert "1 were measured on today's kernel sources, and 1 on earlier" in text


@pytest.mark.parametrize(("regime", "told"), [("burst", True), ("sustained", False)])
def test_a_race_is_named_if_its_regime_does_not_explain_its_throttling(tmp_path, regime, told):
    raced = folders.benched(folders.SHORT, 10, "short", fa3=20)
    capped = raced.model_copy(update={"clock": Clock(1400, ("power cap",))})
    folders.write(tmp_path, [capped], kind="bench", study="grid", regime=regime)
    words = " ".join(rewritten(page_of("cases"), tmp_path).split())
    assert ("throttled in short (power cap, at 1,400 MHz)" in words) == told


@pytest.mark.parametrize(
    ("page", "words"),
    [
        (page_of("grid"), "no block 'grid'"),
        ("<!-- generated: summary -->\nProse.\n" + page_of("hardware"), "has no end"),
    ],
)
def test_a_block_that_cannot_be_filled_is_refused(tmp_path, page, words):
    with pytest.raises(InputError, match=words):
        rewritten(page, tmp_path)
