"""Compiling configs in parallel, ahead of the GPU."""

import contextlib
import functools
import os
import queue
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from attntune.backends import registry
from attntune.backends.base import Config
from attntune.errors import AttntuneError, BackendError, CompileError
from attntune.gpu import cache
from attntune.gpu.sources import KernelSpec, KernelTree
from attntune.measure.candidates import Program
from attntune.measure.precompiler import Precompiler
from attntune.measure.programs import AnyProgram, FunctionProgram
from attntune.measure.worker import Worker, WorkerCrashedError, WorkerTimeoutError
from attntune.problem import Problem
from attntune.store.records import Measurement

_MAX_JOBS = 24  # more would outrun the GPU, at about 150 MB each
_MAX_PRECOMPILERS = 12  # each imports PyTorch
_MAX_LOG_CHARACTERS = 2000
BUILD_PATIENCE_S = 300.0  # for a compiler other than NVRTC


@dataclass(frozen=True)
class Compiled:
    """`record` has no timing yet. There is a program unless the source did not compile."""

    record: Measurement
    program: AnyProgram | None


def compile_config(tree: KernelTree, config: Config, problem: Problem, arch: str) -> Compiled:
    """`tree` has our families' sources. A config without a cubin is left for its first call."""
    try:
        if (cubin := registry.cubin_recipe(config, problem, arch, tree)) is None:
            user = registry.user_backend(config.family)
            source = (user.origin, user.source_hash) if user else ()
            return Compiled(
                Measurement(config=config, outcome="ok"), FunctionProgram(config, *source)
            )
        build = cache.build(cubin.tree, cubin.spec)
    except (CompileError, BackendError) as error:
        log = str(error)[:_MAX_LOG_CHARACTERS]
        return Compiled(Measurement(config=config, outcome="compile_error", detail=log), None)
    # A user's kernel may spill. Ours do not have to.
    reason = build.why_rejected() if config.family in registry.FAMILIES else cubin.why_over_limits
    record = Measurement(
        config=config,
        outcome="rejected" if reason else "ok",
        detail=reason or build.why_rejected() or build.spills,
        registers=build.registers,
        smem_bytes=cubin.plan.smem_bytes,
    )
    return Compiled(record, Program(build.cubin, cubin.entry, cubin.plan))


def compile_jobs() -> int:
    """One core is left for the worker, unless that would leave a single compiler."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(max((cores or 1) - 1, 2), _MAX_JOBS)


class CompilePool:
    """Fills the caches. Threads do for NVRTC, which releases the GIL, and processes for Python."""

    def __init__(self, tree: KernelTree, jobs: int | None = None) -> None:
        self._tree = tree
        self.jobs = jobs or compile_jobs()
        self._threads = ThreadPoolExecutor(self.jobs)
        self._started: dict[Hashable, Future[Any]] = {}
        self._compiled = functools.lru_cache(256)(functools.partial(compile_config, tree))
        self._workers = [Worker(Precompiler) for _ in range(min(self.jobs, _MAX_PRECOMPILERS))]
        self._idle: queue.SimpleQueue[Worker[Precompiler]] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def start(self, spec: KernelSpec, tree: KernelTree | None = None) -> Future[None]:
        """Configs that differ only in run-time knobs share one compile."""
        return self._once((tree, spec), self._build, tree or self._tree, spec)

    def start_config(self, config: Config, problem: Problem, arch: str) -> Future[Any]:
        """Done once `compiled` would not wait."""
        with contextlib.suppress(BackendError):  # `compiled` reports it
            if cubin := registry.cubin_recipe(config, problem, arch, self._tree):
                return self.start(cubin.spec, cubin.tree)
        program = self._compiled(config, problem, arch).program
        if not (isinstance(program, FunctionProgram) and program.origin):
            return self._once(None, lambda: None)
        first = self._once((program, problem, arch), self._precompile, program, problem, arch)
        for number in range(1, len(self._workers)):  # so that they all import PyTorch meanwhile
            self._once((program.origin, number), self._ask, Precompiler.import_backend, program)
        return first

    def compiled(self, config: Config, problem: Problem, arch: str) -> Compiled:
        found = self._compiled(config, problem, arch)
        if isinstance(found.program, FunctionProgram) and found.program.origin:
            return Compiled(self.start_config(config, problem, arch).result(), found.program)
        return found

    def _once(self, key: Hashable, *job: Any) -> Future[Any]:
        if key not in self._started:
            self._started[key] = self._threads.submit(*job)
        return self._started[key]

    def _build(self, tree: KernelTree, spec: KernelSpec) -> None:
        cache.build(tree, spec)

    def _precompile(self, program: FunctionProgram, problem: Problem, arch: str) -> Measurement:
        try:
            record: Measurement = self._ask(Precompiler.compile, program, problem, arch)
        except WorkerTimeoutError as error:
            return Measurement(config=program.config, outcome="compile_error", detail=str(error))
        except WorkerCrashedError as error:  # which may be for want of a GPU
            return Measurement(config=program.config, outcome="ok", detail=str(error))
        return record

    def _ask(self, method: Any, *arguments: object) -> Any:
        worker = self._idle.get()
        try:
            if not self._workers:
                raise AttntuneError("The compilers have been closed.")
            return worker.call(method, *arguments, timeout_s=BUILD_PATIENCE_S)
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        workers, self._workers = self._workers, []
        for worker in workers:
            worker.stop()
