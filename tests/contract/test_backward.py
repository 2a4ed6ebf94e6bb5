"""What every backward kernel computes, held to float64 NumPy.

Without a GPU the same sources run on the emulator, and the cases marked `gpu` are left out.
"""

import numpy as np
import pytest

from attntune.backends.families import passes
from attntune.errors import InputError
from attntune.gpu.memory import Array, Buffer, View
from attntune.runtime.helpers import copy_tensor
from tests.contract.test_forward import VIEWS
from tests.support import gpu, oracle
from tests.support.marks import on_gpu
from tests.support.training import TRAINED


def configs(wanted=lambda problem: True):
    own = {name: entry for name, entry in TRAINED.items() if wanted(entry.problem)}
    return pytest.mark.parametrize("name", [on_gpu(n) if e.gpu_only else n for n, e in own.items()])


every_config = configs()
ragged_configs = configs(lambda problem: "tokens" in problem)
both_families = pytest.mark.parametrize("name", ["wgmma-d64", "mma-d64"])
INPUTS, OUTPUTS = ("q", "k", "v", "out", "d_out"), ("dq", "dk", "dv")


@every_config
@pytest.mark.parametrize(
    ("causal", "queries", "keys"),
    [
        (False, 1, 1),
        (True, 37, 150),
        (True, 170, 40),
        (False, 90, 135),
        (False, 20, 0),
        (False, 0, 20),
        on_gpu(True, 256, 256),
        on_gpu(False, 640, 128),
        on_gpu(True, 777, 1031),
        on_gpu(False, 1, 700),
    ],
)
def test_any_lengths(train, name, causal, queries, keys):
    case = train(name, [(queries, keys)], causal=causal)
    case.assert_right(case.run())


@every_config
@pytest.mark.parametrize(("batch", "heads", "length"), [(2, 2, 140), on_gpu(9, 14, 420)])
def test_many_tiles_twice_over(train, name, batch, heads, length):
    case = train(name, [(length, length)] * batch, causal=True, heads=heads)
    named = case.lay_out()
    found, again = case.run(named), case.run(named)
    case.assert_right(again)
    unordered = () if case.problem.deterministic else ("dq",)
    for gradient in found.keys() - unordered:
        assert found[gradient].tobytes() == again[gradient].tobytes(), gradient


@pytest.mark.parametrize("name", ["wgmma-ordered", on_gpu("wgmma-fused")])
@pytest.mark.parametrize(
    ("causal", "queries", "keys"), [(True, 270, 400), (False, 30, 400), on_gpu(True, 2100, 2100)]
)
def test_tiles_between_the_first_and_the_last_add_to_dq(train, name, causal, queries, keys):
    case = train(name, [(queries, keys)], causal=causal, heads=2, kv_heads=1)
    case.assert_right(case.run())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["wgmma-ordered", "wgmma-ordered-ragged"])
@pytest.mark.parametrize("causal", [False, True])
def test_ordered_adds_give_the_same_bits_however_the_blocks_race(train, name, causal):
    case = train(name, [(330, 1500)] * 3, causal=causal, heads=8, kv_heads=8)
    named = case.lay_out()
    assert len({case.run(named)["dq"].tobytes() for _ in range(10)}) == 1


@ragged_configs
@pytest.mark.parametrize("causal", [False, True])
def test_ragged_batches_with_empty_sequences(train, name, causal):
    lengths = [(0, 0), (70, 200), (0, 33), (1, 1), (64, 0), (129, 50), (0, 0)]
    case = train(name, lengths, causal=causal)
    case.assert_right(case.run(case.lay_out() | {"max_seqlen_q": 1, "max_seqlen_k": 1}))


@ragged_configs
def test_bad_offsets_lead_nowhere_out_of_bounds(train, name):
    case = train(name, [(40, 40)] * 4)
    named = case.lay_out()
    named["cu_seqlens_q"] = np.int32([-7, 900, 30, 2**31 - 1, 100])
    named["cu_seqlens_k"] = np.int32([160, -(2**31), 50, 3, 2**30])
    case.run(named)
    case.assert_right(case.run())  # the counters are as they were


