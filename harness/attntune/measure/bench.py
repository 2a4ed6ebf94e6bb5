"""Timing chosen configs beside the peers, or beside other kernel sources.

This runs in the calling process, so that a profiler sees the kernels.
"""

import contextlib
import math
from collections.abc import Iterable
from concurrent import futures
from dataclasses import dataclass
from typing import Any

from attntune.backends import registry
from attntune.backends.base import Config
from attntune.dispatch.table import (
    DispatchTable,
    candidates_for,
    choose,
    compile_variant,
    preferred_for,
)
from attntune.errors import BackendError, InputError, OutOfMemoryError
from attntune.gpu.device import Device
from attntune.gpu.nvml import Monitor
from attntune.gpu.sources import KernelTree, shipped_tree
from attntune.gpu.stream import Stream
from attntune.measure.bandwidth import Reader, measure_bandwidth_gbs
from attntune.measure.candidates import ApiCandidate, Candidate
from attntune.measure.compiler import CompilePool, compile_config
from attntune.measure.fixture import Fixture
from attntune.measure.footprint import why_too_big
from attntune.measure.gradient_kernels import check_specs
from attntune.measure.op_classes import fixture_for
from attntune.measure.peers import screen_peers
from attntune.measure.programs import FunctionProgram, candidate_for
from attntune.measure.timer import SCREEN, SURVEY, Timer, confirming
from attntune.measure.torch_bridge import return_cached_memory
from attntune.problem import Problem
from attntune.store.records import Measurement, PeerResult, ProblemResult
from attntune.workloads.study import Case
from attntune.workloads.values import Regime

_MEMORY_SHARE = 0.6  # of what is free; peers allocate their own outputs

Candidates = dict[str, Candidate[Any]]


@dataclass(frozen=True)
class BenchPlan:
    table: DispatchTable
    knobs: dict[str, str] | None = None  # changes to the table's choice
    against: KernelTree | None = None
    family: str | None = None  # in place of the table's
    without: tuple[str, ...] = ()  # patterns of the peers' ways to leave out
    regime: Regime = "burst"
    survey: bool = False  # of many problems: the races are shorter, and the checks take a sample

    @property
    def is_plain(self) -> bool:
        """The table's choices through the public API, beside the peers."""
        return self.knobs is None and self.against is None

    def config_for(self, problem: Problem, device: Device) -> Config:
        """The knobs go on the table's choice or, if they do not fit that, on the default."""
        arch, changes = device.kind.arch, self.knobs or {}
        chosen = choose(self.table, problem, device.kind).config
        users = {user.backend.name for user in registry.registered()}
        for each in () if self.against else preferred_for(self.table, problem, device.kind):
            if each.config.family in users:  # a library is among the peers
                chosen = each.config
        backend = registry.backend_named(self.family or chosen.family)
        if reason := backend.why_not_taken(problem, arch):
            raise InputError(reason)
        for base in (chosen.knobs if chosen.family == backend.name else {}, {}):
            kept = {name: value for name, value in base.items() if name in backend.knob_values}
            config = backend.complete({**kept, **changes}, problem, arch)
            if not (reason := backend.why_not_legal(config, problem, arch)):
                return config
        raise InputError(f"{config} {reason}")


