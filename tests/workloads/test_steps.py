"""The batches that a server or a trainer makes, and the sample that stands for them."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from attntune.measure.footprint import required_bytes
from attntune.workloads import batching
from attntune.workloads.batching import Limits
from attntune.workloads.steps import Step, StepSample
from tests.support.samples import problem

LAYER = problem(seqlen=1, heads=32, kv_heads=8, head_dim=128, causal=True, page_size=16)


def served(prompt, output, *limits):
    return list(batching.served(np.array([prompt]), np.array([output]), Limits(*limits)))


def test_decodes_come_first_and_chunks_fill_the_step():
    steps = [(q.tolist(), kv.tolist(), n) for q, kv, n in served(150, 12, 2, 100, 10**6)[:6]]
    assert steps == [
        ([100], [100], 1),
        ([50, 50], [150, 50], 1),
        ([1, 99], [151, 149], 1),
        ([1, 1], [152, 150], 1),
        ([1, 1], [157, 155], 9),
        ([1, 99], [160, 99], 1),
    ]


@pytest.mark.parametrize(("limits", "batch"), [((8, 512, 10**6), 8), ((8, 512, 3000), 2)])
def test_each_token_is_computed_once_within_the_limits(limits, batch):
    batches = served(700, 600, *limits)
    assert sum(q.sum() * repeats for q, _, repeats in batches) == 64 * (700 + 599)
    assert max(len(q) for q, _, _ in batches) == batch
    assert max(q.sum() for q, _, _ in batches) == 512


@pytest.mark.parametrize(
    ("split", "packs"), [(True, [[70, 30], [40, 60], [10, 70, 20]]), (False, [[70]] * 3)]
)
def test_packing(split, packs):
    batches = itertools.islice(batching.packed(np.array([70]), 100, split), 3)
    assert [batch.q_lens.tolist() for batch in batches] == packs


def test_a_sample_keeps_a_time_that_its_costs_do_not_know():
    def time(step):
        return step.kv_lens.max() ** 1.3 + 5.0 * step.q_lens.sum()

    chance, steps = np.random.default_rng(0), []
    for _ in range(300):
        q_lens = np.append(np.ones(chance.integers(60), int), chance.choice([1, 1, 200, 3000]))
        steps.append(Step(LAYER, q_lens, q_lens + chance.lognormal(7, 1, len(q_lens)).astype(int)))
    estimates = []
    for seed in range(40):
        sample = StepSample(seed)
        for step in steps:
            sample.add(step, 2)
        kept = sample.weighted(32)
        assert len(kept) == 32 and {step.decodes for step, _ in kept} == {True, False}
        estimates.append(sum(weight * time(step) for step, weight in kept))
    assert np.mean(estimates) == pytest.approx(2 * sum(map(time, steps)), 0.05)


def test_a_long_context_under_a_window_needs_memory_only_for_the_window():
    layer = replace(LAYER, window=(127, 0))
    q_lens, kv_lens = np.ones(8, int), np.array([*range(120_001, 120_007), 90, 0])
    kept = Step(layer, q_lens, kv_lens).problem
    whole = replace(kept, kv_lens=tuple(kv_lens.tolist()))
    assert (kept.key, kept.flops, kept.read_bytes) == (whole.key, whole.flops, whole.read_bytes)
    assert kept.kv_len == 120_006 and Step.of(kept).problem == kept
    assert required_bytes(kept, 50 << 20) < 1 << 30 < 80 << 30 < required_bytes(whole, 50 << 20)


def test_a_step_under_a_two_sided_window_costs_the_same_when_it_is_read_back():
    layer = replace(LAYER, causal=False, window=(63, 63))
    step = Step(layer, np.full(256, 40), np.arange(3000, 3256))
    assert Step.of(step.problem).cost == step.cost


def test_a_rare_layer_is_not_merged_away():
    sample = StepSample(0)
    windowed = problem(seqlen=1, causal=True, page_size=16, window=(9, 0))
    sample.add(Step(windowed, np.array([1]), np.array([50])), 1)
    for batch in range(1, 9):
        sample.add(Step(LAYER, np.ones(batch, int), np.full(batch, 9000)), 1000)
    assert [step.layer for step, _ in sample.weighted(3)] == [LAYER, LAYER, windowed]
