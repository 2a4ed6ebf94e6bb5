"""The kernels that judge the families, judged in their turn by NumPy."""

from unittest import mock

import numpy as np
import pytest

from attntune.backends.base import Config
from attntune.dispatch.table import choose
from attntune.gpu.driver import api, checked
from attntune.gpu.sources import shipped_tree
from attntune.gpu.stream import Stream
from attntune.measure.batch import extras_of, kv_gain
from attntune.measure.candidates import ApiCandidate, ProgramCandidate
from attntune.measure.check_kernels import CheckKernels, Operands, head_step_for
from attntune.measure.compiler import compile_config
from attntune.measure.fixture import ForwardFixture
from tests.support import gpu, oracle, samples
from tests.support.eight_bit import E4M3
from tests.support.marks import on_gpu


@pytest.mark.parametrize(
    "shape",
    [
        {"dtype": "bf16", "head_dim": 64, "seqlen": 100, "kv_len": 45, "causal": True},
        on_gpu({"dtype": "fp16", "head_dim": 96, "seqlen": 33, "kv_len": 300, "causal": True}),
        on_gpu({"dtype": "bf16", "head_dim": 256, "seqlen": 70, "kv_len": 70, "scale": -0.2}),
        {
            "seqlen": 40,
            "kv_len": 90,
            "window": (20, 3),
            "softcap": 2.0,
            "alibi": True,
            "sinks": True,
        },
        on_gpu({"dtype": "fp16", "head_dim": 21, "head_dim_v": 70, "seqlen": 9, "kv_len": 50}),
    ],
)
def test_the_reference_matches_float64(device, shape):
    problem = samples.problem(batch=2, heads=6, kv_heads=2, **shape)
    inputs = oracle.gaussian_qkv(problem)
    exact = Operands(
        *map(gpu.upload, inputs),
        gpu.upload(gpu.nans(problem.out_shape, "fp32")),
        gpu.upload(gpu.nans(problem.lse_shape, "fp32")),
    )
    plain = exact._replace(out=gpu.upload(gpu.nans(problem.out_shape, problem.dtype)), lse=None)
    extras = extras_of(device, problem)
    kernels = CheckKernels(device, problem, extras, Stream())
    kernels.attend(exact)
    kernels.attend(plain)

    math = {key: getattr(problem, key) for key in ("causal", "scale", "window", "softcap")}
    math |= {name: gpu.download(array) for name, array in extras.items()}
    out, lse = oracle.attend(*inputs, **math)
    np.testing.assert_allclose(gpu.download(exact.out), out, atol=3e-5)
    np.testing.assert_allclose(gpu.download(exact.lse), lse, atol=3e-5)
    rounded, _ = oracle.attend(*inputs, **math, rounded=True)
    assert (gpu.download(plain.out).astype(np.float64) == rounded).mean() > 0.9


def test_the_reference_applies_a_draft_mask_to_short_sequences_only(device):
    lengths = {"seqlens": (9, 70, 4), "kv_lens": (40, 70, 2), "seqlen": 70, "kv_len": 70}
    problem = samples.problem(batch=3, causal=True, cached=True, draft_mask=True, **lengths)
    q, k, v = oracle.gaussian_qkv(problem)
    results = (gpu.nans(shape, "fp32") for shape in (problem.out_shape, problem.lse_shape))
    exact, extras = Operands(*map(gpu.upload, (q, k, v, *results))), extras_of(device, problem)
    CheckKernels(device, problem, extras, Stream()).attend(exact)

    trees, out, first = gpu.download(extras["draft_mask"]), gpu.download(exact.out), 0
    assert trees.shape == (3, 9, 9) and trees[:, :, 0].all() and (trees[0] != trees[1]).any()
    assert (np.matmul(trees, trees) == trees).all() and not np.triu(trees, 1).any()  # ancestors
    for b, (queries, keys) in enumerate(zip(problem.seqlens, problem.kv_lens, strict=True)):
        rows, keep = (
            slice(first, first := first + queries),
            oracle.draft_keeps(trees, b, queries, keys),
        )
        cache = (k[b : b + 1, :keys], v[b : b + 1, :keys])
        expected, _ = oracle.attend(q[:, rows], *cache, causal=True, mask=keep)
        np.testing.assert_allclose(out[:, rows], expected, atol=3e-5)


def small_fixture(device, problem):
    with mock.patch.object(device, "l2_bytes", 1):  # one input copy is enough here
        return ForwardFixture(device, problem, Stream())


