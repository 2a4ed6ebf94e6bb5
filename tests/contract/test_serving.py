"""Ragged batches, caches and the score features, for every family, through the public calls."""

import itertools

import numpy as np
import pytest

import attntune
from attntune.backends import registry
from attntune.backends.families.launch import Launch
from attntune.dispatch.table import choose
from attntune.gpu.memory import Array, Buffer, View
from attntune.runtime.helpers import copy_tensor
from tests.support import gpu, oracle, samples
from tests.support.marks import on_gpu
from tests.support.spread import SERVED


def configs(wanted=lambda name, problem: True):
    names = (name for name, entry in SERVED.items() if wanted(name, entry.problem))
    return pytest.mark.parametrize("name", [on_gpu(n) if SERVED[n].gpu_only else n for n in names])


every_config = configs()
paged = configs(lambda _, problem: "page_size" in problem)
splitting = configs(lambda name, _: "decode" in name or "serving" in name)
with_everything = configs(lambda name, _: "everything" in name)
eight_bit = configs(lambda _, problem: "kv_dtype" in problem)

# (queries, keys) of each sequence
BATCHES = {
    "mixed": [(1, 200), (0, 40), (75, 150), (5, 0), (21, 7), (0, 0), (1, 1), (16, 128)],
    "one query each": [(1, 333), (1, 0), (1, 16), (1, 17)],
    "no keys at all": [(2, 0), (3, 0)],
    "drafts": [(4, 700), (4, 4), (4, 2), (4, 513)],
    "long": [(300, 300), (129, 1100), (256, 256)],
    "many": [(n % 3, 5 * n % 47) for n in range(150)],
}


@every_config
@pytest.mark.parametrize(
    ("batch", "causal"),
    [
        ("mixed", True),
        ("one query each", False),
        ("no keys at all", True),
        on_gpu("mixed", False),
        *(
            on_gpu(batch, causal)
            for batch in ("drafts", "long", "many")
            for causal in (False, True)
        ),
    ],
)
def test_any_batch(serve, name, batch, causal):
    case = serve(name, BATCHES[batch], causal=causal)
    case.assert_right(*case.run())


@every_config
@pytest.mark.parametrize("hint", [1, on_gpu(3)])
def test_hints_that_are_too_small_lose_no_row_and_no_key(serve, name, hint):
    case = serve(name, [(1, 90), (19, 600), (0, 3), (8, 8)], causal=True)
    case.assert_right(*case.run(case.lay_out() | {"max_seqlen_q": hint, "max_seqlen_k": 1}))


@every_config
def test_a_batch_without_queries_writes_nothing(serve, name):
    case = serve(name, [(0, 30), (0, 0)])
    named = case.lay_out()
    named["q"] = np.ones((2, 6, case.problem.head_dim), named["q"].dtype)
    named |= {"cu_seqlens_q": np.zeros(3, np.int32), "max_seqlen_q": 0}
    out, _ = case.run(named | {"out": gpu.nans((2, 6, case.problem.value_dim), case.problem.dtype)})
    assert np.isnan(out.astype(np.float32)).all()


