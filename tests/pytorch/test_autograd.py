"""attention() under autograd and autocast."""

import importlib
import weakref

import pytest

import attntune
from attntune.integrations.pytorch.dropout import SEED_LIMIT
from tests.support.pytorch import DEVICE, assert_trained_right, ints, randn, torch, torch_device

pytestmark = pytest.mark.usefixtures(torch_device.__name__)


def qkv(q_len=40, kv_len=70, grad=True, **options):
    shapes = ((2, q_len, 4, 64), (2, kv_len, 2, 64), (2, kv_len, 2, 64))
    return [randn(*shape, grad=grad, **options) for shape in shapes]


def named(gradients):
    return dict(zip(("dq", "dk", "dv", "d_sinks"), gradients, strict=False))


@pytest.mark.parametrize("q_len", [40, 3])
def test_gradients_of_q_k_and_v(q_len):
    inputs = qkv(q_len)
    out = attntune.attention(*inputs, causal=True, scale=0.2)
    d_out = torch.randn_like(out)
    found = named(torch.autograd.grad(out, inputs, d_out)) | {"out": out}
    assert_trained_right(found, *inputs, d_out, causal=True, scale=0.2)


@pytest.mark.parametrize("sinks_type", [torch.float32, torch.bfloat16])
def test_every_feature_reaches_the_backward_pass_and_the_lse_has_a_gradient(sinks_type):
    inputs, sinks = qkv(), randn(4, dtype=sinks_type, grad=True)
    slopes = torch.rand(4, device=DEVICE) / 8
    options = {"window": (20, 5), "softcap": 3.0, "sinks": sinks, "alibi_slopes": slopes}
    out, lse = attntune.attention(*inputs, return_lse=True, **options)
    d_out, d_lse = torch.randn_like(out), torch.randn_like(lse)
    found = named(torch.autograd.grad((out, lse), (*inputs, sinks), (d_out, d_lse)))
    assert found["d_sinks"].dtype == sinks_type
    assert_trained_right(found | {"lse": lse}, *inputs, d_out, d_lse, **options)

    frozen = (x.detach() for x in inputs)
    out, lse = attntune.attention(*frozen, return_lse=True, **options)
    (d_sinks,) = torch.autograd.grad((out, lse), sinks, (d_out, d_lse))
    torch.testing.assert_close(d_sinks, found["d_sinks"])


def test_a_loss_on_the_lse_alone_or_with_a_broadcast_gradient():
    inputs = qkv()
    out, lse = attntune.attention(*inputs, return_lse=True)
    of_lse = named(torch.autograd.grad(lse.sum(), inputs, retain_graph=True))
    assert_trained_right(of_lse, *inputs, torch.zeros_like(out), torch.ones_like(lse))
    of_out = named(torch.autograd.grad(out.sum(), inputs))
    assert_trained_right(of_out, *inputs, torch.ones_like(out))


@pytest.mark.parametrize("learning", [0, 1, 2])
def test_one_input_alone_requires_a_gradient_after_a_warm_call(learning):
    inputs = qkv(grad=False)
    assert not attntune.attention(*inputs).requires_grad
    out = attntune.attention(*(x.requires_grad_(i == learning) for i, x in enumerate(inputs)))
    out.backward(d_out := torch.randn_like(out))
    assert_trained_right({"d" + "qkv"[learning]: inputs[learning].grad}, *inputs, d_out)


def test_rows_outside_a_ragged_batch_are_zero_and_get_zero():
    q, k, v = randn(50, 4, 64, grad=True), *(randn(80, 2, 64, grad=True) for _ in "kv")
    offsets = {"cu_seqlens_q": ints([2, 22, 22, 45]), "cu_seqlens_k": ints([1, 31, 35, 70])}
    out, lse = attntune.attention(q, k, v, causal=True, return_lse=True, **offsets)
    out.backward(d_out := torch.randn_like(out))
    for rows, keys in ((slice(2, 22), slice(1, 31)), (slice(22, 45), slice(35, 70))):
        found = {"out": out[rows], "dq": q.grad[rows], "dk": k.grad[keys], "dv": v.grad[keys]}
        own = (x[None] for x in (q[rows], k[keys], v[keys], d_out[rows]))
        assert_trained_right({name: x[None] for name, x in found.items()}, *own, causal=True)
    no_queries, no_keys = [0, 1, *range(45, 50)], [0, *range(31, 35), *range(70, 80)]
    for rows in (out[no_queries], q.grad[no_queries], k.grad[no_keys], v.grad[no_keys]):
        assert (rows == 0).all()
    assert lse[:, no_queries].isneginf().all()


@pytest.mark.parametrize(("q_len", "kv_len"), [(0, 70), (40, 0)])
def test_no_queries_or_no_keys_give_gradients_of_zero(q_len, kv_len):
    inputs = qkv(q_len, kv_len)
    attntune.attention(*inputs).sum().backward()
    assert all(x.grad.shape == x.shape and (x.grad == 0).all() for x in inputs)


