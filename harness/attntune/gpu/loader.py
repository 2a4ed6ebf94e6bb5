"""The shipped kernels, compiled once a process and loaded once a GPU."""

import functools

from attntune.errors import StrictError
from attntune.gpu import cache
from attntune.gpu.device import Device
from attntune.gpu.kernel import Kernel
from attntune.gpu.sources import KernelSpec, shipped_tree
from attntune.gpu.stream import outside_capture

cubins: dict[KernelSpec, bytes] = {}  # an exported folder puts its helpers here too
slow: set[KernelSpec] = set()  # those among them that spill, or that ptxas has serialized


def cubin_of(spec: KernelSpec, *, may_compile: bool = True) -> bytes:
    if spec not in cubins:
        build = (cache.build if may_compile else cache.read)(shipped_tree(), spec)
        if build is None:
            raise StrictError(
                f"This call would compile {spec.file}, and the table is strict. Call "
                "table.warm_up() first, or load a folder from `attntune export --format cpp`."
            )
        if build.why_rejected():
            slow.add(spec)
        cubins[spec] = build.cubin
    return cubins[spec]


@functools.cache
def loaded_cubin(
    device: Device, cubin: bytes, entry: str, threads: int, smem_bytes: int, dependent: bool
) -> Kernel:
    with device.current(), outside_capture():
        return Kernel(cubin, entry, threads, smem_bytes, dependent)


def loaded_kernel(
    device: Device, spec: KernelSpec, threads: int, smem_bytes: int = 0, *, may_compile: bool = True
) -> Kernel:
    cubin = cubin_of(spec, may_compile=may_compile)
    return loaded_cubin(device, cubin, spec.entry, threads, smem_bytes, False)
