"""Compiles unchanged kernel sources with g++, against the host twins of `kernels/ptx/`."""

import functools
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

from attntune import paths
from attntune.errors import CompileError
from attntune.gpu.nvrtc import Build

HERE = Path(__file__).parent
_FLAGS = ("-std=c++20", "-shared", "-fPIC", "-fno-strict-aliasing", "-Wno-psabi", f"-I{HERE}")


@functools.cache
def _own_sources():
    files = (file for pattern in ("*pp", "*.cuh", "build.py") for file in HERE.rglob(pattern))
    return [file.read_text() for file in sorted(files)]


def _library(identity, arguments_for):
    """Cached beside the cubins. `arguments_for` may write sources into a scratch folder."""
    digest = hashlib.sha256(repr((identity, _own_sources())).encode()).hexdigest()[:32]
    library = paths.cache_dir() / "emulator" / f"{digest}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            output = Path(scratch) / "out.so"
            command = ["g++", *_FLAGS, *arguments_for(Path(scratch)), "-o", output]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                raise CompileError(done.stderr)
            output.replace(library)
    return library


def runtime_library():
    return _library("runtime", lambda _: ["-O3", *sorted((HERE / "runtime").glob("*.cpp"))])


def driver_library():
    """For programs that load libcuda.so.1 themselves. They must preload the runtime."""
    return _library("libcuda", lambda _: [HERE / "libcuda.cpp", "-ldl"])


def build_for_cpu(tree, spec):
    """Stands in for `attntune.gpu.cache.build`. The "cubin" is a library's path."""

    def arguments_for(scratch):
        for name, text in tree.files_of(spec.file).items():
            if not (HERE / name).exists():  # a twin takes its place
                (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                (scratch / name).write_text(text)
        main = scratch / "main.cpp"
        kernels = [spec.entry]
        if "prepare/kernels.cuh" in tree.files_of(spec.file):
            kernels += ["preparing::prepare", "preparing::quantize"]
        if "backward/small_kernels.cuh" in tree.files_of(spec.file):
            kernels += ["prepare_queries", "value_pass", "query_pass"]
            kernels += ["finish_dq", "sum_parts", "sum_d_sinks"]
        if spec.entry == "pack_mask":
            kernels += ["index_mask"]
        lines = ['#include "cuda.hpp"', f'#include "{spec.file}"']
        lines += [f"EMU_ENTRY({kernel.rpartition(':')[2]}, {kernel})" for kernel in kernels]
        # An `extern __shared__` array becomes an ordinary one, which the blocks use in turn.
        shared = re.findall(
            r"extern __shared__ (\w+ \w+)\[\];", tree.files_of(spec.file)[spec.file]
        )
        main.write_text("\n".join((*lines, *(f"{array}[1];" for array in shared))))
        return ["-O1", f"-I{scratch}", *(f"-D{name}={value}" for name, value in spec.defines), main]

    return Build(os.fsencode(_library((tree.hash_of(spec.file), spec), arguments_for)), "")
