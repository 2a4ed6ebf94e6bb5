"""A real scheduler and two worker processes, over replayed and scripted GPUs."""

import os
import signal
import threading
from types import SimpleNamespace

import pytest

from attntune import paths
from attntune.backends import registry
from attntune.backends.space import load_checked_study
from attntune.dispatch.schema import read_table_file
from attntune.errors import NoGpuError
from attntune.measure import dask_client, remote
from attntune.measure.replay import open_recording
from attntune.search.options import Options, Progress
from attntune.search.tuner import tune_on
from attntune.store.folder import read_runs
from tests.support import nights, samples
from tests.support.cli import invoke
from tests.support.cluster import Cluster

pytest.importorskip("distributed")

# Two shapes of the shipped recording, and a part of their space that the budget more than covers.
RECORDED = """
families = "prefill_wgmma"
space.prefill_wgmma = { query_tile = 192, stages = 2, query_stages = 2, l2_group_mb = 0 }
workload = [
    { dtype = "bf16", batch = 64, seqlen = 257, heads = 16, head_dim = 64 },
    { dtype = "bf16", batch = 32, seqlen = 512, heads = 16, head_dim = 64 },
]
"""


@pytest.fixture(scope="module")
def _cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    yield cluster
    cluster.close()


@pytest.fixture
def cluster(_cluster):
    _cluster.keep_workers("H100", "H200")
    return _cluster


def test_a_night_on_two_kinds_of_gpu_gives_one_table(cluster, capsys, tmp_path):
    study = samples.write_study(tmp_path, nights.SPACE + nights.workload([24]))
    arguments = (study, "--scheduler", cluster.address, "--results", tmp_path)
    status, output, _ = invoke(capsys, "nightly", *arguments)
    assert (status, "on H100 80GB" in output, "on H200" in output) == (0, True, True)
    parts = read_table_file(paths.table_in(tmp_path)).gpus
    key_tiles = {part.gpu: [e.config.knobs["key_tile"] for e in part.entries] for part in parts}
    assert key_tiles == {samples.H100: [96], samples.H200: [64]}


MINE = """
import attntune


class Kernel(attntune.Backend):
    name = "mine"
    knobs = {"key_tile": (64, 96, 128), "l2_group_mb": (0, 16)}

    def build(self, knobs, problem, arch):
        return lambda q, k, v: q
"""


def test_the_workers_tune_a_backend_that_the_study_names(cluster, capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_users", {})
    (tmp_path / "mine.py").write_text(MINE)
    header = 'backends = ["./mine.py"]\nfamilies = ["mine"]\n'
    study = samples.write_study(tmp_path, header + nights.workload([24]))
    arguments = (study, "--scheduler", cluster.address, "--results", tmp_path)
    assert invoke(capsys, "tune", *arguments)[0] == 0
    winners = {run.environment.gpu: run.problems[0].winner.config for _, run in read_runs(tmp_path)}
    found = {gpu: (config.family, config.knobs["key_tile"]) for gpu, config in winners.items()}
    assert found == {samples.H100: ("mine", 96), samples.H200: ("mine", 64)}


def test_one_run_has_the_fleet_at_a_time(cluster, monkeypatch):
    monkeypatch.setattr(dask_client, "_LEASE_S", 0.1)
    first, second = (remote.remote_runners(cluster.address, None, print) for _ in range(2))
    with first as runners:
        with pytest.raises(NoGpuError, match="Another attntune"), second:
            pass
        assert [runner.control().source_hash for runner in runners] == ["fixed"] * 2


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"card": "a"}, "another worker has its GPU"), ({"source_hashes": {}}, "sources differ")],
)
def test_a_worker_with_a_taken_card_or_other_sources_is_unfit(changes, words):
    taken, fit, unfit = (
        SimpleNamespace(replay_of=None, environment=samples.environment(**keys))
        for keys in ({"card": "a"}, {}, changes)
    )
    assert remote._why_unfit(fit, [taken]) is None
    assert words in remote._why_unfit(unfit, [taken])


