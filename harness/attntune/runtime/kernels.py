"""The shipped kernels, compiled and loaded once per GPU."""

import ctypes
import functools
import math

from attntune.gpu import cache
from attntune.gpu.device import Device
from attntune.gpu.kernel import Arguments, Kernel
from attntune.gpu.memory import View
from attntune.gpu.sources import KernelSpec, shipped_tree
from attntune.gpu.stream import outside_capture

_COPY_THREADS = 256
_COPY_BLOCKS_PER_SM = 8


@functools.cache
def loaded_kernel(device: Device, spec: KernelSpec, threads: int, smem_bytes: int = 0) -> Kernel:
    cubin = cache.build(shipped_tree(), spec).cubin
    with device.current(), outside_capture():
        return Kernel(cubin, spec.entry, threads, smem_bytes)


class _CopyParams(ctypes.Structure):
    _fields_ = (
        ("source", ctypes.c_uint64),
        ("destination", ctypes.c_uint64),
        ("shape", ctypes.c_int64 * 4),
        ("source_strides", ctypes.c_int64 * 4),
        ("destination_strides", ctypes.c_int64 * 4),
    )


def copy_tensor(device: Device, source: View, destination: View, stream: int) -> None:
    kernel = loaded_kernel(device, KernelSpec("strided_copy.cu", device.kind.arch), _COPY_THREADS)
    params = _CopyParams(
        source.address,
        destination.address,
        tuple(source.shape),
        tuple(source.strides),
        tuple(destination.strides),
    )
    blocks = math.ceil(math.prod(source.shape) / _COPY_THREADS)
    most = _COPY_BLOCKS_PER_SM * device.kind.sm_count
    kernel.launch(min(blocks, most), Arguments.of(params), stream)
