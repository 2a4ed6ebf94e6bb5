"""All that a forward call can work out from shapes and strides, so that it does so only once."""

import warnings

from attntune.dispatch.loading import load_kernel
from attntune.dispatch.table import DispatchTable, choose, warn_of_other_gpus
from attntune.errors import InputError
from attntune.families import registry
from attntune.gpu.counters import counter_pool
from attntune.gpu.device import open_device
from attntune.gpu.memory import View, byte_span, dense_strides, element_bytes
from attntune.gpu.tensor_map import is_mappable
from attntune.runtime.helpers import copy_tensor
from attntune.runtime.launch import OPERANDS, Launch
from attntune.runtime.libraries import Library
from attntune.runtime.validate import Request
from attntune.workloads.recording import active_recorder

Addresses = list[int]  # in the order of a request's views
_OUT = OPERANDS.index("out")
_CALLERS_FRAME = 5


class Call:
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
        owners = None
        if launch is None or aliased or low_bits % self._plan.alignment_bytes or 0 in addresses:
            launch, owners, usable = self._stage(library, addresses, aliased, stream)
            given, addresses = addresses, [view.address for view in usable.values()]

        counter = self._counters.address_for(stream, launch.counters) if launch.counters else 0
        if size := launch.workspace_bytes:
            owner, workspace = library.borrow(size, self._device.ordinal, stream)
            try:
                launch(addresses, lse, counter, workspace, stream, seed)
            finally:
                library.give_back(owner)
        else:
            launch(addresses, lse, counter, 0, stream, seed)
        if owners and "out" in owners:
            out = self._request.views["out"]._replace(address=given[_OUT])
            copy_tensor(self._device, usable["out"], out, stream, self._may_compile)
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
    ) -> tuple[Launch, dict[str, object], dict[str, View]]:
        """Copies what the kernel cannot use in place, and binds the launch at its first use."""
        request, owners, usable = self._request, {}, {}
        for (name, layout), address in zip(request.views.items(), addresses, strict=True):
            view = usable[name] = layout._replace(address=address)
            if 0 in view.shape:
                continue
            if not address or address % element_bytes(view.dtype):
                raise InputError(
                    "A tensor has no memory, or starts inside an element. Pass a copy."
                )
            if not self._usable_in_place(name, view) or (name == "out" and aliased):
                owners[name], copy = library.scratch(view.shape, view.dtype, view.device, stream)
                usable[name] = view._replace(address=copy, strides=dense_strides(view.shape))
                if name != "out":
                    copy_tensor(self._device, view, usable[name], stream, self._may_compile)
        if (launch := self._launches.get(tuple(owners))) is None:
            launch = self._launches[tuple(owners)] = Launch(
                self._device, self._kernel, self._plan, request.problem, usable, request.scales
            )
        return launch, owners, usable

    def _usable_in_place(self, name: str, view: View) -> bool:
        if name in OPERANDS:
            return is_mappable(view, self._plan.alignment_bytes)
        return view.is_dense(from_axis=-1 if name in ("page_table", "alibi_slopes") else 0)
