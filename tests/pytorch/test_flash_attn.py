"""attntune.flash_attn, held to flash-attn 2's signatures and conventions."""

import numpy as np
import pytest

import attntune
from attntune.integrations.pytorch.dropout import SEED_LIMIT
from tests.support import gradients, oracle
from tests.support.pytorch import (
    DEVICE,
    assert_trained_right,
    host,
    ints,
    randn,
    torch,
    torch_device,
)
from tests.support.rotary import rotated
from tests.support.signatures import signatures_of

pytestmark = pytest.mark.usefixtures(torch_device.__name__)
flash = attntune.flash_attn

SHARED = (
    "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 "
    "alibi_slopes=None deterministic=False return_attn_probs=False"
)
RAGGED = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q k v {SHARED}",
    "flash_attn_kvpacked_func": f"q kv {SHARED}",
    "flash_attn_qkvpacked_func": f"qkv {SHARED}",
    "flash_attn_varlen_func": f"q k v {RAGGED} {SHARED} block_table=None",
    "flash_attn_varlen_kvpacked_func": f"q kv {RAGGED} {SHARED}",
    "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {SHARED}",
    "flash_attn_with_kvcache": (
        "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None "
        "cache_batch_idx=None cache_leftpad=None block_table=None softmax_scale=None causal=False "
        "window_size=(-1,-1) softcap=0.0 rotary_interleaved=True alibi_slopes=None num_splits=0 "
        "return_softmax_lse=False"
    ),
}


def test_the_signatures_are_flash_attns():
    assert signatures_of(flash) == SIGNATURES


def packed_as(packing, q, k, v):
    groups = {"": [[q], [k], [v]], "kvpacked_": [[q], [k, v]], "qkvpacked_": [[q, k, v]]}[packing]
    return [(torch.stack(g, -3) if len(g) > 1 else g[0].clone()).requires_grad_() for g in groups]


def unpacked_gradients(inputs, axes):
    parts = [p for x in inputs for p in (x.grad.unbind(-3) if x.dim() > axes else [x.grad])]
    return dict(zip(("dq", "dk", "dv"), parts, strict=True))


@pytest.mark.parametrize("packing", ["", "kvpacked_", "qkvpacked_"])
def test_dense_functions_take_every_argument_by_position(packing):
    qkv = [randn(2, 50, 2, 64) for _ in "qkv"]
    inputs, slopes = packed_as(packing, *qkv), torch.rand(2, 2, device=DEVICE) / 8
    function = getattr(flash, f"flash_attn_{packing}func")
    arguments = (*inputs, 0.0, 0.2, False, (20, 5), 3.0, slopes, True)
    out = function(*arguments)
    assert [type(edge).__name__ for edge, _ in out.grad_fn.next_functions if edge] == [
        "AccumulateGrad"
    ] * len(inputs)
    out.backward(d_out := torch.randn_like(out))
    options = {"scale": 0.2, "window": (20, 5), "softcap": 3.0, "alibi_slopes": slopes}
    assert_trained_right(unpacked_gradients(inputs, 4) | {"out": out}, *qkv, d_out, **options)
    with torch.no_grad():
        assert torch.equal(function(*arguments), out)


@pytest.mark.parametrize("packing", ["", "kvpacked_", "qkvpacked_"])
def test_ragged_functions(packing):
    qkv, offsets = [randn(60, 2, 64) for _ in "qkv"], ints([0, 23, 23, 60])
    inputs = packed_as(packing, *qkv)
    lengths = (offsets, 37) if packing == "qkvpacked_" else (offsets, offsets, 37, 37)
    function = getattr(flash, f"flash_attn_varlen_{packing}func")
    out, lse, _ = function(*inputs, *lengths, causal=True, return_attn_probs=True)
    out.backward(d_out := torch.randn_like(out))
    found = unpacked_gradients(inputs, 3) | {"out": out}
    for rows in (slice(23), slice(23, 60)):
        own = {name: x[None, rows] for name, x in found.items()} | {"lse": lse[None, :, rows]}
        assert_trained_right(own, *(x[None, rows] for x in (*qkv, d_out)), causal=True)