@pytest.fixture
def frozen_night(untuned, cluster, capsys, tmp_path, monkeypatch):
    """A night in which `process` gets SIGSTOP at the fifth trial, and `then` is called."""
    frozen = []

    def night(process, budget, then=lambda: None):
        trials = []

        def screened(progress, trial):
            trials.append(trial)
            if len(trials) == 5:
                frozen.append(process)
                process.send_signal(signal.SIGSTOP)
                then()

        monkeypatch.setattr("attntune.cli.progress.LiveProgress.screened", screened)
        study = samples.write_study(tmp_path, nights.STUDY)
        arguments = ("--scheduler", cluster.address, "--budget", budget, "--results", tmp_path)
        return invoke(capsys, "nightly", study, *arguments)

    monkeypatch.setattr(dask_client, "_CLOSE_S", 1)
    # A night that could not release its lock leaves it held for 30 s.
    monkeypatch.setattr(dask_client, "_LOCK", str(tmp_path))
    yield night
    for process in frozen:
        process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("part", ["scheduler", "worker"])
def test_a_frozen_cluster_is_given_up_and_the_table_written(
    cluster, frozen_night, monkeypatch, tmp_path, part
):
    process = cluster.scheduler if part == "scheduler" else cluster.workers[0][1]
    status, output, _ = frozen_night(
        process, "1h", lambda: monkeypatch.setattr(remote, "_SILENCE_S", 3)
    )
    assert (status, "does not answer" in output) == (3, True)
    assert {run.status for _, run in read_runs(tmp_path)} == {"complete"}
    assert read_table_file(paths.table_in(tmp_path)).gpus


def test_sigterm_stops_a_night_whose_scheduler_is_frozen(
    cluster, frozen_night, monkeypatch, tmp_path
):
    monkeypatch.setattr(remote, "_SILENCE_S", 3600)
    signal_soon = threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGTERM))
    assert frozen_night(cluster.scheduler, "1h", signal_soon.start)[0] == 130
    assert {run.status for _, run in read_runs(tmp_path)} == {"interrupted"}


def test_a_night_whose_scheduler_is_frozen_ends_at_its_budget(
    cluster, frozen_night, monkeypatch, tmp_path
):
    """Once it is frozen, the GPUs' clocks jump past the budget's end."""
    monkeypatch.setattr(remote, "_SILENCE_S", 3600)
    elapsed_s = remote.RemoteRunner.elapsed_s

    def later():
        monkeypatch.setattr(remote.RemoteRunner, "elapsed_s", lambda self: elapsed_s(self) + 4000)

    frozen_night(cluster.scheduler, "1h", threading.Timer(0.5, later).start)
    assert {run.status for _, run in read_runs(tmp_path)} == {"complete"}
    assert read_table_file(paths.table_in(tmp_path)).gpus


def test_a_worker_is_killed_midway_and_nothing_is_lost(cluster, tmp_path):
    class Saboteur(Progress):
        def __init__(self):
            self.seen = []

        def screened(self, trial):
            self.seen.append(trial)
            if len(self.seen) == 10:
                cluster.workers[0][1].kill()

    study, progress = load_checked_study(samples.write_study(tmp_path, RECORDED)), Saboteur()
    outcome = tune_on(study, "replay", cluster.address, Options(tmp_path), progress)
    (folder,), (note,) = outcome.folders, outcome.notes
    run, trials = folder.read(), folder.trials()
    assert ("Dask worker" in note, "The others take over" in note) == (True, True)
    assert (run.status, run.cards, run.replayed, trials) == ("complete", 2, True, progress.seen)

    recording = open_recording(study, tmp_path)
    whole_space = {
        (case.name, config): recording.screen(case.problem, config).timing
        for case in study.cases
        for config in recording.space(case).configs
    }
    assert {(trial.problem, trial.config): trial.timing for trial in trials} == whole_space
    assert len(trials) == len(whole_space) > 40
    (part,) = read_table_file(paths.table_in(tmp_path)).gpus
    assert {entry.problem for entry in part.entries} == {case.problem for case in study.cases}
