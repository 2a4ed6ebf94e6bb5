"""Every command replaces only what attntune wrote and nobody has changed since."""

import json
import stat

import pytest

from attntune.export import outputs
from attntune.export.outputs import CHECKSUMS_FILE, Outputs
from attntune.files import write_atomically
from attntune.gpu import cache
from attntune.store.records import Trial
from tests.support import exports, folders, samples
from tests.support.cli import invoke
from tests.support.samples import config

# Each command's arguments, and a pattern for one of the files that it writes.
COMMANDS = {
    "table": ("export --out out/table.json", "table.json"),
    "schema": ("export --out out/table.json", "table.schema.json"),
    "csv": ("export --format csv --out out/trials.csv", "trials.csv"),
    "optuna": ("export --format optuna --out out/trials.log", "trials.log"),
    "t4": ("export --format t4 --out out", "*.json"),
    "cpp": ("export --format cpp --max-kernels 1 --out out", "example.cpp"),
    "manifest": ("export --format cpp --max-kernels 1 --out out", "manifest.json"),
    "report": ("report --out out/report.html", "report.html"),
    "summary": ("compare previous latest --out out", "summary.md"),
}


def tune(results, day, key_tile=64):
    winner = samples.result(folders.SHORT, config(key_tile=key_tile), 10 - day / 100)
    with folders.write(results, [winner], day).appending() as logs:
        trial = Trial(problem=winner.name, at_s=1, **dict(winner.winner))
        logs.trials.append(trial)


@pytest.fixture
def run(tmp_path, capsys, monkeypatch, nvrtc):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cache, "build", exports.hollow_build)
    monkeypatch.setattr("attntune.analysis.report.overview", lambda *_: [])  # slow to draw
    monkeypatch.setattr("attntune.analysis.report.points_of", lambda *_: [])
    monkeypatch.setattr("attntune.analysis.report._changes", lambda *_: [])
    for day in (0, 1):
        tune(tmp_path / "results", day)
    return lambda command, *more: invoke(capsys, *command.split(), *more)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("command", "pattern"), COMMANDS.values(), ids=COMMANDS)
def test_only_an_unchanged_output_is_replaced(run, tmp_path, command, pattern):
    out = tmp_path / "out"
    assert run(command)[0] == 0
    file = next(out.glob(pattern))
    file.chmod(0o600)
    tune(tmp_path / "results", 2, key_tile=128)
    assert run(command)[0] == 0
    assert stat.S_IMODE(file.stat().st_mode) == 0o600 and not list(out.rglob("*.bak"))

    def refused(words):
        before = contents(out)
        status, _, error = run(command)
        assert (status, contents(out)) == (2, before)
        assert words in error and "--force" in error and file.name in error

    file.write_bytes(file.read_bytes().replace(b"attntune", b"mine", 1) + b"my edit")
    refused("has been changed")
    (out / CHECKSUMS_FILE).unlink()
    file.write_text('{"mine": 1}')
    refused(file.name)
    assert run(command, "--force")[0] == 0
    assert b'{"mine": 1}' not in file.read_bytes() and run(command)[0] == 0


@pytest.mark.parametrize("name", ["table", "csv", "report", "summary"])
def test_an_output_without_a_checksum_is_kept_and_the_job_goes_on(run, tmp_path, name):
    command, file = COMMANDS[name][0], tmp_path / "out" / COMMANDS[name][1]
    run(command)
    (tmp_path / "out" / CHECKSUMS_FILE).unlink()
    file.write_bytes(earlier := file.read_bytes() + b"perhaps an edit")
    status, _, notes = run(command)
    assert (status, f"{file.name}.1.bak" in notes) == (0, True)
    assert file.with_name(f"{file.name}.1.bak").read_bytes() == earlier != file.read_bytes()
    assert ".bak" not in run(command)[2]


@pytest.mark.parametrize(
    "command", ["export --out {run}/run.json", "export --format json --out a", "report --out a"]
)
def test_users_files_and_runs_are_not_outputs(run, tmp_path, command):
    (tmp_path / "a").write_text("all:\n")
    before = contents(tmp_path)
    status, _, error = run(command.format(run=next(tmp_path.glob("results/runs/*"))))
    assert (status, "--force" in error, contents(tmp_path)) == (2, True, before)


def test_a_folder_loses_only_the_files_that_its_manifest_lists(run, tmp_path):
    out, command = tmp_path / "out", COMMANDS["cpp"][0]
    run(command)
    (out / CHECKSUMS_FILE).unlink()  # as release 0.1.0 left it
    own, earlier = out / "cubins/mine-sm_90.cubin", set(out.glob("cubins/*"))
    own.write_text("mine")
    tune(tmp_path / "results", 2, key_tile=128)
    assert run(command)[0] == 0
    listed = {out / name for name in json.loads((out / "manifest.json").read_text())["sha256"]}
    assert earlier - listed and not list(out.rglob("*.bak"))
    assert set(out.glob("cubins/*")) - listed == {own}


def test_a_command_that_dies_half_way_does_not_stop_the_next(tmp_path, monkeypatch):
    def write(text):
        with Outputs(tmp_path, force=False) as files:
            for name in "ab":
                files.write(name, text)

    write(b"first")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(outputs, "move_into_place", lambda draft, to: (draft.replace(to), 1 / 0))
        write(b"second")
    assert [(tmp_path / name).read_bytes() for name in "ab"] == [b"second", b"first"]
    write(b"third")
    assert [(tmp_path / name).read_bytes() for name in "ab"] == [b"third", b"third"]


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_stored_files_keep_their_mode_too(tmp_path, mode):
    write_atomically(path := tmp_path / "dispatch.json", b"old")
    path.chmod(mode)
    write_atomically(path, b"new")
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"new", mode)


@pytest.mark.parametrize("command", ["report", "lookup", "dashboard", "export --out t.json"])
def test_a_mistyped_results_folder_is_refused(run, command):
    status, _, error = run(command, "--results", "reslts")
    assert (status, "no folder reslts" in error) == (2, True)


def test_a_rollback_to_an_unset_variable_does_not_write_the_present_table(capsys, tmp_path):
    tune(tmp_path, 0)
    out = tmp_path / "rollback.json"
    status, _, error = invoke(capsys, "export", "--as-of", "", "--out", out, "--results", tmp_path)
    assert (status, "--as-of is empty" in error, out.exists()) == (2, True, False)
