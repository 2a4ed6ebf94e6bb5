"""Dense copies of the tensors that a kernel cannot use in place."""

from collections.abc import Collection

from attntune.errors import InputError
from attntune.gpu.device import Device
from attntune.gpu.memory import View, Views, dense_strides, element_bytes
from attntune.gpu.tensor_map import ALIGNMENT_BYTES, is_mappable
from attntune.problem import TENSOR_ARGUMENTS
from attntune.runtime.arrays import Library
from attntune.runtime.helpers import copy_tensor
from attntune.runtime.views import without_repeats

_WITH_ROW_STRIDE = {name for name, argument in TENSOR_ARGUMENTS.items() if argument.stride_field}
_ALIGNED_VALUES = ALIGNMENT_BYTES // 2  # a copied bias's rows are padded to a multiple of this


def unusable(views: Views, alignment_bytes: int) -> list[str]:
    """The names of the tensors that need a copy."""
    names = []
    for name, view in views.items():
        address, shape, strides, dtype, _ = view
        if 0 in shape or name == "d_bias":  # which is always dense
            continue
        if not address or address % element_bytes(dtype):
            raise InputError("A tensor has no memory, or starts inside an element. Pass a copy.")
        if name == "draft_mask":  # kernels take any strides
            continue
        if name == "bias":  # kernels broadcast it over all axes but the keys
            usable = is_mappable(view, alignment_bytes) and shape[3] == views["k"].shape[1]
        elif len(shape) == 4 and name != "mask_cells":
            usable = is_mappable(view, alignment_bytes)
        elif len(shape) == 1 or name in _WITH_ROW_STRIDE:
            usable = strides[-1] == 1 or shape[-1] == 1
        else:
            usable = view.is_dense()
        if not usable:
            names.append(name)
    return names


def _over_all_keys(bias: View, keys: int) -> View:
    """Its other repeats take no room in a copy."""
    _, (*sizes, columns), (*strides, by_column), _, _ = without_repeats(bias)
    return bias._replace(shape=(*sizes, keys), strides=(*strides, by_column * (columns > 1)))


class Staged:
    """Inputs are copied at once. The copies live as long as this, which must outlast the launch."""

    def __init__(
        self,
        device: Device,
        library: Library,
        given: Views,
        copied: Collection[str],
        results: Collection[str],
        stream: int,
        may_compile: bool = True,
    ) -> None:
        self._device, self._stream, self._may_compile = device, stream, may_compile
        self._results = {name: given[name] for name in copied if name in results}
        self._owners: list[object] = []
        self.views = dict(given)
        for name in dict.fromkeys(copied):
            view = given[name]
            room = view.shape
            if name == "bias":
                view = _over_all_keys(view, given["k"].shape[1])
                room = (*view.shape[:3], view.shape[3] + -view.shape[3] % _ALIGNED_VALUES)
            owner, address = library.scratch(room, view.dtype, view.device, stream)
            self._owners.append(owner)
            self.views[name] = view._replace(address=address, strides=dense_strides(room))
            if name not in results:
                copy_tensor(device, view, self.views[name], stream, may_compile)

    def copy_back(self) -> None:
        for name, own in self._results.items():
            copy_tensor(self._device, self.views[name], own, self._stream, self._may_compile)