def test_no_tile_waits_for_one_that_offsets_out_of_order_hide(train):
    """The search for a slot's sequence finds the last only from that sequence's second tile on."""
    case = train("wgmma-everything", [(20, 200)] * 3 + [(20, 0)], window=(-1, 2000))
    case.run(case.lay_out() | {"cu_seqlens_k": np.int32([0, 0, 400, 0, 600])})
    case.assert_right(case.run())


@pytest.mark.parametrize("name", ["wgmma-everything", "mma-everything"])
@pytest.mark.parametrize("window", [(0, 0), (31, 0), (-1, 16), on_gpu((64, 64)), on_gpu((17, -1))])
def test_each_edge_of_a_window_counts(train, name, window):
    """In so narrow a band, one key more or less would show in every gradient."""
    case = train(name, [(100, 210), (60, 20)], window=window)
    case.assert_right(case.run())


@pytest.mark.parametrize("name", ["wgmma-d64", "wgmma-everything", "mma-d64", "mma-everything"])
@pytest.mark.parametrize(
    ("ratio", "parts"), [(5, 1), (6, 2), (6, 6), on_gpu(7, 7), on_gpu(71, 1), on_gpu(16, 4)]
)
def test_any_whole_ratio_of_heads_in_any_number_of_parts(train, monkeypatch, name, ratio, parts):
    monkeypatch.setattr(passes, "_group_parts", lambda *_: parts)
    case = train(name, [(30, 50)] * 2, causal=True, heads=2 * ratio)
    case.assert_right(case.run())


@every_config
def test_padded_keys_give_no_nan_when_the_lse_is_very_negative(train, name):
    case = train(name, [(40, 75)])
    (own,) = case.sequences
    own["q"][..., 0], own["k"][..., 0] = 40, -40 * np.sign(case.problem.softmax_scale)
    assert case.problem.softcap or case.problem.sinks or case.lay_out()["lse"][..., 9].max() < -89
    case.assert_right(case.run(), by_blocks=False)


@both_families
@pytest.mark.parametrize("scale", [0.0, 2.0])
def test_any_scale(train, name, scale):
    case = train(name, [(70, 140)], causal=True, scale=scale)
    case.assert_right(case.run())


@both_families
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("scale", [1e3, 1e7, 3e20])
def test_huge_logits_give_finite_gradients(train, name, sign, scale):
    """The LSE has too few bits to give such rows' weights back."""
    case = train(name, [(50, 50)], causal=True, scale=scale)
    (own,) = case.sequences
    own["q"][..., 0], own["k"][..., 0] = 64, 64 * sign
    assert all(np.isfinite(x.astype(np.float32)).all() for x in case.run().values())


@both_families
def test_rows_without_keys_get_zeros_whatever_their_lse_is_sent(train, name):
    case = train(name, [(60, 25)], causal=True)
    named = case.lay_out()
    named["d_lse"][:, :, :35] = np.nan
    found = case.run(named)
    case.assert_right(found)
    assert not found["dq"][:, :35].astype(np.float32).any()


@configs(lambda problem: "tokens" not in problem)
def test_nothing_outside_the_views_is_read_or_written(train, name):
    case = train(name, [(35, 70)] * 2, causal=True)
    named, frames = case.lay_out(), {}
    for tensor in (*INPUTS, *OUTPUTS):
        batch, rows, heads, dim = named[tensor].shape
        frame = gpu.nans((batch + 1, rows + 300, heads + 1, dim + 16), named[tensor].dtype)
        inner = frame[:-1, 150:-150, 1:, 8:-8]
        inner[...] = named[tensor]
        frames[tensor] = (gpu.Mirror(frame), inner)
    found = _run_on_views(named, frames)
    case.assert_right(found)
    for tensor in OUTPUTS:
        written = ~np.isnan(frames[tensor][0].host.astype(np.float32))
        assert np.count_nonzero(written) == found[tensor].size


