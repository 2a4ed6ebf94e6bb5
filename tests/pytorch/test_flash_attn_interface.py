"""attntune.flash_attn_interface, held to FlashAttention-3's signatures and conventions."""

import itertools
import random

import pytest

import attntune
from tests.support.pytorch import DEVICE, host, ints, randn, torch, torch_device
from tests.support.rotary import rotated
from tests.support.sdpa import assert_within_noise, plain_attention
from tests.support.signatures import signatures_of

pytestmark = pytest.mark.usefixtures(torch_device.__name__)
flash = attntune.flash_attn_interface
E4M3 = torch.float8_e4m3fn

DESCALES = "q_descale=None k_descale=None v_descale=None"
SHARED = (
    f"softmax_scale=None causal=False qv=None {DESCALES} window_size=(-1,-1) attention_chunk=0 "
    "softcap=0.0 num_splits=1 pack_gqa=None deterministic=False sm_margin=0 return_attn_probs=False"
)
SIGNATURES = {
    "flash_attn_func": f"q k v {SHARED}",
    "flash_attn_varlen_func": (
        "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q=None seqused_k=None "
        f"{SHARED}"
    ),
    "flash_attn_with_kvcache": (
        "q k_cache v_cache k=None v=None qv=None rotary_cos=None rotary_sin=None "
        "cache_seqlens=None cache_batch_idx=None cache_leftpad=None page_table=None "
        "cu_seqlens_q=None cu_seqlens_k_new=None max_seqlen_q=None rotary_seqlens=None "
        f"{DESCALES} softmax_scale=None causal=False window_size=(-1,-1) attention_chunk=0 "
        "softcap=0.0 rotary_interleaved=True scheduler_metadata=None num_splits=0 pack_gqa=None "
        "sm_margin=0 return_softmax_lse=False"
    ),
}


def test_the_signatures_are_flashattention_3s():
    assert signatures_of(flash) == SIGNATURES


