"""The drop-in's `attn_mask`, boolean and additive."""

import pytest

import attntune
from attntune.workloads import recording
from attntune.workloads.study import load_study
from tests.support.pytorch import DEVICE, randn, torch, torch_device
from tests.support.sdpa import F, assert_as_pytorchs, calls, qkv, results_of

pytestmark = pytest.mark.usefixtures(torch_device.__name__, calls.__name__)
Q_LEN, KV_LEN = 70, 85


@pytest.fixture(autouse=True)
def _registered(torch_device):
    with attntune.register_sdpa():
        yield


def booleans(*shape):
    return torch.rand(shape, device=DEVICE) < 0.6


def with_an_empty_row():
    keep = booleans(2, 1, Q_LEN, KV_LEN)
    keep[:, :, 3] = False
    return keep


def additive(keep, hidden):
    return torch.zeros_like(keep, dtype=torch.bfloat16).masked_fill(~keep, hidden)


MASKS = {
    "booleans": with_an_empty_row,
    "padding": lambda: booleans(2, 1, 1, KV_LEN),
    "expanded": lambda: booleans(2, 1, 1, KV_LEN).expand(2, 2, Q_LEN, KV_LEN),
    "transposed": lambda: booleans(KV_LEN, Q_LEN).T,
    "minus infinity": lambda: additive(with_an_empty_row(), -torch.inf),
    "additive padding": lambda: additive(booleans(2, 1, 1, KV_LEN), -1e4).expand(2, 2, Q_LEN, -1),
    "aligned": lambda: randn(2, Q_LEN, 88)[..., :KV_LEN],
    "relative": lambda: randn(Q_LEN, KV_LEN, 2).permute(2, 0, 1)[None],
    "trained": lambda: randn(1, 2, Q_LEN, KV_LEN, grad=True),
}


@pytest.mark.parametrize("name", MASKS)
def test_outputs_and_gradients(name, calls):
    for grad in (False, True, True):
        tensors = [*qkv(Q_LEN, KV_LEN, grad=grad), MASKS[name]()]
        assert_as_pytorchs(F.scaled_dot_product_attention, tensors)
        assert calls.ops() == ["prefill", "backward"][: 1 + (grad or name == "trained")]


@pytest.mark.parametrize("name", ["booleans", "relative", "trained"])
def test_in_a_graph(name, calls):
    def model(*tensors):
        return F.scaled_dot_product_attention(*tensors)

    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_as_pytorchs(compiled, [*qkv(Q_LEN, KV_LEN, grad=True), MASKS[name]()])
    assert calls.ops() == ["prefill", "backward"]


@pytest.mark.parametrize("way", ["eager", "trained", "compiled"])
def test_rows_of_the_lowest_number_weigh_their_keys_evenly(way, calls):
    def model(*tensors):
        return F.scaled_dot_product_attention(*tensors)

    keep = booleans(2, 1, Q_LEN, KV_LEN)
    keep[:, :, :30] = False  # as the queries in left padding are
    mask = additive(keep, torch.finfo(torch.bfloat16).min).requires_grad_(way == "trained")
    q, k, v = qkv(Q_LEN, KV_LEN, grad=True)
    if way == "compiled":
        model = torch.compile(model, fullgraph=True, backend="aot_eager")
    out, dq, *_ = assert_as_pytorchs(model, [q, k, v, mask])
    torch.testing.assert_close(out[:, :, 3], v.mean(2), atol=0.01, rtol=0.01)
    assert dq[:, :, :30].any(-1).all()
    assert calls.ops() == ["prefill", "backward"]


@pytest.mark.parametrize(
    ("outer", "mask"), [((3,), (3, 1, KV_LEN)), ((2, 3, 2), (3, 1, Q_LEN, KV_LEN))], ids=str
)
def test_other_ranks(outer, mask, calls):
    tensors = [randn(*outer, length, 64) for length in (Q_LEN, KV_LEN, KV_LEN)]
    for each in (booleans(*mask), randn(*mask)):
        assert_as_pytorchs(attntune.scaled_dot_product_attention, [*tensors, each])
    assert calls.ops() == 2 * ["prefill"]


def test_a_mask_that_is_changed_in_place_is_read_again():
    tensors = [*qkv(Q_LEN, KV_LEN), booleans(Q_LEN, KV_LEN)]
    for _ in range(2):
        assert_as_pytorchs(F.scaled_dot_product_attention, tensors)
        tensors[3].data.logical_not_()


def test_a_recording_has_the_masks_and_biases(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNTUNE_RECORD", str(tmp_path / "study.toml"))
    for name in ("padding", "trained"):
        results_of(F.scaled_dot_product_attention, [*qkv(Q_LEN, KV_LEN, grad=True), MASKS[name]()])
    recording.active_recorder().save()
    problems = [case.problem for case in load_study(tmp_path / "study.toml").cases]
    assert sorted((p.op, bool(p.mask), bool(p.bias), p.bias_grad) for p in problems) == [
        ("backward", False, True, True),
        ("backward", True, False, False),
        ("prefill", False, True, False),
        ("prefill", True, False, False),
    ]


def test_one_query_goes_to_pytorch(calls):
    F.scaled_dot_product_attention(*qkv(1, KV_LEN), booleans(2, 1, 1, KV_LEN))
    calls.assert_left("few queries and a mask")


@pytest.mark.parametrize(
    "mask",
    [lambda: booleans(Q_LEN, KV_LEN + 1), lambda: booleans(Q_LEN, KV_LEN).int(), lambda: [True]],
)
def test_a_wrong_mask_gets_pytorchs_error(mask):
    with pytest.raises((RuntimeError, TypeError), match=r"attn_mask|size of tensor|expand"):
        attntune.scaled_dot_product_attention(*qkv(Q_LEN, KV_LEN), mask())


def test_what_no_family_takes_goes_to_pytorch(calls, monkeypatch):
    from attntune.backends.registry import FAMILIES

    for family in FAMILIES.values():
        if family.backward:
            monkeypatch.setattr(family, "features", set(family.features) - {"mask"})
    mask = booleans(Q_LEN, KV_LEN)
    F.scaled_dot_product_attention(*qkv(Q_LEN, KV_LEN, grad=True), mask)
    calls.assert_left("a mask")
    F.scaled_dot_product_attention(*qkv(Q_LEN, KV_LEN), mask)
    assert calls.ops() == ["prefill"]