@pytest.mark.parametrize("grad", [True, False])
def test_a_packed_tensor_under_autocast_and_torch_compile(grad):
    qkv = randn(2, 50, 3, 2, 64)
    wide = qkv.float().requires_grad_(grad)
    compiled = torch.compile(flash.flash_attn_qkvpacked_func, fullgraph=True, backend="aot_eager")
    with torch.autocast(DEVICE, torch.bfloat16):
        out = compiled(wide, causal=True)
        assert torch.equal(out, flash.flash_attn_qkvpacked_func(wide, causal=True))
    found, d_out = {"out": out}, torch.randn_like(out)
    if grad:
        out.backward(d_out)
        found |= unpacked_gradients([wide], 4)
    assert_trained_right(found, *qkv.unbind(2), d_out, causal=True)


def test_a_row_without_keys_has_an_lse_of_plus_infinity_and_finite_gradients():
    q, kv = randn(1, 40, 2, 64, grad=True), randn(1, 30, 2, 2, 64, grad=True)
    out, lse, probs = flash.flash_attn_kvpacked_func(q, kv, causal=True, return_attn_probs=True)
    assert (lse.dtype, lse.shape, probs.shape) == (torch.float32, (1, 2, 40), (0,))
    assert lse[..., :10].isposinf().all() and lse[..., 10:].isfinite().all()
    out.backward(d_out := torch.randn_like(out))
    assert_trained_right(unpacked_gradients([q, kv], 4), q, *kv.unbind(2), d_out, causal=True)


def test_negative_windows_and_softcaps_are_off():
    qkv = randn(1, 40, 3, 2, 64)
    off = flash.flash_attn_qkvpacked_func(qkv, window_size=[-5, -2], softcap=-1.0)
    assert torch.equal(off, attntune.attention(*qkv.unbind(2)))


def test_dropped_probabilities_are_negative():
    q, k, v = (randn(2, n, 2, 64) for n in (40, 50, 50))
    torch.manual_seed(4)
    seed = torch.randint(SEED_LIMIT, (1,), device=DEVICE).item()
    torch.manual_seed(4)
    out, _, probs = flash.flash_attn_func(q, k, v, 0.3, causal=True, return_attn_probs=True)
    assert_trained_right({"out": out}, q, k, v, out, causal=True, dropout=0.3, seed=seed)
    weights = gradients.differentiate(*map(host, (q, k, v, out)), causal=True).probs
    signs = np.where(gradients.kept(seed, 0.3, range(2), 2, 40, 50), 1, -1)
    assert probs.dtype == q.dtype
    np.testing.assert_allclose(host(probs.float()), signs * weights, rtol=0.01)


def assert_attends(out, lse, q, keys, values, **options):
    """`keys` and `values` list those of each sequence."""
    for batch, (k, v) in enumerate(zip(keys, values, strict=True)):
        own = None if lse is None else host(lse[batch, None])
        if len(k) == 0:
            assert (out[batch] == 0).all() and np.isposinf(own).all()
            continue
        inputs = (x[None] if isinstance(x, np.ndarray) else host(x[None]) for x in (q[batch], k, v))
        oracle.assert_right(host(out[batch, None]), own, *inputs, **options)


def caches(slots, rows, layout="plain"):
    if layout == "heads first":
        return [randn(slots, 2, rows, 64).transpose(1, 2) for _ in "kv"]
    if layout == "joint":
        return list(randn(slots, 2, rows + 3, 2, 64)[:, :, :rows].unbind(1))
    if layout == "unlike":
        return [caches(slots, rows)[0], caches(slots, rows, "heads first")[1]]
    if layout == "strided":
        return [randn(slots, 2, rows, 128)[..., ::2].transpose(1, 2) for _ in "kv"]
    return [randn(slots, rows, 2, 64) for _ in "kv"]