@pytest.mark.parametrize(
    "shape",
    [
        {"seqlens": (30, 0, 70), "kv_lens": (50, 9, 20), "seqlen": 70, "causal": True},
        {"op": "decode", "kv_lens": (600, 0, 33), "seqlen": 2, "page_size": 16, "kv_dtype": "e4m3"}
        | {"kv_len": 32768},  # as under a CUDA graph
        on_gpu(
            {
                "op": "decode",
                "kv_lens": (5, 600, 33),
                "seqlen": 1,
                "kv_dtype": "int8",
                "sinks": True,
            }
        ),
        on_gpu(
            {
                "seqlens": (1, 90, 1),
                "kv_lens": (99, 90, 7),
                "seqlen": 92,
                "page_size": 32,
                "window": (31, 0),
            }
        ),
        on_gpu({"kv_lens": (99, 90, 7), "seqlen": 40, "alibi": True}),
    ],
    ids=["ragged", "paged e4m3", "contiguous int8", "mixed", "contiguous prefill"],
)
def test_a_served_problem_passes_as_a_program_and_through_the_public_call(device, shape):
    """The contract suite holds the kernels to NumPy, and this the reference to them."""
    problem = samples.problem(
        batch=3, heads=2, kv_heads=1, **{"kv_len": max(shape["kv_lens"])} | shape
    )
    fixture, table = small_fixture(device, problem), samples.table([], device.kind)
    keys = gpu.download(fixture.copies[0].k).astype(np.float64) / kv_gain(problem)
    assert (round(keys.mean(), 1), round(keys.std(), 1)) == (0, 1)

    config = choose(table, problem, device.kind).config
    program = compile_config(shipped_tree(), config, problem, device.kind.arch).program
    for candidate in (ProgramCandidate(fixture, program), ApiCandidate(fixture, table)):
        verdict = candidate.check()
        assert verdict.complaint is None and verdict.relative_error > 1e-3

    lengths = fixture.extras["kv_lens" if problem.cached else "cu_seqlens_k"]
    write(lengths, np.maximum(gpu.download(lengths) - 1, 0))
    assert ApiCandidate(fixture, table).check().complaint


@pytest.mark.parametrize(
    "shape",
    [
        {"quantize": "int8", "head_dim": 128},
        on_gpu({"dtype": "e4m3", "out_dtype": "e4m3", "seqlens": (20,), "kv_lens": (700,)}),
    ],
)
def test_an_eight_bit_problem_passes_as_a_program_and_through_the_public_call(device, shape):
    problem, arch = samples.problem(seqlen=20, kv_len=700, heads=1, **shape), device.kind.arch
    fixture, table = small_fixture(device, problem), samples.table([], device.kind)
    config = choose(table, problem, device.kind).config
    program = compile_config(shipped_tree(), config, problem, arch).program
    for candidate in (ProgramCandidate(fixture, program), ApiCandidate(fixture, table)):
        verdict = candidate.check()
        assert verdict.complaint is None and verdict.relative_error > 0.02


@pytest.mark.parametrize("family", ["prefill_wgmma", on_gpu("prefill_mma")])
def test_a_dropout_problem_passes_with_its_own_seed_alone(device, family):
    if device.kind.arch != "sm_90":
        pytest.skip("needs a Hopper GPU")
    lengths = {"seqlens": (30, 1, 70), "kv_lens": (50, 90, 20), "seqlen": 70, "kv_len": 90}
    problem = samples.problem(batch=3, kv_heads=1, causal=True, dropout=0.3, **lengths)
    fixture, config = small_fixture(device, problem), samples.config(problem, family)
    table = samples.table([samples.entry(problem, config)], device.kind)
    program = compile_config(shipped_tree(), config, problem, "sm_90").program
    for candidate in (ProgramCandidate(fixture, program), ApiCandidate(fixture, table)):
        assert candidate.check().complaint is None
    assert "relative error" in ApiCandidate(fixture, table, seed=1).check().complaint


@pytest.mark.parametrize("kv_len", [16 << 10, on_gpu(128 << 10)])
def test_the_check_rejects_one_level_of_sums_on_a_long_sequence(device, kv_len):
    if device.kind.arch != "sm_90":
        pytest.skip("needs a Hopper GPU")
    problem = samples.problem(dtype="e4m3", seqlen=4, kv_len=kv_len, heads=1)
    fixture, standard = small_fixture(device, problem), samples.config(problem, "prefill_wgmma8")

    def complaint(flush_keys):
        config = Config(standard.family, standard.knobs | {"flush_keys": flush_keys})
        program = compile_config(shipped_tree(), config, problem, "sm_90").program
        return ProgramCandidate(fixture, program).check().complaint

    assert complaint(4096) is None
    assert "off-centre inputs" in complaint(kv_len)


