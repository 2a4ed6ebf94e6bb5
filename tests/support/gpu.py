"""NumPy arrays on the GPU, with their strides, and without any tensor library."""

import ml_dtypes
import numpy as np

import attntune
from attntune.gpu.device import open_device
from attntune.gpu.driver import api, checked
from attntune.gpu.memory import Array, Buffer, View
from attntune.runtime import execute
from attntune.runtime.arrays import ANY_LIBRARY
from attntune.runtime.call import Call
from tests.support.oracle import DTYPES

_OTHERS = {
    "fp32": np.float32,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "bool8": np.bool_,
    "int8": np.int8,
    "int32": np.int32,
    "int64": np.int64,
}
_NUMPY = DTYPES | {name: np.dtype(kind) for name, kind in _OTHERS.items()}


def synchronize():
    checked(api().cuCtxSynchronize())


class Mirror:
    """A dense host array's copy on the GPU. Any NumPy view of the host array has a twin there."""

    def __init__(self, host):
        self.host = host
        self.buffer = Buffer(open_device(0), host.nbytes)
        self.push()

    def push(self):
        if self.host.size:
            checked(
                api().cuMemcpyHtoD(self.buffer.address, self.host.ctypes.data, self.host.nbytes)
            )
        synchronize()

    def pull(self):
        self.host[...] = download(self.twin())
        return self.host

    def twin(self, view=None):
        view = self.host if view is None else view
        address = self.buffer.address + view.ctypes.data - self.host.ctypes.data
        strides = tuple(stride // view.itemsize for stride in view.strides)
        dtype = next(name for name, dtype in _NUMPY.items() if dtype == view.dtype)
        return Array(self.buffer, View(address, view.shape, strides, dtype, 0))


def upload(host):
    return Mirror(np.ascontiguousarray(host)).twin()


def download(array):
    """For dense arrays."""
    host = np.empty(array.view.shape, _NUMPY[array.view.dtype])
    synchronize()
    if host.size:
        checked(api().cuMemcpyDtoH(host.ctypes.data, array.view.address, host.nbytes))
    return host


def nans(shape, dtype):
    return np.full(shape, np.nan, _NUMPY.get(dtype, dtype))


def run(q, k, v, **options):
    """attention() from host arrays to host arrays."""
    out = upload(nans((*q.shape[:3], v.shape[3]), q.dtype))
    inputs = [upload(x) for x in (q, k, v)]
    _, lse = attntune.attention(*inputs, out=out, return_lse=True, **options)
    return download(out), download(lse)


def backward(**arguments):
    """The runtime's backward pass, with its tensors and options by name."""
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Array)}
    options = {name: x for name, x in arguments.items() if name not in tensors and x is not None}
    return execute.backward(ANY_LIBRARY, Call({"q": tensors["q"], **tensors}, **options))
