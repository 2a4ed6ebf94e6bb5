"""Unchanged models of diffusers, timm and others after `register_sdpa()`, tiny and random."""

import sys
from importlib.util import find_spec
from unittest import mock

import pytest

from tests.support.pytorch import DEVICE, torch, torch_device

pytest.importorskip("diffusers", reason="needs diffusers")
if not find_spec("timm"):
    pytest.skip("needs timm", allow_module_level=True)

from attntune.integrations.sdpa import routing
from benchmarks import sdpa
from benchmarks.sdpa_models import ALL_CASES

pytestmark = pytest.mark.usefixtures(torch_device.__name__)


@pytest.fixture(scope="module", autouse=True)
def _timm():
    """PyPI's torchvision does not load beside a CPU build of PyTorch, and a ViT uses none of it."""
    parts = ("", ".ops", ".ops.misc", ".datasets", ".transforms", ".transforms.functional")
    stand_ins = {f"torchvision{part}": mock.MagicMock() for part in parts}
    stand_ins = {} if find_spec("torchvision") else stand_ins
    sys.modules.update(stand_ins)
    try:
        import timm  # noqa: F401
    finally:
        for name in stand_ins:
            del sys.modules[name]


AT_OTHER_SIZES = ("vit-b1", "vit-b8-training", "padded-bert-b2")


@pytest.mark.parametrize("name", [name for name in ALL_CASES if name not in AT_OTHER_SIZES])
def test_a_model_agrees_with_pytorchs_own_attention(name, monkeypatch):
    if DEVICE == "cpu":  # only a GPU's fast path calls the function
        monkeypatch.setattr(torch.backends.mha, "_is_fastpath_enabled", False)
    found = sdpa.agreement(sdpa.build(name, DEVICE, tiny=True))
    assert found.holds and not found.left and found.pytorchs < 0.1, found[:3]


@pytest.mark.parametrize("name", ["sd3-transformer", "encoder-training"])
def test_the_comparison_would_find_a_key_that_is_left_out(name, monkeypatch):
    attend = routing.attend
    monkeypatch.setattr(
        routing, "attend", lambda q, k, v, *a, **o: attend(q, k[:, :, 1:], v[:, :, 1:], *a, **o)
    )
    assert not sdpa.agreement(sdpa.build(name, DEVICE, tiny=True)).holds


def test_the_benchmark_runs(monkeypatch, capsys):
    if DEVICE == "cpu":
        monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(sdpa, "SAMPLE_S", 0)
    case = sdpa.build("encoder-training", DEVICE, tiny=True)
    assert sdpa.compare("encoder-training", case, rounds=2, compiling=False)
    assert capsys.readouterr().out.split()[-2:] == ["2", "0"]
    sdpa.small_calls(DEVICE, rounds=2, masked=True)
    assert len(capsys.readouterr().out.strip().splitlines()) == 4
