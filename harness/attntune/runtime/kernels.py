"""The shipped kernels, compiled and loaded once per GPU."""

import ctypes
import functools
import math

from attntune.gpu import cache
from attntune.gpu.device import Device
from attntune.gpu.kernel import Arguments, Kernel
from attntune.gpu.memory import View, element_bytes
from attntune.gpu.sources import KernelSpec, shipped_tree
from attntune.gpu.stream import outside_capture

_THREADS, _BLOCKS_PER_SM = 256, 8
_ELEMENTS = {1: "char", 2: "short", 4: "int"}


@functools.cache
def loaded_kernel(
    device: Device, spec: KernelSpec, threads: int, smem_bytes: int = 0, dependent: bool = False
) -> Kernel:
    cubin = cache.build(shipped_tree(), spec).cubin
    with device.current(), outside_capture():
        return Kernel(cubin, spec.entry, threads, smem_bytes, dependent)


def launch_over(
    items: int, device: Device, spec: KernelSpec, params: ctypes.Structure, stream: int
) -> None:
    """For a kernel whose threads stride through the items."""
    blocks = min(math.ceil(items / _THREADS), _BLOCKS_PER_SM * device.kind.sm_count)
    if blocks:
        loaded_kernel(device, spec, _THREADS).launch(blocks, Arguments.of(params), stream)


class _CopyParams(ctypes.Structure):
    _fields_ = (
        ("source", ctypes.c_uint64),
        ("destination", ctypes.c_uint64),
        ("shape", ctypes.c_int64 * 4),
        ("source_strides", ctypes.c_int64 * 4),
        ("destination_strides", ctypes.c_int64 * 4),
    )


def copy_tensor(device: Device, source: View, destination: View, stream: int) -> None:
    """For up to four axes."""
    defines = (("ELEMENT", _ELEMENTS[element_bytes(source.dtype)]),)
    axes = (source.shape, source.strides, destination.strides)
    params = _CopyParams(source.address, destination.address, *((1, 1, 1, *a)[-4:] for a in axes))
    spec = KernelSpec("strided_copy.cu", device.kind.arch, defines)
    launch_over(math.prod(source.shape), device, spec, params, stream)
