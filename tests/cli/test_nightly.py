"""`nightly`, `compare` and `export`, with a scripted GPU in place of the real one."""

import json
import os
import shutil
import signal
from unittest.mock import Mock

import pytest

from attntune import paths
from attntune.dispatch.schema import read_table_file
from attntune.search import runners
from attntune.store.folder import read_runs
from tests.support import folders, nights, samples
from tests.support.cli import invoke
from tests.support.nights import EDITED, STUDY, NightRunner, scaled

pytestmark = pytest.mark.usefixtures("untuned")

BURSTS = [run for _, run in read_runs(paths.REFERENCE) if run.regime == "burst"]
SHIPPED = {run.study: run.id for run in BURSTS}


@pytest.fixture
def run(capsys, tmp_path):
    return lambda *arguments: invoke(capsys, *arguments, "--results", tmp_path)


@pytest.fixture
def nightly(run, monkeypatch, tmp_path):
    def nightly(runner, *arguments, text=STUDY):
        monkeypatch.setattr(runners, "open_device", lambda ordinal: None)
        monkeypatch.setattr(runners, "LiveRunner", lambda *_: runner)
        return run("nightly", samples.write_study(tmp_path, text), "--device", "0", *arguments)

    return nightly


def slow():
    return NightRunner(scaled(1.05), source_hashes=EDITED)


def test_an_edited_summary_stays_until_forced(nightly, tmp_path):
    (tmp_path / "summary.md").write_text("my notes")
    status, _, error = nightly(NightRunner())
    assert (status, "--force" in error, (tmp_path / "report.html").exists()) == (2, True, True)
    assert (tmp_path / "summary.md").read_text() == "my notes"
    assert nightly(NightRunner(), "--force")[0] == 0
    assert (tmp_path / "summary.md").read_text().startswith("# attntune: ")


def test_a_regression_exits_1_with_a_summary_and_a_report_until_accepted(nightly, tmp_path):
    status, output, _ = nightly(NightRunner())
    assert (status, output.splitlines()[0]) == (0, "# attntune: no baseline yet")
    assert "Promoted: " in output

    status, output, _ = nightly(slow(), "--keep", "1")
    assert (status, output.splitlines()[0]) == (1, "# attntune: 2 regressions")
    assert "Changed: source: " in output
    assert (tmp_path / "summary.md").read_text() + "\n" == output
    page = (tmp_path / "report.html").read_text()
    assert page.index("Verdicts: 2 regressions") < page.index("<h2>")
    assert [bool(folder.trials()) for folder, _ in read_runs(tmp_path)] == [False, True]

    assert nightly(slow(), "--accept")[0] == 0


@pytest.mark.parametrize(
    "step",
    [
        "attntune.analysis.report.report_html",
        "attntune.cli.nightly.write_atomically",
        "attntune.cli.nightly.show",
        "attntune.search.pool.update_table",
    ],
)
def test_a_failed_write_hides_no_regression_and_stops_no_pruning(
    nightly, tmp_path, monkeypatch, step
):
    monkeypatch.setattr(step, Mock(side_effect=OSError(28, "No space left on device")))
    status, _, error = nightly(NightRunner())
    assert (status, "No space left" in error) == (2, True)
    assert nightly(slow(), "--keep", "1")[0] == 1
    assert [bool(folder.trials()) for folder, _ in read_runs(tmp_path)] == [False, True]
    assert "2 regressions" in (tmp_path / "summary.md").read_text()


def test_sigterm_keeps_the_trials_and_leaves_no_table(nightly, run, tmp_path):
    class Stopped(NightRunner):
        def screen(self, problem, config):
            if len(self.screened) == 4:
                os.kill(os.getpid(), signal.SIGTERM)
            return super().screen(problem, config)

    assert nightly(Stopped())[0] == 130
    ((folder, stopped),) = read_runs(tmp_path)
    assert (stopped.status, len(folder.trials())) == ("interrupted", 4)
    status, _, error = run("export", "--as-of", stopped.id, "--out", tmp_path / "table.json")
    assert (status, "did not finish" in error) == (2, True)


def test_a_lost_gpu_exits_3_and_says_so(nightly):
    runner = NightRunner()
    runner.lost_at = 2
    status, output, _ = nightly(runner)
    assert (status, "it fell off the bus" in output) == (3, True)


@pytest.mark.parametrize("device", ["auto", "all", "0"])
def test_without_a_gpu_it_exits_3_and_writes_nothing(run, machine, tmp_path, device):
    machine(None, hardware=False)
    status, output, error = run("nightly", "quick", "--device", device)
    assert (status, output, list(tmp_path.iterdir())) == (3, "", [])
    assert "no NVIDIA GPU" in error


