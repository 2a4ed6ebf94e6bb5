"""All that a call can work out from shapes and strides, so that it does so only once."""

import warnings
from collections.abc import Collection, Sequence

from attntune.dispatch.loading import load_kernel
from attntune.dispatch.table import DispatchTable, choose, warn_of_other_gpus
from attntune.families import registry
from attntune.gpu.counters import counter_pool
from attntune.gpu.device import open_device
from attntune.gpu.memory import byte_span
from attntune.runtime.launch import OPERANDS, Launch
from attntune.runtime.libraries import Library
from attntune.runtime.staging import Staged
from attntune.runtime.validate import Request
from attntune.workloads.recording import active_recorder

Addresses = Sequence[int]  # in the order of a request's views
_OUT = OPERANDS.index("out")
_CALLERS_FRAME = 6


class ChosenKernel:
    """The table's choice for a request, loaded."""

    def __init__(self, request: Request, table: DispatchTable) -> None:
        self._request, problem = request, request.problem
        self._device = device = open_device(request.views["q"].device)
        registry.require_supported(device.kind)
        warn_of_other_gpus(table, device.kind)
        self.choice, self._may_compile = choose(table, problem, device.kind), not table.strict
        for note in self.choice.unusable:
            warnings.warn(note, stacklevel=_CALLERS_FRAME)
        self._kernel, self._plan = load_kernel(
            device, self.choice, problem.variant(device.kind.arch), may_compile=self._may_compile
        )
        self._counters = counter_pool(device)
        recorder = active_recorder()
        self._count = recorder.counter(problem) if recorder else None

    def _staged(
        self,
        library: Library,
        addresses: Addresses,
        stream: int,
        outputs: Collection[str],
        unwanted: Collection[str] = (),
    ) -> Staged:
        given = {
            name: layout._replace(address=address)
            for (name, layout), address in zip(self._request.views.items(), addresses, strict=True)
        }
        return Staged(
            self._device,
            library,
            given,
            stream,
            alignment_bytes=self._plan.alignment_bytes,
            outputs=outputs,
            unwanted=unwanted,
            may_compile=self._may_compile,
        )


class Call(ChosenKernel):
    """A forward one."""

    def __init__(self, request: Request, table: DispatchTable) -> None:
        super().__init__(request, table)
        self._may_alias = request.out_is_given
        self._spans = [byte_span(request.views[name]) for name in OPERANDS]
        self._launches: dict[tuple[str, ...], Launch] = {}  # by which tensors are copied

    def run(self, library: Library, addresses: Addresses, lse: int, stream: int, seed: int) -> None:
        if not self._device.is_current():
            with self._device.current():
                return self.run(library, addresses, lse, stream, seed)
        if self._count:
            self._count()
        aliased = self._may_alias and self._out_overlaps_input(addresses)
        low_bits = addresses[0] | addresses[1] | addresses[2] | addresses[3]
        launch = self._launches.get(())
        staged = None
        if launch is None or aliased or low_bits % self._plan.alignment_bytes or 0 in addresses:
            launch, staged = self._stage(library, addresses, aliased, stream)
            addresses = staged.addresses

        counter = self._counters.address_for(stream, launch.counters) if launch.counters else 0
        if size := launch.workspace_bytes:
            owner, workspace = library.borrow(size, self._device.ordinal, stream)
            try:
                launch(addresses, lse, counter, workspace, stream, seed)
            finally:
                library.give_back(owner)
        else:
            launch(addresses, lse, counter, 0, stream, seed)
        if staged:
            staged.copy_back()
        return None

    def _out_overlaps_input(self, addresses: Addresses) -> bool:
        low, high = self._spans[_OUT]
        low, high = addresses[_OUT] + low, addresses[_OUT] + high
        for address, (start, end) in zip(addresses[:_OUT], self._spans, strict=False):
            if address + start < high and low < address + end:
                return True
        return False

    def _stage(
        self, library: Library, addresses: Addresses, aliased: bool, stream: int
    ) -> tuple[Launch, Staged]:
        """Binds the launch at its first use."""
        request = self._request
        staged = self._staged(library, addresses, stream, ("out",), ("out",) * aliased)
        if (launch := self._launches.get(staged.copied)) is None:
            launch = self._launches[staged.copied] = Launch(
                self._device,
                self._kernel,
                self._plan,
                request.problem,
                staged.usable,
                request.scales,
            )
        return launch, staged
