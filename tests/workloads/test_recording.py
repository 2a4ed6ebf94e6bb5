import os
import subprocess
import sys

import pytest

from attntune.errors import InputError
from attntune.workloads import recording
from attntune.workloads.recording import RECORD_VARIABLE, Recorder, active_recorder
from attntune.workloads.study import load_study
from tests.support.samples import problem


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
    monkeypatch.setattr(recording, "MAX_PROBLEMS", 2)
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