def _run_on_views(named, views):
    """`views` are pairs of a mirror and a view of its host array."""
    on_gpu = {k: gpu.upload(v) if isinstance(v, np.ndarray) else v for k, v in named.items()}
    result = gpu.backward(**on_gpu | {name: own.twin(view) for name, (own, view) in views.items()})
    for name in OUTPUTS:
        views[name][0].pull()
    sinks = {"d_sinks": gpu.download(result["d_sinks"])} if "d_sinks" in result else {}
    return {name: views[name][1] for name in OUTPUTS} | sinks


@both_families
@pytest.mark.parametrize("view", VIEWS)
def test_any_strides(train, name, view):
    case = train(name, [(90, 90)] * 2, causal=True, heads=2)
    shape, take = VIEWS[view]
    views = {}
    for seed, tensor in enumerate(("q", "k", "v", "d_out")):
        mirror = gpu.Mirror(oracle.gaussian(shape, "bf16", seed))
        views[tensor] = (mirror, take(mirror.host))
        for b, own in enumerate(case.sequences):
            own[tensor] = views[tensor][1][b : b + 1]
    shape, take = VIEWS["transposed" if "broadcast" in view else view]
    for tensor in OUTPUTS:
        mirror = gpu.Mirror(gpu.nans(shape, "bf16"))
        views[tensor] = (mirror, take(mirror.host))
    case.assert_right(_run_on_views(case.lay_out(), views))


@both_families
def test_one_packed_gradient(train, name):
    case = train(name, [(70, 70)], heads=2)
    packed = gpu.Mirror(gpu.nans((1, 70, 3, 2, 64), "bf16"))
    views = {tensor: (packed, packed.host[:, :, i]) for i, tensor in enumerate(OUTPUTS)}
    case.assert_right(_run_on_views(case.lay_out(), views))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"d_out": gpu.nans((1, 8, 4, 64), "fp16")}, "d_out is fp16"),
        ({"dk": gpu.nans((1, 8, 4, 64), "bf16")}, r"dk has .* needs \(1, 9, 2, 64\)"),
        ({"lse": gpu.nans((1, 8, 4), "fp32")}, r"lse has .* needs \(1, 4, 8\)"),
        ({"dropout": 0.5, "seed": None}, "needs seed="),
    ],
)
def test_bad_arguments(train, changes, message):
    case = train("mma-d64", [(8, 9)])
    with pytest.raises(InputError, match=message):
        case.run(case.lay_out() | changes)


@both_families
@pytest.mark.gpu
@pytest.mark.large
def test_more_than_65535_heads(train, name):
    case = train(name, [(1, 2)], causal=True, heads=70_000, kv_heads=70_000)
    case.assert_right(case.run(), by_blocks=False)


@both_families
@pytest.mark.gpu
@pytest.mark.large
def test_offsets_past_two_to_the_31(device, train, name):
    case = train(name, [(200, 200)] * 3, causal=True, heads=2)
    named = case.lay_out()
    on_gpu = {k: gpu.upload(v) if isinstance(v, np.ndarray) else v for k, v in named.items()}
    far, shape = 2**31 + 64, named["q"].shape
    size = named["q"][0].size
    buffer, spread = Buffer(device, 2 * (2 * far + 8 * size)), {}
    for i, tensor in enumerate((*INPUTS, *OUTPUTS)):
        view = View(buffer.address + 2 * i * size, shape, (far, 128, 64, 1), "bf16", 0)
        spread[tensor] = Array(buffer, view)
        copy_tensor(device, on_gpu[tensor].view, view, 0)
    gpu.backward(**on_gpu | spread)
    for tensor in OUTPUTS:
        copy_tensor(device, spread[tensor].view, on_gpu[tensor].view, 0)
    case.assert_right({tensor: gpu.download(on_gpu[tensor]) for tensor in OUTPUTS})
