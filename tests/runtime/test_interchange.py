"""Arrays of libraries that attntune knows only through DLPack or the array interface."""

import ctypes
import importlib.util
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import attntune
from attntune.gpu.device import open_device
from attntune.gpu.driver import api
from attntune.gpu.stream import Graph, Stream
from attntune.runtime import arrays, interchange
from tests.support import gpu, oracle, samples

PROBLEM = samples.problem(dtype="fp16", seqlen=20)
INPUTS = oracle.gaussian_qkv(PROBLEM)


def by_interface(array, **changes):
    return SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__ | changes)


class ByDlpack:
    def __init__(self, array, flags):
        self._shape = (ctypes.c_int64 * 4)(*array.view.shape)
        tensor = interchange.DLTensor(array.view.address, 2, 0, 4, 2, 16, 1, self._shape)
        self._managed = interchange.DLManagedTensorVersioned((1, 0), flags=flags, tensor=tensor)

    def __dlpack_device__(self):
        return (2, 0)

    def __dlpack__(self, stream, max_version):
        kinds = (ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
        capsule = ctypes.PYFUNCTYPE(*kinds)(("PyCapsule_New", ctypes.pythonapi))
        return capsule(ctypes.addressof(self._managed), b"dltensor_versioned", None)


@pytest.fixture
def tensors(device, monkeypatch):
    monkeypatch.setattr(interchange, "device_of", lambda _: 0)  # which the emulator cannot tell
    return [gpu.upload(x) for x in (*INPUTS, np.zeros_like(INPUTS[0]))]


def test_an_out_that_is_read_only_is_refused_and_such_inputs_are_taken(tensors):
    *inputs, out = tensors
    frozen = by_interface(out, data=(out.view.address, True))
    both = ByDlpack(out, flags=0)  # as JAX's, whose DLPack does not say so
    both.__cuda_array_interface__ = frozen.__cuda_array_interface__
    for read_only in (frozen, ByDlpack(out, flags=1), both):
        with pytest.raises(ValueError, match="out is read-only"):
            attntune.attention(*inputs, out=read_only)
    assert not gpu.download(out).any()
    attntune.attention(*(ByDlpack(x, flags=1) for x in inputs), out=ByDlpack(out, flags=0))
    oracle.assert_right(gpu.download(out), None, *INPUTS)


def test_a_producers_stream_is_awaited_and_then_waits_and_the_lse_names_ours(tensors, monkeypatch):
    orders = []
    for module in (arrays, interchange):
        monkeypatch.setattr(module, "order_streams", lambda *streams: orders.append(streams))
    *inputs, out = tensors
    attntune.attention(*inputs, out=out)
    _, lse = attntune.attention(*inputs, out=by_interface(out, stream=77), return_lse=True)
    assert orders[0] == (77, 0) and orders[-1] == (0, 77)
    assert lse.__cuda_array_interface__["stream"] == 1

    orders.clear()
    attntune.merge_states([by_interface(out, stream=77)], [lse])
    assert orders == [(77, 0), (0, 77)]


@pytest.mark.gpu
@pytest.mark.large
def test_a_producer_that_reads_out_at_once_sees_the_result(device):
    problem = samples.problem(dtype="fp16", seqlen=16384, heads=16, head_dim=128)
    inputs = [gpu.upload(x) for x in oracle.gaussian_qkv(problem)]
    out, copy = (gpu.upload(gpu.nans(problem.out_shape, "fp16")) for _ in range(2))
    attntune.attention(*inputs, out=copy)
    expected, producer, ours = gpu.download(copy), Stream(), Stream()
    attntune.attention(*inputs, out=by_interface(out, stream=producer.handle), stream=ours.handle)
    api().cuMemcpyDtoDAsync(copy.view.address, out.view.address, problem.out_bytes, producer.handle)
    np.testing.assert_array_equal(gpu.download(copy), expected)


@pytest.mark.gpu
@pytest.mark.large
def test_an_lse_that_attntune_allocates_does_not_break_a_capture(tensors):
    *inputs, out = tensors
    cuda, stream = api(), Stream()
    strict = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
    lses = []

    def enqueue():
        given = [by_interface(x, stream=1) for x in inputs]
        lses.append(attntune.attention(*given, out=out, stream=stream.handle, return_lse=True)[1])

    enqueue()
    garbage = [lses.pop(), Stream(), Graph(stream, enqueue)]
    assert not cuda.cuStreamBeginCapture(stream.handle, strict)[0]
    garbage.clear()
    enqueue()
    assert not cuda.cuStreamEndCapture(stream.handle)[0]
    Graph(stream, enqueue).replay()
    assert lses[-1].__cuda_array_interface__["stream"] == stream.handle
    oracle.assert_right(gpu.download(out), gpu.download(lses[-1]), *INPUTS)


def attend_to_jax_arrays():
    import jax.numpy as jnp

    open_device(0).make_current()
    out = gpu.upload(np.zeros_like(INPUTS[0]))
    attntune.attention(*map(jnp.asarray, INPUTS), out=out)
    oracle.assert_right(gpu.download(out), None, *INPUTS)
    for dtype in (jnp.float16, jnp.bfloat16):
        q, k, v = (jnp.asarray(x, dtype) for x in INPUTS)
        with pytest.raises(ValueError, match="out is read-only"):
            attntune.attention(q, k, v, out=jnp.zeros_like(q))


@pytest.mark.gpu
@pytest.mark.large
def test_jax_arrays_are_read_and_never_written(device):
    """In a process of its own, as JAX's threads break the CUDA graph captures of later tests."""
    if not importlib.util.find_spec("jax"):
        pytest.skip("needs JAX")
    script = f"from {__name__} import attend_to_jax_arrays as run; run()"
    variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=os.environ | variables, check=True)