@pytest.mark.parametrize("given", [None, 2**64 - 5], ids=["drawn", "given"])
def test_dropout_has_one_mask_in_both_passes(given):
    inputs = qkv()
    torch.manual_seed(7)
    seed = given or torch.randint(SEED_LIMIT, (1,), device=DEVICE).item()
    torch.manual_seed(7)
    out = attntune.attention(*inputs, dropout=0.3, seed=given)
    d_out = torch.randn_like(out)
    found = named(torch.autograd.grad(out, inputs, d_out)) | {"out": out}
    assert_trained_right(found, *inputs, d_out, dropout=0.3, seed=seed)


@pytest.mark.parametrize("reentrant", [True, False])
def test_dropout_follows_the_generator_so_checkpoints_recompute_its_mask(reentrant):
    from torch.utils.checkpoint import checkpoint

    def drop(*inputs):
        return attntune.attention(*inputs, dropout=0.3, deterministic=True)

    def trained(call):
        torch.manual_seed(3)
        inputs = qkv()
        out, other = call(*inputs), call(*inputs)
        assert not torch.equal(out, other)
        out.square().sum().backward()
        return out, *(x.grad for x in inputs)

    checkpointed = trained(lambda *inputs: checkpoint(drop, *inputs, use_reentrant=reentrant))
    assert all(map(torch.equal, trained(drop), checkpointed))


@pytest.mark.parametrize("options", [{}, {"dropout": 0.1}], ids=str)
def test_pytorchs_deterministic_mode_reaches_the_kernels(monkeypatch, options):
    module = importlib.import_module("attntune.integrations.pytorch.training")
    asked, backward = [], module.backward

    def spy(library, call):
        asked.append(call.deterministic)
        return backward(library, call)

    monkeypatch.setattr(module, "backward", spy)
    for deterministic in (False, True):
        attntune.attention(*qkv(), deterministic=deterministic, **options).sum().backward()
    torch.use_deterministic_algorithms(True)
    try:
        attntune.attention(*qkv(), **options).sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
    assert asked == [False, True, True]


def test_attention_in_two_halves_trains_through_merge_states():
    q, k, v = inputs = qkv()
    parts = (slice(30), slice(0), slice(30, None))
    states = [attntune.attention(q, k[:, s], v[:, s], return_lse=True) for s in parts]
    out, lse = attntune.merge_states(*zip(*states, strict=True))
    d_out, d_lse = torch.randn_like(out), torch.randn_like(lse)
    found = named(torch.autograd.grad((out, lse), inputs, (d_out, d_lse)))
    assert_trained_right(found, *inputs, d_out, d_lse)


@pytest.mark.parametrize("types", [("float32",) * 3, ("float32", "float32", "bfloat16")], ids=str)
def test_autocast_narrows_the_inputs_and_their_gradients_keep_their_types(types):
    narrow = qkv()
    wide = [
        x.detach().to(getattr(torch, t)).requires_grad_()
        for x, t in zip(narrow, types, strict=True)
    ]
    with torch.autocast(DEVICE, torch.bfloat16):
        out = attntune.attention(*wide)
        with torch.no_grad():
            assert torch.equal(attntune.attention(*wide), out)
    assert out.dtype == torch.bfloat16
    out.backward(d_out := torch.randn_like(out))
    assert [x.grad.dtype for x in wide] == [x.dtype for x in wide]
    assert_trained_right(named(x.grad for x in wide), *narrow, d_out)
    with pytest.raises(ValueError, match="Convert it to fp16 or bf16"):
        attntune.attention(*wide)


def test_autocast_leaves_alone_what_the_kernels_take_and_never_casts_a_cache():
    q, k, v = qkv(q_len=3, grad=False)
    lengths = ints([70, 9])
    expected = attntune.attention(q, k, v), attntune.paged_attention(q, k, v, None, lengths)
    with torch.autocast(DEVICE, torch.float16):
        assert torch.equal(attntune.attention(q, k, v), expected[0])
        assert torch.equal(attntune.paged_attention(q.float(), k, v, None, lengths), expected[1])


WITHOUT_BACKWARD = {
    "paged_attention": lambda q, k, v: attntune.paged_attention(q, k, v, None, ints([70, 9])),
    "8-bit": lambda q, k, v: attntune.attention(q, k, v, quantize="int8"),
    "8-bit attention": lambda *qkv: attntune.attention(*(x.to(torch.float8_e4m3fn) for x in qkv)),
}


@pytest.mark.parametrize("words", WITHOUT_BACKWARD)
def test_a_call_without_a_backward_pass_infers_and_refuses_only_the_gradient(words):
    q, k, v = qkv(grad=False)
    expected = WITHOUT_BACKWARD[words](q, k, v)
    out = WITHOUT_BACKWARD[words](q, k.requires_grad_(), v)
    assert torch.equal(out, expected)
    with pytest.raises(ValueError, match=f"{words}.* has no backward pass"):
        out.sum().backward()


