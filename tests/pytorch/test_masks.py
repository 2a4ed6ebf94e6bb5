"""`mask=`, `bias=` and BlockMask with PyTorch's tensors, autograd and torch.compile."""

import pytest

import attntune
from attntune import BlockMask
from tests.support.masked import patchwork
from tests.support.pytorch import DEVICE, assert_trained_right, randn, torch, torch_device

pytestmark = pytest.mark.usefixtures(torch_device.__name__)

Q_LEN, KV_LEN = 100, 150


def qkv(q_len=Q_LEN, kv_len=KV_LEN, grad=False):
    shapes = ((2, q_len, 4, 64), (2, kv_len, 2, 64), (2, kv_len, 2, 64))
    return [randn(*shape, grad=grad) for shape in shapes]


def booleans(*shape):
    return torch.from_numpy(patchwork(shape, seed=3)).to(DEVICE)


def dense(rule, *shape):
    return rule(*torch.meshgrid([torch.arange(n, device=DEVICE) for n in shape], indexing="ij"))


@pytest.mark.parametrize("pairs_at_once", [1, 3 * 64 * KV_LEN, 1 << 24])
def test_a_rule_gives_what_its_booleans_give(monkeypatch, pairs_at_once):
    from attntune.integrations.pytorch import block_masks

    monkeypatch.setattr(block_masks, "PAIRS_AT_ONCE", pairs_at_once)
    documents = torch.arange(KV_LEN, device=DEVICE) // torch.tensor([[70], [23]], device=DEVICE)

    def rule(b, h, i, j):
        return (documents[b, i] == documents[b, j]) & ((i + j) % (h + 1) == 0)

    (q, k, v), keep = qkv(), dense(rule, 2, 4, Q_LEN, KV_LEN)
    out = attntune.attention(q, k, v, mask=BlockMask.from_rule(rule, *keep.shape, device=DEVICE))
    assert torch.equal(out, attntune.attention(q, k, v, mask=keep))
    assert_trained_right({"out": out}, q, k, v, out, mask=keep)


def test_a_rule_never_holds_the_whole_square(monkeypatch):
    from torch.utils._python_dispatch import TorchDispatchMode

    from attntune.integrations.pytorch import block_masks

    tokens, sizes = 1024, []
    monkeypatch.setattr(block_masks, "PAIRS_AT_ONCE", 64 * tokens)

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            result = operator(*arguments, **keywords or {})
            sizes.append(result.numel() if torch.is_tensor(result) else 0)
            return result

    with Sizes():
        mask = BlockMask.from_rule(
            lambda b, h, i, j: (i - j) % 2 == 0, None, None, tokens, tokens, device=DEVICE
        )
    assert max(sizes) == 64 * tokens
    assert len(mask._tensors["mask_bits"]) <= tokens // 64 + 1  # all 256 cells are partial


