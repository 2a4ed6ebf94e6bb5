"""The operators: opcheck, torch.compile and torch.export."""

import subprocess
import sys

import numpy as np
import pytest

import attntune
from attntune import paths
from attntune.dispatch.table import DispatchTable
from attntune.errors import StrictError
from tests.support.pytorch import DEVICE, assert_trained_right, ints, randn, torch, torch_device

pytestmark = pytest.mark.usefixtures(torch_device.__name__)


def qkv(q_len=40, kv_len=70, grad=True, **options):
    shapes = ((2, q_len, 4, 64), (2, kv_len, 2, 64), (2, kv_len, 2, 64))
    return [randn(*shape, grad=grad, **options) for shape in shapes]


def whole(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def recorded(call):
    """The operators of ours that it uses, with their arguments."""
    from torch.utils._python_dispatch import TorchDispatchMode

    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            if operator.namespace == "attntune":
                calls.append((operator, arguments))
            return operator(*arguments, **keywords or {})

    with Recorder():
        call()
    return calls


def _trained(out):
    out.float().square().sum().backward()


def _ragged():
    offsets = ints([2, 22, 45])
    return attntune.flash_attn.flash_attn_varlen_qkvpacked_func(
        randn(50, 3, 2, 64, grad=True), offsets, 23, causal=True, deterministic=True
    )


def _featured():
    options = {"window": (20, 5), "softcap": 3.0, "alibi_slopes": torch.rand(4, device=DEVICE)}
    return attntune.attention(*qkv(), sinks=randn(4, grad=True), deterministic=True, **options)


def _appended():
    q, k, v = qkv(3, 3, grad=False)
    caches, angles = qkv(grad=False)[1:], randn(70, 16)
    places = {"cache_seqlens": ints([5, 60]), "cache_batch_idx": ints([1, 0])}
    attntune.flash_attn.flash_attn_with_kvcache(q, *caches, k, v, angles, angles, **places)


def _merged():
    lses = randn(2, 2, 4, 40, dtype=torch.float32, grad=True)
    attntune.merge_states(randn(2, 2, 40, 4, 64, grad=True), lses)


USES = {
    "attention attention_backward": lambda: _trained(_featured()),
    "attention_backward attention": lambda: _trained(_ragged()),
    "attention attention_probs": lambda: attntune.flash_attn.flash_attn_func(
        *qkv(grad=False), 0.3, return_attn_probs=True
    ),
    "attention (8 bits)": lambda: attntune.attention(
        *qkv(grad=False, dtype=torch.float8_e4m3fn),
        q_scale=0.5,
        k_scale=torch.ones(2, 2, device=DEVICE),
        out_dtype="fp16",
    ),
    "attention (paged)": lambda: attntune.paged_attention(*qkv(3, grad=False), None, ints([70, 9])),
    "attention (paged drafts, 8 bits)": lambda: attntune.paged_attention(
        *qkv(3, grad=False, dtype=torch.float8_e4m3fn),
        None,
        ints([70, 9]),
        draft_mask=torch.eye(3, dtype=torch.bool, device=DEVICE)[None],
        q_scale=0.5,
        out_dtype="fp16",
    ),
    "append_to_cache attention_over_parts": _appended,
    "merge_states": _merged,
}


@pytest.mark.parametrize("names", USES)
def test_opcheck(names):
    calls = recorded(USES[names])
    assert {operator.name() for operator, _ in calls} == {
        f"attntune::{n}" for n in names.partition("(")[0].split()
    }
    for operator, arguments in calls:
        learns = operator.name() in ("attntune::attention", "attntune::merge_states")
        leaves = torch.utils._pytree.tree_map_only(
            torch.Tensor,
            lambda x, learns=learns: x.detach().requires_grad_(learns and x.requires_grad),
            arguments,
        )
        checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
        if "8 bits" not in names:  # the check of the schema cannot compare e4m3 tensors
            checks.append("test_schema")
        results = torch.library.opcheck(operator, leaves, test_utils=checks)
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_step_has_the_right_gradients(backend):
    def layer(q, k, v):
        out, lse = attntune.attention(q.transpose(1, 2), 2 * k, v, causal=True, return_lse=True)
        return -out, lse

    q, k, v = qkv()
    heads_first = q.detach().transpose(1, 2).contiguous().requires_grad_()
    out, lse = whole(layer, backend)(heads_first, k, v)
    d_out, d_lse = torch.randn_like(out), torch.randn_like(lse)
    dq, dk, dv = torch.autograd.grad((out, lse), (heads_first, k, v), (d_out, d_lse))
    found = {"out": -out, "dq": dq.transpose(1, 2), "dk": dk / 2, "dv": dv}
    assert_trained_right(found, q, 2 * k, v, -d_out, d_lse, causal=True)


def test_one_graph_serves_all_lengths_bounds_and_seeds():
    def layer(x, offsets, longest, seed):
        bounds = {"max_seqlen_q": longest, "max_seqlen_k": longest, "dropout": 0.25, "seed": seed}
        return attntune.attention(x, x, x, cu_seqlens_q=offsets, cu_seqlens_k=offsets, **bounds)

    compiled = whole(layer, dynamic=True)
    for step, offsets in enumerate(([0, 20, 50], [0, 33, 34, 60, 90])):
        arguments = (randn(offsets[-1], 4, 64), ints(offsets), 30 + 3 * step, 11 + step)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert torch.equal(compiled(*arguments), layer(*arguments))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_dropout_follows_the_seed_and_keeps_its_mask_for_the_backward_pass(backend):
    @torch.compile(fullgraph=True, backend=backend)
    def twice(q, k, v):
        return [attntune.attention(q, k, v, dropout=0.3) for _ in range(2)]

    q, k, _ = qkv(kv_len=64)
    v = torch.eye(64, device=DEVICE, dtype=q.dtype)[None, :, None].repeat(2, 1, 2, 1)
    torch.manual_seed(1)
    weights, others = twice(q, k, v.requires_grad_())  # this v makes the output the weights
    assert not torch.equal(weights, others)
    assert not torch.equal(weights, twice(q, k, v)[0])
    torch.manual_seed(1)
    assert torch.equal(weights, twice(q, k, v)[0])

    weights.sum().backward()
    by_key = weights.float().sum(1).unflatten(1, (2, 2)).sum(2).transpose(1, 2)
    torch.testing.assert_close(v.grad[..., 0].float(), by_key, rtol=0.02, atol=0.01)


@pytest.mark.parametrize(
    ("backend", "budget"), [("inductor", 0.5), ("inductor", 0), ("aot_eager_decomp_partition", 0.1)]
)
def test_a_forward_pass_that_is_run_again_drops_the_same_weights(backend, budget):
    def layer(q, k, v):
        return attntune.attention(q.sin(), k.sin(), v, dropout=0.5).float().cumsum(1)

    inputs = qkv()
    with torch._functorch.config.patch(activation_memory_budget=budget):
        out = whole(layer, backend)(*inputs)
        (dv,) = torch.autograd.grad(out, inputs[2], out.detach())
    # The output is linear in V, so these are equal only if both passes had one mask.
    of_v = (dv.float() * inputs[2].float()).sum()
    torch.testing.assert_close(of_v, out.square().sum(), rtol=0.01, atol=0)


def test_autocast_inside_and_outside_a_compiled_function():
    def inside(*inputs):
        with torch.autocast(DEVICE, torch.bfloat16):
            return attntune.attention(*inputs)

    inputs = qkv(dtype=torch.float32)
    expected = attntune.attention(*(x.bfloat16() for x in inputs))
    assert torch.equal(whole(inside)(*inputs), expected)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert torch.equal(whole(attntune.attention)(*inputs), expected)


def test_paged_attention_merge_states_and_out_compile():
    def serve(q, k, v, lengths, out):
        halves = [(x[:, :35], x[:, 35:]) for x in (k, v)]
        states = [
            attntune.paged_attention(q, *half, None, lengths, return_lse=True)
            for half in zip(*halves, strict=True)
        ]
        attntune.attention(q, k, v, out=out)
        return attntune.merge_states([out for out, _ in states], [lse for _, lse in states])

    inputs = (*qkv(3, grad=False), ints([35, 9]))
    outs = [torch.zeros_like(inputs[0]) for _ in range(2)]
    assert all(map(torch.equal, whole(serve)(*inputs, outs[0]), serve(*inputs, outs[1])))
    assert torch.equal(*outs)


@pytest.mark.parametrize("result_type", [None, "fp16", torch.float8_e4m3fn], ids=str)
def test_eight_bit_calls_compile(result_type):
    inputs = qkv(grad=False, dtype=torch.float8_e4m3fn)
    options = {"q_scale": 0.5, "k_scale": torch.rand(2, 2, device=DEVICE), "out_dtype": result_type}
    expected = attntune.attention(*inputs, **options)
    out = whole(attntune.attention)(*inputs, **options)
    assert out.dtype == expected.dtype and torch.equal(out.float(), expected.float())


def test_a_compiled_ragged_call_leaves_the_other_rows_of_out():
    x, offsets, out = randn(50, 4, 64), ints([2, 22, 45]), randn(50, 4, 64)
    options = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    expected = attntune.attention(x, x, x, out=out.clone(), **options)
    assert whole(attntune.attention)(x, x, x, out=out, **options) is out
    assert torch.equal(out, expected)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_call_without_a_backward_pass_raises_only_in_that_pass(backend):
    q, k, v = qkv(3)
    out = whole(attntune.paged_attention, backend)(q, k, v, None, ints([70, 9]))
    assert torch.equal(out, attntune.paged_attention(q, k, v, None, ints([70, 9])))
    with pytest.raises(ValueError, match="has no backward pass"):
        out.sum().backward()


def test_a_table_reaches_a_compiled_call():
    path = paths.table_in(paths.REFERENCE)
    inputs = qkv(grad=False)
    for table in (path, str(path), DispatchTable.load(path)):
        out = whole(attntune.attention)(*inputs, table=table)
        assert torch.equal(out, attntune.attention(*inputs, table=table))
    with pytest.raises(StrictError):
        whole(attntune.attention)(*inputs, softcap=7.0, table=DispatchTable.load(path, strict=True))


def test_what_a_graph_cannot_hold_still_runs_outside_it():
    inputs = qkv(grad=False)
    expected = attntune.attention(*inputs, scale=0.25)
    for options in ({"scale": 0.25, "stream": 0}, {"scale": 1 / np.sqrt(16)}):
        compiled = torch.compile(attntune.attention, backend="aot_eager")
        assert torch.equal(compiled(*inputs, **options), expected)
    torch.compiler.reset()
    with pytest.raises(Exception, match="attntune was given stream="):
        whole(attntune.attention)(*inputs, stream=0)


@pytest.mark.parametrize("strict", [False, True])
def test_export_records_the_operator(strict):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return attntune.attention(q, k, v, causal=True)

    program = torch.export.export(Layer(), tuple(qkv(grad=False)), strict=strict)
    assert "attntune.attention" in str(program.graph)
    inputs = qkv(grad=False)
    assert torch.equal(program.module()(*inputs), Layer()(*inputs))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore::torch.jit.TracerWarning")
def test_a_jit_trace_records_the_operators():
    def halves(q, k, v):
        parts = zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)
        states = [attntune.attention(q, *part, return_lse=True) for part in parts]
        return attntune.merge_states(*zip(*states, strict=True))[0]

    traced, inputs = torch.jit.trace(halves, qkv(grad=False)), qkv(33, 50, grad=False)
    assert torch.equal(traced(*inputs), halves(*inputs))


