"""The errors that attention() raises before it needs a GPU."""

import subprocess
import sys

import numpy as np
import pytest

import attntune
from attntune.gpu.memory import Array, View, dense_strides
from attntune.gpu.tensor_map import is_mappable
from attntune.runtime.validate import byte_span


def tensor(shape=(2, 8, 4, 64), dtype="bf16", device=0, strides=None):
    return Array(None, View(4096, shape, strides or dense_strides(shape), dtype, device))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"q": tensor((8, 4, 64))}, r"\[batch, tokens, heads, dim\]"),
        ({"k": tensor(dtype="fp16")}, "must be the same"),
        ({"q": tensor(dtype="fp32")}, "Convert it"),
        ({"v": tensor((2, 9, 4, 64))}, "must be alike"),
        (dict.fromkeys("kv", tensor((1, 8, 4, 64))), "match q's batch"),
        (dict.fromkeys("kv", tensor((2, 8, 3, 64))), "whole multiple"),
        ({"v": tensor(device=1)}, "GPU 1"),
        ({"out": tensor((2, 4, 8, 64))}, "needs q's"),
        ({"out": tensor(strides=(0, 256, 64, 1))}, "share memory"),
        ({"out": tensor(strides=(2048, 256, 32, 1))}, "share memory"),
        ({"out": None}, "Pass out="),
        ({"q": np.zeros((2, 8, 4, 64), np.float16)}, "not in the memory of an NVIDIA GPU"),
        ({"k": [1, 2]}, "k is a list"),
        ({"scale": float("inf")}, "finite"),
        ({"scale": "big"}, "Pass a number"),
        ({"causal": "no"}, "True or False"),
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


def test_the_api_imports_no_heavy_library():
    script = """
import sys, attntune
attntune.attention, attntune.DispatchTable
print(sorted({"optuna", "pandas", "plotly", "streamlit", "torch"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
