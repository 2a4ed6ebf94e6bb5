"""The compile cache on disk. Any number of processes can share it."""

import contextlib
import hashlib
import zlib

from attntune import paths
from attntune.files import write_atomically
from attntune.gpu import nvrtc
from attntune.gpu.nvrtc import Build
from attntune.gpu.sources import KernelSpec, KernelTree


def build(tree: KernelTree, spec: KernelSpec) -> Build:
    """Compiles, unless the same sources, defines, flags, arch and NVRTC have been seen before."""
    identity = repr((tree.hash_of(spec.file), spec, nvrtc.FLAGS, nvrtc.version()))
    path = paths.cache_dir() / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.build"
    # zlib's checksum turns a damaged file into a miss.
    with contextlib.suppress(OSError, zlib.error):
        log, _, cubin = zlib.decompress(path.read_bytes()).partition(b"\0")
        return Build(cubin, log.decode())

    fresh = nvrtc.compile_kernel(tree, spec)
    with contextlib.suppress(OSError):  # a read-only or full cache only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        contents = fresh.log.encode() + b"\0" + fresh.cubin
        write_atomically(path, zlib.compress(contents), durable=False)
    return fresh
