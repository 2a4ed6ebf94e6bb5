"""Dense copies of the tensors that a kernel cannot use in place."""

from collections.abc import Collection, Mapping

from attntune.errors import InputError
from attntune.gpu.device import Device
from attntune.gpu.memory import View, dense_strides, element_bytes
from attntune.gpu.tensor_map import is_mappable
from attntune.runtime.helpers import copy_tensor
from attntune.runtime.libraries import Library


def _usable_in_place(name: str, view: View, alignment_bytes: int) -> bool:
    if len(view.shape) == 4:
        return is_mappable(view, alignment_bytes)
    return view.is_dense(from_axis=-1 if name in ("page_table", "alibi_slopes") else 0)


class Staged:
    """Inputs are copied at once. The copies live as long as this, which must outlast the launch.

    The `unwanted` tensors are replaced even if they are usable.
    """

    def __init__(
        self,
        device: Device,
        library: Library,
        given: Mapping[str, View],
        stream: int,
        *,
        alignment_bytes: int,
        outputs: Collection[str],
        unwanted: Collection[str] = (),
        may_compile: bool = True,
    ) -> None:
        self._device, self._stream, self._may_compile = device, stream, may_compile
        self._given, self._outputs = given, outputs
        self._owners: dict[str, object] = {}
        self.usable = dict(given)
        for name, view in given.items():
            if 0 in view.shape:
                continue
            if not view.address or view.address % element_bytes(view.dtype):
                raise InputError(
                    "A tensor has no memory, or starts inside an element. Pass a copy."
                )
            if name in unwanted or not _usable_in_place(name, view, alignment_bytes):
                owner, copy = library.scratch(view.shape, view.dtype, view.device, stream)
                self._owners[name] = owner
                self.usable[name] = view._replace(address=copy, strides=dense_strides(view.shape))
                if name not in outputs:
                    copy_tensor(device, view, self.usable[name], stream, may_compile)
        self.copied = tuple(self._owners)
        self.addresses = [view.address for view in self.usable.values()]

    def copy_back(self) -> None:
        for name in self.copied:
            if name in self._outputs:
                copy, own = self.usable[name], self._given[name]
                copy_tensor(self._device, copy, own, self._stream, self._may_compile)