@pytest.mark.gpu
def test_a_rule_over_128k_tokens_builds_in_under_a_gigabyte():
    tokens = 1 << 17
    documents = torch.arange(tokens, device=DEVICE) // 5000
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    mask = BlockMask.from_rule(
        lambda b, h, i, j: (documents[i] == documents[j]) & (i - j >= 0), 1, 1, tokens, tokens
    )
    assert torch.cuda.max_memory_allocated() - before < 1e9
    q, k, v = (randn(1, tokens, 1, 64) for _ in range(3))
    out, last = attntune.attention(q, k, v, mask=mask), slice(tokens // 5000 * 5000, None)
    own = [x[:, last] for x in (q, k, v, out)]
    assert_trained_right({"out": own[3]}, *own, causal=True)


@pytest.mark.gpu
def test_a_graph_packs_a_boolean_mask_at_each_replay():
    (q, k, v), keep, graph = qkv(), booleans(Q_LEN, KV_LEN), torch.cuda.CUDAGraph()
    attntune.attention(q, k, v, mask=keep)
    with torch.cuda.graph(graph):
        out = attntune.attention(q, k, v, mask=keep)
    keep.logical_not_()
    graph.replay()
    assert_trained_right({"out": out}, q, k, v, out, mask=keep)


@pytest.mark.parametrize(
    ("rule", "sizes", "complaint"),
    [
        (lambda b, h, i, j: i - j, (1, 1, 9, 9), "must return one boolean tensor"),
        (lambda b, h, i, j: True, (1, 1, 9, 9), "must return one boolean tensor"),
        (lambda b, h, i, j: i > j, (1, 1, 0, 9), "whole numbers from 1 up"),
        (lambda b, h, i, j: i > j, (1, 1, 9.5, 9), "whole numbers from 1 up"),
        (lambda b, h, i, j: i > j, (1, 1, 1 << 24, 1 << 24), "too large"),
    ],
)
def test_a_bad_rule_is_refused(rule, sizes, complaint):
    with pytest.raises(ValueError, match=complaint):
        BlockMask.from_rule(rule, *sizes, device=DEVICE)


def test_flex_attentions_mask_is_refused_with_a_way_that_works():
    from torch.nn.attention.flex_attention import create_block_mask

    theirs = create_block_mask(lambda b, h, i, j: i >= j, None, None, Q_LEN, KV_LEN, DEVICE)
    q, k, v = qkv()
    with pytest.raises(ValueError, match=r"from_rule\(mask.mask_mod, \*mask.shape\)"):
        attntune.attention(q, k, v, mask=theirs)
    ours = BlockMask.from_rule(theirs.mask_mod, *theirs.shape, device=DEVICE)
    out = attntune.attention(q, k, v, mask=ours)
    keep = torch.ones(Q_LEN, KV_LEN, dtype=torch.bool, device=DEVICE).tril()
    assert_trained_right({"out": out}, q, k, v, out, mask=keep)


def test_an_expanded_mask_takes_the_room_of_its_source():
    padding = torch.arange(KV_LEN, device=DEVICE) < torch.tensor([[70], [KV_LEN]], device=DEVICE)
    keep = padding[:, None, None].expand(2, 4, Q_LEN, KV_LEN)
    (q, k, v), mask = qkv(), BlockMask.from_dense(keep)
    assert mask.shape == keep.shape
    assert mask._tensors["mask_cells"].shape == (2, 1, 1, 3)
    out = attntune.attention(q, k, v, mask=mask)
    assert_trained_right({"out": out}, q, k, v, out, mask=keep)


def trained(attend, q, k, v, bias, keep):
    out, d_out = attend(q, k, v, bias, keep), randn(*q.shape)
    leaves = {"dq": q, "dk": k, "dv": v} | ({"d_bias": bias} if bias.requires_grad else {})
    found = dict(zip(leaves, torch.autograd.grad(out, list(leaves.values()), d_out), strict=True))
    assert_trained_right(found | {"out": out}, q, k, v, d_out, bias=bias, mask=keep)
    return found


def with_both(q, k, v, bias, keep):
    return attntune.attention(q, k, v, bias=bias, mask=BlockMask.from_dense(keep))


@pytest.mark.parametrize("compiled", [False, True])
def test_the_bias_gets_a_gradient_of_its_own_shape_and_type(compiled):
    attend = (
        torch.compile(with_both, fullgraph=True, backend="aot_eager") if compiled else with_both
    )
    bias = randn(4, Q_LEN, KV_LEN, grad=True)
    found = trained(attend, *qkv(grad=True), bias, booleans(2, 1, Q_LEN, KV_LEN))
    assert (found["d_bias"].shape, found["d_bias"].dtype) == (bias.shape, bias.dtype)


def test_states_whose_bias_is_the_lowest_number_merge_to_the_mean_of_the_values():
    q, k, v = qkv(kv_len=2 * 72, grad=True)
    bias = torch.full((72,), torch.finfo(q.dtype).min, dtype=q.dtype, device=DEVICE)
    halves = zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)
    states = [attntune.attention(q, *half, bias=bias, return_lse=True) for half in halves]
    out, lse = attntune.merge_states(*zip(*states, strict=True))
    assert (lse == bias[0]).all()
    torch.testing.assert_close(out[:, 0, ::2], v.mean(1), atol=0.01, rtol=0.01)
    (dv,) = torch.autograd.grad(out.sum(), v)
    torch.testing.assert_close(dv, torch.full_like(v, 2 * Q_LEN / 144))


def test_a_constant_bias_costs_no_gradient(monkeypatch):
    from attntune.integrations.pytorch import training

    results, backward = [], training.backward
    monkeypatch.setattr(training, "backward", lambda *x: results.append(backward(*x)) or results[0])
    trained(with_both, *qkv(grad=True), randn(KV_LEN), booleans(Q_LEN, KV_LEN))
    assert list(results[0]) == ["dq", "dk", "dv"]


def test_a_deterministic_gradient_of_a_shared_bias_is_summed_in_a_fixed_order(monkeypatch):
    from attntune.integrations.pytorch import training

    def attend(q, k, v, bias, keep):
        return attntune.attention(q, k, v, bias=bias, mask=keep, deterministic=True)

    results, backward = [], training.backward
    monkeypatch.setattr(training, "backward", lambda *x: results.append(backward(*x)) or results[0])
    trained(attend, *qkv(grad=True), randn(1, KV_LEN, grad=True), booleans(Q_LEN, KV_LEN))
    assert results[0]["d_bias"].shape == (2, 4, Q_LEN, KV_LEN)  # so no two adds meet


@pytest.mark.parametrize("form", ["booleans", "packed outside", "packed inside"])
def test_masks_compile_as_one_graph_for_all_lengths(form):
    def attend(q, k, v, mask):
        mask = BlockMask.from_dense(mask) if form == "packed inside" else mask
        return attntune.attention(q, k, v, mask=mask, causal=True)

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager", dynamic=True)
    for q_len, kv_len in ((Q_LEN, KV_LEN), (Q_LEN + 40, KV_LEN + 90)):
        (q, k, v), keep = qkv(q_len, kv_len), booleans(2, 1, q_len, kv_len)
        out = compiled(q, k, v, BlockMask.from_dense(keep) if form == "packed outside" else keep)
        assert torch.equal(out, attntune.attention(q, k, v, mask=keep, causal=True))