def test_other_gradients_that_do_not_exist_are_errors():
    q, k, v = qkv()
    with pytest.raises(ValueError, match="out= has no backward pass"):
        attntune.attention(q, k, v, out=torch.empty_like(q))
    with torch.no_grad():
        assert not attntune.attention(q, k, v, out=torch.empty_like(q)).requires_grad

    out = attntune.attention(q, k, v, scale=torch.tensor(0.1, requires_grad=True))
    with pytest.raises(ValueError, match="scale and softcap have no gradient"):
        out.sum().backward()
    out = attntune.attention(
        *qkv(grad=False), alibi_slopes=randn(4, dtype=torch.float32, grad=True)
    )
    with pytest.raises(ValueError, match="alibi_slopes, scale and softcap have no gradient"):
        out.sum().backward()

    (dq,) = torch.autograd.grad(attntune.attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(ValueError, match="no second derivative"):
        dq.sum().backward()
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level(), pytest.raises(ValueError, match="no forward-mode derivative"):
        attntune.attention(q.detach(), forward_ad.make_dual(k.detach(), k.detach()), v.detach())


def test_no_tensor_outlives_the_backward_pass():
    leaves = qkv()
    inputs = [2 * x for x in leaves]
    references = [weakref.ref(x) for x in inputs]
    out = attntune.attention(*inputs)
    del inputs
    out.sum().backward()
    assert [reference() for reference in references] == [None] * 3


def test_options_that_are_changed_before_the_backward_pass_count_as_they_were():
    inputs, window, scale = qkv(), [5, 0], torch.tensor(0.25)
    out = attntune.attention(*inputs, window=window, scale=scale)
    window[0] = 30
    scale.fill_(0.1)
    d_out = torch.randn_like(out)
    found = named(torch.autograd.grad(out, inputs, d_out))
    assert_trained_right(found, *inputs, d_out, window=(5, 0), scale=0.25)


def test_an_input_that_is_changed_before_the_backward_pass_is_noticed():
    q, k, v = qkv()
    out = attntune.attention(q, keys := k.clone(), v)
    keys.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("written", ["out", "probs", "k_cache", "v_cache"])
def test_a_write_over_a_tensor_that_another_operation_has_saved_is_noticed(written):
    from attntune.flash_attn import flash_attn_with_kvcache

    q, k, v = qkv(grad=False)
    out, lse = attntune.attention(q, k, v, return_lse=True)
    probs = attntune.attention_probs(q, k, lse)
    saved = {"out": out, "probs": probs, "k_cache": k, "v_cache": v}[written]
    loss = (torch.ones_like(saved, requires_grad=True) * saved).sum()
    attntune.attention(q, k, v, out=out)
    attntune.attention_probs(q, k, lse, out=probs)
    flash_attn_with_kvcache(q[:, :1], k, v, *qkv(kv_len=1, grad=False)[1:], cache_seqlens=3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_negated_view_is_refused_even_after_a_plain_one_of_its_layout():
    q, k, _ = qkv(grad=False, dtype=torch.float16)
    pairs = randn(*k.shape, 2, dtype=torch.float16)
    attntune.attention(q, k, pairs[..., 1])
    with pytest.raises(ValueError, match="v is a negated view"):
        attntune.attention(q, k, torch._neg_view(pairs)[..., 1])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"window": 5}, "window is 5"),
        ({"dropout": 1.5}, "dropout must be"),
        ({"dropout": 0.1, "seed": "one"}, "seed is 'one'"),
        ({"dropout": 0.1, "quantize": "int8"}, "dropout is for fp16 and bf16"),
        ({"quantize": "int4"}, "quantize is 'int4'"),
        ({"k_scale": 0.5}, "k_scale is for 8-bit"),
        ({"out_dtype": "fp16"}, "Only e4m3 inputs have a choice"),
        ({"sinks": [1, 2, 3, 4]}, "sinks is a list"),
        ({"v": None}, "v is a NoneType"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_raise_while_training_too(options, words):
    with pytest.raises(ValueError, match=words):
        attntune.attention(**dict(zip("qkv", qkv(), strict=True)) | options)


@pytest.mark.gpu
@pytest.mark.large
def test_a_named_stream_carries_both_passes():
    inputs, side = qkv(), torch.cuda.Stream()
    late = torch.zeros_like(inputs[0])
    attntune.attention(*inputs).sum().backward()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        late.copy_(inputs[0].detach())
    out = attntune.attention(late.requires_grad_(), *inputs[1:], stream=side)
    (dq,) = torch.autograd.grad(out, late, d_out := randn(*out.shape))
    torch.cuda.synchronize()
    assert_trained_right({"out": out, "dq": dq}, *inputs, d_out)


@pytest.mark.gpu
@pytest.mark.large
def test_each_replay_of_a_training_step_drops_other_weights():
    inputs, d_out = qkv(), randn(2, 40, 4, 64)

    def step():
        out = attntune.attention(*inputs, dropout=0.3, deterministic=True)
        return out.detach(), *torch.autograd.grad(out, inputs, d_out)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step()
    outs = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        graph.replay()
        torch.manual_seed(seed)
        assert all(map(torch.equal, replayed, step()))
        outs.append(replayed[0].clone())
    assert not torch.equal(*outs)
