"""What the worker process does: it holds the fixtures, and checks and times programs."""

from dataclasses import dataclass
from typing import Any

from attntune.errors import BackendError
from attntune.gpu.device import open_device
from attntune.gpu.nvml import Monitor
from attntune.gpu.stream import Stream
from attntune.measure.bandwidth import measure_bandwidth_gbs
from attntune.measure.bounds import Verdict
from attntune.measure.candidates import Candidate
from attntune.measure.control import measure_control
from attntune.measure.fixture import Fixture
from attntune.measure.op_classes import fixture_for
from attntune.measure.peers import library_version
from attntune.measure.programs import AnyProgram, FunctionProgram, candidate_for
from attntune.measure.timer import AnyProtocol, Race, Timer
from attntune.measure.torch_bridge import return_cached_memory
from attntune.problem import Problem
from attntune.store.records import Control


@dataclass(frozen=True)
class Evaluation:
    verdicts: list[Verdict]
    race: Race | None  # only if every program is right


class GpuWorker:
    def __init__(self, ordinal: int) -> None:
        self._device = open_device(ordinal)
        self._device.make_current()
        self._stream = Stream()
        self._monitor = Monitor(self._device.uuid)
        self._timer = Timer(self._stream, self._monitor)
        self._fixtures: dict[Problem, Fixture[Any]] = {}
        self._built: dict[AnyProgram, Candidate[Any]] = {}  # for the next evaluation

    def clear(self) -> int:
        """Drops every fixture, and says how many bytes are then free."""
        self._built.clear()
        self._fixtures.clear()
        return_cached_memory()
        return self._device.free_bytes()

    def bandwidth_gbs(self) -> float | None:
        return measure_bandwidth_gbs(self._device, self._stream, self._timer)

    def control(self) -> Control:
        return measure_control(self._device, self._stream, self._timer, self._monitor)

    def prepare(self, problem: Problem) -> None:
        return_cached_memory()  # a library that refused may have taken it all
        if problem not in self._fixtures:
            self._fixtures[problem] = fixture_for(self._device, problem, self._stream)

    def version_of(self, library: str) -> str | BackendError:
        """An error that was raised would cost this process its life."""
        try:
            return library_version(library)
        except BackendError as error:
            return error

    def build(self, problem: Problem, program: FunctionProgram) -> str | None:
        """Does all that may compile, under a longer timeout. Says why not, if it raises.

        A user's kernel is only started, so that a hang meets the evaluation's short timeout.
        """
        try:
            candidate = candidate_for(self._fixtures[problem], program)
            if (
                not program.origin and not candidate.check().complaint
            ):  # a library keeps its verdict
                candidate.capture(1)
            self._built[program] = candidate
        except BackendError as error:
            self._stream.synchronize()  # raises if the context is lost
            return str(error)
        return None

    def evaluate(
        self, problem: Problem, programs: list[AnyProgram], protocol: AnyProtocol
    ) -> Evaluation:
        """A `FunctionProgram` must just have been through `build`."""
        fixture, built, self._built = self._fixtures[problem], self._built, {}
        return_cached_memory()
        candidates = [
            built[each] if isinstance(each, FunctionProgram) else candidate_for(fixture, each)
            for each in programs
        ]
        verdicts = [candidate.check() for candidate in candidates]
        race = None
        if any(verdict.complaint for verdict in verdicts):
            del self._fixtures[problem]  # a wrong kernel may have written over the inputs
        else:
            race = self._timer.race([e.capture for e in candidates], len(fixture.copies), protocol)
        for candidate in candidates:
            candidate.release()
        return Evaluation(verdicts, race)
