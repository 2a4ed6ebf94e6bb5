import os
import signal
import subprocess
import sys
import time
import weakref

import numpy as np
import pytest

from attntune.errors import InputError
from attntune.workloads import recorded_study, recording, writing
from attntune.workloads.recording import RECORD_VARIABLE, Recorder, active_recorder
from attntune.workloads.steps import MAX_STEPS, Step
from attntune.workloads.study import load_study
from tests.support.samples import problem

LAYER = problem(seqlen=1, heads=32, kv_heads=8, causal=True, page_size=16)


def record(path, calls):
    recorder = Recorder(path)
    for called, count in calls.items():
        counter = recorder.counter(called)
        for _ in range(count):
            counter()
    recorder.save()


def weights(path):
    return {case.problem.key: case.weight for case in load_study(path).cases}


@pytest.mark.parametrize(
    "called",
    [
        problem(kv_len=77, scale=1e-5, softcap=30.0, window=(5, 7), alibi=True, sinks=True),
        problem(dtype="fp16", accumulate="fp16", head_dim_v=32),
        problem(seqlen=1, kv_len=3000),
        problem(op="decode", seqlen=4, kv_len=3000, page_size=16, kv_dtype="int8"),
        problem(batch=3, cached=True),
        problem(batch=200, seqlen=700, tokens=20_000, causal=True),
        problem(batch=5, seqlen=1000, tokens=1000),
        problem(batch=5, seqlen=1024, tokens=600),
        problem(batch=9, seqlen=4, kv_len=900, tokens=7),
        problem(batch=64, seqlen=1024, kv_len=4096, tokens=1087, page_size=16),
    ],
    ids=lambda called: called.label,
)
def test_a_recorded_call_keeps_its_key(tmp_path, called):
    record(tmp_path / "s.toml", {called: 3, problem(batch=99): 0})
    assert weights(tmp_path / "s.toml") == {called.key: 3}


def test_counts_add_up_over_programs_and_over_calls_that_share_a_key(tmp_path):
    short, long = (problem(op="decode", seqlen=1, kv_len=keys) for keys in (600, 1000))
    record(tmp_path / "s.toml", {short: 1, long: 2, problem(kv_len=0): 1})
    record(tmp_path / "s.toml", {short: 4, problem(): 1})
    assert weights(tmp_path / "s.toml") == {short.key: 7, problem(): 1}


def test_workloads_of_an_earlier_release_that_now_share_a_key_keep_their_calls(tmp_path):
    dense = problem(op="decode", batch=2, seqlen=1, kv_len=600)
    ragged = problem(op="decode", batch=2, seqlen=1, kv_len=600, seqlens=(1, 1))
    workloads = (
        writing.workload({"weight": weight} | writing.workload_keys(called))
        for called, weight in ((dense, 50), (ragged, 7))
    )
    text = recorded_study._with_checksum("\n".join(("schema_version = 1\n", *workloads)))
    (tmp_path / "s.toml").write_text(text)
    record(tmp_path / "s.toml", {problem(): 1})
    assert weights(tmp_path / "s.toml") == {dense.key: 57, problem(): 1}


def test_steps_add_up_over_programs_and_stay_a_few_dozen(tmp_path):
    chance, total = np.random.default_rng(0), 0
    for _ in range(3):
        recorder = Recorder(tmp_path / "s.toml")
        recorder.counter(problem())()
        for _ in range(100):
            q_lens = np.append(np.ones(chance.integers(40), int), chance.choice([1, 90, 2000]))
            step = Step(LAYER, q_lens, q_lens + chance.integers(5000, size=len(q_lens)))
            recorder.count_step(step, 8)
            total += 8 * step.cost
        recorder.save()
    *steps, call = load_study(tmp_path / "s.toml").cases
    assert (call.problem, call.weight, len(steps)) == (problem(), 3, MAX_STEPS)
    assert len({case.problem.key for case in steps}) == MAX_STEPS
    assert sum(c.weight * Step.of(c.problem).cost for c in steps) == pytest.approx(total, 1e-3)


@pytest.mark.parametrize(
    ("q_lens", "kv_lens", "hints"),
    [
        ([1, 1, 1, 1], [700, 90, 3, 0], (1, 32768)),
        ([1, 1], [700, 90], (2, 32768)),
        ([4, 1], [700, 90], (0, 0)),
        ([30, 40], [30, 40], (0, 0)),
        ([30, 40, 0], [30, 40, 0], (72, 72)),
    ],
)
def test_a_recorded_step_keeps_its_lengths_and_hints(tmp_path, q_lens, kv_lens, hints):
    recorder, step = Recorder(tmp_path / "s.toml"), Step(LAYER, *np.array([q_lens, kv_lens]), hints)
    recorder.count_step(step, 5)
    recorder.save()
    (case,) = load_study(tmp_path / "s.toml").cases
    assert (case.problem, case.weight) == (step.problem, 5)
    assert (case.problem.query_lengths, case.problem.key_lengths) == ((*q_lens,), (*kv_lens,))


