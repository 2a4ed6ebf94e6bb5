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
DENSE = ("--for", "inference")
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
    problems = [case.problem for case in run(LLAMA, "--tp", gpus, *DENSE)[0].cases]
    assert {(p.heads, p.kv_heads) for p in problems} == {heads}
    assert {(p.op, p.page_size) for p in problems} == {("prefill", None), ("decode", 16)}
    assert max(p.kv_len for p in problems) == 4096


def test_weights_follow_the_traffic_and_the_layers(run):
    config = LLAMA | {"sliding_window": 128, "sliding_window_pattern": 4}
    study, _, err = run(config, *DENSE, trace="isl,osl\n" + "300,3\n" * 3 + "9000,19\n,5\n")
    weights = {case.name: case.weight for case in study.cases}
    assert weights["full-prefill-s300"] == pytest.approx(3 * weights["full-prefill-s4096"], 0.01)
    assert weights["sliding-prefill-s300"] == pytest.approx(3 * weights["full-prefill-s300"], 0.01)
    decodes = {name.split("-")[2]: w for name, w in weights.items() if "full-decode" in name}
    assert decodes["kv4086"] == pytest.approx(3 * decodes["kv302"], 0.01)
    assert sum(weights.values()) == pytest.approx(200, 0.01)
    assert {n for case in study.cases for n in case.problem.seqlens or ()} == {300, 4096}
    assert "4,096 tokens: 1." in err and "empty prompt: 1." in err


def test_a_decoder_gets_a_servers_steps(run):
    config = LLAMA | {"sliding_window": 128, "sliding_window_pattern": 4}
    options = ("--page-size", 64, "--kv-dtype", "FP8", "--max-batch", 20, "--chunk", "1k")
    study, _, _ = run(config, *options, trace="isl,osl\n" + "300,40\n1500,9\n9000,70\n" * 3)
    problems = [case.problem for case in study.cases]
    assert 12 < len(problems) <= 32
    assert {(p.page_size, p.kv_dtype, p.window) for p in problems} == {
        (64, "e4m3", None),
        (64, "e4m3", (127, 0)),
    }
    assert max(p.batch for p in problems) == 20
    assert max(sum(p.query_lengths) for p in problems) == 1024
    assert max(max(p.key_lengths) for p in problems) <= 4096
    decodes = [p for p in problems if p.op == "decode"]
    assert {p.kv_len for p in decodes} == {4096} and any(len({*p.kv_lens}) > 2 for p in decodes)
    assert any(p.seqlens and 1 in p.seqlens and p.seqlen > 16 for p in problems)
    # The search goes where the time does: three layers in four have the window.
    assert sum(case.priority for case in study.cases) == pytest.approx(100, 0.01)
    mixed = [case for case in study.cases if case.problem.op == "prefill"]
    assert sum(case.priority for case in mixed) > sum(case.weight for case in mixed)


