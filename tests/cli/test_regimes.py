"""The two regimes through the commands: each figure names its own, and they never meet."""

import csv
import json
from types import SimpleNamespace

import pytest

from attntune import load_results, paths
from attntune.cli import bench as bench_command
from attntune.dispatch.schema import read_table_file
from attntune.gpu.nvml import Clock
from attntune.search import runners, tuner
from attntune.store.folder import read_runs
from tests.support import folders, nights, samples
from tests.support.cli import invoke
from tests.support.nights import NightRunner, scaled

pytestmark = pytest.mark.usefixtures("untuned")

BURST = nights.SPACE.replace("[64, 80, 96, 112, 128]", "[96, 128]") + nights.workload([24])
SUSTAINED = f'regime = "Sustained"\n{BURST}'
CAPPED = Clock(1400, ("power cap",), 0)


@pytest.fixture
def run(capsys, tmp_path):
    return lambda *arguments: invoke(capsys, *arguments, "--results", tmp_path)


@pytest.fixture
def on(run, monkeypatch, tmp_path):
    def on(runner, command, text, *arguments):
        monkeypatch.setattr(runners, "open_device", lambda ordinal: None)
        monkeypatch.setattr(runners, "LiveRunner", lambda *_: runner)
        return run(command, samples.write_study(tmp_path, text), "--device", "0", *arguments)

    return on


def evidence(results):
    (entry,) = read_table_file(paths.table_in(results)).entries
    return entry.evidence


@pytest.mark.parametrize(
    ("text", "arguments", "words"),
    [
        (f'regime = "sustain"\n{BURST}', (), ":1: regime: 'sustain' is not a regime. Did you mean"),
        (f'{BURST}regime = "burst"', (), "Move it above the first [[workload]]"),
        (BURST, ("--regime", "hot"), "--regime: 'hot' is not a regime"),
    ],
)
def test_a_bad_regime_is_refused(run, tmp_path, text, arguments, words):
    for command in ("tune", "bench"):
        status, _, error = run(command, samples.write_study(tmp_path, text), *arguments)
        assert (status, words in error) == (2, True)


def test_the_newest_tune_has_the_entry_and_everything_names_its_regime(on, run, tmp_path):
    runner = NightRunner(scaled(1.2))
    assert "(sustained regime" in on(runner, "tune", SUSTAINED)[1]
    assert runner.regime == evidence(tmp_path).regime == "sustained"
    assert " sustained " in run("lookup", tmp_path / "study.toml")[1]

    _, output, error = on(NightRunner(), "tune", SUSTAINED, "--regime", "burst")
    assert "(burst regime" in output and "replaced 1 of the table's sustained entries" in error
    assert evidence(tmp_path).regime == "burst"
    assert "sustained" not in paths.table_in(tmp_path).read_text()
    for frame in load_results(tmp_path):
        assert list(frame.regime.unique()) == ["sustained", "burst"]

    status, _, error = run("compare", *(run.id for _, run in read_runs(tmp_path)))
    assert (status, "do not compare" in error) == (2, True)
    assert "1 finished in the burst regime" in run("compare", "previous", "latest")[2]
    on(NightRunner(scaled(1.2)), "tune", SUSTAINED)
    status, output, _ = run("compare", "previous", "latest", "--json")
    assert (status, json.loads(output)["regime"]) == (0, "sustained")


def test_a_run_is_neither_resumed_nor_replayed_in_another_regime(on, run, tmp_path, monkeypatch):
    monkeypatch.setattr(tuner, "_compile_winners", lambda *_: None)
    runner, flag = NightRunner(), ("--regime", "sustained")
    runner.interrupt_at = 2
    assert on(runner, "tune", BURST, *flag, "--exhaustive")[0] == 130
    status, _, error = on(NightRunner(), "tune", BURST, "--resume")
    assert (status, "needs --regime sustained" in error) == (2, True)
    assert on(NightRunner(), "tune", BURST, *flag, "--resume")[0] == 0

    replay = ("tune", tmp_path / "study.toml", "--device", "replay")
    assert run(*replay)[0] == 3
    assert "REPLAYED from a recording of an NVIDIA H100 80GB HBM3 (sus" in run(*replay, *flag)[1]
    assert run("tune", "quick", "--device", "replay", *flag)[0] == 3


def test_a_night_is_held_only_to_its_own_regime(on, tmp_path, monkeypatch):
    monkeypatch.setattr("attntune.analysis.report.report_html", lambda *_: "")

    def verdict(runner, text=SUSTAINED):
        on(runner, "nightly", text)
        return read_runs(tmp_path)[-1][1].problems[0].watch.verdict

    burst, first = NightRunner(), NightRunner(scaled(1.2), clock=CAPPED)
    assert (verdict(burst, BURST), verdict(first)) == ("no_baseline", "no_baseline")
    assert len(first.screened) == len(burst.screened) > 0
    assert verdict(NightRunner(scaled(1.3), clock=CAPPED)) == "slower"
    assert verdict(NightRunner(clock=CAPPED), BURST) == "disturbed"
    assert verdict(NightRunner(), BURST) == "same"

    status, _, error = on(NightRunner(), "nightly", SUSTAINED, "quick")
    assert (status, "a run has one regime" in error) == (2, True)


def test_bench_stores_its_regime_and_lends_its_peers_only_to_that(on, run, tmp_path, monkeypatch):
    def scripted(gpu, plan):
        def result(case):
            raced = folders.benched(case.problem, 120, fa3={"sustained": 150}[plan.regime])
            return raced.model_copy(update={"clock": CAPPED})

        return SimpleNamespace(run=result, bandwidth_gbs=lambda: None, compile_ahead=list)

    monkeypatch.setattr(bench_command, "Bench", scripted)
    monkeypatch.setattr(bench_command, "open_device", lambda _: SimpleNamespace(kind=samples.H100))
    monkeypatch.setattr(bench_command, "environment_of", lambda *_: samples.environment())
    _, output, _ = on(None, "bench", BURST, "--regime", "sustained")
    assert "(sustained regime" in output and "throttled" not in output
    assert "1,400 MHz, at the power limit in 1 of 1 race." in output

    on(NightRunner(), "tune", BURST)
    on(NightRunner(), "tune", SUSTAINED)
    run("export", "--format", "csv", "--out", tmp_path / "trials.csv")
    rows = csv.DictReader((tmp_path / "trials.csv").read_text("utf-8-sig").splitlines())
    assert {(r["regime"], r["fa3_us"]) for r in rows} == {("burst", ""), ("sustained", "150.0")}


def test_fewer_kernels_are_not_chosen_across_regimes(run, tmp_path):
    folders.write(tmp_path, [folders.tuned(folders.SHORT, 10)])
    folders.write(tmp_path, [folders.tuned(folders.LONG, 40)], 1, regime="sustained")
    status, _, error = run("export", "--max-kernels", 1, "--out", tmp_path / "few.json")
    assert (status, "both the burst and the sustained regime" in error) == (2, True)
