import json
import shutil

import pytest

import attntune
from attntune import paths
from attntune.backends import registry
from attntune.cli.tune import _show_run
from attntune.dispatch.schema import read_table_file
from attntune.gpu.sources import shipped_tree
from attntune.measure.replay import open_recording
from attntune.store.folder import read_runs
from attntune.workloads.study import load_study
from tests.support import folders, samples
from tests.support.cli import invoke
from tests.support.samples import write_study

VIT = '[[workload]]\ndtype = "bf16"\nbatch = 64\nseqlen = 257\nheads = 16\nhead_dim = 64\n'
VIT += 'families = "prefill_wgmma"\n'


@pytest.fixture(autouse=True)
def _no_gpu(machine):
    machine(None, hardware=False)


def test_without_a_gpu_quick_is_replayed_and_marked_everywhere(capsys, tmp_path, nvrtc):
    status, output, notes = invoke(capsys, "tune", "--budget", "3s", "--results", tmp_path)
    assert status == 0
    assert "no NVIDIA GPU" in notes
    assert f"of 6 winners cleanly with NVRTC {nvrtc}" in notes
    assert "REPLAYED" in output
    assert output.splitlines()[-1] == f"export ATTNTUNE_TABLE={tmp_path / 'dispatch.json'}"

    runs, trials, winners = attntune.load_results(tmp_path)
    assert all(frame.replayed.all() for frame in (runs, trials, winners))
    assert 6 < len(trials) < 1000
    assert "The budget ended the search of" in output
    assert "us with the new table" in output and "With the old table" in output
    assert set(winners.stopped_by) == {"budget"}
    recording = next(f for f, run in read_runs(paths.REFERENCE) if run.id == runs.replay_of[0])
    recorded = {(t.problem, str(t.config), t.time_us) for t in recording.trials()}
    timed = trials[trials.outcome == "ok"]
    assert set(zip(timed.problem, timed.config, timed.time_us, strict=True)) <= recorded
    assert set(winners.time_us) <= {t.time_us for t in recording.trials() + recording.finalists()}

    _, output, _ = invoke(capsys, "lookup", "--json", "--results", tmp_path)
    for problem in json.loads(output)["problems"]:
        assert problem["replayed"] == (problem["table"] == str(tmp_path / "dispatch.json"))
    assert '"replayed": true' in output


def test_a_replay_leaves_measured_entries_alone_and_honours_pins(tmp_path):
    table = shutil.copy(paths.table_in(paths.REFERENCE), tmp_path / "dispatch.json")
    study = write_study(tmp_path, VIT + "space.prefill_wgmma.key_tile = 64\n")
    results = attntune.tune(study, results=tmp_path, budget=0.5)
    assert set(results.trials.key_tile) == set(results.winners.key_tile) == {64}
    assert read_table_file(table).gpus == read_table_file(paths.table_in(paths.REFERENCE)).gpus


def test_a_recording_outlives_its_kernels_and_a_replay_is_no_recording(capsys, tmp_path):
    study = write_study(tmp_path, 'name = "[red]x"\n' + VIT + "space.prefill_wgmma.stages = 4\n")
    name = open_recording(load_study(study), tmp_path).replay_of
    own = shutil.copytree(paths.REFERENCE / "runs" / name, tmp_path / "runs" / name) / "run.json"
    run = json.loads(own.read_text())
    hashes = run["environment"]["source_hashes"]
    hashes |= registry.source_hashes(shipped_tree()) | {"decode": "older"}  # which it never ran
    own.write_text(json.dumps(run))
    assert "sources differ" not in invoke(capsys, "tune", study, "--results", tmp_path)[2]

    hashes["prefill_wgmma"] = "older"
    own.write_text(json.dumps(run))
    status, output, notes = invoke(capsys, "tune", study, "--exhaustive", "--results", tmp_path)
    assert status == 0
    assert "kernel sources differ" in notes
    assert "more budget cannot help" in output
    assert output.startswith("[red]x: REPLAYED")
    assert open_recording(load_study(study), tmp_path).replay_of == name


def test_a_blank_gain_is_explained(capsys):
    problems = [folders.tuned(folders.SHORT, 10, 12), folders.benched(folders.LONG, 10)]
    _show_run(samples.run(problems), [])
    assert "The run has no time for the default of 1 problem." in capsys.readouterr().out


def test_a_study_without_a_recording_exits_3(capsys, tmp_path):
    status, _, error = invoke(capsys, "tune", "grid", "--results", tmp_path)
    assert (status, list(tmp_path.iterdir())) == (3, [])
    assert "Tune it on a GPU" in error


@pytest.mark.parametrize("command", ["tune", "bench"])
def test_a_broken_driver_exits_3_and_is_never_replayed(capsys, tmp_path, machine, command):
    machine(803, hardware=True)
    status, _, error = invoke(capsys, command, "--results", tmp_path)
    assert (status, list(tmp_path.iterdir())) == (3, [])
    assert "nvidia-smi" in error


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--budget", "soon"), "not a length of time"),
        (("--device", "replya"), "Did you mean 'replay'?"),
        (("--exhaustive", "--budget", "1m"), "Drop --budget"),
        (("quik",), "Did you mean 'quick'?"),
        (("--results", "/dev/null/results"), "Cannot write"),
    ],
)
def test_bad_arguments_exit_2(capsys, tmp_path, arguments, words):
    status, output, error = invoke(capsys, "tune", "--results", tmp_path, *arguments)
    assert (status, output) == (2, "")
    assert words in error