def test_training_packs_documents_and_has_both_passes(run):
    study, _, _ = run(LLAMA, "--for", "Training", "--chunk", 6000, trace="isl\n700\n9000\n")
    problems = [case.problem for case in study.cases]
    assert [p.op for p in problems] == ["prefill", "backward"] * (len(problems) // 2)
    assert {(p.tokens, p.cached) for p in problems} == {(6000, False)}
    assert max(p.seqlen for p in problems) == 4096 and any(700 in p.seqlens for p in problems)
    images = {(c.problem.op, c.problem.seqlen) for c in run(VIT, "--for", "training")[0].cases}
    assert images == {("prefill", 197), ("backward", 197)}


WHISPER = {"encoder_attention_heads": 8, "decoder_attention_heads": 8, "d_model": 512}
WHISPER |= {"vocab_size": 99, "max_source_positions": 1500, "max_target_positions": 448}


def test_other_models_are_served_only_when_asked(run):
    assert not any(case.problem.kv_lens for case in run(WHISPER)[0].cases)
    study, _, _ = run(WHISPER, "--for", "serving", "--max-batch", 4)
    cross = [case.problem for case in study.cases if case.name.startswith("cross")]
    assert cross and {(p.causal, p.kv_len, p.seqlen) for p in cross} == {(False, 1500, 1)}
    bert = {"model_type": "bert", "num_attention_heads": 12, "hidden_size": 768}
    study, _, _ = run(bert | {"max_position_embeddings": 512}, "--for", "serving")
    assert all(
        case.problem.seqlen == 512 and 7680 < case.problem.tokens <= 8192 for case in study.cases
    )


DENOISER = {"num_attention_heads": 24, "attention_head_dim": 128}
FLUX = DENOISER | {"_class_name": "FluxTransformer2DModel", "patch_size": 1}
WAN = DENOISER | {"_class_name": "WanTransformer3DModel", "patch_size": [1, 2, 2]}
UNET = {"_class_name": "UNet2DConditionModel", "block_out_channels": [320], "sample_size": 64}
UNET |= {"down_block_types": ["CrossAttnDownBlock2D"]}


@pytest.mark.parametrize(
    ("config", "size", "tokens"),
    [
        (VIT, "384x512", 24 * 32 + 1),
        (VIT | {"tubelet_size": 2, "num_frames": 16, "model_type": "videomae"}, "224x224x32", 3136),
        (FLUX, "768 X 1344", 48 * 84 + 512),
        (WAN, "720\u00d71280", 45 * 80 * 21),
        (WAN, "480x832x161", 30 * 52 * 41),
        (WAN | {"out_channels": 48}, "704x1280x121", 22 * 40 * 31),
        (UNET, "768x512", 96 * 64),
    ],
)
def test_a_size_sets_the_tokens(run, config, size, tokens):
    assert {case.problem.seqlen for case in run(config, "--size", size)[0].cases} == {tokens}


@pytest.mark.parametrize(
    ("config", "options", "words"),
    [
        (LLAMA, ("--for", "servng"), "Did you mean 'serving'?"),
        (LLAMA, ("--page-size", 48), "power of two"),
        (LLAMA, ("--kv-dtype", "e5m2"), "--kv-dtype"),
        (LLAMA, ("--kv-dtype", "fp16"), "the model's type, bf16"),
        (LLAMA, ("--max-batch", 0), "--max-batch"),
        (LLAMA, ("--max-batch", "1M"), "the limit is 4,096"),
        (LLAMA, ("--chunk", 512, *DENSE), "--chunk is for serving or training"),
        (LLAMA, ("--size", "64x64"), "takes neither"),
        (VIT, ("--page-size", 16), "no layer here decodes"),
        (VIT, ("--size", "224"), "Write it like"),
        (FLUX, ("--size", "512x512x9"), "it takes images"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(run, config, options, words):
    study, _, err = run(config, *options)
    assert study is None and words in " ".join(err.split())


def test_a_trace_applies_only_where_it_can(run):
    study, _, err = run(VIT, trace="isl\n300\n")
    assert {case.problem.seqlen for case in study.cases} == {197} and "not used" in err
    assert "no column of output lengths" in run(LLAMA, trace="isl\n300\n")[2]
    study, _, _ = run(LLAMA, *DENSE, trace="isl,osl\n300,1\n")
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


MLA = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}


@pytest.mark.parametrize("purpose", ["serving", "inference"])
@pytest.mark.parametrize(("sparse", "pages", "most_keys"), [(0, 64, 4096), (512, 1, 512)])
def test_latent_attention_decodes_in_its_own_shape(run, purpose, sparse, pages, most_keys):
    options = ("--for", purpose, "--tp", 2, "--page-size", 64, "--kv-dtype", "fp8")
    trace = "isl,osl\n" + "300,40\n1500,9\n" * 3
    study, text, _ = run(LLAMA | MLA | {"index_topk": sparse}, *options, trace=trace)
    problems = [case.problem for case in study.cases]
    assert {(p.latent, p.head_dim, p.kv_heads, p.page_size, p.kv_dtype) for p in problems} == {
        (False, 192, 16, None, None),
        (True, 576, 1, pages, "e4m3"),
    }
    assert all((p.seqlen == 1) == p.latent and p.kv_len <= most_keys for p in problems)
    assert all(p.softmax_scale == pytest.approx(192**-0.5) for p in problems)
    assert ("The indexer" in text) == bool(sparse)


def test_requests_that_never_decode_leave_only_latent_attentions_prompts(run):
    study, _, _ = run(LLAMA | MLA, trace="isl,osl\n300,1\n500,1\n")
    assert {case.problem.head_dim for case in study.cases} == {192}


def test_wide_heads_are_left_out_of_training(run):
    mixed = LLAMA | {"sliding_window": 128, "sliding_window_pattern": 4, "global_head_dim": 512}
    study, _, err = run(mixed, "--for", "training")
    assert {case.problem.head_dim for case in study.cases} == {128} and "backward pass" in err
    study, _, err = run(LLAMA | {"head_dim": 512}, "--for", "training")
    assert study is None and "backward pass" in err
