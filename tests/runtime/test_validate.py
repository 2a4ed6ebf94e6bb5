"""The errors that attention() raises before it needs a GPU."""

import subprocess
import sys

import numpy as np
import pytest

import attntune
from attntune.backends import registry
from attntune.dispatch import table
from attntune.gpu.memory import Array, View, byte_span, dense_strides
from attntune.gpu.tensor_map import is_mappable
from attntune.workloads.recording import active_recorder
from attntune.workloads.study import load_study
from tests.support import gpu, oracle, samples


def tensor(shape=(2, 8, 4, 64), dtype="bf16", device=0, strides=None):
    return Array(None, View(4096, shape, strides or dense_strides(shape), dtype, device))


E4M3 = dict.fromkeys("qkv", tensor(dtype="e4m3"))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"q": tensor((8, 4, 64))}, r"\[batch, q_len, heads, dim\]"),
        ({"k": tensor(dtype="fp16")}, "Here it must be bf16"),
        ({"q": tensor(dtype="fp32")}, "Convert it"),
        ({"v": tensor((2, 9, 4, 64))}, r"v has shape .* needs \(2, 8, 4, 64\)"),
        (dict.fromkeys("kv", tensor((1, 8, 4, 64))), r"k has shape .* needs \(2, 8, 4, 64\)"),
        (dict.fromkeys("kv", tensor((2, 8, 3, 64))), "whole multiple"),
        ({"v": tensor(device=1)}, "GPU 1"),
        ({"out": tensor((2, 4, 8, 64))}, r"needs \(2, 8, 4, 64\)"),
        ({"out": tensor(strides=(0, 256, 64, 1))}, "share memory"),
        ({"out": tensor(strides=(2048, 256, 32, 1))}, "share memory"),
        ({"out": None}, "Pass out="),
        ({"q": np.zeros((2, 8, 4, 64), np.float16)}, "not in the memory of an NVIDIA GPU"),
        ({"k": [1, 2]}, "k is a list"),
        ({"scale": float("inf")}, "finite"),
        ({"accumulate": "fp16"}, "needs fp16 inputs"),
        ({"accumulate": "int8"}, "Pass 'fp32' or 'fp16'"),
        ({"scale": "big"}, "Pass a number"),
        ({"causal": "no"}, "True or False"),
        ({"window": 128}, r"Pass \(left, right\)"),
        ({"window": (-2, 0)}, "-1 for no limit"),
        ({"softcap": -1}, "positive number"),
        ({"sinks": tensor((3,), "fp32")}, r"needs \(4,\)"),
        ({"alibi_slopes": tensor((4,), "bf16")}, "must be fp32"),
        ({"cu_seqlens_q": tensor((3,), "int32")}, "needs both"),
        (dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), tensor((3,), "int32")), r"\[q_len, heads"),
        (dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), tensor((3,), "int64")), "must be int32"),
        ({"max_seqlen_q": 2.5}, "whole number"),
        (dict.fromkeys("kv", tensor(dtype="e4m3")), "must be bf16"),
        ({"q_scale": 0.5}, "q_scale is for 8-bit tensors"),
        ({"v_scale": tensor((2, 4), "fp32"), "quantize": "fp8"}, "v_scale is for 8-bit tensors"),
        ({"quantize": "int4"}, "Pass 'int8', 'fp8' or None"),
        ({"quantize": True}, "Pass 'int8', 'fp8' or None"),
        ({"out_dtype": "fp16", "out": tensor(dtype="fp16")}, "Only e4m3 inputs have a choice"),
        (dict.fromkeys("qkv", tensor(dtype="int8")), "pass quantize='int8'"),
        (E4M3 | {"quantize": "int8"}, "quantize is for 16-bit tensors"),
        (E4M3 | {"v": tensor()}, "must be e4m3"),
        (E4M3 | {"out_dtype": "fp32"}, "Pass 'bf16', 'fp16' or 'e4m3'"),
        (E4M3 | {"out_dtype": np.float16}, "out is bf16. Here it must be fp16"),
        (E4M3 | {"k_scale": float("nan")}, "finite"),
        (E4M3 | {"q_scale": tensor((2, 1), "fp32")}, r"q_scale has shape \(2, 1\)"),
        ({"stream": "main"}, "Pass a CUDA stream"),
        ({"table": "no-such-table.json"}, "no dispatch table"),
        ({"table": {}}, "Pass a DispatchTable"),
    ],
)
def test_what_cannot_be_taken_raises(changes, words):
    arguments = dict.fromkeys(("q", "k", "v", "out"), tensor()) | changes
    with pytest.raises(ValueError, match=words):
        attntune.attention(**arguments)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (dict.fromkeys(("k_cache", "v_cache"), tensor((9, 48, 2, 64))), "power of two"),
        (dict.fromkeys(("k_cache", "v_cache"), tensor((9, 16, 2, 64), "uint8")), "e4m3 or int8"),
        ({"v_cache": tensor((9, 16, 2, 64), "int8")}, "v is int8"),
        ({"kv_layout": "nhd"}, "'NHD' or 'HND'"),
        ({"kv_layout": "HND"}, "whole multiple"),
        ({"kv_lens": None}, "each sequence's length"),
        ({"kv_lens": [5, 6]}, "kv_lens is a list"),
        ({"kv_lens": tensor((3,), "int32")}, r"needs \(2,\)"),
        ({"page_table": tensor((2,), "int32")}, "max_pages"),
        ({"page_table": tensor((2, 3), "int32", device=1)}, "GPU 1"),
        ({"page_table": tensor((2, 1 << 26), "int32")}, "the limit is"),
        ({"page_table": None}, r"needs \(2, 16, 2, 64\)"),
        ({"k_scale": 0.5}, "for 8-bit caches"),
        ({"q": tensor((2, 1, 4, 64), "int8")}, "Convert it"),
        ({"q": tensor((2, 1, 4, 64), "e4m3")}, "k is bf16. Here it must be e4m3"),
        (dict.fromkeys(("q", "out"), tensor((2, 1, 4, 64), "e4m3")), "cannot be e4m3"),
        (
            {
                "q_scale": 0.5,
                **dict.fromkeys(("k_cache", "v_cache"), tensor((9, 16, 2, 64), "e4m3")),
            },
            "q_scale is for 8-bit tensors, and q is bf16",
        ),
        ({"draft_mask": tensor((2, 1, 1), "int8")}, "must be bool"),
        ({"draft_mask": tensor((1, 1), "bool8")}, "batch or 1, new tokens, new tokens"),
        ({"draft_mask": tensor((2, 1, 2), "bool8")}, r"needs \(2, 1, 1\)"),
        ({"draft_mask": tensor((2, 4, 4), "bool8")}, r"needs \(2, 1, 1\)"),
        ({"draft_mask": tensor((3, 1, 1), "bool8")}, "or a batch of 1"),
        ({"q": tensor((2, 4, 64))}, "with cu_seqlens"),
    ],
)
def test_what_paged_attention_cannot_take_raises(changes, words):
    arguments = {
        **dict.fromkeys(("q", "out"), tensor((2, 1, 4, 64))),
        **dict.fromkeys(("k_cache", "v_cache"), tensor((9, 16, 2, 64))),
        "page_table": tensor((2, 3), "int32"),
        "kv_lens": tensor((2,), "int32"),
    }
    with pytest.raises(ValueError, match=words):
        attntune.paged_attention(**arguments | changes)