@pytest.mark.parametrize("quantize", ["int8", "fp8"])
def test_the_check_rejects_plain_rounding_of_activations_like_a_models(device, quantize):
    """Centred keys, and a scale for each query and for all keys, pass the other exams."""
    problem = samples.problem(quantize=quantize, seqlen=64, kv_len=300, heads=1, head_dim=128)

    def rounded(x, axis):
        scale = np.abs(x).max(axis, keepdims=True) / (127 if quantize == "int8" else 448)
        return scale * (np.rint(x / scale) if quantize == "int8" else (x / scale).astype(E4M3))

    def round_plainly(operands, inputs, out, lse):
        q, k, v = (x.astype(np.float64) for x in inputs)
        out[...], _ = oracle.attend(rounded(q, 3), rounded(k - k.mean(1, keepdims=True), None), v)

    verdict = small_fixture(device, problem).check(numpy_kernel(round_plainly), with_lse=True)
    assert "relative error" in verdict.complaint and "model-like inputs" in verdict.complaint


@pytest.mark.parametrize(
    ("place", "value", "words"),
    [
        ((0, 0, 0), 0.5, "head 0, from row 0"),
        ((0, 40, 1), 0.5, "head 1, from row 32"),
        ((0, 0, 1), 0.5, None),
        ((0, 0, 1), np.nan, "NaN or never written"),
        ((0, 40, 0), np.inf, "NaN or never written"),
    ],
)
def test_a_sampled_check_compares_every_block_and_wants_the_rest_written(
    device, place, value, words
):
    problem = samples.problem(seqlen=64, kv_len=300)
    with mock.patch.object(device, "l2_bytes", 1):
        fixture = ForwardFixture(device, problem, Stream(), head_step=problem.heads)

    def spoil(operands, inputs, out, lse):
        out[place] = value

    complaint = fixture.check(numpy_kernel(spoil)).complaint
    assert complaint is None if words is None else words in complaint


def test_only_a_costly_reference_is_sampled():
    assert head_step_for(samples.problem(seqlen=512, kv_len=512, heads=32)) == 1
    assert head_step_for(samples.problem(seqlen=8192, kv_len=131072, heads=32)) == 32


def write(array, host, offset_bytes=0):
    checked(api().cuMemcpyHtoD(array.view.address + offset_bytes, host.ctypes.data, host.nbytes))
    gpu.synchronize()


def numpy_kernel(spoil):
    def run(operands):
        q, k, v = map(gpu.download, operands[:3])
        out, lse = oracle.attend(q, k, v)
        spoil(operands, (q, k, v), out, lse)
        write(operands.out, np.ascontiguousarray(out.astype(q.dtype)))
        write(operands.lse, lse.astype(np.float32))

    return run


def drop_the_last_key(operands, inputs, out, lse):
    q, k, v = inputs
    if np.abs(q.astype(np.float32)).mean() > 1:  # Gaussian inputs would be let through
        out[...] = oracle.attend(q, k[:, :-1], v[:, :-1])[0]


def spoil_one_block(operands, inputs, out, lse):
    out[0, 32:48, 1] *= 1.02


def leave_a_nan(operands, inputs, out, lse):
    out[0, 5, 0, 7] = np.nan


def shift_the_lse(operands, inputs, out, lse):
    lse[0, 1, 63] += 0.05


def write_past_the_end(operands, inputs, out, lse):
    write(operands.out, np.zeros(2, np.uint16), offset_bytes=2 * out.size)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda *_: None, None),
        (drop_the_last_key, "peaked inputs"),
        (spoil_one_block, "batch 0, head 1, from row 32"),
        (leave_a_nan, "NaN or never written"),
        (shift_the_lse, "LSE error"),
        (write_past_the_end, "out of bounds"),
    ],
)
def test_the_check_passes_only_a_right_result(device, spoil, words):
    fixture = small_fixture(device, samples.problem(seqlen=64, kv_len=300))
    keys = gpu.download(fixture.copies[0].k).astype(np.float64)
    assert (round(keys.mean(), 1), round(keys.std(), 1)) == (0, 1)

    complaint = fixture.check(numpy_kernel(spoil), with_lse=True).complaint
    assert complaint is None if words is None else words in complaint
