import json
import shutil
from unittest import mock

import pytest

from attntune import load_results, paths
from attntune.analysis.history import measured_runs
from attntune.backends.libraries import LIBRARIES
from attntune.store.catalog import Catalog
from attntune.store.folder import read_runs
from attntune.workloads.study import load_study
from tests.support import samples
from tests.support.cli import invoke

ONE = ("bench", "models", "--only", "llama8b-b1-s512")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--config", "key_tiles=128"), "Did you mean 'key_tile'?"),
        (("--config", "key_tile=129"), "key_tile cannot be '129'"),
        (("--config", "stages=9"), "stages cannot be '9'"),
        (("--config", "stage=2"), "Did you mean 'stages'?"),
        (("--config", "key_tile"), "has no value"),
        (("--against", "no-such-folder"), "has no decode.cu"),
        (("--only", "lama8b-b1-s512"), "Did you mean 'llama8b-b1-s512'?"),
    ],
)
def test_bad_arguments_are_refused_before_any_gpu_is_needed(capsys, arguments, words):
    status, _, error = invoke(capsys, "bench", *arguments)
    assert status == 2
    assert words in error


def test_a_comparison_is_stored_apart_from_the_table_and_the_history(capsys, tmp_path):
    def race(case):
        ours = samples.result(case.problem, samples.config(case.problem), 10.0, name=case.name)
        return ours.model_copy(update={"against": samples.measurement(ours.winner.config, 12.0)})

    other, results = shutil.copytree(paths.KERNELS, tmp_path / "kernels"), tmp_path / "results"
    with mock.patch.multiple(
        "attntune.cli.bench",
        best_ordinal=lambda archs: 0,
        open_device=lambda ordinal: mock.Mock(kind=samples.H100),
        environment_of=lambda *_: samples.environment(),
        Bench=lambda *_: mock.Mock(run=race),
    ):
        assert invoke(capsys, *ONE, "--against", tmp_path, "--results", results)[0] == 0
    runs, _, winners = load_results(results)
    assert (list(runs.kind), list(runs.against)) == (["against"], [str(other)])
    assert (list(winners.time_us), list(winners.against_time_us)) == ([10.0], [12.0])
    assert not paths.table_in(results).exists()
    assert {head.origin for head in measured_runs(Catalog(results))} == {"shipped"}


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.large
class TestOnGpu:
    def test_the_installed_peers_are_timed_and_the_run_is_stored(self, capsys, tmp_path):
        """Only a missing library may go untimed, and PyTorch brings two."""
        if not pytest.importorskip("torch").cuda.is_available():
            pytest.skip("needs a CUDA build of PyTorch")
        status, output, _ = invoke(capsys, *ONE, "--json", "--results", tmp_path)
        (result,) = json.loads(output)["problems"]
        assert status == 0
        peers = {peer["name"]: peer for peer in result["peers"]}
        installed = [name for name in peers if not LIBRARIES[name].why_missing]
        assert {"cudnn", "fa2"} <= set(installed)
        for name in installed:
            assert peers[name]["timing"], peers[name]["reason"]
            assert 0 < peers[name]["relative_error"] < 0.01
            assert (
                0.2 < peers[name]["timing"]["time_us"] / result["winner"]["timing"]["time_us"] < 10
            )
        stored = load_results(tmp_path).winners
        assert list(stored.time_us) == [result["winner"]["timing"]["time_us"]]

    @pytest.mark.parametrize("study", ["backward", "decode"])
    def test_a_peer_is_timed_on_the_other_passes(self, capsys, tmp_path, study):
        if not pytest.importorskip("torch").cuda.is_available():
            pytest.skip("needs a CUDA build of PyTorch")
        first = load_study(study).cases[0].name
        _, output, _ = invoke(
            capsys, "bench", study, "--only", first, "--json", "--results", tmp_path
        )
        peers = {peer["name"]: peer for peer in json.loads(output)["problems"][0]["peers"]}
        assert peers["fa2"]["timing"], peers["fa2"]["reason"]

    def test_the_sustained_regime(self, capsys, tmp_path):
        assert invoke(capsys, *ONE, "--regime", "sustained", "--results", tmp_path)[0] == 0
        ((_, run),) = read_runs(tmp_path)
        assert (run.regime, len(run.problems[0].winner.timing.samples_us)) == ("sustained", 6)
        assert run.problems[0].clock.sm_mhz > 0

    def test_one_config(self, capsys, tmp_path):
        knobs = "key_tile=96,stages=2"
        _, output, _ = invoke(capsys, *ONE, "--config", knobs, "--json", "--results", tmp_path)
        assert json.loads(output)["problems"][0]["winner"]["config"]["knobs"]["key_tile"] == 96
        assert not list(tmp_path.iterdir())

    def test_a_wrong_tree_is_not_timed(self, capsys, tmp_path):
        mask = shutil.copytree(paths.KERNELS, tmp_path / "kernels") / "attention" / "mask.cuh"
        mask.write_text(mask.read_text().replace("column >= ends[r]", "column > ends[r]"))
        status, output, _ = invoke(capsys, *ONE, "--against", tmp_path, "--results", tmp_path)
        assert status == 1
        assert "kernels: wrong: relative error" in output
