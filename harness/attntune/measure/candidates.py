"""The things that can be checked and timed on a fixture."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Generic

from attntune.backends import registry
from attntune.backends.cuda_kernel import CudaLaunch, CudaPlan
from attntune.backends.families.launch import Launch
from attntune.backends.families.params import LaunchPlan
from attntune.backends.functions import results_of
from attntune.dispatch.table import DispatchTable
from attntune.gpu.device import open_device
from attntune.gpu.kernel import Kernel
from attntune.gpu.memory import Array, Buffer
from attntune.gpu.stream import Graph
from attntune.measure.batch import SEED, scales_of
from attntune.measure.bounds import Verdict
from attntune.measure.fixture import Fixture, Tensors
from attntune.measure.timer import Replay
from attntune.runtime.arrays import Allocation, Library
from attntune.runtime.call import FEATURE_OPTIONS, Call
from attntune.runtime.execute import execute
from attntune.runtime.signature import as_bias

_NAN_BYTE = 0xFF


@dataclass(frozen=True)
class Program:
    """A compiled config, in a form that can be sent to the worker."""

    cubin: bytes
    entry: str
    plan: LaunchPlan | CudaPlan

    def load(self) -> Kernel:
        plan = self.plan
        return Kernel(self.cubin, self.entry, plan.threads, plan.smem_bytes, plan.dependent_launch)


class Candidate(ABC, Generic[Tensors]):
    fixture: Fixture[Tensors]

    @abstractmethod
    def run(self, operands: Tensors) -> None:
        """Puts one call, with all of its kernels, on the fixture's stream."""

    @abstractmethod
    def check(self) -> Verdict: ...

    def release(self) -> None:
        """Gives back what it holds on the GPU, once its graphs have run."""

    def capture(self, launches: int) -> Replay:
        copies = self.fixture.copies

        def enqueue() -> None:
            for index in range(launches):
                self.run(copies[index % len(copies)])

        return Graph(self.fixture.stream, enqueue).replay


def _arrays(fixture: Fixture[Any], operands: Any) -> dict[str, Array]:
    """A mask comes packed, as its users would pack it once for many calls."""
    named = operands._asdict() | fixture.extras
    return {name: x for name, x in named.items() if x and name != "mask"}


def arrays_of_call(fixture: Fixture[Any], operands: Any) -> dict[str, Array]:
    """As a public call takes them: ragged ones have no batch axis."""
    problem, arrays = fixture.problem, _arrays(fixture, operands)
    whole = ("k", "v") if problem.cached else ()
    for name, array in arrays.items():
        if problem.ragged and len(array.view.shape) > 2 and name not in whole:
            arrays[name] = without_batch(array)
    return arrays


class ProgramCandidate(Candidate[Tensors]):
    """A program that is launched directly, with no table or public call in between."""

    def __init__(self, fixture: Fixture[Tensors], program: Program) -> None:
        self.fixture, self._program, self._kernel = fixture, program, program.load()
        self._launches: dict[tuple[str, ...], Launch | CudaLaunch] = {}  # with the LSE, and without
        launch = self._launch_for(_arrays(fixture, fixture.copies[0]))
        self._workspace = Buffer(fixture.device, launch.workspace_bytes)

    def _launch_for(self, arrays: dict[str, Array]) -> Launch | CudaLaunch:
        if (names := tuple(arrays)) not in self._launches:
            problem, gpu = self.fixture.problem, self.fixture.device.kind
            views = {name: array.view for name, array in arrays.items()}
            for name in views.keys() & {"bias", "d_bias"}:
                shape, strides = as_bias(views[name].shape, views[name].strides)
                views[name] = views[name]._replace(shape=shape, strides=strides)
            if isinstance(plan := self._program.plan, CudaPlan):
                self._launches[names] = CudaLaunch.of(self._kernel, plan, problem, views)
            else:
                scales = scales_of(problem)
                launcher = registry.launcher(self._kernel, plan, problem, gpu, views, scales)
                self._launches[names] = launcher.prepare(problem, views)
        return self._launches[names]

    def run(self, operands: Tensors) -> None:
        arrays, fixture = _arrays(self.fixture, operands), self.fixture
        addresses = [array.view.address for array in arrays.values()]
        self._launch_for(arrays).run(
            addresses, fixture.counter.address, self._workspace.address, fixture.stream.handle, SEED
        )

    def check(self) -> Verdict:
        """Fresh memory is often zero, which would hide a sum that is never cleared."""
        self._workspace.fill(_NAN_BYTE, self.fixture.stream.handle)
        if not isinstance(plan := self._program.plan, CudaPlan):
            return self.fixture.check(self.run)
        results = plan.results(self.fixture.problem)
        return replace(self.fixture.check(self.run, with_lse="lse" in results), serves=results)

    def release(self) -> None:
        self._kernel.unload()


class _KeptScratch(Library):
    """Lends the same memory again and again, as PyTorch's allocator would.

    The driver's stream-ordered allocator would put nodes of its own into the timed graph.
    """

    def __init__(self) -> None:
        self._kept: dict[tuple[object, ...], Array] = {}

    def scratch(self, shape: tuple[int, ...], dtype: str, device: int, stream: int) -> Allocation:
        if (key := (shape, dtype)) not in self._kept:
            self._kept[key] = Array.empty(open_device(device), shape, dtype)
        return self._kept[key], self._kept[key].view.address


class ApiCandidate(Candidate[Tensors]):
    """Whatever a call makes of the table, with any `changes` to its options or tensors."""

    def __init__(self, fixture: Fixture[Tensors], table: DispatchTable, **changes: Any) -> None:
        self.fixture, self._library, problem = fixture, _KeptScratch(), fixture.problem
        options: dict[str, Any] = {
            **{
                name: getattr(problem, name)
                for name in (*FEATURE_OPTIONS, "accumulate", "quantize")
            },
            **scales_of(problem),
            "seed": SEED,
            "max_seqlen_q": problem.seqlen,
            "max_seqlen_k": problem.kv_len,
            "kv_layout": "NHD" if problem.cached else None,
        }
        self._changed = {name: changes.pop(name) for name in changes.keys() & fixture.extras.keys()}
        self._call = Call({}, fixture.stream.handle, table, **options | changes)

    def run(self, operands: Tensors) -> None:
        arrays = arrays_of_call(self.fixture, operands) | self._changed
        results = [name for name in results_of(self.fixture.problem) if name in arrays]
        execute(self._library, self._call.with_tensors(arrays), tuple(results))

    def check(self) -> Verdict:
        return self.fixture.check(self.run)


def without_batch(array: Array) -> Array:
    view = array.view
    return Array(array.buffer, view._replace(shape=view.shape[1:], strides=view.strides[1:]))
