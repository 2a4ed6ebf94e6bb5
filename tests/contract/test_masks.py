"""What every family that takes a mask or a bias must do, forward and backward."""

import functools

import ml_dtypes
import numpy as np
import pytest

import attntune
from attntune.runtime import execute
from tests.support import gpu, gradients
from tests.support.marks import on_gpu
from tests.support.masked import FORWARD, MASKED, Masked, patchwork


def configs(having=None, among=MASKED, also=True):
    """Without `also`, those with every feature are left to the GPU."""
    return pytest.mark.parametrize(
        "name",
        [
            on_gpu(name) if entry.gpu_only or not (also or "everything" not in name) else name
            for name, entry in among.items()
            if having is None or having in entry.problem
        ],
    )


@pytest.fixture
def masked(device, monkeypatch):
    return functools.partial(Masked, device, monkeypatch)


@configs()
@pytest.mark.parametrize(
    ("batch", "q_len", "kv_len", "causal"),
    [(2, 270, 397, False), (1, 200, 136, True), (1, 1, 70, False), on_gpu(1, 500, 900, True)],
)
def test_empty_full_and_partial_blocks(masked, name, batch, q_len, kv_len, causal):
    case = masked(name, batch, q_len, kv_len, causal=causal)
    case.assert_right(case.run())


@configs(also=False)
@pytest.mark.parametrize(
    "shape",
    [(2, 1, 1, 200), (1, 4, 70, 200), (70, 1), on_gpu((200,)), on_gpu((2, 4, 1, 1)), on_gpu(())],
    ids=str,
)
def test_they_broadcast(masked, name, shape):
    case = masked(name, 2, 70, 200, heads=4)
    case.reshape(shape)
    found = case.run()
    if case.problem.bias_grad and shape[-1:] != (200,):
        # The softmax ignores such a bias, unless sinks take part, so only rounding errors are left.
        rows = 2 * 4 * 70 / found["d_bias"].size
        assert case.problem.sinks or np.abs(found["d_bias"]).max() < 0.1 * rows**0.5
        found = {name: x for name, x in found.items() if name != "d_bias" or case.problem.sinks}
    gradients.assert_right(found, **case.inputs, **case.options)


@configs("fp32_bias")
def test_a_float32_bias_that_all_queries_share(masked, name):
    case = masked(name, 1, 150, 104)
    case.reshape((104,))
    case.assert_right(case.run())


@configs("mask", also=False)
def test_empty_blocks_are_never_read(masked, name):
    """The kept keys lie thousands apart, in different words of the index."""
    case = masked(name, 1, 40, 6600, heads=2, kv_heads=1)
    case.reshape((6600,))
    case.mask = np.isin(np.arange(6600), [*range(60, 200), 4300, 6599])
    k, v = (case.inputs[side].copy() for side in "kv")
    for poisoned in (k, v):
        poisoned[:, 384:4224] = poisoned[:, 4416:6528] = np.nan
    case.assert_right(case.run(k=gpu.upload(k), v=gpu.upload(v)))


@configs(also=False)
@pytest.mark.parametrize("kv_len", [0, 100])
def test_no_key_at_all_gives_zeros(masked, name, kv_len):
    case = masked(name, 1, 70, kv_len, sinks=False)
    case.mask[...], case.bias[...] = False, -np.inf
    for result, values in case.run().items():
        assert (values.astype(np.float32) == (-np.inf if result == "lse" else 0)).all(), result


def with_huge_rows(case):
    """Additive masks are made of such numbers. Past 1e9, a row weighs its keys evenly."""
    limits = ml_dtypes.finfo(case.bias.dtype)
    case.mask[...] = True
    case.bias[..., 90:] = limits.min
    for row, value in enumerate((limits.min, limits.max, -1e30, -1e9, 1e9, -65504, -1e4, 3e3)):
        case.bias[..., 5 + 13 * row, :] = np.clip(value, float(limits.min), float(limits.max))
    return case


@configs("bias")
def test_a_huge_finite_bias_is_a_number_like_any_other(masked, name):
    case = with_huge_rows(masked(name, 1, 140, 200))
    case.assert_right(case.run())


@configs("bias", {name: entry for name, entry in FORWARD.items() if name != "sm75-both"})  # in fp16
def test_the_forward_pass_saves_what_a_huge_lse_lacks(masked, name, monkeypatch):
    monkeypatch.setattr(execute, "_OUT_AND_LSE", ("out", "lse", "lse_residual"))
    case = with_huge_rows(masked(name, 1, 100, 200, heads=2, kv_heads=1))
    expected = gradients.differentiate(**case.inputs, **case.options)
    huge = np.abs(expected.lse) >= 1e8
    assert huge.sum() >= 4
    residual = case.run()["lse"]  # the last result
    np.testing.assert_allclose(residual[huge], expected.lse_residual[huge], atol=1e-3)