@pytest.mark.parametrize(
    ("outs", "lses", "words"),
    [
        ([], [], "one LSE for each"),
        (3, 4, "lists of tensors"),
        ([tensor(dtype="fp32")], [tensor((2, 4, 8), "fp32")], "Pass fp16 or bf16"),
        ([tensor()], [tensor((2, 8, 4), "fp32")], r"must be fp32 \(2, 4, 8\)"),
    ],
)
def test_what_merge_states_cannot_take_raises(device, outs, lses, words):
    with pytest.raises(ValueError, match=words):
        attntune.merge_states(outs, lses)


@pytest.mark.parametrize(
    ("arch", "shape", "words"),
    [
        ("sm_80", {"dtype": "e4m3"}, "sm_80 lacks: use fp16 or bf16, with quantize='int8'"),
        ("sm_75", {"dtype": "fp16", "quantize": "fp8"}, "use fp16, with quantize='int8'"),
        ("sm_70", {"dtype": "fp16", "quantize": "int8"}, "use fp16 without quantize"),
        ("sm_75", {"quantize": "int8"}, "only fp16"),
        ("sm_90", {"dtype": "e4m3", "head_dim": 72}, "steps of 16"),
    ],
)
def test_a_type_that_the_gpu_lacks_gets_the_name_of_one_that_it_has(arch, shape, words):
    with pytest.raises(ValueError, match=words):
        registry.preferred_family(samples.problem(**shape), arch)


def test_no_table_lowers_a_calls_precision():
    plain = samples.problem()
    narrow = samples.problem(quantize="int8")
    chosen = samples.config(narrow, "prefill_wgmma8")
    for entry in (samples.entry(narrow, chosen), samples.entry(plain, chosen)):
        choice = table.choose(samples.table([entry]), plain, samples.H100)
        assert choice.config.family == "prefill_wgmma"


def test_calls_are_counted_while_recording(emulator, tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNTUNE_RECORD", str(tmp_path / "calls.toml"))
    problem = samples.problem(seqlen=20, causal=True)
    for _ in range(3):
        gpu.run(*oracle.gaussian_qkv(problem), causal=True)
    active_recorder().save()
    assert [(c.problem, c.weight) for c in load_study(tmp_path / "calls.toml").cases] == [
        (problem, 3)
    ]


@pytest.mark.parametrize(
    ("shape", "strides", "in_place"),
    [
        ((2, 8, 4, 64), (6144, 768, 64, 1), True),
        ((2, 8, 4, 64), (0, 64, 512, 1), True),
        ((1, 8, 1, 64), (3, 64, 5, 1), True),
        ((2, 8, 4, 64), (2144, 268, 67, 1), False),
        ((2, 8, 4, 64), (4096, 512, 128, 2), False),
        ((2, 8, 4, 64), (2048, -256, 64, 1), False),
    ],
)
def test_which_views_need_no_copy(shape, strides, in_place):
    assert is_mappable(tensor(shape, strides=strides).view) == in_place


def test_a_reversed_view_begins_before_its_address():
    assert byte_span(tensor((1, 8, 1, 64), strides=(0, -64, 0, 1)).view) == (-7 * 128, 128)


def test_an_untuned_gpu_gets_one_hint(emulator, caplog):
    table.warn_once.cache_clear()
    for seqlen in (18, 19):
        inputs = oracle.gaussian_qkv(samples.problem(seqlen=seqlen))
        oracle.assert_right(*gpu.run(*inputs), *inputs)
    assert ["Run `attntune tune`" in message for message in caplog.messages] == [True]


def test_the_api_imports_no_heavy_library():
    script = """
import sys, attntune
attntune.attention, attntune.paged_attention, attntune.merge_states, attntune.DispatchTable
print(sorted({"optuna", "pandas", "plotly", "streamlit", "torch"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
