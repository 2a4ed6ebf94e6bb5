"""The table over time: failed configs, rollbacks, wrong clocks and damaged runs."""

import json
import shutil
from datetime import timedelta
from unittest import mock

import pytest

from attntune import DispatchTable, paths
from attntune.dispatch.schema import read_table_file
from attntune.dispatch.table import choose, shipped_table
from attntune.errors import NoSafeConfigError
from attntune.export.table import current_table, table_as_of, update_table
from attntune.export.table_text import write_table
from attntune.store import folder as store
from attntune.store.catalog import Catalog
from attntune.store.folder import RunFolder, read_runs
from attntune.store.records import Control, Trial
from tests.support import folders, nights, samples
from tests.support.cli import invoke
from tests.support.samples import H100, H200, config, problem, result

P, Q = problem(batch=64, seqlen=576), problem(batch=64, seqlen=4096)
NEAR_P = problem(batch=64, seqlen=570)
A, B, C = (config(key_tile=size) for size in (64, 96, 80))


def tune(results, day, *problems, trials=(), **changes):
    folder = folders.write(results, problems, day, trials, **changes)
    return folder, update_table(results)


def trial(of, chosen, outcome="wrong"):
    fields = samples.measurement(chosen, 10) if outcome == "ok" else {"config": chosen}
    return Trial(**dict(fields) | {"problem": of.label, "at_s": 0, "outcome": outcome})


def held(results):
    return {e.problem: e.config for e in read_table_file(paths.table_in(results)).entries}


def given(results, asked, gpu=H100):
    return choose(DispatchTable.load(results), asked, gpu).config


def export(capsys, results, *options):
    out = results / "deployed.json"
    assert invoke(capsys, "export", "--results", results, "--out", out, *options)[0] == 0
    return out


def test_a_night_that_finds_the_entry_wrong_withdraws_it(tmp_path, untuned, capsys):
    nights.night(tmp_path, nights.NightRunner())
    [key, _], wrong = held(tmp_path), next(iter(held(tmp_path).values()))
    outcome = nights.night(tmp_path, nights.NightRunner(lambda knobs: "wrong", driver="590.1"))
    assert held(tmp_path) == {}
    assert any("Removed 2 of" in note for note in outcome.notes)
    assert given(tmp_path, key).family == "serving_wgmma"  # the default has failed as well
    study = tmp_path / "study.toml"
    strict = invoke(capsys, "lookup", study, "--results", tmp_path, "--gpu", "H100", "--strict")
    assert strict[0] == 1
    assert invoke(capsys, "export", "--results", tmp_path, "--out", tmp_path / "t.json")[0] == 2

    nights.night(tmp_path, nights.NightRunner(driver="590.2"))
    assert given(tmp_path, key) == wrong
    assert read_table_file(paths.table_in(tmp_path)).gpus[0].failures == []


def test_a_night_that_is_stopped_still_withdraws_what_it_found_wrong(tmp_path, untuned):
    nights.night(tmp_path, nights.NightRunner())
    runner = nights.NightRunner(lambda knobs: "wrong", driver="590.1")
    runner.interrupt_at = 0
    with pytest.raises(KeyboardInterrupt):
        nights.night(tmp_path, runner)
    assert held(tmp_path) == {}


@pytest.mark.parametrize("outcome", ["wrong", "crashed", "timed_out"])
@pytest.mark.parametrize("status", ["complete", "interrupted"])
def test_a_failure_removes_every_entry_with_that_config_on_that_gpu(tmp_path, outcome, status):
    tune(tmp_path, 0, result(P, A), result(Q, A))
    tune(tmp_path, 0, result(P, A), gpu=H200)
    tune(tmp_path, 1, folders.unfinished(P), trials=[trial(P, A, outcome)], status=status)
    assert A not in {given(tmp_path, asked) for asked in (P, Q, NEAR_P)}
    assert [len(part.entries) for part in current_table(tmp_path).gpus] == [0, 1]
    assert given(tmp_path, NEAR_P, H200) == A