def test_a_users_file_and_an_edited_recording_stay_as_they_are(tmp_path, caplog):
    own, edited = tmp_path / "s.toml", tmp_path / "s-2.toml"
    own.write_text("mine")
    record(own, {problem(): 1})
    edited.write_text(text := edited.read_text() + "# my remark\n")
    for _ in range(2):
        record(own, {problem(): 2})
    assert (own.read_text(), edited.read_text()) == ("mine", text)
    assert weights(tmp_path / "s-3.toml") == {problem(): 4} and "s-3.toml" in caplog.text


def test_the_rarest_shapes_give_way_to_a_studys_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(recorded_study, "MAX_PROBLEMS", 2)
    record(tmp_path / "s.toml", {problem(batch=n): n for n in (1, 3, 2)})
    assert list(weights(tmp_path / "s.toml").values()) == [3, 2]


def test_a_bad_path_is_refused_at_once_and_a_failed_write_is_logged(tmp_path, monkeypatch, caplog):
    monkeypatch.delenv(RECORD_VARIABLE, raising=False)
    assert active_recorder() is None
    monkeypatch.setenv(RECORD_VARIABLE, str(tmp_path / "missing" / "s.toml"))
    with pytest.raises(InputError, match=RECORD_VARIABLE):
        active_recorder()
    (tmp_path / "file").touch()
    record(tmp_path / "file" / "s.toml", {problem(): 5})
    assert "weight = 5" in caplog.text


PROGRAM = """
import multiprocessing, os
from attntune.problem import Problem
from attntune.workloads.recording import active_recorder

def call(times):
    sizes = dict(batch=1, seqlen=256, kv_len=256, heads=2, kv_heads=2, head_dim=64)
    counter = active_recorder().counter(Problem(dtype="bf16", **sizes))
    for _ in range(times):
        counter()

call(1000)
for _ in range(8):
    multiprocessing.get_context("fork").Process(target=call, args=(10,)).start()
os.chdir("elsewhere")
"""


def test_processes_that_exit_together_each_count_once(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    env = os.environ | {RECORD_VARIABLE: "s.toml"}
    subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, env=env, check=True)
    assert weights(tmp_path / "s.toml") == {problem(): 1080}


SERVER = """
import os, signal, sys
from attntune.problem import Problem
from attntune.workloads import recording

recording.SAVE_INTERVAL_S = 0.02
sizes = dict(batch=1, seqlen=256, kv_len=256, heads=2, kv_heads=2, head_dim=64)
counter = recording.active_recorder().counter(Problem(dtype="bf16", **sizes))
counter()
assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
os.fork()
counter()  # the child's, through a counter that it inherited, counts too
sys.stdin.read()
"""


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_server_that_is_killed_has_written_its_calls(tmp_path, stop):
    path = tmp_path / "s.toml"
    env, deadline = os.environ | {RECORD_VARIABLE: str(path)}, time.monotonic() + 60
    arguments = [sys.executable, "-c", SERVER]
    with subprocess.Popen(arguments, env=env, stdin=subprocess.PIPE, process_group=0) as server:
        while time.monotonic() < deadline and not (path.exists() and "= 3\n" in path.read_text()):
            time.sleep(0.02)
        os.killpg(server.pid, stop)
    assert (server.returncode, weights(path)) == (-stop, {problem(): 3})


def test_counters_can_be_kept_over_saves_or_dropped_and_memory_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "_MAX_UNSAVED_SHAPES", 20)
    monkeypatch.setattr(recording, "SAVE_INTERVAL_S", 3600)
    recorder, alive = Recorder(tmp_path / "s.toml"), weakref.WeakSet()
    kept = recorder.counter(problem())
    for keys in range(1025, 2025):
        alive.add(decode := problem(op="decode", seqlen=1, kv_len=keys))
        recorder.counter(decode)()
        kept()
        if keys == 1100:
            recorder.save()
    assert len(alive) <= 21
    recorder.save()
    assert weights(tmp_path / "s.toml") == {problem(): 1000, decode.key: 1000}


def test_calls_outlast_a_failed_save(tmp_path, caplog):
    recorder = Recorder(tmp_path / "later" / "s.toml")
    (tmp_path / "later").touch()
    for _ in range(2):
        recorder.counter(problem())()
        recorder.save(last=False)
    (tmp_path / "later").unlink()
    (tmp_path / "later").mkdir()
    recorder.save()
    assert weights(recorder.path) == {problem(): 2} and len(caplog.records) == 1


def test_a_recording_stays_within_the_size_that_can_be_read(tmp_path, monkeypatch):
    monkeypatch.setattr(recorded_study, "MAX_STUDY_MIB", 1)
    render = recorded_study._rendered
    monkeypatch.setattr(recorded_study, "_rendered", lambda p: f"{render(p)}#{'x' * 400_000}\n")
    record(tmp_path / "s.toml", {problem(batch=n): n for n in (1, 3, 2)})
    assert list(weights(tmp_path / "s.toml").values()) == [3, 2]
