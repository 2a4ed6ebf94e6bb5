import dataclasses
import hashlib
import os
import random
import subprocess
import sys

import pytest

from attntune.errors import CompileError
from attntune.gpu import cache
from attntune.gpu import nvrtc as compiler
from attntune.gpu.sources import KernelSpec, KernelTree

SPEC = KernelSpec("fill.cu", "sm_90", (("EXTRA", "1"),))


@pytest.fixture
def sources(tmp_path, monkeypatch, nvrtc):
    monkeypatch.setenv("ATTNTUNE_CACHE", str(tmp_path / "cache"))
    kernel = 'extern "C" __global__ void fill(int* p) { *p = kValue + EXTRA; }'
    (tmp_path / "fill.cu").write_text(f'#include "outer.cuh"\n{kernel}\n')
    (tmp_path / "outer.cuh").write_text('#include "inner.cuh"\n')
    (tmp_path / "inner.cuh").write_text("constexpr int kValue = 1;\n")
    return tmp_path


@pytest.fixture
def compiles(monkeypatch):
    calls, real = [], compiler.compile_kernel
    monkeypatch.setattr(compiler, "compile_kernel", lambda *a: calls.append(a) or real(*a))
    return calls


def test_a_hit_brings_the_report_and_unrelated_files_do_not_matter(sources, compiles):
    first = cache.build(KernelTree(sources), SPEC)
    (sources / "unrelated.cuh").write_text("// new\n")
    assert cache.build(KernelTree(sources), SPEC) == first
    assert first.registers > 0
    assert len(compiles) == 1


def test_whatever_shapes_the_cubin_is_in_the_key(sources, compiles, monkeypatch):
    cache.build(KernelTree(sources), SPEC)
    cache.build(KernelTree(sources), dataclasses.replace(SPEC, defines=(("EXTRA", "2"),)))
    cache.build(KernelTree(sources), dataclasses.replace(SPEC, arch="sm_80"))
    (sources / "inner.cuh").write_text("constexpr int kValue = 7;\n")
    cache.build(KernelTree(sources), SPEC)
    monkeypatch.setattr(compiler, "version", lambda: "13.9.9")
    cache.build(KernelTree(sources), SPEC)
    assert len(compiles) == 5


def test_a_truncated_file_is_rebuilt(sources):
    first = cache.build(KernelTree(sources), SPEC)
    (file,) = (sources / "cache").iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    assert cache.build(KernelTree(sources), SPEC).cubin == first.cubin


def test_a_cache_that_cannot_be_written_only_costs_time(sources):
    (sources / "cache").write_text("a file in the way")
    assert cache.build(KernelTree(sources), SPEC).cubin


def test_a_compile_error_has_the_compilers_words(sources):
    with pytest.raises(CompileError, match='"EXTRA" is undefined'):
        cache.build(KernelTree(sources), KernelSpec("fill.cu", "sm_90"))


def test_serialized_wgmma_is_noticed():
    log = "ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are"
    assert "C7510" in compiler.Build(b"", f"{log}\n0 bytes spill stores").why_rejected()
    assert compiler.Build(b"", "0 bytes stack frame, 0 bytes spill stores").why_rejected() is None


@pytest.mark.parametrize(("size", "reason"), [(8, None), (16, "spills 16 bytes")])
def test_only_the_smallest_spill_is_tolerated(size, reason):
    build = compiler.Build(b"", f"{size} bytes stack frame, 4 bytes spill stores")
    assert (build.why_rejected(), build.spills) == (reason, f"spills {size} bytes")


def test_many_processes_share_one_cache(sources):
    script = f"""
import hashlib, pathlib
from attntune.gpu import cache
from attntune.gpu.sources import KernelSpec, KernelTree
tree = KernelTree(pathlib.Path({str(sources)!r}))
print(hashlib.sha256(b"".join(cache.build(tree, {SPEC!r}).cubin for _ in range(20))).hexdigest())
"""
    workers = [
        subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) for _ in range(4)
    ]
    answers = {worker.communicate()[0].decode().strip() for worker in workers}
    assert answers == {
        hashlib.sha256(20 * cache.build(KernelTree(sources), SPEC).cubin).hexdigest()
    }
    assert len(list((sources / "cache").iterdir())) == 1


def test_the_least_recently_used_builds_make_room(sources, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 35_000)
    monkeypatch.setattr(cache, "_room_bytes", 0)
    incompressible = compiler.Build(random.Random(0).randbytes(10_000), "")
    monkeypatch.setattr(compiler, "compile_kernel", lambda *_: incompressible)
    tree, folder = KernelTree(sources), sources / "cache"
    folder.mkdir()
    (folder / "meson.build").write_text("not ours")
    specs = [dataclasses.replace(SPEC, defines=(("EXTRA", str(n)),)) for n in range(6)]
    for spec in specs:
        for file in folder.iterdir():  # the clock may tick more slowly than this loop
            os.utime(file, (0, file.stat().st_mtime - 10))
        cache.build(tree, specs[0])
        cache.build(tree, spec)
    assert [n for n, spec in enumerate(specs) if cache.read(tree, spec)] == [0, 4, 5]
    assert (folder / "meson.build").exists()