@pytest.mark.parametrize("match", ["exact", "nearest", "default"])
def test_a_failed_config_is_not_taken_from_the_shipped_table_or_the_defaults(tmp_path, match):
    sizes = (
        problem(heads=32, kv_heads=8, head_dim=128, causal=True, seqlen=n) for n in (2048, 2000)
    )
    asked = next(
        each
        for each in (*sizes, problem(head_dim=96, softcap=5.0))
        if choose(shipped_table(), each, H100).match == match
    )
    wrong = choose(shipped_table(), asked, H100).config
    tune(tmp_path, 0, folders.unfinished(asked), trials=[trial(asked, wrong)])
    assert given(tmp_path, asked) != wrong
    tune(tmp_path, 1, folders.unfinished(asked), trials=[trial(asked, wrong, "ok")])
    assert given(tmp_path, asked) == wrong


def test_passing_elsewhere_serves_only_that_problem(tmp_path):
    tune(tmp_path, 0, folders.unfinished(Q), trials=[trial(Q, B)])
    tune(tmp_path, 1, result(P, B))
    assert given(tmp_path, P) == B
    assert B not in {given(tmp_path, NEAR_P), given(tmp_path, Q), given(tmp_path, P, H200)}


def test_neither_a_replay_nor_an_older_run_clears_a_failure(tmp_path):
    tune(tmp_path, 5, folders.unfinished(P), trials=[trial(P, B)])
    tune(tmp_path, 6, result(P, B), replay_of="recording")
    tune(tmp_path, 1, result(P, B))
    assert (held(tmp_path), given(tmp_path, P) == B) == ({}, False)


def test_a_bench_that_finds_the_choice_wrong_counts(tmp_path):
    tune(tmp_path, 0, result(P, B))
    failed = folders.unfinished(P, "failed").model_copy(update={"incumbent": trial(P, B)})
    tune(tmp_path, 1, failed, kind="bench")
    assert held(tmp_path) == {}


def test_a_comparison_of_two_versions_neither_adds_withdraws_nor_restores(tmp_path):
    tune(tmp_path, 0, result(P, B), folders.unfinished(Q), trials=[trial(Q, A)])
    before = read_table_file(paths.table_in(tmp_path)).gpus
    wrong = folders.unfinished(P, "failed").model_copy(update={"incumbent": trial(P, B)})
    tune(tmp_path, 1, wrong, result(Q, A), kind="against")
    assert read_table_file(paths.table_in(tmp_path)).gpus == before
    paths.table_in(tmp_path).unlink()
    update_table(tmp_path)
    assert held(tmp_path) == {P: B}


def test_a_cap_outlasts_its_failed_entry_until_the_problem_is_tuned_again(tmp_path):
    def capped(chosen):
        return result(P, chosen).model_copy(update={"max_error": 0.003})

    tune(tmp_path, 0, capped(A))
    tune(tmp_path, 1, folders.unfinished(Q), trials=[trial(Q, A)])
    with pytest.raises(NoSafeConfigError, match="max_error"):
        given(tmp_path, NEAR_P)
    tune(tmp_path, 2, capped(C))
    assert given(tmp_path, NEAR_P) == C


@pytest.mark.parametrize("has_history", [True, False])
def test_a_rollback_lasts_until_its_problem_is_tuned_again(tmp_path, capsys, has_history):
    tune(tmp_path, 0, result(P, A))
    tune(tmp_path, 1, result(P, B), result(NEAR_P, B))
    shutil.copy(export(capsys, tmp_path, "--as-of", "day0"), paths.table_in(tmp_path))
    if not has_history:
        (tmp_path / "history.json").unlink()
    assert {e.config for e in current_table(tmp_path).entries} == {A}

    def tune_now(name, *problems):
        ended = store.now() + timedelta(milliseconds=20)  # after the copy, by a file's coarse clock
        with mock.patch("attntune.export.table.now", lambda: ended):
            return tune(tmp_path, 2, *problems, id=name, finished_at=ended)[0].read()

    unrelated = tune_now("unrelated", result(Q, C))
    assert held(tmp_path) == {P: A, Q: C}
    tune_now("again", result(P, C))
    assert held(tmp_path) == {P: C, Q: C}
    assert [e.config for e in table_as_of(tmp_path, unrelated).entries] == [A, C]


