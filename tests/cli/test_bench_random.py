"""`bench --random` on the emulator, with scripted times."""

import gc
from unittest import mock

import pytest

from attntune.analysis.throughput import floor_us
from attntune.gpu import cache
from attntune.gpu.nvml import Clock
from attntune.measure.bench import Bench, BenchPlan
from attntune.measure.fixture import ForwardFixture
from attntune.store.folder import read_runs
from attntune.workloads.study import load_study
from tests.support import samples
from tests.support.backends import PlainLibrary, lab  # noqa: F401
from tests.support.cli import invoke

STUDY = """
name = "tiny"
[[workload]]
op = "decode"
dtype = "bf16"
batch = 3
kv_len = 200
heads = 2
kv_heads = 1
head_dim = 64
page_size = 16
packed_kv = true
"""


class OneSequence(PlainLibrary):
    features = (*PlainLibrary.features, "ragged")

    def why_refused(self, problem, arch):
        return None if problem.batch == 1 and not problem.ragged else "takes one sequence"

    def takes_pages(self, knobs):
        return False


def test_the_worst_are_listed_and_every_step_is_stored(lab, capsys, tmp_path):  # noqa: F811
    lab.installed(OneSequence("plain"))
    times_us = {"ApiCandidate": 10, "LibraryCandidate": 5, "Reader": 2}
    lab.time_of = lambda candidate: times_us[type(candidate).__name__]
    command = ("bench", samples.write_study(tmp_path, STUDY), "--results", lab.results)
    built, ahead, build, run_case = set(), [], cache.build, Bench.run

    def noting_build(tree, spec):
        built.add(spec)
        return build(tree, spec)

    def noting_run(bench, case):
        ahead.append(set(built))
        return run_case(bench, case)

    with (
        mock.patch.multiple(
            "attntune.cli.bench",
            best_ordinal=lambda archs: 0,
            open_device=lambda ordinal: lab.device,
            environment_of=lambda *_: samples.environment(),
        ),
        mock.patch.object(cache, "build", noting_build),
        mock.patch.object(Bench, "run", noting_run),
    ):
        status, output, said = invoke(capsys, *command, "--random", "6", "--seed", "1")
    ((_, run),) = read_runs(lab.results)
    assert (status, run.study, len(run.problems)) == (0, "tiny-seed1", 6)
    assert {spec.file for spec in built - ahead[0]} <= {"check/read_memory.cu"}
    assert all(result.problem.kv_lens and result.name in said for result in run.problems)

    raced = sum(result.peers[0].timing is not None for result in run.problems)
    assert f"Speed-up over the fastest peer: 0.500 (geometric mean of {raced})" in output
    assert f"plain on {6 - raced}: takes one sequence" in output
    assert "Floor over our time: 0.200 (geometric mean of 6)" in output
    assert "The floor is a model" in output


def test_a_steps_memory_is_free_before_the_next_one_begins(lab, tmp_path):  # noqa: F811
    lab.installed(OneSequence("plain"))
    (case,) = load_study(samples.write_study(tmp_path, STUDY.replace("batch = 3", ""))).cases
    bench = Bench(lab.device, BenchPlan(samples.table([], lab.device.kind), survey=True))
    gc.collect()
    gc.disable()
    try:
        assert bench.run(case).peers[0].timing
        assert not [each for each in gc.get_objects() if type(each) is ForwardFixture]
    finally:
        gc.enable()


def test_the_floor_is_the_larger_of_the_memory_time_and_the_compute_time():
    run = mock.Mock(environment=samples.environment(), bandwidth_gbs=3000)

    def floor_of(**sizes):
        problem = samples.problem(batch=1, heads=32, head_dim=128, kv_len=4096, **sizes)
        return floor_us(run, mock.Mock(problem=problem, floor=None, clock=clock))

    clock = mock.Mock(Clock, sm_mhz=1000)
    assert floor_of(seqlen=1) == pytest.approx(2 * 4097 * 32 * 128 * 2 / 3e6)
    assert floor_of(seqlen=4096) == pytest.approx(4 * 4096**2 * 32 * 128 / (4096 * 132 * 1000))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(("--seed", "1"), "--seed is for --random"), (("--random", "0"), "--random")],
)
def test_bad_arguments_are_refused(capsys, arguments, words):
    status, _, error = invoke(capsys, "bench", *arguments)
    assert status == 2 and words in error
