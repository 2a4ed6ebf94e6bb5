"""Latent attention, beyond what test_serving.py asks of every config."""

import dataclasses

import numpy as np
import pytest

from attntune.backends import registry
from attntune.backends.libraries import LIBRARIES
from attntune.dispatch.table import choose
from attntune.errors import InputError
from attntune.gpu.sources import shipped_tree
from attntune.gpu.stream import Stream
from attntune.measure.candidates import ApiCandidate, ProgramCandidate
from attntune.measure.compiler import compile_config
from attntune.measure.fixture import ForwardFixture
from attntune.workloads.study import load_study
from tests.support import gpu, samples
from tests.support.marks import on_gpu
from tests.support.spread import LATENT

DECODE = {"op": "decode", "seqlen": 1, "page_size": 64, **LATENT}


@pytest.mark.parametrize(
    "name", ["serving-latent", *map(on_gpu, ("serving-latent-e4m3", "sm89-serving-latent-e4m3"))]
)
@pytest.mark.parametrize(("heads", "queries"), [(128, 1), on_gpu(16, 4), on_gpu(96, 3)])
def test_the_heads_and_drafts_of_real_models(serve, name, heads, queries):
    case = serve(name, [(queries, 400), (queries, 65)], causal=True, heads=heads)
    case.assert_right(*case.run())


@pytest.mark.parametrize(("keys", "heads"), [(64 * 21, 2), on_gpu(32768, 16), on_gpu(9000, 33)])
def test_one_long_sequence_is_split_over_the_whole_gpu(device, serve, monkeypatch, keys, heads):
    """With few rows and over 16 splits, the lanes of a merging warp share the splits."""
    case = serve("serving-latent", [(1, keys)], causal=True, heads=heads)
    monkeypatch.setattr(device, "kind", dataclasses.replace(device.kind, sm_count=132))
    case.assert_right(*case.run())


def test_values_that_are_no_view_of_the_keys_are_refused_on_every_call(serve):
    case = serve("serving-latent", [(1, 70)])
    named = case.lay_out()
    case.assert_right(*case.run(named))
    on_device = {k: gpu.upload(v) if isinstance(v, np.ndarray) else v for k, v in named.items()}
    keys, other = (gpu.Mirror(named["k_cache"].copy()) for _ in range(2))
    for values in (
        on_device["v_cache"],
        other.twin(other.host[..., :512]),  # the layout of the call that was just prepared
        keys.twin(keys.host[..., 64:]),
        keys.twin(keys.host.reshape(-1)[: named["v_cache"].size].reshape(named["v_cache"].shape)),
    ):
        with pytest.raises(InputError, match=r"Pass v_cache=k_cache\[\.\.\., :512\]"):
            case.launch(on_device | {"k_cache": keys.twin(), "v_cache": values})


@pytest.mark.parametrize(
    "shape",
    [DECODE, on_gpu(DECODE | {"kv_dtype": "e4m3"}), on_gpu({"seqlen": 70, "head_dim": 512})],
)
def test_the_tuners_check_passes_a_program_and_the_public_call(device, shape):
    problem = samples.problem(kv_len=90, heads=2, **shape)
    fixture, table = ForwardFixture(device, problem, Stream()), samples.table([], device.kind)
    config = choose(table, problem, device.kind).config
    program = compile_config(shipped_tree(), config, problem, device.kind.arch).program
    for candidate in (ProgramCandidate(fixture, program), ApiCandidate(fixture, table)):
        verdict = candidate.check()
        assert verdict.complaint is None and verdict.relative_error > 1e-4


def test_the_cache_counts_once():
    problem = samples.problem(kv_len=1000, heads=16, **DECODE)
    assert problem.moved_bytes == 2 * (1000 * 576 + 16 * (576 + 512))
    assert problem.flops == 2 * 16 * 1000 * (576 + 512)


@pytest.mark.parametrize(
    "changes",
    [
        {"op": "prefill", "page_size": None},
        {"head_dim": 192, "head_dim_v": 128},
        {"packed_kv": True},
    ],
)
def test_a_problem_that_no_call_could_pose_is_refused(changes):
    with pytest.raises(InputError, match="latent"):
        samples.problem(**DECODE | changes)


def test_both_peers_take_the_shipped_study():
    cases = load_study("latent").cases
    assert len(cases) == 6
    for case in cases:
        assert registry.preferred_family(case.problem, "sm_90").name == "wide_wgmma"
        for peer in ("flashmla", "vllm_fa3"):
            assert LIBRARIES[peer].why_not_taken(case.problem, "sm_90") is None
