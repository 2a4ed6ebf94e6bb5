import random

import pytest

from attntune.backends import registry
from attntune.backends.families.params import Divisor
from attntune.backends.space import space_of
from attntune.gpu.counters import MAX_COUNTERS
from attntune.workloads.study import Case
from tests.support import samples


def grid_of(problem, config, sm_count=132):
    return registry.recipe(config, problem.variant("sm_90")).plan.rule.grid(problem, sm_count)


def test_a_divisor_divides_exactly():
    rng = random.Random(0)
    for value in (1, 2, 3, 7, 71, 4096, 2**30 + 1, *(rng.randrange(1, 2**31) for _ in range(200))):
        divisor, last = Divisor.of(value), (2**31 - 1) // value * value
        for number in (0, value - 1, value, last - 1, last, 2**31 - 1, rng.randrange(2**31)):
            assert number * divisor.multiplier >> divisor.shift == number // value


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_a_decodes_workspace_stays_small_whatever_the_lengths(head_dim):
    rng, largest = random.Random(head_dim), 0
    for batch, kv_len in ((1, 1 << 29), (7, 128 << 10), (300, 1 << 20), (100_000, 64)):
        shape = {"batch": batch, "kv_len": kv_len, "seqlen": 16, "heads": 8, "kv_heads": 4}
        problem = samples.problem(op="decode", head_dim=head_dim, kv_dtype="e4m3", **shape)
        for config in rng.sample(space_of(Case("x", 1, problem), "sm_90").configs, 100):
            grid = grid_of(problem, config, sm_count=188)
            assert (
                grid.counters <= MAX_COUNTERS and grid.blocks % config.knobs.get("cluster", 1) == 0
            )
            largest = max(largest, grid.workspace_bytes)
    assert 10e6 < largest < 64e6


def test_a_short_cache_needs_no_workspace():
    problem = samples.problem(op="decode", seqlen=1, kv_len=100)
    grid = grid_of(problem, samples.config(problem, "decode"))
    assert (grid.workspace_bytes, grid.counters) == (0, 0)


@pytest.mark.parametrize(
    ("shape", "arch", "family"),
    [
        ({"seqlen": 16}, "sm_90", "decode"),
        ({"seqlen": 17, "page_size": 8}, "sm_90", "prefill_wgmma"),
        ({"seqlen": 17, "page_size": 4}, "sm_90", "serving_wgmma"),
        ({"seqlen": 900, "kv_dtype": "e4m3"}, "sm_80", "serving_mma"),
        ({"seqlen": 1, "page_size": 16, "dtype": "fp16"}, "sm_75", "prefill_mma"),
        ({"seqlen": 1, "head_dim": 20}, "sm_90", "prefill_mma"),
    ],
)
def test_every_problem_has_a_family_with_a_legal_default(shape, arch, family):
    problem = samples.problem(**shape)
    chosen = registry.preferred_family(problem, arch)
    assert chosen.name == family
    default = registry.default_config(problem, arch)
    assert registry.why_illegal(default, problem.variant(arch)) is None


def test_every_head_dim_has_legal_defaults():
    for head_dim in range(8, 257, 8):
        for head_dim_v, seqlen in ((8, 1), (256, 16), (head_dim, 99), (256, 99)):
            problem = samples.problem(
                head_dim=head_dim, head_dim_v=head_dim_v, seqlen=seqlen, page_size=16
            )
            for arch in ("sm_86", "sm_90"):
                config = registry.default_config(problem, arch)
                assert registry.why_illegal(config, problem.variant(arch)) is None, problem.label


@pytest.mark.parametrize(
    ("shape", "parts"),
    [
        ({"heads": 32, "kv_heads": 8, "causal": True}, 1),
        ({"heads": 32, "kv_heads": 8, "batch": 16}, 1),
        ({"heads": 8, "kv_heads": 1}, 4),
        ({"heads": 8, "kv_heads": 1, "causal": True}, 8),
        ({"heads": 2, "kv_heads": 2}, 1),
    ],
)
def test_a_backward_pass_cuts_its_groups_only_to_fill_the_gpu(shape, parts):
    problem = samples.problem(op="backward", seqlen=4096, **shape)
    config = samples.config(problem, "backward_wgmma")
    passes = registry.recipe(config, problem.variant("sm_90")).plan.passes
    assert passes.for_call(problem, problem.kv_len, 132).group_parts == parts