@pytest.mark.parametrize("call", ["attention", "flash_attn.flash_attn_func"])
def test_the_first_use_of_all_may_be_inside_torch_compile(call):
    script = f"""
import attntune, sys
assert "torch" not in sys.modules
import torch
def report(graph, inputs):
    print(graph.code)
    return lambda *inputs: inputs[:1]
step = torch.compile(lambda x: attntune.{call}(x, x, x), fullgraph=True, backend=report)
step(x := torch.zeros(1, 8, 2, 64, dtype=torch.bfloat16))
import tabnanny  # no guard may depend on which modules are loaded
with torch.compiler.set_stance("fail_on_recompile"):
    step(x)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "torch.ops.attntune.attention" in done.stdout


@pytest.mark.gpu
@pytest.mark.large
def test_training_under_the_compilers_cuda_graphs():
    def layer(q, k, v):
        return attntune.attention(q, 2 * k, v, causal=True)

    compiled = whole(layer, "inductor", mode="reduce-overhead")
    for _ in range(4):  # the third records, and the fourth replays
        q, k, v = qkv()
        out = compiled(q, k, v)
        dq, dv = torch.autograd.grad(out, (q, v), d_out := torch.randn_like(out))
        assert_trained_right({"out": out, "dq": dq, "dv": dv}, q, 2 * k, v, d_out, causal=True)
