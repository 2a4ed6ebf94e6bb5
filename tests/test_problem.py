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


def test_grouped_heads_read_their_keys_once():
    assert problem(seqlen=10, heads=8, kv_heads=2).read_bytes == 2 * 10 * 64 * (8 + 2 + 2)


@pytest.mark.parametrize(
    "changes", [{"heads": 6, "kv_heads": 4}, {"kv_heads": 0}, {"scale": float("nan")}]
)
def test_impossible_problems(changes):
    with pytest.raises(InputError):
        problem(**changes)
