"""The shipped results, and the figures that the docs quote from them."""

import statistics
from pathlib import Path

import pytest

from attntune import paths
from attntune.analysis.compare import speedup, suite_speedup
from attntune.dispatch.schema import TableFile, read_table_file
from attntune.dispatch.table import choose, shipped_table
from attntune.export.table import merged
from attntune.store.folder import read_runs
from attntune.workloads.study import load_study
from tests.support.samples import H100

ROOT = Path(__file__).parents[1]
RUNS = [run for _, run in read_runs(paths.REFERENCE)]


def test_the_shipped_table_is_what_the_shipped_runs_give():
    assert read_table_file(paths.table_in(paths.REFERENCE)) == merged(TableFile(), RUNS)
    assert not any(run.replayed for run in RUNS)
    assert sum(file.stat().st_size for file in paths.REFERENCE.rglob("*")) < 8 << 20


@pytest.mark.parametrize(
    "study", ["quick", "coverage", "grid", "models", "varlen", "decode", "serving"]
)
def test_every_shipped_problem_is_tuned(study):
    choices = [choose(shipped_table(), case.problem, H100) for case in load_study(study).cases]
    assert {choice.match for choice in choices} == {"exact"}


def test_the_docs_quote_the_mma_run():
    problems = read_runs(paths.REFERENCE / "mma")[-1][1].problems
    assert {result.winner.config.family for result in problems} == {"prefill_mma"}
    ratios = [
        p.timing.time_us / r.winner.time_us for r in problems for p in r.peers if p.name == "fa2"
    ]
    claim = (
        f"{statistics.geometric_mean(ratios):.2f} in the geometric mean, and {min(ratios):.2f} at"
    )
    assert claim in (ROOT / "docs" / "performance.md").read_text()


@pytest.mark.parametrize("study", ["grid", "models", "varlen", "decode", "serving"])
def test_the_docs_quote_the_newest_bench_run(study):
    run = [run for run in RUNS if (run.kind, run.study) == ("bench", study)][-1]
    suite = suite_speedup(run.problems)
    performance = (ROOT / "docs" / "performance.md").read_text()
    readme = (ROOT / "README.md").read_text()
    for text in (performance, readme)[: 1 if study == "serving" else 2]:
        assert f"| {suite.geometric_mean:.2f} | {suite.worst:.2f} |" in text
    rows = {line.split("|")[1].strip(): line for line in performance.splitlines() if "|" in line}
    for result in run.problems:
        assert f"| {result.winner.time_us:.1f} |" in rows[result.name]
        assert rows[result.name].endswith(f"| {speedup(result):.2f} |")
