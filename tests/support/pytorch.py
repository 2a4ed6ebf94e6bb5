"""PyTorch on the GPU or, where there is none, its CPU tensors in the emulator.

Importing this skips the test module if PyTorch is missing.
"""

import functools

import ml_dtypes
import numpy as np
import pytest

from tests.conftest import why_no_gpu
from tests.emulator.driver import adopt
from tests.support import gradients

torch = pytest.importorskip("torch", reason="needs PyTorch")

from attntune.integrations import support  # noqa: E402
from attntune.integrations.pytorch import arrays  # noqa: E402


def _adopted(tensor):
    storage = tensor.untyped_storage()
    adopt(storage.data_ptr(), storage.nbytes())
    return tensor.data_ptr()


class TorchOnCpu(arrays.TorchLibrary):
    """Takes the host's memory for that of GPU 0. Its new tensors start as NaN."""

    def current_stream(self, device):
        return 0

    def _current_device(self):
        return 0

    def read(self, tensors, stream):
        for tensor in filter(torch.is_tensor, tensors.values()):
            _adopted(tensor)
        return super().read(tensors, stream)

    def addresses(self, tensors):
        return list(map(_adopted, tensors))

    def view(self, tensor, name):
        plain = isinstance(tensor, torch.Tensor) and not tensor.is_meta
        return super().view(_AsIfOnGpu(tensor) if plain else tensor, name)

    def empty(self, shape, dtype, device, stream):
        tensor = torch.empty(shape, dtype=arrays.DTYPES[dtype])
        tensor.untyped_storage().fill_(0xFF)
        return tensor, _adopted(tensor)

    def empty_like(self, tensor, shape):
        return self.empty(shape, self.view(tensor, "q").dtype, 0, 0)

    def borrow(self, size_bytes, device, stream):
        return self.empty((size_bytes,), "int8", device, stream)


class _AsIfOnGpu:
    __class__, is_cuda = torch.Tensor, True  # the first is for isinstance()

    def __init__(self, tensor):
        self.get_device, self.data_ptr = lambda: 0, functools.partial(_adopted, tensor)
        self.shape, self.stride, self.dtype = tensor.shape, tensor.stride, tensor.dtype
        self.is_neg = tensor.is_neg


@pytest.fixture(autouse=True)
def torch_device(device, monkeypatch):
    """A test module imports this to use it."""
    if why_no_gpu():
        monkeypatch.setattr(arrays.TORCH, "__class__", TorchOnCpu)
        monkeypatch.setattr(support, "KERNEL_DEVICE", "cpu")
    elif not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    support.why_unsupported.cache_clear()
    torch.manual_seed(0)
    torch.compiler.reset()
    return DEVICE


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
