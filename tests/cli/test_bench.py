import json
import shutil

import pytest

from attntune import load_results, paths
from attntune.store.folder import read_runs
from tests.support.cli import invoke

ONE = ("bench", "models", "--only", "llama8b-b1-s512")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--config", "key_tiles=128"), "Did you mean 'key_tile'?"),
        (("--config", "key_tile=129"), "key_tile cannot be '129'"),
        (("--config", "key_tile"), "has no value"),
        (("--against", "no-such-folder"), "has no decode.cu"),
        (("--only", "lama8b-b1-s512"), "Did you mean 'llama8b-b1-s512'?"),
    ],
)
def test_bad_arguments_are_refused_before_any_gpu_is_needed(capsys, arguments, words):
    status, _, error = invoke(capsys, "bench", *arguments)
    assert status == 2
    assert words in error


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.large
class TestOnGpu:
    def test_every_peer_is_timed_or_has_a_reason_and_the_run_is_stored(self, capsys, tmp_path):
        status, output, _ = invoke(capsys, *ONE, "--json", "--results", tmp_path)
        (result,) = json.loads(output)["problems"]
        assert status == 0
        assert [peer["name"] for peer in result["peers"]] == ["fa3", "cudnn", "fa2"]
        assert all(bool(peer["timing"]) != bool(peer["reason"]) for peer in result["peers"])
        stored = load_results(tmp_path).winners
        assert list(stored.time_us) == [result["winner"]["timing"]["time_us"]]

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
