"""Our backward passes on a workbench. A call's time is that of all of its kernels."""

from typing import Any

from attntune.dispatch.table import DispatchTable
from attntune.gpu.memory import Buffer
from attntune.measure.batch import SEED
from attntune.measure.bounds import Verdict
from attntune.measure.entrants import (
    Entrant,
    LoadedEntrant,
    Program,
    scratch_keeping_type,
    shared_options,
    without_batch,
)
from attntune.measure.gradient_bench import GradientBench
from attntune.measure.gradient_kernels import BackwardOperands
from attntune.runtime.backward import backward
from attntune.runtime.backward_launch import BackwardLaunch

_NAN_BYTE = 0xFF


class BackwardProgramEntrant(LoadedEntrant[BackwardOperands]):
    bench: GradientBench

    def __init__(self, bench: GradientBench, program: Program) -> None:
        super().__init__(bench, program)
        views = self._views(bench.copies[0]._asdict())
        self._launch = BackwardLaunch(
            bench.device, self._kernel, program.plan, bench.problem, views
        )
        self._workspace = Buffer(bench.device, self._launch.workspace_bytes)

    def run(self, operands: BackwardOperands) -> None:
        addresses = [*(array.view.address for array in operands if array), *self._extras]
        counter, stream = self.bench.counter.address, self.bench.stream.handle
        self._launch(addresses, counter, self._workspace.address, stream, SEED)

    def check(self) -> Verdict:
        """Fresh memory is often zero, which would hide a sum that is never cleared."""
        self._workspace.fill(_NAN_BYTE, self.bench.stream.handle)
        return self.bench.check(self.run)


class BackwardApiEntrant(Entrant[BackwardOperands]):
    """Whatever the backward call makes of the table."""

    bench: GradientBench

    def __init__(self, bench: GradientBench, table: DispatchTable) -> None:
        self.bench, self._array_type = bench, scratch_keeping_type()
        self._options = shared_options(bench, table)

    def run(self, operands: BackwardOperands) -> None:
        problem = self.bench.problem
        tensors: dict[str, Any] = {}
        for name, array in operands._asdict().items():
            if array:
                shaped = without_batch(array) if problem.ragged and name != "d_sinks" else array
                tensors[name] = self._array_type(shaped.buffer, shaped.view)
        backward(**tensors, deterministic=problem.deterministic, **self._options)

    def check(self) -> Verdict:
        return self.bench.check(self.run)