def seen(q_len, kv_len, causal=False, window_size=(-1, -1), attention_chunk=0):
    j = torch.arange(kv_len, device=DEVICE)
    p = torch.arange(kv_len - q_len, kv_len, device=DEVICE)[:, None]
    left, right = (torch.inf if side < 0 else side for side in window_size)
    keep = (j >= p - left) & (j <= p + (0 if causal else right))
    return keep & (j // attention_chunk == p // attention_chunk) if attention_chunk else keep


def reference(q, k, v, dtype, **masking):
    """The output and the LSE of one sequence."""
    q, k, v = (x.to(dtype).transpose(0, 1) for x in (q, k, v))
    keep = seen(q.shape[1], k.shape[1], **masking)
    scores = q.double() @ k.double().repeat_interleave(len(q) // len(k), 0).mT / 8
    out = plain_attention(q, k, v, keep, enable_gqa=True).transpose(0, 1)
    return out, scores.masked_fill(~keep, -torch.inf).logsumexp(-1)


def assert_attends(out, lse, sequences, leaves=(), **masking):
    """`out` and `lse` are those of the sequences' queries, end to end."""
    found, weights = [[out]], torch.randn_like(out)
    for dtype in (torch.bfloat16, torch.float64):
        outs, lses = zip(*(reference(*each, dtype, **masking) for each in sequences), strict=True)
        found.append([torch.cat(outs)])
    for results in found if leaves else ():
        results += torch.autograd.grad(
            results[0], leaves, weights.to(results[0]), retain_graph=True
        )
    for three in zip(*found, strict=True):
        assert_within_noise(*three)
    torch.testing.assert_close(lse.double(), torch.cat(lses, 1), rtol=0, atol=0.02)


def end_to_end(out, lse):
    assert lse.shape == (out.shape[0], out.shape[2], out.shape[1]) and lse.is_contiguous()
    return out.flatten(0, 1), lse.transpose(0, 1).flatten(1)


def offsets_of(lengths):
    return ints([0, *itertools.accumulate(lengths)])


def test_every_argument_by_position_and_hints_change_nothing():
    q, k, v = (randn(2, 50, 2, 64, grad=True) for _ in "qkv")
    unread = [torch.full((2, 2), 3.0, device=DEVICE)] * 3
    found = flash.flash_attn_func(
        q, k, v, 0.2, False, None, *unread, (20, 5), 0, 3.0, 4, True, True, 8, True
    )
    wanted = attntune.attention(q, k, v, scale=0.2, window=(20, 5), softcap=3.0, return_lse=True)
    assert len(found) == 2 and all(map(torch.equal, found, wanted))


@pytest.mark.parametrize(
    ("lengths", "masking"),
    [
        ((50, 50), {"causal": True, "attention_chunk": 20}),
        ((30, 75), {"attention_chunk": 20}),
        ((45, 20), {"attention_chunk": 20}),
        ((50, 60), {"attention_chunk": 25, "window_size": (9, 3)}),
        ((45, 20), {"causal": True}),
    ],
    ids=str,
)
def test_chunks_with_gradients(lengths, masking):
    q, k, v = (randn(2, n, 2, 64, grad=True) for n in (*lengths, lengths[1]))
    results = flash.flash_attn_func(q, k, v, return_attn_probs=True, **masking)
    assert_attends(*end_to_end(*results), list(zip(q, k, v, strict=True)), (q, k, v), **masking)


@pytest.mark.parametrize("chunk", [0, 20])
@pytest.mark.parametrize("compiled", [False, True])
def test_unused_tokens_are_never_read(chunk, compiled):
    rooms_q, rooms_k, used_q, used_k = (
        (30, 9, 0, 25),
        (70, 20, 5, 40),
        (21, 0, 0, 25),
        (55, 7, 5, 0),
    )
    q, k, v = (randn(sum(rooms), 2, 64) for rooms in (rooms_q, rooms_k, rooms_k))
    sides = ((q, rooms_q, used_q), (k, rooms_k, used_k), (v, rooms_k, used_k))
    for x, rooms, used in sides:
        for rows, count in zip(x.split(rooms), used, strict=True):
            rows[count:] = torch.nan
        x.requires_grad_()
    parts = ([rows[:n] for rows, n in zip(x.split(r), u, strict=True)] for x, r, u in sides)
    function, masking = flash.flash_attn_varlen_func, {"causal": True, "attention_chunk": chunk}
    function = (
        torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
    )
    lengths = (offsets_of(rooms_q), offsets_of(rooms_k), 30, 70, ints(used_q), ints(used_k))
    out, lse = function(q, k, v, *lengths, return_attn_probs=True, **masking)
    counts = ~q[:, 0, 0].isnan()
    assert (out[~counts] == 0).all()
    sequences = list(zip(*parts, strict=True))
    assert_attends(out[counts], lse[:, counts], sequences, (q, k, v), **masking)


def test_used_lengths_of_tensors_with_a_batch_axis():
    q, k, v = (randn(2, n, 2, 64) for n in (20, 50, 50))
    results = flash.flash_attn_varlen_func(
        q, k, v, None, None, None, None, seqused_k=ints([31, 99]), return_attn_probs=True
    )
    assert_attends(*end_to_end(*results), [(q[0], k[0, :31], v[0, :31]), (q[1], k[1], v[1])])


def test_the_pieces_of_any_batch_cover_just_what_its_chunks_see():
    from attntune.integrations.flash_attn import pieces

    rng = random.Random(0)
    for _ in range(200):
        chunk, batch = rng.randint(1, 7), rng.randint(1, 4)
        rooms = [[rng.choice([0, 1, rng.randint(0, 15)]) for _ in range(batch)] for _ in "qk"]
        used = [[rng.choice([n, rng.randint(0, n)]) for n in side] for side in rooms]
        cut = pieces.in_chunks(*map(ints, used), sum(rooms[0]), chunk)
        offsets = [x.tolist() for x in pieces.ragged_offsets(cut, *map(offsets_of, rooms))]
        assert all(side == sorted(side) for side in offsets)
        found, wanted = torch.zeros((2, *map(sum, rooms)), dtype=torch.bool, device=DEVICE)
        for (a, b), (c, d) in zip(*map(itertools.pairwise, offsets), strict=True):
            found[a:b, c:d] = seen(b - a, d - c, True)
        for a, c, rows, keys in zip(*(offsets_of(x)[:-1] for x in rooms), *used, strict=True):
            wanted[a : a + rows, c : c + keys] = seen(rows, keys, True, attention_chunk=chunk)
        assert torch.equal(found, wanted), (chunk, rooms, used)


def descales():
    return torch.tensor([[0.5, 1.0], [1.5, 0.25]], device=DEVICE)


@pytest.mark.parametrize("chunk", [0, 20])
def test_descales_follow_their_sequences(chunk):
    q, k, v = (randn(2, 50, 2, 64, dtype=E4M3) for _ in "qkv")
    scales = (descales()[:1].expand(2, 2), descales(), descales().flip(0))
    out = flash.flash_attn_func(q, k, v, None, True, None, *scales, attention_chunk=chunk)
    real = [
        x.double() * scale[:, None, :, None] for x, scale in zip((q, k, v), scales, strict=True)
    ]
    for found, *sequence in zip(out, *real, strict=True):
        exact, _ = reference(*sequence, torch.float64, causal=True, attention_chunk=chunk)
        assert found.dtype == torch.bfloat16 and (found - exact).norm() < 0.04 * exact.norm()


class Cache:
    """Two sequences' places in a cache, each with room for 48 tokens."""

    def __init__(self, kind, dtype=torch.bfloat16):
        paged, self.starts = "pages" in kind, [5, 0] if kind == "leftpad" else [0, 0]
        shape = (9, 16) if paged else (3, 48)
        self.both = [randn(*shape, 2, 64, dtype=dtype) for _ in "kv"]
        table = ints([[7, 2, 4], [1, 1, 1], [0, 8, 3]])
        self.slices = table[::2] if paged else ints([[0], [1]] if kind == "plain" else [[2], [0]])
        self.options = {
            "plain": {},
            "slots": {"cache_batch_idx": ints([2, 0])},
            "leftpad": {"cache_batch_idx": ints([2, 0]), "cache_leftpad": ints(self.starts)},
            "pages": {"page_table": table[::2]},
            "chosen pages": {"page_table": table, "cache_batch_idx": ints([0, 2])},
        }[kind]

    def of(self, number, end):
        rows = slice(self.starts[number], end)
        return [x.float()[self.slices[number]].flatten(0, 1)[rows].bfloat16() for x in self.both]


@pytest.mark.parametrize(
    ("kind", "chunk"),
    [
        ("pages", 0),
        ("chosen pages", 16),
        ("pages", 24),
        ("plain", 20),
        ("leftpad", 7),
        ("slots", 64),
    ],
)
@pytest.mark.parametrize("counts", [(2, 2), (21, 1)])
def test_reading_a_cache(kind, chunk, counts):
    cache, ends, queries = Cache(kind), (48, 33), [randn(n, 4, 64) for n in counts]
    masking = {"causal": True, "attention_chunk": chunk}
    options = {"cache_seqlens": ints(ends), "return_softmax_lse": True, **cache.options, **masking}
    if counts[0] == counts[1]:
        *results, _, _ = flash.flash_attn_with_kvcache(torch.stack(queries), *cache.both, **options)
        results = end_to_end(*results)
    else:  # SGLang passes the second offsets without any new keys
        options |= {"cu_seqlens_q": offsets_of(counts), "cu_seqlens_k_new": offsets_of(ends)}
        results = flash.flash_attn_with_kvcache(torch.cat(queries), *cache.both, **options)[:2]
    sequences = [(q, *cache.of(i, ends[i])) for i, q in enumerate(queries)]
    assert_attends(*results, sequences, **masking)


@pytest.mark.parametrize("chunk", [0, 16, 64])
def test_a_sequence_that_outgrows_its_cache_is_nan(chunk):
    cache, new = Cache("pages"), [randn(5, 2, 64) for _ in "kv"]
    offsets = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k_new"), ints([0, 2, 5]))
    options = {
        "cache_seqlens": ints([46, 46]),
        "attention_chunk": chunk,
        **offsets,
        **cache.options,
    }
    out = flash.flash_attn_with_kvcache(randn(5, 4, 64), *cache.both, *new, **options)
    assert out[:2].isfinite().all() and out[2:].isnan().all()


@pytest.mark.parametrize(
    ("kind", "interleaved", "causal", "compiled"),
    [("pages", True, True, True), ("slots", False, True, False), ("plain", False, False, False)],
)
def test_appending_ragged_tokens_at_rotary_positions_of_their_own(
    kind, interleaved, causal, compiled
):
    cache, counts, starts, positions = Cache(kind), (3, 1), (14, 0), (20, 7)
    q, k, v = (randn(5, heads, 64) for heads in (4, 2, 2))  # the last row is in no sequence
    turns = 6.3 * torch.rand(48, 16, device=DEVICE)
    tables = [turns.cos().bfloat16(), turns.sin().bfloat16()]
    before, function = [x.clone() for x in cache.both], flash.flash_attn_with_kvcache
    function = (
        torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
    )
    options = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k_new"), offsets_of(counts))
    options |= {"rotary_seqlens": ints(positions), "rotary_interleaved": interleaved}
    options |= {"causal": causal, "return_softmax_lse": True, **cache.options}
    out, lse, *_ = function(q, *cache.both, k, v, None, *tables, ints(starts), **options)

    def turned(x, first, step):
        places = (first + step * torch.arange(len(x))).numpy()
        values = rotated(host(x), *map(host, tables), places, interleaved)
        return torch.from_numpy(values.astype("float32")).to(x)

    sequences = []
    for i, rows in enumerate((slice(3), slice(3, 4))):
        keys, values = cache.of(i, starts[i] + counts[i])
        assert torch.equal(keys[starts[i] :], turned(k[rows], positions[i], 1))
        assert torch.equal(values[starts[i] :], v[rows])
        sequences.append((turned(q[rows], positions[i], causal), keys, values))
    assert_attends(out[:4], lse[:, :4], sequences, causal=causal)
    assert [(x != y).any(3).any(2).sum() for x, y in zip(before, cache.both, strict=True)] == [4, 4]


def test_appending_to_an_8_bit_cache():
    cache, q, scale = Cache("pages", E4M3), randn(2, 2, 4, 64), descales()
    k, v = (randn(2, 2, 2, 64, dtype=E4M3) for _ in "kv")
    options = {"k_descale": scale, "v_descale": scale, "return_softmax_lse": True, **cache.options}
    results = flash.flash_attn_with_kvcache(q, *cache.both, k, v, cache_seqlens=15, **options)
    assert all(torch.equal(cache.of(i, 17)[0][15:], k[i].bfloat16()) for i in range(2))
    sequences = [(q[i], *(x * scale[i, :, None] for x in cache.of(i, 17))) for i in range(2)]
    assert_attends(*end_to_end(*results[:2]), sequences)


def test_what_the_functions_cannot_take_raises():
    x, offsets, cache = randn(2, 8, 2, 64), ints([0, 8, 16]), Cache("pages", E4M3)
    ragged, eight = (*[x.flatten(0, 1)] * 3, offsets), x.to(E4M3)

    def cached(*new, **options):
        return flash.flash_attn_with_kvcache(x, *cache.both, *new, **cache.options, **options)

    for call, words in (
        (lambda: flash.flash_attn_func(x, x, x, qv=x), "qv is for latent attention"),
        (lambda: flash.flash_attn_func(x, x, x, attention_chunk=1.5), "attention_chunk is 1.5"),
        (lambda: flash.flash_attn_func(x, x[:1], x), "k has 1 sequences"),
        (lambda: flash.flash_attn_func(*[eight] * 3, k_descale=0.5), "k_descale is a float"),
        (lambda: flash.flash_attn_func(*[eight] * 3, v_descale=descales()[:1]), "has 1 rows"),
        (lambda: flash.flash_attn_varlen_func(*ragged, offsets.long(), 8, 8), "torch.int64"),
        (lambda: flash.flash_attn_varlen_func(*ragged, offsets, 8, 8, ints([1])), "seqused_q is"),
        (lambda: cached(cache_leftpad=ints([0, 0])), "does not go with page_table"),
        (lambda: cached(x, x, cache_seqlens=0), "Pass the cache's torch.float8_e4m3fn"),
        (lambda: cached(eight[:1], eight[:1], cache_seqlens=0), "k has 1 sequences"),
    ):
        with pytest.raises(ValueError, match=words):
            call()