def test_a_rollback_outlasts_a_stop_just_after_the_table_is_written(tmp_path, capsys):
    tune(tmp_path, 0, result(P, A))
    tune(tmp_path, 1, result(P, B))
    shutil.copy(export(capsys, tmp_path, "--as-of", "day0"), paths.table_in(tmp_path))

    def write_and_stop(*arguments):
        write_table(*arguments)
        raise KeyboardInterrupt

    stopping = mock.patch("attntune.export.table.write_table", write_and_stop)
    with stopping, pytest.raises(KeyboardInterrupt):
        tune(tmp_path, 2, result(Q, B))
    last = tune(tmp_path, 3, result(Q, C))[0].read()
    assert [e.config for e in table_as_of(tmp_path, last).entries] == [A, C]


def test_a_run_that_is_resumed_after_a_rollback_comes_after_it(tmp_path, capsys):
    tune(tmp_path, 0, result(P, A))
    tune(tmp_path, 1, result(P, B))
    folder, _ = tune(tmp_path, 2, result(Q, C), status="interrupted", finished_at=None)
    shutil.copy(export(capsys, tmp_path, "--as-of", "day0"), paths.table_in(tmp_path))
    ended = {"status": "complete", "finished_at": samples.EPOCH + timedelta(days=3)}
    folder.write(folder.read().model_copy(update=ended))
    update_table(tmp_path)
    assert [e.config for e in table_as_of(tmp_path, folder.read()).entries] == [A, C]


def test_a_rollback_brings_no_failed_config_back(tmp_path, capsys):
    tune(tmp_path, 0, result(P, A), result(Q, C))
    from_before = export(capsys, tmp_path).read_text()
    tune(tmp_path, 1, result(P, B), trials=[trial(P, A)])
    [part] = read_table_file(export(capsys, tmp_path, "--as-of", "day0")).gpus
    assert ([e.config for e in part.entries], [f.config for f in part.failures]) == ([C], [A])
    paths.table_in(tmp_path).write_text(from_before)
    update_table(tmp_path)
    assert held(tmp_path) == {Q: C}


@pytest.mark.parametrize("days", [30, -30])
def test_one_night_with_a_wrong_clock_freezes_neither_entries_nor_baselines(
    tmp_path, untuned, days
):
    def night(best, time_us):
        rig = nights.NightRunner(
            lambda knobs: time_us + abs(knobs["key_tile"] - best), nvrtc=str(best)
        )
        run = nights.night(tmp_path, rig).folders[0].read()
        assert {chosen.knobs["key_tile"] for chosen in held(tmp_path).values()} == {best}
        return run

    runs = [night(64, 100)]
    with mock.patch.object(store, "datetime", wraps=store.datetime) as clock:
        clock.now.return_value = runs[0].finished_at + timedelta(days=days)
        runs.append(night(96, 90))
    runs += [night(112, 80), night(80, 70)]
    assert [round(run.problems[0].watch.baseline_us, -1) for run in runs[1:]] == [100, 90, 80]
    order = [run.id for run in runs]
    assert [head.info.id for head in Catalog(tmp_path).heads] == order
    assert [run.id for _, run in read_runs(tmp_path)] == order
    assert {e.config.knobs["key_tile"] for e in table_as_of(tmp_path, runs[2]).entries} == {112}


