"""The compile cache on disk. Any number of processes can share it."""

import contextlib
import hashlib
import zlib
from pathlib import Path

from attntune import paths
from attntune.files import write_atomically
from attntune.gpu import nvrtc
from attntune.gpu.nvrtc import Build
from attntune.gpu.sources import KernelSpec, KernelTree


def _path_of(tree: KernelTree, spec: KernelSpec) -> Path:
    identity = repr((tree.hash_of(spec.file), spec, nvrtc.FLAGS, nvrtc.version()))
    return paths.cache_dir() / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.build"


def read(tree: KernelTree, spec: KernelSpec) -> Build | None:
    path = _path_of(tree, spec)
    # zlib's checksum turns a damaged file into a miss.
    with contextlib.suppress(OSError, zlib.error):
        log, _, cubin = zlib.decompress(path.read_bytes()).partition(b"\0")
        return Build(cubin, log.decode())
    return None


def build(tree: KernelTree, spec: KernelSpec) -> Build:
    """Compiles, unless the same sources, defines, flags, arch and NVRTC have been seen before."""
    if cached := read(tree, spec):
        return cached
    path = _path_of(tree, spec)
    fresh = nvrtc.compile_kernel(tree, spec)
    with contextlib.suppress(OSError):  # a read-only or full cache only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        contents = fresh.log.encode() + b"\0" + fresh.cubin
        write_atomically(path, zlib.compress(contents), durable=False)
    return fresh
