"""Comparisons with PyTorch's own attention, which also see who computed a call."""

import pytest

from attntune.dispatch.table import shipped_table
from attntune.integrations.sdpa import routing
from attntune.runtime.plans import PreparedCall
from tests.support.pytorch import randn, torch

F = torch.nn.functional
bound_before = F.scaled_dot_product_attention


class Calls:
    """`ours` has the problem of each launch, and `left` the log's lines about the other calls."""

    def __init__(self):
        self.ours, self.left = [], []

    def forget(self):
        """Or the log and a new recorder would miss the calls that earlier tests have made."""
        shipped_table()._plans.clear()
        shipped_table()._calls.clear()
        routing._eager_route.cache_clear()
        routing.logged_types.clear()
        routing.is_left_on_cpu.cache_clear()

    def ops(self):
        found = [problem.op for problem in self.ours]
        self.ours.clear()
        return found

    def assert_left(self, words):
        assert not self.ours and self.left and all(words in line for line in self.left), self.left
        self.left.clear()


@pytest.fixture
def calls(monkeypatch):
    found, run = Calls(), PreparedCall.run

    def counted(prepared, *arguments):
        if prepared.plan.device.is_current():  # or it makes it so, and comes here again
            found.ours.append(prepared.plan.problem)
        return run(prepared, *arguments)

    monkeypatch.setattr(PreparedCall, "run", counted)
    monkeypatch.setattr(routing, "warn_once", found.left.append)
    found.forget()
    yield found
    found.forget()


def qkv(q_len=40, kv_len=40, heads=2, kv_heads=2, grad=False, **options):
    """As most models have them: views of `[batch, tokens, heads, dim]`."""
    shapes = ((2, q_len, heads, 64), *[(2, kv_len, kv_heads, 64)] * 2)
    return [randn(*shape, **options).transpose(1, 2).requires_grad_(grad) for shape in shapes]


def results_of(function, tensors, **options):
    """The output, and the gradient of each tensor that requires one."""
    out = function(*tensors, **options)
    leaves = [x for x in tensors if x.requires_grad]
    if not leaves:
        return [out]
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return [out, *torch.autograd.grad(out, leaves, weights.to(out))]


def plain_attention(q, k, v, mask=None, is_causal=False, scale=None, enable_gqa=False):
    """PyTorch's definition, in the tensors' own precision."""
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
    if mask is not None and mask.dtype == torch.bool:
        scores = scores.masked_fill(~mask, -torch.inf)
    elif mask is not None:
        scores = (scores + mask).to(q.dtype)
    return torch.ops.aten._safe_softmax(scores, -1) @ v


def assert_within_noise(ours, plain, exact):
    assert (ours.shape, ours.dtype) == (plain.shape, plain.dtype)
    error, noise = ((x.double() - exact).norm() for x in (ours, plain))
    assert error <= 2 * noise + 1e-5 and noise <= 0.1 * exact.norm() + 1e-5


def assert_as_pytorchs(function, tensors, **options):
    """The reference is PyTorch's own function, in float64."""
    found = results_of(function, tensors, **options)
    wide = [x.detach().double() if x.is_floating_point() else x for x in tensors]
    wide = [x.requires_grad_(given.requires_grad) for x, given in zip(wide, tensors, strict=True)]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        exact = results_of(
            torch.ops.aten.scaled_dot_product_attention.default.decompose, wide, **options
        )
    for three in zip(found, results_of(plain_attention, tensors, **options), exact, strict=True):
        assert_within_noise(*three)
    return found
