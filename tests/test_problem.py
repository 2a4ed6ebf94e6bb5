import itertools

import pytest

from attntune.errors import InputError
from tests.support.samples import problem


def test_only_unmasked_pairs_count():
    for seqlen, kv_len in itertools.product((1, 5, 9), (0, 1, 5, 12)):
        pairs = sum(j <= i + kv_len - seqlen for i in range(seqlen) for j in range(kv_len))
        causal = problem(seqlen=seqlen, kv_len=kv_len, causal=True, batch=3, heads=2)
        assert causal.flops == 4 * 3 * 2 * pairs * 64
    assert problem(seqlen=5, kv_len=7).pairs == 35


@pytest.mark.parametrize("window", [(0, 0), (3, 0), (2, 4), (-1, 2), (4, -1), (30, 30)])
def test_a_window_counts_its_own_pairs_and_keys(window):
    left, right = (99 if side < 0 else side for side in window)
    seqlens, kv_lens = (1, 5, 9, 0, 3), (12, 5, 4, 7, 0)
    pairs = [
        (b, j)
        for b, (queries, keys) in enumerate(zip(seqlens, kv_lens, strict=True))
        for p in range(keys - queries, keys)
        for j in range(keys)
        if p - left <= j <= p + right
    ]
    ragged = problem(batch=5, seqlen=9, kv_len=12, seqlens=seqlens, kv_lens=kv_lens, window=window)
    assert ragged.pairs == len(pairs)
    assert ragged.read_bytes == ragged.q_bytes + len(set(pairs)) * 2 * 2 * 64 * 2


def test_one_mask_has_one_spelling():
    assert problem(window=(-1, 0)) == problem(causal=True, window=(-1, 7)) == problem(causal=True)
    assert problem(window=(5, 0)) == problem(causal=True, window=(5, -1))
    assert problem(window=(-1, -1), softcap=0.0) == problem()


def test_a_key_holds_only_what_the_host_sees():
    def ragged(*lengths):
        return problem(batch=3, seqlen=max(lengths), seqlens=lengths, softcap=min(lengths)).key

    assert ragged(100, 20, 30) == ragged(90, 50, 10) != ragged(100, 20, 31)
    assert problem(seqlen=4, kv_len=900).key == problem(op="decode", seqlen=4, kv_len=1024)


def test_grouped_heads_read_their_keys_once():
    assert problem(seqlen=10, heads=8, kv_heads=2).read_bytes == 2 * 10 * 64 * (8 + 2 + 2)


@pytest.mark.parametrize(
    "changes",
    [
        {"heads": 6, "kv_heads": 4},
        {"kv_heads": 0},
        {"scale": float("nan")},
        {"softcap": -1.0},
        {"window": (-2, 0)},
        {"page_size": 48},
        {"op": "decode", "seqlen": 17},
        {"seqlens": (256, 3)},
        {"kv_lens": (255,)},
    ],
)
def test_impossible_problems(changes):
    with pytest.raises(InputError):
        problem(**changes)
