"""Whole runs on a real GPU: faulty kernels, interruptions, and the table that comes out."""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from attntune import paths
from attntune.gpu.sources import KernelTree
from attntune.measure.live import LiveRunner
from attntune.search.options import Options, Progress
from attntune.search.tuner import run_tune
from attntune.store.folder import read_runs
from attntune.workloads.study import load_study
from tests.support.processes import children_of, is_running, wait_until
from tests.support.samples import write_study

pytestmark = [pytest.mark.gpu, pytest.mark.hopper, pytest.mark.large]

WORKLOAD = """
families = ["prefill_wgmma"]
[[workload]]
dtype = "bf16"
heads = 16
head_dim = 64
seqlen = {seqlen}
batch = 4

[space.prefill_wgmma]
query_tile = 128
stages = 2
query_stages = 1
query_source = "smem"
ping_pong = true
lazy_rescale = true
"""

# Each goes at the top of the epilogue, for one key tile.
PLANTED = {
    64: "if (row_ == 256 && feed_.front().head == 3 && feed_.front().batch == 1) out_.clear();",
    80: "if (params_.lse) params_.lse[-1] = 0.f;",
    96: "if (params_.lse) params_.lse[1ll << 40] = 0.f;",
    112: "no_such_function(kKeyTile);",
    144: "while (*static_cast<volatile u32*>(params_.counter) != 0xdeadbeef) continue;",
}
TRAP = "#if KEY_TILE == 160\nif (params.heads == 16) __trap();\n#endif\n"


def planted_tree(folder):
    root = shutil.copytree(paths.KERNELS, folder / "kernels")
    faults = "".join(f"#if KEY_TILE == {tile}\n{code}\n#endif\n" for tile, code in PLANTED.items())
    for file, anchor, code in (
        ("prefill_wgmma.cu", "DEVICE void store_tile() {\n", faults),
        (
            "prefill/hopper_producers.cuh",
            "load_values(const Params& params, Storage& smem) {\n",
            TRAP,
        ),
    ):
        source = (root / file).read_text()
        assert anchor in source
        (root / file).write_text(source.replace(anchor, anchor + code))
    return KernelTree(root)


def test_faulty_kernels_are_recorded_as_such_and_never_win(device, tmp_path):
    space = 'key_tile = [64, 80, 96, 112, 128, 144, 160]\ntile_order = "static"\nl2_group_mb = 0\n'
    study = load_study(write_study(tmp_path, WORKLOAD.format(seqlen=512) + space))
    with contextlib.closing(LiveRunner(device, planted_tree(tmp_path))) as runner:
        folder = run_tune(study, [runner], Options(tmp_path, exhaustive=True), Progress()).folders[
            0
        ]

    trials = {trial.config.knobs["key_tile"]: trial for trial in folder.trials()}
    assert {tile: trial.outcome for tile, trial in trials.items()} == {
        64: "wrong",
        80: "wrong",
        96: "crashed",
        112: "compile_error",
        128: "ok",
        144: "timed_out",
        160: "crashed",
    }
    assert "batch 1, head 3, from row 256" in trials[64].detail
    assert "out of bounds" in trials[80].detail
    assert "no_such_function" in trials[112].detail
    run = folder.read()
    assert (run.status, run.problems[0].winner.config) == ("complete", trials[128].config)


def test_ctrl_c_then_kill_then_resume(tmp_path):
    study = write_study(tmp_path, WORKLOAD.format(seqlen="[512, 1024]") + "key_tile = [96, 128]\n")
    command = [sys.executable, "-m", "attntune", "tune", study, "--results", tmp_path]
    table = shutil.copy(paths.table_in(paths.REFERENCE), tmp_path)
    old_table = Path(table).read_bytes()

    def trials():
        return [trial for folder, _ in read_runs(tmp_path) for trial in folder.trials()]

    for flag, stop, status in (
        ("--exhaustive", signal.SIGINT, 130),
        ("--resume", signal.SIGKILL, -9),
    ):
        goal = len(trials()) + 3
        process = subprocess.Popen([*command, flag])
        wait_until(lambda goal=goal: len(trials()) >= goal)
        (worker,) = children_of(process.pid)
        process.send_signal(stop)
        assert process.wait() == status
        wait_until(lambda worker=worker: not is_running(worker))
        assert Path(table).read_bytes() == old_table

    finished = trials()
    ((folder, _),) = read_runs(tmp_path)
    with (folder.path / "trials.jsonl").open("a") as file:
        file.write('{"config": {"family": "pre')
    subprocess.run([*command, "--resume"], check=True)

    everything = trials()
    space = json.loads(subprocess.check_output([*command[:3], "check", study, "--json"]))["spaces"]
    assert everything[: len(finished)] == finished
    assert len({(t.problem, t.config) for t in everything}) == len(everything)
    assert len(everything) == sum(item["legal"] for item in space) > len(finished)
    assert folder.read().status == "complete"
    assert folder.read().id in Path(table).read_text()


def test_a_problem_too_big_for_the_gpu_is_skipped_with_the_reason(device, tmp_path):
    text = WORKLOAD.format(seqlen='[512, "16M"]') + 'key_tile = 128\ntile_order = "static"\n'
    command = [sys.executable, "-m", "attntune", "tune", write_study(tmp_path, text)]
    output = subprocess.check_output([*command, "--results", tmp_path], text=True)
    assert "s16777216-h16-d64-full skipped: needs" in output
    assert [result.status for result in read_runs(tmp_path)[0][1].problems] == ["done", "skipped"]
