from collections import Counter
from dataclasses import replace

import pytest

from attntune.workloads.keys import problem_of, study_keys
from attntune.workloads.random_problems import random_study
from attntune.workloads.study import load_study


def drawn(name, count=200, seed=1):
    return [case.problem for case in random_study(load_study(name), count, seed).cases]


def test_a_seed_gives_the_same_problems_and_another_gives_others():
    assert drawn("layouts", 20) == drawn("layouts", 20) != drawn("layouts", 20, seed=2)


@pytest.mark.parametrize("seed", range(3))
def test_the_steps_cover_what_a_server_does(seed):
    steps = drawn("layouts", seed=seed)
    layouts = Counter((p.heads, p.kv_heads, p.head_dim) for p in steps)
    assert list(layouts.values()) == [20] * 10
    assert sum(p.kv_dtype == "e4m3" for p in steps) == 50
    assert min(p.batch for p in steps) == 1 and 100 < max(p.batch for p in steps) <= 128
    assert 100_000 < max(p.kv_len for p in steps) <= 131_072
    for p in steps:
        assert p.packed_kv and p.page_size == 16 and p.k_bytes + p.v_bytes <= 3 << 30
        assert all(1 <= q <= k for q, k in zip(p.query_lengths, p.key_lengths, strict=True))
    kinds = Counter((min(p.query_lengths) == 1, p.seqlen > 16, p.ragged) for p in steps)
    assert len(kinds) == 7 and min(kinds.values()) >= 3  # a mix cannot be dense


@pytest.mark.parametrize("name", ["grid", "varlen", "decode", "backward", "fp8", "gpt-oss"])
def test_only_sizes_change(name):
    def without_sizes(p):
        lengths = {"seqlens": None, "kv_lens": None, "tokens": None}
        one = replace(p, batch=1, seqlen=1, kv_len=1, **lengths)
        return (one.key, p.ragged and not p.cached)

    bases, problems = [case.problem for case in load_study(name).cases], drawn(name, 40)
    assert set(map(without_sizes, problems)) <= set(map(without_sizes, bases))
    assert len(set(problems) - set(bases)) > 35
    assert max(p.seqlen for p in problems) <= max(p.seqlen for p in bases)


def test_a_masks_pairs_are_counted_at_the_drawn_size():
    problems = [problem for problem in drawn("masks", 10) if problem.mask]
    assert len({problem.seqlen for problem in problems}) > 3
    assert problems == [problem_of(study_keys(problem)) for problem in problems]