def test_every_earlier_table_comes_back_even_after_pruning_and_moving(capsys, tmp_path):
    results, tables = tmp_path / "results", []
    results.mkdir()
    shutil.copy(paths.table_in(paths.REFERENCE), results)  # entries whose runs are elsewhere
    for runner in (
        NightRunner(),
        NightRunner(lambda knobs: knobs["key_tile"], source_hashes=EDITED),
    ):
        (folder,) = nights.night(results, runner).folders
        tables.append((folder.path.name, read_table_file(paths.table_in(results)).gpus))
        folder.prune(digest=False)
    assert tables[0][1] != tables[1][1]
    moved, out = results.rename(tmp_path / "moved"), tmp_path / "new" / "table.json"
    cases = [(("--as-of", name), table) for name, table in tables]
    for arguments, table in (*cases, (("--as-of", "previous"), tables[0][1]), ((), tables[1][1])):
        assert invoke(capsys, "export", "--out", out, "--results", moved, *arguments)[0] == 0
        assert read_table_file(out).gpus == table


def test_compare_judges_any_two_runs(run, tmp_path):
    for runner in (NightRunner(), slow(), NightRunner(machine=1.1)):
        nights.night(tmp_path, runner)
    first, second, third = (folder.path for folder, _ in read_runs(tmp_path))

    status, output, _ = run("compare", first.name[-6:], second, "--out", tmp_path / "out")
    assert (status, "Changed: source: " in output) == (1, True)
    assert "Verdicts: 2 regressions" in (tmp_path / "out" / "report.html").read_text()
    for pair, verdict in (((first, "latest"), "slower_machine"), ((third, first), "faster")):
        status, output, _ = run("compare", *pair, "--json")
        assert (status, {p["verdict"] for p in json.loads(output)["problems"]}) == (0, {verdict})


def test_the_shipped_runs_of_one_kernel_show_no_regression(run):
    for study in ("grid", "models"):
        own = [r.id for r in BURSTS if (r.study, r.environment.gpu) == (study, samples.H100)]
        status, output, _ = run("compare", *own[-2:])
        assert (status, "no control" in output) == (0, True)


def test_compare_finds_a_winner_that_went_wrong_and_keeps_names_as_text(run, tmp_path):
    name = folders.MARKUP + " | @all www.x.test"
    wrong = folders.trial(name, None, detail="<b>bad</b>\n# x", key_tile=64)
    folders.write(tmp_path, [folders.tuned(folders.SHORT, 10, name=name, key_tile=64)], 0)
    after = [folders.tuned(folders.SHORT, 10, name=name)]
    folders.write(tmp_path, after, 1, [wrong], study=name, replay_of="recording")
    status, output, _ = run("compare", "previous", "latest", "--out", tmp_path)
    assert (status, "less correct" in output, "REPLAYED" in output) == (1, True, True)
    for markup in ("<b>", "**y**", "[l](", " | @all", "www.x", "\n# x", "$z$"):
        assert markup not in output
    report = (tmp_path / "report.html").read_text()
    assert "<img src=x>" not in report and f"2 runs in {tmp_path / 'runs'} " in report


def test_compare_keeps_to_one_gpu_where_it_can_and_else_names_the_other(run, tmp_path):
    def night(day, gpu):
        return folders.write(tmp_path, [folders.tuned(folders.SHORT, 10)], day, gpu=gpu).read().id

    first, _ = night(0, samples.H100), night(1, samples.H200)
    assert f"against run {first} on the H100 80GB:" in run("compare", "previous", "latest")[1]
    night(2, samples.H100)
    assert f"against run {first}:" in run("compare", "previous", "latest")[1]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("nightly", "quick", "--budget", "all night"), "not a length of time"),
        (("nightly", "quick", "--device", "replay"), "never replays"),
        (("nightly", "quick", "--device", "al"), "Did you mean 'all'?"),
        (("nightly", "quick", "Quick"), "Two of the studies"),
        (("nightly", "quick", "--scheduler", ""), "no scheduler's address"),
        (("nightly", "quick", "--scheduler", "127.0.0.1:1", "--device", "1"), "Drop --device"),
        (("compare", "lates", "latest"), "Did you mean 'latest'?"),
        (("compare", "previous", "latest"), "no previous run"),
        (("compare", SHIPPED["quick"], SHIPPED["quick"]), "Both name the run"),
        (("compare", "grid", "quick"), "runs match 'grid'"),
        (("compare", SHIPPED["quick"], SHIPPED["grid"]), "has no shape"),
        (("export", "--out", "x", "--format", "jsno"), "Did you mean 'json'?"),
        (("export", "--out", "x"), "no tuned entry"),
        (("export", "--out", "x.csv", "--table", paths.REFERENCE), "Without --format"),
        (("export", "--out", ".", "--table", paths.REFERENCE), "not a file"),
    ],
)
def test_bad_input_exits_2(run, tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    status, output, error = run(*arguments)
    assert (status, output, list(tmp_path.iterdir())) == (2, "", [])
    assert words in error
