"""All that `attention()` can work out from shapes and strides, so that it does so only once."""

import functools
import logging
import warnings

from attntune.dispatch.table import DispatchTable, choose, gpus_in
from attntune.errors import InputError
from attntune.families import registry
from attntune.gpu.device import GpuKind, open_device
from attntune.gpu.memory import View, dense_strides
from attntune.gpu.tensor_map import is_mappable
from attntune.gpu.toolchain import require_compatible
from attntune.problem import ELEMENT_BYTES, Problem
from attntune.runtime.counters import counter_pool
from attntune.runtime.kernels import copy_tensor, loaded_kernel
from attntune.runtime.launch import Launch
from attntune.runtime.libraries import Library
from attntune.runtime.validate import byte_span

Addresses = tuple[int, int, int, int]  # of q, k, v and out
_OUT = 3


class Call:
    """`layouts` are those of q, k, v and out, at address 0. Without one, out is new and dense."""

    def __init__(self, problem: Problem, layouts: list[View], table: DispatchTable) -> None:
        self._problem = problem
        self._device = device = open_device(layouts[0].device)
        registry.require_supported(device.kind)
        require_compatible(device.kind.arch)
        if device.kind not in gpus_in(table):
            _hint_once(device.kind)
        self.choice = choose(table, problem, device.kind)
        for note in self.choice.unusable:
            warnings.warn(note, stacklevel=4)
        recipe = registry.recipe(self.choice.config, problem.variant(device.kind.arch))
        self._plan = plan = recipe.plan
        self._kernel = loaded_kernel(device, recipe.spec, plan.threads, plan.smem_bytes)
        self._counters = counter_pool(device)

        self._may_alias = len(layouts) > _OUT
        self._layouts = (
            layouts
            if self._may_alias
            else [*layouts, _dense(layouts[0]._replace(shape=problem.out_shape))]
        )
        self._spans = [byte_span(layout) for layout in self._layouts]
        self._unmappable = tuple(
            index
            for index, layout in enumerate(self._layouts)
            if 0 not in layout.shape and not is_mappable(layout, plan.alignment_bytes)
        )
        self._launches: dict[tuple[int, ...], Launch] = {}  # by which tensors are copied

    def run(self, library: Library, addresses: Addresses, lse: int, stream: int) -> None:
        if not self._device.is_current():
            with self._device.current():
                return self.run(library, addresses, lse, stream)
        q, k, v, out = addresses
        aliased = self._may_alias and self._out_overlaps_input(addresses)
        irregular = (q | k | v | out) % self._plan.alignment_bytes or not (q and k and v and out)
        launch = self._launches.get(())
        if irregular or aliased or launch is None:
            return self._run_carefully(library, addresses, aliased, lse, stream)
        counter = self._counters.address_for(stream) if launch.needs_counter else 0
        return launch(q, k, v, out, lse, counter, stream)

    def _out_overlaps_input(self, addresses: Addresses) -> bool:
        low, high = self._spans[_OUT]
        low, high = addresses[_OUT] + low, addresses[_OUT] + high
        for address, (start, end) in zip(addresses[:_OUT], self._spans, strict=False):
            if address + start < high and low < address + end:
                return True
        return False

    def _run_carefully(
        self, library: Library, addresses: Addresses, aliased: bool, lse: int, stream: int
    ) -> None:
        """Copies what the kernel cannot use in place, and binds the launch at its first use."""
        views = [v._replace(address=a) for v, a in zip(self._layouts, addresses, strict=True)]
        if any((not v.address or v.address % ELEMENT_BYTES) and 0 not in v.shape for v in views):
            raise InputError("A tensor has no memory, or starts inside an element. Pass a copy.")
        copied = tuple(
            index
            for index, view in enumerate(views)
            if index in self._unmappable
            or (view.address % self._plan.alignment_bytes and 0 not in view.shape)
            or (index == _OUT and aliased)
        )
        usable, owners = list(views), []
        for index in copied:
            view = views[index]
            owner, address = library.scratch(view.shape, view.dtype, view.device, stream)
            owners.append(owner)
            usable[index] = _dense(view)._replace(address=address)
            if index != _OUT:
                copy_tensor(self._device, view, usable[index], stream)

        if (launch := self._launches.get(copied)) is None:
            launch = Launch(self._device, self._kernel, self._plan, self._problem, usable)
            self._launches[copied] = launch
        q, k, v, out = (view.address for view in usable)
        launch(q, k, v, out, lse, self._counters.address_for(stream), stream)
        if _OUT in copied:
            copy_tensor(self._device, usable[_OUT], views[_OUT], stream)


@functools.cache
def _hint_once(gpu: GpuKind) -> None:
    logging.getLogger("attntune").warning(
        "attntune has not been tuned on the %s. Run `attntune tune` for its full speed.", gpu.name
    )


def _dense(view: View) -> View:
    return view._replace(strides=dense_strides(view.shape))
