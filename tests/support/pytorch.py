"""PyTorch on the GPU or, where there is none, its CPU tensors in the emulator.

Importing this skips the test module if PyTorch is missing.
"""

import functools

import ml_dtypes
import numpy as np
import pytest

from attntune.runtime import libraries
from tests.conftest import why_no_gpu
from tests.emulator.driver import adopt
from tests.support import gradients

torch = pytest.importorskip("torch", reason="needs PyTorch")


def _adopted(tensor):
    storage = tensor.untyped_storage()
    adopt(storage.data_ptr(), storage.nbytes())
    return tensor.data_ptr()


class _TorchOnCpu(libraries._Torch):
    """Takes the host's memory for that of GPU 0. Its new tensors start as NaN."""

    def __init__(self, torch):
        super().__init__(torch)
        self._current_stream, self._allocate = lambda device: 0, None

    def read(self, tensors, names, stream):
        for tensor in filter(torch.is_tensor, tensors):
            _adopted(tensor)
        return super().read(tensors, names, stream)

    def describe(self, tensor, name, stream):
        if not isinstance(tensor, torch.Tensor) or tensor.is_meta:
            return super().describe(tensor, name, stream)
        return super().describe(_AsIfOnGpu(tensor), name, stream)

    def empty(self, shape, dtype, device, stream):
        tensor = torch.empty(shape, dtype=self._dtypes[dtype])
        tensor.untyped_storage().fill_(0xFF)
        return tensor, _adopted(tensor)

    def empty_like(self, dense):
        return self.empty(dense.shape, self._names[dense.dtype], 0, 0)


class _AsIfOnGpu:
    __class__, is_cuda = torch.Tensor, True  # the first is for isinstance()

    def __init__(self, tensor):
        self.get_device, self.data_ptr = lambda: 0, functools.partial(_adopted, tensor)
        self.shape, self.stride, self.dtype = tensor.shape, tensor.stride, tensor.dtype
        self.requires_grad = tensor.requires_grad


@pytest.fixture(autouse=True)
def torch_device(device, monkeypatch):
    """A test module imports this to use it."""
    if why_no_gpu():
        monkeypatch.setattr(libraries, "_Torch", _TorchOnCpu)
    elif not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    libraries.library_of.cache_clear()
    torch.manual_seed(0)
    torch.compiler.reset()
    yield DEVICE
    libraries.library_of.cache_clear()


DEVICE = "cpu" if why_no_gpu() else "cuda"


def randn(*shape, dtype=torch.bfloat16, grad=False):
    return torch.randn(shape, device=DEVICE).to(dtype).requires_grad_(grad)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def host(tensor):
    values = tensor.detach().float().cpu().numpy()
    types = {torch.bfloat16: ml_dtypes.bfloat16, torch.float16: np.float16}
    return values.astype(types.get(tensor.dtype, np.float32))


def assert_trained_right(found, q, k, v, d_out, d_lse=None, **options):
    """`found` maps some of "out", "lse", "dq", "dk", "dv" and "d_sinks" to tensors."""
    options = {name: host(x) if torch.is_tensor(x) else x for name, x in options.items()}
    inputs = (x if x is None else host(x) for x in (q, k, v, d_out, d_lse))
    gradients.assert_right({name: host(x) for name, x in found.items()}, *inputs, **options)