@configs("bias", also=False)
def test_a_strided_bias(masked, name):
    case = masked(name, 2, 40, 72)
    wide = gpu.Mirror(np.pad(case.bias, [(0, 0), (0, 0), (0, 0), (8, 16)], constant_values=np.nan))
    by_keys = gpu.Mirror(np.ascontiguousarray(case.bias.swapaxes(2, 3)))
    case.assert_right(case.run(bias=wide.twin(wide.host[..., 8:80])))
    case.run(bias=by_keys.twin(by_keys.host.swapaxes(2, 3)))  # the next finds its launch prepared
    case.assert_right(case.run(bias=by_keys.twin(by_keys.host.swapaxes(2, 3))))


def test_one_block_mask_serves_every_tile_and_gives_the_bits_of_its_booleans(masked):
    keep = gpu.Mirror(patchwork((1, 4, 300, 200)))
    transposed = keep.host.swapaxes(2, 3)
    block_mask = attntune.BlockMask.from_dense(keep.twin(transposed))
    assert block_mask.shape == (1, 4, 200, 300)
    for name in ("mma-both", "wgmma-mask"):
        case = masked(name, 1, 200, 300)
        case.mask = transposed
        found, from_booleans = case.run(mask=block_mask), case.run()
        case.assert_right(found)
        assert found["out"].tobytes() == from_booleans["out"].tobytes()


def test_the_longest_tiles_come_first(device):
    lengths = np.array([3, 9, 0, 5, 9, 1]).repeat(64)
    keep = np.arange(640) < 64 * lengths[:, None]
    index = gpu.download(attntune.BlockMask.from_dense(gpu.upload(keep))._tensors["mask_index"])
    by_queries = index[: 6 * 8].reshape(6, 8)
    assert by_queries[:, 2].tolist() == [3, 9, 0, 5, 9, 1]
    assert by_queries[::-1, 3].tolist() == [4, 1, 3, 0, 5, 2]  # tiles of one band
    assert by_queries[2::-1, 4].tolist() == [2, 0, 1]  # and of two


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"mask": np.ones((40, 71), bool)}, r"mask has shape \(40, 71\).*\(2, 4, 40, 72\)"),
        ({"mask": np.ones((3, 40, 72), bool)}, r"mask has shape \(3, 40, 72\)"),
        ({"mask": np.ones((1, 1, 1, 40, 72), bool)}, "must broadcast to"),
        ({"mask": np.ones((40, 72), np.float32)}, "mask is fp32. Pass booleans.*bias="),
        ({"bias": np.ones((2, 40, 72), np.float32)}, r"bias has shape \(2, 40, 72\)"),
        ({"bias": np.ones((40, 72), bool)}, "bias is bool8. Here it must be fp32 or bf16"),
        ({"bias": np.ones((40, 72), np.float16)}, "bias is fp16"),
        ({"quantize": "int8"}, "mask and bias are for dense batches in fp16 or bf16"),
    ],
)
def test_bad_arguments_are_refused(masked, arguments, complaint):
    given = {k: gpu.upload(x) if isinstance(x, np.ndarray) else x for k, x in arguments.items()}
    with pytest.raises(ValueError, match=complaint):
        masked("mma-both", 2, 40, 72).run(**given)


def test_a_block_mask_fits_only_its_own_lengths(masked):
    block_mask = attntune.BlockMask.from_dense(gpu.upload(np.ones((40, 71), bool)))
    with pytest.raises(ValueError, match=r"mask has shape \(1, 1, 40, 71\)"):
        masked("mma-both", 2, 40, 72).run(mask=block_mask)


@pytest.mark.parametrize(("name", "dtype"), [("mask", bool), ("bias", np.float32)])
def test_a_ragged_batch_takes_neither(device, name, dtype):
    q, out = (gpu.upload(gpu.nans((20, 2, 64), "bf16")) for _ in range(2))
    offsets, extra = gpu.upload(np.int32([0, 20])), {name: gpu.upload(np.ones((20, 20), dtype))}
    with pytest.raises(ValueError, match=r"no cu_seqlens|do not go with a ragged batch"):
        attntune.attention(q, q, q, out=out, cu_seqlens_q=offsets, cu_seqlens_k=offsets, **extra)
