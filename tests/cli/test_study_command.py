import json

import pytest

from attntune.workloads.study import load_study
from tests.support.cli import invoke
from tests.support.samples import write_study

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "num_hidden_layers": 4,
    "max_position_embeddings": 4096,
    "dtype": "bfloat16",
}
VIT = {"num_attention_heads": 12, "hidden_size": 768, "image_size": 224, "patch_size": 16}


@pytest.fixture
def run(tmp_path, capsys):
    def ran(config, *options, trace=None, name="tiny"):
        (tmp_path / f"{name}.json").write_text(json.dumps(config))
        if trace:
            (tmp_path / "trace.csv").write_text(trace)
            options += ("--trace", tmp_path / "trace.csv")
        status, out, err = invoke(capsys, "study", "--model", tmp_path / f"{name}.json", *options)
        assert (status, bool(out)) in ((0, True), (2, False))
        return load_study(write_study(tmp_path, out)) if out else None, out, err

    return ran


@pytest.mark.parametrize(("gpus", "heads"), [(1, (32, 8)), (4, (8, 2)), (16, (2, 1))])
def test_heads_are_split_and_lengths_fit_the_model(run, gpus, heads):
    problems = [case.problem for case in run(LLAMA, "--tp", gpus)[0].cases]
    assert {(p.heads, p.kv_heads) for p in problems} == {heads}
    assert {(p.op, p.page_size) for p in problems} == {("prefill", None), ("decode", 16)}
    assert max(p.kv_len for p in problems) == 4096


def test_weights_follow_the_traffic_and_the_layers(run):
    config = LLAMA | {"sliding_window": 128, "sliding_window_pattern": 4}
    study, _, err = run(config, trace="isl,osl\n" + "300,3\n" * 3 + "9000,19\n,5\n")
    weights = {case.name: case.weight for case in study.cases}
    assert weights["full-prefill-s300"] == pytest.approx(3 * weights["full-prefill-s4096"], 0.01)
    assert weights["sliding-prefill-s300"] == pytest.approx(3 * weights["full-prefill-s300"], 0.01)
    decodes = {name.split("-")[2]: w for name, w in weights.items() if "full-decode" in name}
    assert decodes["kv4086"] == pytest.approx(3 * decodes["kv302"], 0.01)
    assert sum(weights.values()) == pytest.approx(200, 0.01)
    assert {n for case in study.cases for n in case.problem.seqlens or ()} == {300, 4096}
    assert "4,096 tokens: 1." in err and "empty prompt: 1." in err


def test_a_trace_applies_only_where_it_can(run):
    study, _, err = run(VIT, trace="isl\n300\n")
    assert {case.problem.seqlen for case in study.cases} == {197} and "not used" in err
    assert "no column of output lengths" in run(LLAMA, trace="isl\n300\n")[2]
    study, _, _ = run(LLAMA, trace="isl,osl\n300,1\n")
    assert [case.name for case in study.cases] == ["full-prefill-s300"]


def test_a_vision_tower_is_there_to_be_switched_on(run, tmp_path):
    study, out, _ = run(LLAMA | {"vision_config": VIT}, "--tp", 8)
    assert {case.problem.heads for case in study.cases} == {4}
    head, mark, tail = out.partition("# [[workload]]")
    edited = load_study(write_study(tmp_path, head + (mark + tail).replace("# ", "")))
    assert (edited.cases[-1].problem.heads, edited.cases[-1].problem.seqlen) == (12, 197)


def test_users_text_stays_in_its_string_or_comment(run):
    odd = 'é"\\\nbudget = 1\n\x7f\x1b'
    study, out, err = run(LLAMA | {"layer_types": [odd, "attention"]}, name=odd)
    assert (study.name, study.budget_s) == ('é"\\ budget = 1', 600)
    assert "# - 2 é" in out and "Cannot be tuned yet" in err and "\x1b" not in out + err


def test_a_split_that_does_not_fit_lists_those_that_do(run):
    study, _, err = run(LLAMA, "--tp", 3)
    assert study is None and "one of 1, 2, 4, 8, 16, 32" in err


@pytest.mark.parametrize(
    ("name", "heads", "windows", "decodes"),
    [
        ("llama-3.1-8b", (32, 8, 128), {None}, True),
        ("llama-3.1-70b", (8, 1, 128), {None}, True),
        ("qwen3", (64, 8, 128), {None}, True),
        ("gpt-oss", (64, 8, 64), {None, (127, 0)}, True),
        ("gemma-3", (32, 16, 128), {None, (1023, 0)}, True),
        ("bert", (16, 16, 64), {None}, False),
        ("flux", (24, 24, 128), {None}, False),
    ],
)
def test_shipped_model_studies(name, heads, windows, decodes):
    problems = [case.problem for case in load_study(name).cases]
    assert {(p.heads, p.kv_heads, p.head_dim) for p in problems} == {heads}
    assert {p.window for p in problems} == windows
    assert any(p.op == "decode" for p in problems) == decodes
    assert {p.sinks for p in problems} == {name == "gpt-oss"}