@pytest.mark.parametrize("place", ["own slots", "leftpad", "a missing block"])
def test_a_token_without_a_place_in_the_cache_makes_its_sequence_nan(place):
    q, k, v = randn(2, 2, 4, 64), randn(2, 2, 2, 64), randn(2, 2, 2, 64)
    k_cache, v_cache = caches(2, 16)
    options = {
        "own slots": {},
        "leftpad": {"cache_leftpad": ints([0, 5])},
        "a missing block": {"block_table": ints([[0, -1], [1, -1]])},
    }[place]
    out = flash.flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, cache_seqlens=ints([14, 15]), **options
    )
    assert out[1].isnan().all()
    assert_attends(out, None, q, k_cache[:1], v_cache[:1])


@pytest.mark.parametrize("function", ["dense", "ragged", "cache"])
@pytest.mark.parametrize("window", [(-1, -1), (5, -1), (30, -1)])
def test_the_lse_under_causal_alibi_is_flash_attns(function, window):
    """Without a window it adds `slope * j` to each score, and else `-slope * (p - j)`."""
    q, (k, v), slopes = randn(2, 3, 2, 64), caches(2, 30), torch.rand(2, 2, device=DEVICE) / 4
    options, lengths = {"causal": True, "window_size": window, "alibi_slopes": slopes}, (30, 30)
    if function == "dense":
        lse = flash.flash_attn_func(q, k, v, return_attn_probs=True, **options)[1]
    elif function == "cache":
        options |= {"cache_seqlens": ints(lengths := (30, 11)), "return_softmax_lse": True}
        lse = flash.flash_attn_with_kvcache(q, k, v, **options)[1]
    else:
        lengths, flat = (30, 11), (x.flatten(0, 1) for x in (q, k, v))
        offsets = (ints([0, 3, 6]), ints([0, 30, 41]), 3, 30)
        lse = flash.flash_attn_varlen_func(*flat, *offsets, return_attn_probs=True, **options)[1]
        lse = lse.unflatten(1, (2, 3)).transpose(0, 1)
    for batch, length in enumerate(lengths):
        j = torch.arange(length, device=DEVICE)
        p, windowed = j[-3:, None], window[0] == 5
        scores = torch.einsum("ihd,jhd->hij", q[batch].float(), k[batch, :length].float()) / 8
        scores += slopes[batch, :, None, None] * (j - p if windowed else j)
        scores.masked_fill_((j > p) | (windowed & (j < p - 5)), -torch.inf)
        torch.testing.assert_close(lse[batch], scores.logsumexp(-1), rtol=0, atol=0.01)


@pytest.mark.parametrize(
    ("interleaved", "masking", "advance"),
    [(True, {"causal": True}, 1), (False, {"window_size": (9, 1)}, 1), (False, {}, 0)],
)
def test_appending_with_rotary(interleaved, masking, advance):
    q, k, v = randn(2, 3, 4, 64), randn(2, 3, 2, 64), randn(2, 3, 2, 64)
    k_cache, v_cache = caches(3, 48)
    expected = [host(x) for x in (k_cache, v_cache)]
    turns = 6.3 * torch.rand(48, 16, device=DEVICE)
    tables = [turns.cos().bfloat16(), turns.sin().bfloat16()]
    lengths = ints([45, 0])
    options = {"rotary_interleaved": interleaved, "return_softmax_lse": True, **masking}
    out, lse = flash.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, *tables, lengths, **options)

    queries, tables = host(q), [host(x) for x in tables]
    for batch, start in enumerate((45, 0)):
        places = start + np.arange(3)
        expected[0][batch, places] = rotated(host(k[batch]), *tables, places, interleaved)
        expected[1][batch, places] = host(v[batch])
        queries[batch] = rotated(
            queries[batch], *tables, start + advance * np.arange(3), interleaved
        )
    assert lengths.tolist() == [45, 0]
    np.testing.assert_array_equal(host(k_cache), expected[0])
    np.testing.assert_array_equal(host(v_cache), expected[1])
    masking = {name.removesuffix("_size"): value for name, value in masking.items()}
    assert_attends(out, lse, queries, *([x[0], x[1, :3]] for x in expected), **masking)