@every_config
@pytest.mark.parametrize("keys", [170, on_gpu(1030)])
def test_single_keys_on_both_sides_of_the_mask_decide_rows(serve, name, keys):
    """Each head aims at another edge. A masked key that counted would take the whole row."""
    case = serve(name, [(14, keys), (3, keys - 41)], causal=True)
    p = case.problem
    gain = np.sign(p.softmax_scale) * 16 / np.sqrt(p.head_dim) / (32 if p.kv_dtype else 1)
    for q, k, _ in case.sequences:
        own = np.arange(len(q)) + len(k) - len(q)
        first = own - min(p.sides[0], keys)
        for head, aim in enumerate(
            (own, own + 1, first, first - 1, own // 16 * 16, own // 16 * 16 - 1)
        ):
            q[:, head] = gain * k[aim.clip(0, len(k) - 1), head // p.group].astype(np.float32)
    case.assert_right(*case.run())


@with_everything
@pytest.mark.parametrize(
    "window", [(0, 0), (-1, 3), on_gpu((16, 0)), on_gpu((15, -1)), on_gpu((900, 900))]
)
def test_any_window(serve, name, window):
    case = serve(name, [(40, 90), (9, 5), (1, 300)], window=window)
    case.assert_right(*case.run())


@with_everything
@pytest.mark.parametrize("dtype", ["fp32", "as q"])
def test_sinks_of_any_size_and_one_slope_for_all_sequences(serve, name, dtype):
    case = serve(name, [(3, 90), (2, 0)])
    sinks = np.float32([-np.inf, -300, 0, 8, 300, 3e4])
    case.sinks = sinks if dtype == "fp32" else sinks.astype(oracle.DTYPES[case.problem.dtype])
    case.slopes[1] = case.slopes[0]
    case.assert_right(*case.run(case.lay_out() | {"alibi_slopes": case.slopes[0]}))


@configs(
    lambda name, problem: name in ("wgmma-paged", "mma-everything", "decode-paged", "serving-paged")
)
@pytest.mark.parametrize("ratio", [1, 7, on_gpu(5), on_gpu(16), on_gpu(71)])
def test_any_whole_ratio_of_heads(serve, name, ratio):
    case = serve(name, [(3, 100), (1, 33)], causal=True, heads=2 * ratio)
    case.assert_right(*case.run())


@paged
def test_head_major_pages_and_a_table_for_128k_tokens(serve, name):
    case = serve(name, [(2, 290), (2, 31)], "HND", causal=True)
    case.assert_right(*case.run(case.lay_out(table_width=(128 << 10) // case.problem.page_size)))


@splitting
@pytest.mark.parametrize(
    "keys",
    [
        [1500],
        [800, 790],
        [0, 1700, 30, 1, 200],
        on_gpu([40] * 45 + [3000] + [7] * 20 + [2000]),
        on_gpu([20000, 5]),
    ],
    ids=["one", "even", "skewed", "two long among many", "very long"],
)
def test_splits_merge_to_the_same_bits_every_time(serve, name, keys):
    wide = {"window": (1200, 0)} if SERVED[name].problem.get("window") else {}
    case = serve(name, [(1, n) for n in keys], heads=3, kv_heads=1, **wide)
    named = case.lay_out()
    out, lse = case.run(named)
    case.assert_right(out, lse)
    again = case.run(named)  # which also needs the counters back at zero
    assert (again[0].tobytes(), again[1].tobytes()) == (out.tobytes(), lse.tobytes())


def random_step(seed, longest):
    """Decodes, drafts and a prompt or two, over contexts of very different lengths."""
    random = np.random.default_rng(seed)
    batch = random.choice([2, 5, 40, 70])
    queries = random.choice([0, 1, 1, 1, 4, 17], batch)
    queries[random.integers(batch, size=2)] = random.integers(20, 200, 2)
    keys = np.exp(random.uniform(0, np.log(longest / 8), batch)).astype(int)
    keys[[np.argmax(queries), random.integers(batch)]] = random.integers(longest // 3, longest, 2)
    return list(zip(queries.tolist(), keys.tolist(), strict=True))


@configs(lambda name, _: "serving" in name)
@pytest.mark.parametrize("seed", [on_gpu(seed) for seed in range(4)])
def test_random_steps_whose_long_contexts_are_split(serve, name, seed):
    wide = {"window": (5000, 0)} if SERVED[name].problem.get("window") else {}
    case = serve(name, random_step(seed, 9000), causal=True, **wide)
    case.assert_right(*case.run())


@configs(lambda name, _: name in ("serving-paged", "serving-mma-int8", "decode-paged"))
def test_a_long_context_beside_short_ones_is_really_split(serve, name, monkeypatch):
    """Only a split leaves anything in the workspace."""
    queries = 1 if "decode" in name else 20
    case = serve(name, [(1, 9), (queries, 3900), (1, 70)], causal=True, heads=3, kv_heads=1)
    workspaces, run = [], Launch.run

    def with_own_workspace(launch, addresses, counters, _, *rest):
        workspaces.append(gpu.upload(np.zeros(launch.workspace_bytes, np.int8)))
        run(launch, addresses, counters, workspaces[-1].view.address, *rest)

    monkeypatch.setattr(Launch, "run", with_own_workspace)
    case.assert_right(*case.run())
    assert gpu.download(workspaces[0]).any()


@configs(lambda name, _: name in ("decode-paged", "decode-cluster", "serving-paged"))
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("scale", [0.0, 0.37, 1e7, on_gpu(3e20)])
def test_huge_logits_across_splits(serve, name, sign, scale):
    case = serve(name, [(2, 900)], causal=True, scale=scale, heads=2, kv_heads=1)
    (q, k, _), random = case.sequences[0], np.random.default_rng(0)
    q[...], k[...] = random.integers(-1, 2, q.shape), random.integers(-1, 2, k.shape)
    q[..., 0], k[..., 0], q[..., 4:] = 64, 64 * sign, 0  # many keys tie for the lead
    case.assert_right(*case.run())


@eight_bit
def test_every_8_bit_value_and_a_scale_that_is_a_number(serve, name):
    case = serve(name, [(1, 1)] * 4)
    for b, (_, _, v) in enumerate(case.sequences):
        codes = np.resize(np.arange(64 * b, 64 * b + 64, dtype=np.uint8), v.shape).view(v.dtype)
        v[...] = np.nan_to_num(codes.astype(np.float32))
    case.scales[0], case.scales[1] = 0.03, 3.0
    case.assert_right(*case.run(case.lay_out() | {"k_scale": 0.03, "v_scale": 3}))


@eight_bit
def test_scales_of_zero(serve, name):
    case = serve(name, [(2, 60), (2, 60)])
    case.scales[0, 0], case.scales[1, 1] = 0, 0
    case.assert_right(*case.run())


@configs(lambda name, _: name in ("decode-int8", "sm80-decode-e4m3", "serving-e4m3"))
@pytest.mark.large
def test_an_8_bit_caches_error_does_not_grow_with_its_length(serve, name):
    case = serve(name, [(1, 128 << 10)], heads=2, kv_heads=1)
    case.assert_right(*case.run())


@configs(
    lambda name, _: (
        name
        in (
            "decode-everything",
            "sm80-decode-e4m3",
            "serving-everything",
            "serving-e4m3",
            "serving-mma-int8",
        )
    )
)
@pytest.mark.parametrize("size", [0.0, 1e-12, 1e9])
def test_bf16_queries_beyond_the_range_of_fp16(serve, name, size):
    case = serve(name, [(2, 100)])
    case.sequences[0][0][...] *= size
    case.scales[0] /= size or 1
    case.assert_right(*case.run())


@every_config
def test_bad_lengths_and_page_ids_stay_in_bounds_and_spare_the_others(serve, name):
    case = serve(name, [(3, 70), (2, 40), (1, 50), (4, 90)], causal=True)
    named = case.lay_out()
    if case.problem.cached:
        named["kv_lens"][1:3] = 2**31 - 1, -(2**31)
    else:
        named["cu_seqlens_k"][2] = 2**31 - 1
    if case.problem.page_size:
        named["page_table"][1, ::2], named["page_table"][1, 1::2] = 2**31 - 1, -7
    case.assert_right(*case.run(named), only=(0, 3))

    named["cu_seqlens_q"][:] = 5, -9, 2**31 - 1, 2, 2**30
    out, _ = case.run(named)
    assert out.shape == named["out"].shape


@configs(lambda _, problem: problem.get("cached") or problem.get("page_size"))
def test_a_length_beyond_the_cache_gives_nan_for_that_sequence(serve, name):
    case = serve(name, [(2, 70), (2, 40), (2, 50)], causal=True)
    named = case.lay_out()
    rows = named["k_cache"].shape[1]
    named["kv_lens"][1] = 1 + rows * (named["page_table"].shape[1] if case.problem.page_size else 1)
    out, lse = case.run(named)
    assert np.isnan(out[1].astype(np.float32)).all() and np.isnan(lse[1]).all()
    case.assert_right(out, lse, only=(0, 2))


@configs(lambda name, _: name in ("wgmma-ragged", "mma-ragged"))
def test_packed_qkv_is_read_in_place(serve, name, monkeypatch):
    case = serve(name, [(70, 70), (33, 33)], causal=True, kv_heads=6)
    named = case.lay_out()
    qkv = gpu.Mirror(np.stack([named.pop(name) for name in "qkv"], axis=1))
    monkeypatch.setattr("attntune.runtime.staging.copy_tensor", None)
    case.assert_right(
        *case.run(named | {name: qkv.twin(qkv.host[:, i]) for i, name in enumerate("qkv")})
    )


def test_strided_lengths_tables_and_scales(serve):
    case = serve("decode-everything", [(2, 60), (2, 90)])
    named = case.lay_out()
    for name in ("kv_lens", "page_table", "sinks", "alibi_slopes", "k_scale", "k_cache"):
        doubled = gpu.Mirror(named[name].repeat(2, axis=-1))
        named[name] = doubled.twin(doubled.host[..., ::2])
    case.assert_right(*case.run(named))


@pytest.mark.parametrize(
    ("shape", "features"),
    [
        ({"seqlen": 3, "kv_len": 400}, {}),
        ({"seqlen": 150, "kv_len": 200}, {"window": (31, 0)}),
        on_gpu({"seqlen": 150}, {"softcap": 2.0, "sinks": np.float32([0, 3, -1, 6])}),
        on_gpu({"seqlen": 150, "head_dim": 30}, {"alibi_slopes": np.float32([0.5, 0.1, 0.01, 0])}),
    ],
    ids=["few queries", "window", "softcap and sinks", "alibi"],
)
def test_dense_batches_with_the_default_configs(device, shape, features):
    inputs = oracle.gaussian_qkv(samples.problem(batch=2, heads=4, kv_heads=2, **shape))
    on_device = {k: gpu.upload(v) if isinstance(v, np.ndarray) else v for k, v in features.items()}
    oracle.assert_right(*gpu.run(*inputs, **on_device), *inputs, **features)


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("seqlen", [1, 300])
def test_every_standard_config(device, head_dim, seqlen):
    problem = samples.problem(
        seqlen=seqlen, kv_len=1500, heads=4, kv_heads=2, head_dim=head_dim, causal=True
    )
    inputs, arch = oracle.gaussian_qkv(problem), device.kind.arch
    for config in registry.preferred_family(problem, arch).standards(problem.variant(arch), True):
        table = samples.table([samples.entry(problem, config)], device.kind)
        oracle.assert_right(*gpu.run(*inputs, causal=True, table=table), *inputs, causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 80, 96, 128])
@pytest.mark.parametrize("feature", [{}, {"window": (700, 0)}, {"softcap": 3.0}], ids=str)
def test_every_standard_config_of_the_serving_kernel(device, head_dim, feature):
    options = {"causal": True, **feature}
    problem = samples.problem(
        seqlen=300, kv_len=1500, heads=4, kv_heads=2, head_dim=head_dim, **options
    )
    inputs, arch = oracle.gaussian_qkv(problem), device.kind.arch
    family = registry.family_named("serving_wgmma" if arch == "sm_90" else "serving_mma")
    standards = family.standards(problem.variant(arch), True)
    assert standards
    for config in standards:
        table = samples.table([samples.entry(problem, config)], device.kind)
        assert choose(table, problem, device.kind).config == config
        oracle.assert_right(*gpu.run(*inputs, table=table, **options), *inputs, **options)


@configs(
    lambda name, _: (
        name in ("wgmma-paged", "mma-paged", "decode-paged", "serving-paged", "serving-page1")
    )
)
@pytest.mark.gpu
@pytest.mark.large
def test_pages_past_two_to_the_31(device, serve, name):
    case = serve(name, [(3, 70)], causal=True)
    named = case.lay_out()
    buffers = []
    for side in ("k_cache", "v_cache"):
        dense = gpu.upload(named[side]).view
        stride = 2**32 // (dense.shape[0] - 1) // 64 * 64
        buffers.append(Buffer(device, 2 * stride * dense.shape[0]))
        spread = View(buffers[-1].address, dense.shape, (stride, *dense.strides[1:]), "bf16", 0)
        source = gpu.upload(named[side])
        copy_tensor(device, source.view, spread, 0)
        gpu.synchronize()
        named[side] = Array(buffers[-1], spread)
    case.assert_right(*case.run(named))


@configs(lambda name, _: name in ("wgmma-ragged", "mma-ragged", "decode-paged", "serving-paged"))
@pytest.mark.gpu
@pytest.mark.large
def test_more_than_65535_sequences(serve, name):
    case = serve(name, [(1, 2)] * 70_000, heads=1, kv_heads=1)
    case.assert_right(*case.run(), only={0, 65_535, 65_536, 69_999})


@pytest.mark.parametrize(("dim", "count", "ragged"), [(64, 3, False), (22, 70, True)])
def test_merged_states_are_attention_over_all_their_keys(device, dim, count, ragged):
    q, k, v = oracle.gaussian_qkv(
        samples.problem(batch=1 if ragged else 2, seqlen=9, kv_len=140, head_dim=dim)
    )
    cuts = [0, *np.linspace(0, 140, count).astype(int)]  # the first state has no keys
    states = [oracle.attend(q, k[:, a:b], v[:, a:b]) for a, b in itertools.pairwise(cuts)]
    outs, lses = (
        [x.astype(t)[0 if ragged else ...] for x in xs]
        for xs, t in zip(zip(*states, strict=True), (q.dtype, np.float32), strict=True)
    )
    outs[0][...] = np.nan
    transposed = gpu.Mirror(np.ascontiguousarray(lses[1].T))
    lses = [gpu.upload(lses[0]), transposed.twin(transposed.host.T), *map(gpu.upload, lses[2:])]
    out, lse = map(gpu.download, attntune.merge_states(map(gpu.upload, outs), lses))
    oracle.assert_right(out.reshape(q.shape), lse.reshape(-1, 2, 9), q, k, v)


def test_merging_rows_without_keys_gives_a_row_without_keys(device):
    out = gpu.upload(np.zeros((1, 2, 3, 8), oracle.DTYPES["bf16"]))
    lses = [gpu.upload(np.full((1, 3, 2), mark, np.float32)) for mark in (-np.inf, np.inf)]
    merged, lse = map(gpu.download, attntune.merge_states([out, out], lses))
    assert not merged.astype(np.float32).any()
    assert np.isneginf(lse).all()
