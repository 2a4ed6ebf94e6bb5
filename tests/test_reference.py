"""The shipped results, and the figures that the docs quote from them."""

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


@pytest.mark.parametrize("study", ["quick", "grid", "models"])
def test_every_shipped_problem_is_tuned(study):
    choices = [choose(shipped_table(), case.problem, H100) for case in load_study(study).cases]
    assert {choice.match for choice in choices} == {"exact"}


@pytest.mark.parametrize("study", ["grid", "models"])
def test_the_docs_quote_the_newest_bench_run(study):
    run = [run for run in RUNS if (run.kind, run.study) == ("bench", study)][-1]
    suite = suite_speedup(run.problems)
    performance = (ROOT / "docs" / "performance.md").read_text()
    for text in (performance, (ROOT / "README.md").read_text()):
        assert f"| {suite.geometric_mean:.2f} | {suite.worst:.2f} |" in text
    rows = {line.split("|")[1].strip(): line for line in performance.splitlines() if "|" in line}
    for result in run.problems:
        assert f"| {result.winner.time_us:.1f} |" in rows[result.name]
        assert rows[result.name].endswith(f"| {speedup(result):.2f} |")