class Bench:
    def __init__(self, device: Device, plan: BenchPlan) -> None:
        self._device, self._plan = device, plan
        device.make_current()
        self._stream = Stream()
        self._timer = Timer(self._stream, Monitor(device.uuid))

    def bandwidth_gbs(self) -> float | None:
        return measure_bandwidth_gbs(self._device, self._stream, self._timer)

    def compile_ahead(self, problems: Iterable[Problem]) -> None:
        """Compiles in parallel all that the problems' checks and public calls will load."""
        plan, gpu = self._plan, self._device.kind
        with contextlib.closing(CompilePool(shipped_tree())) as pool:
            jobs = []
            for problem in problems:
                with contextlib.suppress(InputError):  # which `run` reports
                    configs = [plan.config_for(problem, self._device)]
                    if plan.is_plain:
                        options = candidates_for(plan.table, problem, gpu).options
                        configs += [option.config for option in options]
                    jobs += [pool.start_config(config, problem, gpu.arch) for config in configs]
                    jobs += map(pool.start, check_specs(problem, gpu.arch))
            futures.wait(jobs)

    def run(self, case: Case) -> ProblemResult:
        """Running out of memory fails this problem alone."""
        result = ProblemResult(
            name=case.name, weight=case.weight, problem=case.problem, max_error=case.max_error
        )
        try:
            result = self._raced(result)
        except OutOfMemoryError as error:
            result = result.model_copy(update={"status": "failed", "reason": str(error)})
        return_cached_memory()
        return result

    def _raced(self, result: ProblemResult) -> ProblemResult:
        problem, plan = result.problem, self._plan
        try:
            if plan.is_plain:  # as a public call would, before it chooses
                compile_variant(plan.table, problem, self._device.kind)
            config = plan.config_for(problem, self._device)
        except InputError as error:
            return result.model_copy(update={"status": "failed", "reason": str(error)})
        free = int(_MEMORY_SHARE * self._device.free_bytes())
        if reason := why_too_big(problem, self._device.l2_bytes, free):
            return result.model_copy(update={"status": "skipped", "reason": reason})

        fixture = fixture_for(self._device, problem, self._stream, sampled=plan.survey)
        candidates: Candidates = {}
        own = {"winner": self._enter_config("winner", shipped_tree(), config, fixture, candidates)}
        if plan.against:
            own["against"] = self._enter_config(
                "against", plan.against, config, fixture, candidates
            )
        if failed := [name for name in own if name not in candidates]:
            source = (
                f"from {plan.against.root}: " if plan.against and "winner" in candidates else ""
            )
            reason = f"{source}{own[failed[0]].detail}"
            wrong = own["winner"] if own["winner"].outcome == "wrong" else None
            update = {"status": "failed", "reason": reason, "incumbent": wrong}
            return result.model_copy(update=update)
        peers = self._enter_peers(fixture, candidates) if plan.is_plain else []
        return_cached_memory()

        captures = {name: candidate.capture for name, candidate in candidates.items()}
        if plan.is_plain and (problem.cached or problem.window or problem.served_as == "decode"):
            reader = Reader(self._device, self._stream, problem.moved_bytes, len(fixture.copies))
            captures["floor"] = reader.capture
        protocol = SURVEY if plan.survey and plan.regime == "burst" else confirming(plan.regime)
        race = self._timer.race(list(captures.values()), len(fixture.copies), protocol)
        timings = dict(zip(captures, race.timings, strict=True))
        for candidate in candidates.values():
            candidate.release()
        return result.model_copy(
            update={
                "status": "done",
                "reason": choose(plan.table, problem, self._device.kind).reason
                if plan.knobs is None
                else None,
                "clock": race.clock,
                "peers": tuple(p.model_copy(update={"timing": timings.get(p.name)}) for p in peers),
                "floor": timings.get("floor"),
                **{name: own[name].model_copy(update={"timing": timings[name]}) for name in own},
            }
        )

    def _enter_config(
        self,
        name: str,
        tree: KernelTree,
        config: Config,
        fixture: Fixture[Any],
        candidates: Candidates,
    ) -> Measurement:
        """A config that spills still runs, since people who edit kernels want to see its cost."""
        compiled = compile_config(tree, config, fixture.problem, self._device.kind.arch)
        if compiled.program is None:
            return compiled.record
        # Where the table prefers another backend, a public call might not run this config.
        contested = preferred_for(self._plan.table, fixture.problem, self._device.kind)
        try:
            candidate = (
                ApiCandidate(fixture, self._plan.table)
                if self._plan.is_plain and config.family in registry.FAMILIES and not contested
                else candidate_for(fixture, compiled.program)
            )
            verdict = candidate.check()
            if isinstance(compiled.program, FunctionProgram) and not verdict.complaint:
                candidate.capture(1)  # not all can be captured
        except BackendError as error:
            return Measurement(config=config, outcome="compile_error", detail=str(error))
        if verdict.complaint:
            update = {"outcome": "wrong", "detail": f"wrong: {verdict.complaint}"}
            return compiled.record.model_copy(update=update)
        candidates[name] = candidate
        return compiled.record.model_copy(update={"outcome": "ok", **verdict.figures()})

    def _enter_peers(self, fixture: Fixture[Any], candidates: Candidates) -> list[PeerResult]:
        """Each library enters with the config that was the fastest in a short race of its own."""
        best_us: dict[str, float] = {}

        def screen(config: Config) -> Measurement:
            return_cached_memory()  # of the config before
            name, entered = config.family, Candidates()
            record = self._enter_config(name, shipped_tree(), config, fixture, entered)
            if not entered:
                return record.model_copy(
                    update={"detail": str(record.detail).removeprefix("wrong: ")}
                )
            (timing,) = self._timer.race(
                [entered[name].capture], len(fixture.copies), SCREEN
            ).timings
            if timing.time_us < best_us.get(name, math.inf):
                best_us[name], candidates[name] = timing.time_us, entered[name]
            return record.model_copy(update={"timing": timing})

        return screen_peers(fixture.problem, self._device.kind.arch, self._plan.without, screen)