@pytest.mark.parametrize("lengths", [None, 7, [48, 0]], ids=str)
def test_reading_a_cache_leaves_it(lengths):
    q, (k_cache, v_cache) = randn(2, 1, 4, 64), caches(2, 48)
    given = ints(lengths) if isinstance(lengths, list) else lengths
    out, lse = flash.flash_attn_with_kvcache(
        q,
        k_cache,
        v_cache,
        cache_seqlens=given,
        softmax_scale=0.3,
        num_splits=4,
        return_softmax_lse=True,
    )
    ends = lengths if isinstance(lengths, list) else [lengths] * 2
    parts = ([x[i, :end] for i, end in enumerate(ends)] for x in (k_cache, v_cache))
    assert_attends(out, lse, q, *parts, scale=0.3)


@pytest.mark.parametrize(
    ("layout", "rows", "q_len", "leftpad"),
    [
        ("plain", 48, 2, None),
        ("plain", 48, 20, None),
        ("plain", 47, 2, None),
        ("plain", 48, 20, [5, 0]),
        ("heads first", 48, 2, None),
        ("heads first", 48, 20, None),
        ("joint", 48, 2, [0, 11]),
        ("joint", 48, 20, None),
        ("unlike", 48, 2, None),
        ("strided", 48, 2, None),
    ],
    ids=str,
)
def test_chosen_slots_of_caches_in_any_layout(layout, rows, q_len, leftpad):
    q, k, v = (randn(2, q_len, heads, 64) for heads in (4, 2, 2))
    both, slots, ends = caches(4, rows, layout), [3, 1], [rows - q_len, 11]
    starts, expected = leftpad or [0, 0], []
    for cache, new in zip(both, (k, v), strict=True):
        spans = list(zip(slots, starts, ends, strict=True))
        expected.append([torch.cat([cache[s, a:b], new[i]]) for i, (s, a, b) in enumerate(spans)])
        for slot, start, end in spans:
            cache[slot, :start] = cache[slot, end:] = cache[slot - 1] = torch.nan
    places = {"cache_seqlens": ints(ends), "cache_batch_idx": ints(slots)}
    places["cache_leftpad"] = leftpad and ints(leftpad)
    out = flash.flash_attn_with_kvcache(q, *both, k, v, causal=True, **places)
    assert_attends(out, None, q, *expected, causal=True)


def test_chosen_slots_are_read_in_place(monkeypatch):
    from attntune.integrations.pytorch import caches as module

    seen, forward = [], module.forward
    monkeypatch.setattr(module, "forward", lambda *a: seen.append(a[1].tensors) or forward(*a))
    for layout in ("plain", "heads first", "joint"):
        both = caches(4, 48, layout)
        flash.flash_attn_with_kvcache(randn(2, 2, 4, 64), *both, cache_batch_idx=ints([3, 1]))
        assert [seen[-1][name].data_ptr() for name in "kv"] == [x.data_ptr() for x in both]


@pytest.mark.parametrize("size", [16, 48, 512])
def test_block_tables(size):
    q, k, v = (randn(2, 2, heads, 64) for heads in (4, 2, 2))
    both, table = caches(4, size), ints([[2, 0], [3, -1]])
    expected = [
        [torch.cat([x[2, :-1], new[0]]), torch.cat([x[3, :5], new[1]])]
        for x, new in zip(both, (k, v), strict=True)
    ]
    out = flash.flash_attn_with_kvcache(
        q, *both, k, v, cache_seqlens=ints([size - 1, 5]), block_table=table, causal=True
    )
    assert_attends(out, None, q, *expected, causal=True)
    assert torch.equal(both[1][0, 0], v[0, 1])

    offsets = (ints([0, 2, 4]), ints([0, size + 1, size + 8]), 2, size + 1)
    options = {"causal": True, "return_attn_probs": True, "block_table": table}
    out, lse, _ = flash.flash_attn_varlen_func(q.flatten(0, 1), *both, *offsets, **options)
    lse = lse.unflatten(1, (2, 2)).transpose(0, 1)
    assert_attends(out.unflatten(0, (2, 2)), lse, q, *expected, causal=True)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_step_appends_to_the_callers_cache(backend):
    def step(q, k, v, tables, lengths, slots, *both):
        return flash.flash_attn_with_kvcache(q, *both, k, v, tables, tables, lengths, slots)

    compiled = torch.compile(step, fullgraph=True, backend=backend)
    ours = caches(4, 48)
    eager = [x.clone() for x in ours]
    for length in (5, 7):
        new = [randn(2, 2, heads, 64) for heads in (4, 2, 2)]
        arguments = (*new, randn(48, 8), ints([length, 20]), ints([3, 1]))
        assert torch.equal(compiled(*arguments, *ours), step(*arguments, *eager))
    assert all(map(torch.equal, ours, eager))


