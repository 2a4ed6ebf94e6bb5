"""`attntune doctor`."""

import os
import platform
import tempfile
from collections.abc import Callable, Iterator

import typer

import attntune
from attntune import paths
from attntune.backends import registry
from attntune.backends.libraries import LIBRARIES
from attntune.backends.libraries.library import Library
from attntune.cli.options import ResultsOption, local_arch
from attntune.cli.output import show_table
from attntune.dispatch.resolve import TABLE_VARIABLE, resolve_table
from attntune.dispatch.table import DispatchTable, table_in_results
from attntune.errors import BackendError, CompileError, InputError, NoGpuError
from attntune.gpu import nvml, nvrtc
from attntune.gpu.device import device_count, open_device
from attntune.gpu.driver import NoHardwareError
from attntune.gpu.sources import shipped_tree
from attntune.gpu.toolchain import require_compatible
from attntune.problem import Problem

Finding = tuple[str, str, str]  # part, state, details

_OK, _MISSING, _BROKEN = "ok", "missing", "problem"


def doctor(results: ResultsOption = paths.DEFAULT_RESULTS) -> None:
    """Report on the driver, GPUs, NVRTC, peers, cache and tables, and say how to fill any gap.

    It compiles one kernel, and exits with 3 if tuning on a GPU would not work.
    """
    gpus, compiler = list(_gpus()), _compiler()
    version = ("attntune", _OK, f"{attntune.__version__} on Python {platform.python_version()}")
    peers = [(name, *_library_state(library)) for name, library in LIBRARIES.items()]
    tables = [("Table", *_table_state(lambda: table_in_results(results)))]
    if os.environ.get(TABLE_VARIABLE):
        tables.append((TABLE_VARIABLE, *_table_state(lambda: resolve_table(None))))
    show_table(("Part", "State", "Details"), [version, *gpus, compiler, *peers, _cache(), *tables])

    has_gpu = any(part.startswith("GPU") and state == _OK for part, state, _ in gpus)
    raise typer.Exit(0 if has_gpu and compiler[1] == _OK else NoGpuError.exit_status)


def _library_state(library: Library) -> tuple[str, str]:
    try:
        return _OK, library.version()
    except BackendError as error:
        return _MISSING, f"optional: {error}"


def _gpus() -> Iterator[Finding]:
    try:
        count = device_count()
    except NoHardwareError as error:
        yield ("GPU", _MISSING, f"{error} `tune` replays a recording; `check` and `lookup` work.")
        return
    except NoGpuError as error:
        yield ("Driver", _BROKEN, str(error))
        return
    yield ("Driver", _OK, nvml.driver_version() or "version unknown, as NVML does not load")
    for device in map(open_device, range(count)):
        kind = device.kind
        try:
            registry.require_supported(kind)
            require_compatible(kind.arch)
        except NoGpuError as error:
            yield (f"GPU {device.ordinal}", _BROKEN, str(error))
        else:
            size = f"{kind.sm_count} SMs, {device.memory_bytes / 2**30:.0f} GiB"
            yield (f"GPU {device.ordinal}", _OK, f"{kind.name} ({kind.arch}, {size})")


def _compiler() -> Finding:
    """Compiles a default attention kernel for the local GPU, or else Hopper, without the cache."""
    try:
        version = nvrtc.version()
    except NoGpuError as error:
        return ("NVRTC", _MISSING, str(error))
    arch = local_arch()
    problem = Problem(dtype="fp16", batch=1, heads=1, kv_heads=1, seqlen=8, kv_len=8, head_dim=64)
    config = registry.default_config(problem, arch)
    try:
        nvrtc.compile_kernel(shipped_tree(), registry.recipe(config, problem.variant(arch)).spec)
    except CompileError as error:
        return ("NVRTC", _BROKEN, f"{version}: {' '.join(str(error).splitlines()[:2])}")
    return ("NVRTC", _OK, f"{version}; it compiled a kernel for {arch}")


def _cache() -> Finding:
    folder = paths.cache_dir()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        sizes = [file.stat().st_size for file in folder.glob("*.build")]
    except OSError as error:
        return ("Cache", _BROKEN, f"{folder}: {error.strerror}. Set ATTNTUNE_CACHE to another.")
    return ("Cache", _OK, f"{folder}: {len(sizes)} kernels, {sum(sizes) / 2**20:.1f} MiB")


def _table_state(load: Callable[[], DispatchTable]) -> tuple[str, str]:
    try:
        return (_OK, str(load().path))
    except InputError as error:
        return (_BROKEN, str(error))
