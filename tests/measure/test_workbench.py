"""The kernels that judge the families, judged in their turn by NumPy."""

import numpy as np
import pytest

from attntune.gpu.driver import api, checked
from attntune.gpu.stream import Stream
from attntune.measure.check_kernels import CheckKernels, Operands
from attntune.measure.workbench import Workbench
from tests.support import gpu, oracle, samples

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "shape",
    [
        {"dtype": "bf16", "head_dim": 64, "seqlen": 100, "kv_len": 45, "causal": True},
        {"dtype": "fp16", "head_dim": 96, "seqlen": 33, "kv_len": 300, "causal": True},
        {"dtype": "bf16", "head_dim": 256, "seqlen": 70, "kv_len": 70, "scale": -0.2},
        {"dtype": "fp16", "head_dim": 21, "head_dim_v": 70, "seqlen": 9, "kv_len": 50},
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
    kernels = CheckKernels(device, problem, Stream())
    kernels.attend(exact)
    kernels.attend(plain)

    out, lse = oracle.attend(*inputs, problem.causal, problem.scale)
    np.testing.assert_allclose(gpu.download(exact.out), out, atol=3e-5)
    np.testing.assert_allclose(gpu.download(exact.lse), lse, atol=3e-5)
    rounded, _ = oracle.attend(*inputs, problem.causal, problem.scale, rounded=True)
    assert (gpu.download(plain.out).astype(np.float64) == rounded).mean() > 0.9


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
    device.l2_bytes, real = 1, device.l2_bytes  # one input copy is enough here
    bench = Workbench(device, samples.problem(seqlen=64, kv_len=2000), Stream())
    device.l2_bytes = real
    keys = gpu.download(bench.copies[0].k).astype(np.float64)
    assert (round(keys.mean(), 1), round(keys.std(), 1)) == (0, 1)

    complaint = bench.check(numpy_kernel(spoil), with_lse=True).complaint
    assert complaint is None if words is None else words in complaint
