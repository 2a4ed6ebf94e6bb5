"""All that `attention()` can work out from shapes and strides, so that it does so only once."""

import warnings

from attntune.dispatch.table import DispatchTable, choose
from attntune.errors import InputError
from attntune.families import registry
from attntune.gpu.device import open_device
from attntune.gpu.memory import View, dense_strides
from attntune.gpu.tensor_map import ALIGNMENT_BYTES, is_mappable
from attntune.problem import ELEMENT_BYTES, Problem
from attntune.runtime.counters import counter_pool
from attntune.runtime.kernels import copy_tensor, loaded_kernel
from attntune.runtime.launch import Launch
from attntune.runtime.libraries import Library
from attntune.runtime.validate import byte_span

_OUT = 3  # its place among q, k, v and out


class Call:
    def __init__(self, problem: Problem, views: list[View], table: DispatchTable) -> None:
        self._problem = problem
        self._device = device = open_device(views[0].device)
        registry.require_supported(device.kind)
        self.choice = choose(table, problem, device.kind)
        for note in self.choice.unusable:
            warnings.warn(note, stacklevel=4)
        recipe = registry.recipe(self.choice.config, problem.variant)
        self._plan = plan = recipe.plan
        self._kernel = loaded_kernel(device, recipe.spec, plan.threads, plan.smem_bytes)
        self._counters = counter_pool(device)
        self._spans = [byte_span(view) for view in views]
        self._unmappable = tuple(
            index
            for index, view in enumerate(views)
            if 0 not in view.shape and not is_mappable(view._replace(address=0))
        )
        self._launches: dict[tuple[int, ...], Launch] = {}  # by which tensors are copied

    def run(
        self, library: Library, views: list[View], own_out: bool, lse: int, stream: int
    ) -> None:
        """`own_out` promises that out was allocated for this call, and so overlaps no input."""
        if not self._device.is_current():
            with self._device.current():
                return self.run(library, views, own_out, lse, stream)
        q, k, v, out = views
        misaligned = (q.address | k.address | v.address | out.address) % ALIGNMENT_BYTES
        aliased = not own_out and self._out_overlaps_input(views)
        if misaligned or aliased or self._unmappable:
            return self._run_on_copies(library, views, aliased, lse, stream)
        return self._launch((), views, lse, stream)

    def _launch(self, copied: tuple[int, ...], views: list[View], lse: int, stream: int) -> None:
        launch = self._launches.get(copied)
        if launch is None:
            launch = Launch(self._device, self._kernel, self._plan, self._problem, views)
            self._launches[copied] = launch
        counter = self._counters.address_for(stream) if launch.needs_counter else 0
        q, k, v, out = views
        launch(q.address, k.address, v.address, out.address, lse, counter, stream)

    def _out_overlaps_input(self, views: list[View]) -> bool:
        low, high = self._spans[_OUT]
        address = views[_OUT].address
        for view, (start, end) in zip(views[:_OUT], self._spans, strict=False):
            if view.address + start < address + high and address + low < view.address + end:
                return True
        return False

    def _run_on_copies(
        self, library: Library, views: list[View], aliased: bool, lse: int, stream: int
    ) -> None:
        if any(view.address % ELEMENT_BYTES for view in views):
            raise InputError("A tensor starts in the middle of an element. Pass a copy of it.")
        copied = tuple(
            index
            for index, view in enumerate(views)
            if index in self._unmappable
            or (view.address % ALIGNMENT_BYTES and 0 not in view.shape)
            or (index == _OUT and aliased)
        )
        usable, owners = list(views), []
        for index in copied:
            view = views[index]
            owners.append(library.scratch(view.shape, view.dtype, view.device, stream))
            address = library.view(owners[-1], "scratch", stream).address
            usable[index] = view._replace(address=address, strides=dense_strides(view.shape))
            if index != _OUT:
                copy_tensor(self._device, view, usable[index], stream)
        self._launch(copied, usable, lse, stream)
        if _OUT in copied:
            copy_tensor(self._device, usable[_OUT], views[_OUT], stream)
