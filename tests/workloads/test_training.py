"""The keys of backward and dropout problems."""

import json

import pytest

from attntune.errors import InputError
from attntune.workloads.recording import Recorder
from attntune.workloads.study import load_study
from tests.support import samples
from tests.support.cli import invoke

STUDY = 'workload = [{name = "w", dtype = "bf16", heads = 2, head_dim = 64, seqlen = 256, %s}]'


def cases_of(folder, keys):
    return load_study(samples.write_study(folder, STUDY % keys)).cases


def test_the_keys_multiply_out_and_name_their_problems(tmp_path):
    keys = 'op = "Backward", dropout = ["none", "10%"], deterministic = [false, "yes"]'
    assert {case.name: case.problem for case in cases_of(tmp_path, keys)} == {
        "w-no-dropout-no-deterministic": samples.problem(op="backward"),
        "w-no-dropout-deterministic": samples.problem(op="backward", deterministic=True),
        "w-drop0.1-no-deterministic": samples.problem(op="backward", dropout=0.1),
        "w-drop0.1-deterministic": samples.problem(op="backward", dropout=0.1, deterministic=True),
    }


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("dropout = 1", "dropout: 1 is not a share"),
        ("dropout = 10", '"10%"'),
        ("dropout = -0.1", "not a share"),
        ("dropout = true", "not a share"),
        ("dropout = nan", "not a share"),
        ('deterministic = "always"', "not true or false"),
        ('op = "backwards"', "Did you mean 'backward'"),
        ('op = "backward", quantize = "int8"', "backward pass is for fp16 and bf16"),
        ('op = "backward", page_size = 16', "takes no KV cache"),
        ("dropout = 0.1, kv_lens = [300]", "takes no KV cache"),
    ],
)
def test_keys_that_make_no_sense(tmp_path, keys, words):
    with pytest.raises(InputError, match=words):
        cases_of(tmp_path, keys)


def test_check_prints_the_keys_back(capsys, tmp_path):
    keys = 'op = ["prefill", "backward"], dropout = 0.25, deterministic = true'
    keys += ', families = ["prefill_mma", "backward_mma"]'
    _, output, _ = invoke(capsys, "check", samples.write_study(tmp_path, STUDY % keys), "--json")
    printed = [
        (keys["op"], keys["dropout"], keys.get("deterministic"))
        for keys in json.loads(output)["problems"]
    ]
    assert printed == [("prefill", 0.25, None), ("backward", 0.25, True)]


def test_the_shipped_study_is_the_long_part_of_the_grid():
    grid = {case.name: case.problem for case in load_study("grid").cases}
    cases = load_study("backward").cases
    assert len(cases) == 8
    for case in cases:
        assert case.problem.label == f"backward-{grid[case.name.removeprefix('bwd-')].label}"


def test_recorded_training_calls_keep_their_keys(tmp_path):
    problems = [
        samples.problem(dropout=0.2),
        samples.problem(dropout=0.2, seqlen=8),
        samples.problem(op="backward"),
        samples.problem(op="backward", seqlen=8, kv_len=99, deterministic=True),
        samples.problem(op="backward", batch=3, tokens=500, dropout=0.2),
        samples.problem(op="backward", batch=3, tokens=500, kv_len=1024),
    ]
    recorder = Recorder(tmp_path / "calls.toml")
    for problem in problems:
        recorder.counter(problem)()
    recorder.save()
    recorded = [case.problem for case in load_study(recorder.path).cases]
    assert {problem.key for problem in recorded} == {problem.key for problem in problems}
    assert {problem.dropout for problem in recorded} == {None, 0.2}