def test_a_cache_serves_inference_with_autograd_on_and_refuses_the_gradient():
    q, k, v = randn(2, 2, 4, 64), randn(2, 2, 2, 64, grad=True), randn(2, 2, 2, 64)
    both = caches(2, 48)
    out = flash.flash_attn_with_kvcache(q, *both, k, v, cache_seqlens=4)
    assert torch.equal(both[0][:, 4:6], k)
    assert_attends(out, None, q, *(x[:, :6] for x in both))
    with pytest.raises(ValueError, match="flash_attn_with_kvcache has no backward pass"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (lambda: {"k": randn(2, 1, 2, 64)}, "k goes with v"),
        (lambda: dict.fromkeys("kv", randn(2, 1, 2, 64)), "Pass cache_seqlens"),
        (lambda: dict.fromkeys(("rotary_cos", "rotary_sin"), randn(48, 8)), "Pass k and v too"),
        (lambda: {"cache_seqlens": ints([1, 2]).long()}, "cache_seqlens is torch.int64"),
        (lambda: {"cache_seqlens": [1, 2]}, "cache_seqlens is a list"),
        (lambda: {"cache_seqlens": -1}, "cache_seqlens is -1"),
        (lambda: {"cache_seqlens": 49}, "room for 48"),
        (lambda: {"cache_batch_idx": ints([1])}, r"cache_batch_idx is torch.int32 \(1,\)"),
        (lambda: {"cache_leftpad": ints([0, 0]), "block_table": ints([[0], [1]])}, "does not go"),
        (lambda: {"q": randn(3, 1, 4, 64)}, "q has 3 sequences"),
        (lambda: {"v_cache": randn(2, 47, 2, 64)}, "must be alike"),
        (lambda: {"window_size": 4}, "window_size is 4"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_cache_call_cannot_take_raises(options, words):
    given = dict(zip(("k_cache", "v_cache"), caches(2, 48), strict=True), q=randn(2, 1, 4, 64))
    with pytest.raises(ValueError, match=words):
        flash.flash_attn_with_kvcache(**given | options())


def test_what_the_other_functions_cannot_take_raises():
    x, offsets = randn(1, 8, 2, 64), ints([0, 8])
    ragged = (offsets, offsets, 8, 8)
    for call, words in (
        (lambda: flash.flash_attn_func(x, None, None), "k is a NoneType"),
        (lambda: flash.flash_attn_qkvpacked_func(randn(1, 8, 2, 2, 64)), "3, heads, dim"),
        (lambda: flash.flash_attn_kvpacked_func(x, x), "2, kv_heads, dim"),
        (lambda: flash.flash_attn_varlen_func(x, x, x, *ragged), "total, heads, dim"),
        (lambda: flash.flash_attn_varlen_qkvpacked_func(randn(8, 3, 2, 64), None, 8), "NoneType"),
        (
            lambda: flash.flash_attn_varlen_func(x[0], x, x, *ragged, 0.1, block_table=ints([[0]])),
            "dropout_p does not go with block_table",
        ),
    ):
        with pytest.raises(ValueError, match=words):
            call()


@pytest.mark.gpu
@pytest.mark.large
def test_a_captured_step_follows_new_lengths_and_slots():
    new, tables = [randn(2, 1, heads, 64) for heads in (4, 2, 2)], [randn(48, 8)] * 2
    ours, lengths, slots = caches(4, 48), ints([0, 0]), ints([0, 1])
    eager = [x.clone() for x in ours]

    def step(both):
        return flash.flash_attn_with_kvcache(new[0], *both, *new[1:], *tables, lengths, slots)

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step(ours)
    for length in (5, 40):
        lengths.fill_(length)
        slots.add_(1)
        graph.replay()
        assert torch.equal(out, step(eager))
    assert all(map(torch.equal, ours, eager))
