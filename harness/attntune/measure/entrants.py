"""The things that can be checked and timed on a workbench."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from attntune.dispatch.table import DispatchTable
from attntune.families.params import LaunchPlan
from attntune.gpu.kernel import Kernel
from attntune.gpu.stream import Graph
from attntune.measure.bounds import Verdict
from attntune.measure.check_kernels import Operands
from attntune.measure.timer import Replay
from attntune.measure.workbench import Workbench
from attntune.runtime.attention import attention
from attntune.runtime.launch import Launch


@dataclass(frozen=True)
class Program:
    """A compiled config, in a form that can be sent to the worker."""

    cubin: bytes
    entry: str
    plan: LaunchPlan


class Entrant(ABC):
    writes_lse = False

    def __init__(self, bench: Workbench) -> None:
        self.bench = bench

    @abstractmethod
    def run(self, operands: Operands) -> None:
        """Puts one attention call on the workbench's stream."""

    def check(self) -> Verdict:
        return self.bench.check(self.run, with_lse=self.writes_lse)

    def capture(self, launches: int) -> Replay:
        copies = self.bench.copies

        def enqueue() -> None:
            for index in range(launches):
                self.run(copies[index % len(copies)])

        return Graph(self.bench.stream, enqueue).replay


class ProgramEntrant(Entrant):
    writes_lse = True

    def __init__(self, bench: Workbench, program: Program) -> None:
        super().__init__(bench)
        plan = program.plan
        self.kernel = Kernel(program.cubin, program.entry, plan.threads, plan.smem_bytes)
        q, k, v, out, _ = bench.copies[0]
        views = [q.view, k.view, v.view, out.view]
        self._launch = Launch(bench.device, self.kernel, plan, bench.problem, views)

    def run(self, operands: Operands) -> None:
        q, k, v, out, lse = (array.view.address if array else 0 for array in operands)
        self._launch(q, k, v, out, lse, self.bench.counter.address, self.bench.stream.handle)


class ApiEntrant(Entrant):
    """Whatever the public call makes of the table."""

    def __init__(self, bench: Workbench, table: DispatchTable) -> None:
        super().__init__(bench)
        self._table = table

    def run(self, operands: Operands) -> None:
        q, k, v, out, _ = operands
        problem, stream = self.bench.problem, self.bench.stream.handle
        attention(
            q,
            k,
            v,
            causal=problem.causal,
            scale=problem.scale,
            accumulate=problem.accumulate,
            out=out,
            stream=stream,
            table=self._table,
        )