def test_runs_from_another_machine_reach_the_table_unless_it_has_newer_entries(tmp_path):
    here, there = tmp_path / "here", tmp_path / "there"
    tune(here, 5, result(P, A), result(Q, A))
    tune(there, 1, result(P, B), result(NEAR_P, B))
    tune(there, 9, result(Q, B))
    shutil.copytree(there / "runs", here / "runs", dirs_exist_ok=True)
    update_table(here)
    assert held(here) == {P: A, NEAR_P: B, Q: B}


def test_a_run_is_applied_when_it_finishes_and_then_never_read_again(tmp_path):
    folder, _ = tune(tmp_path, 0, result(P, A), status="running", finished_at=None)
    tune(tmp_path, 1, result(P, B))
    ended = {"status": "complete", "finished_at": samples.EPOCH + timedelta(days=2)}
    folder.write(folder.read().model_copy(update=ended))
    update_table(tmp_path)
    assert held(tmp_path) == {P: A}
    with mock.patch.object(RunFolder, "read", autospec=True, side_effect=RunFolder.read) as read:
        newest, _ = tune(tmp_path, 3, result(Q, B))
    assert read.call_args_list == [mock.call(newest)]


def test_a_run_that_another_update_took_in_counts_again_when_it_is_resumed(tmp_path):
    folder = folders.write(tmp_path, [result(P, A)])
    (folder.path / store.TABLE_PENDING).touch()  # its own update failed
    tune(tmp_path, 1, result(NEAR_P, B))
    problems, ended = (result(P, A), result(Q, C)), samples.EPOCH + timedelta(days=2)
    folder.write(folder.read().model_copy(update={"problems": problems, "finished_at": ended}))
    update_table(tmp_path)
    assert held(tmp_path) == {P: A, NEAR_P: B, Q: C}


def test_a_deleted_table_is_rebuilt_and_a_damaged_history_costs_a_warning(tmp_path, caplog):
    tune(tmp_path, 0, result(P, A), result(Q, A))
    tune(tmp_path, 1, result(P, B))
    paths.table_in(tmp_path).unlink()
    update_table(tmp_path)
    assert held(tmp_path) == {P: B, Q: A}
    (tmp_path / "history.json").write_text("{")
    tune(tmp_path, 2, result(Q, C))
    assert (held(tmp_path), "history.json" in caplog.text) == ({P: B, Q: C}, True)


@pytest.mark.parametrize(
    ("place", "value"),
    [
        ("problems.0.winner.timing.time_us", 0),
        ("problems.0.winner.timing.time_us", float("inf")),
        ("problems.0.winner.timing.noise", -0.1),
        ("problems.0.winner.relative_error", float("nan")),
        ("problems.0.control.time_us", 0),
        ("problems.0.weight", 0),
        ("problems.0.max_error", -1),
        ("environment.source_hashes", {}),
    ],
)
def test_a_run_with_impossible_figures_is_skipped_until_it_is_restored(
    tmp_path, capsys, caplog, place, value
):
    control = Control(source_hash="fixed", time_us=130)
    own = result(P, A).model_copy(update={"control": control})
    file = folders.write(tmp_path, [own], nightly=True).path / "run.json"
    sound = file.read_text()
    inner = damaged = json.loads(sound)
    *steps, last = place.split(".")
    for step in steps:
        inner = inner[int(step) if step.isdigit() else step]
    inner[last] = value
    file.write_text(json.dumps(damaged))

    tune(tmp_path, 1, result(Q, B))
    assert (held(tmp_path), f"Skipped a run: {file}" in caplog.text) == ({Q: B}, True)
    assert len(read_table_file(export(capsys, tmp_path, "--max-kernels", "1")).entries) == 1
    assert len(Catalog(tmp_path).heads) == 1
    file.write_text(sound)
    update_table(tmp_path)
    assert held(tmp_path) == {P: A, Q: B}
