"""Telling quickly whether PyTorch's tensors lie as some earlier ones did."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

_MOST_SHAPES, _MOST_PER_SHAPE = 4096, 4


class TorchLayouts:
    """Reading a layout in Python costs a microsecond a tensor. Dynamo's guards do it in C++."""

    def __init__(self, torch: Any) -> None:
        self._is_grad_enabled = torch.is_grad_enabled
        guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
        self._guard_type = getattr(guards, "TensorGuards", None)
        self._known: dict[Hashable, tuple[tuple[Callable[..., bool], Hashable], ...]] = {}

    def of(self, tensors: Sequence[Any]) -> Hashable:
        """Equal for equal shapes, strides, types, GPUs and needs of a gradient."""
        tracking = self._is_grad_enabled()
        key = (tensors[0].shape, len(tensors), tracking)
        known = self._known.get(key, ())
        for matches, layouts in known:
            if matches(*tensors):
                return layouts

        each = [
            (t.shape, t.stride(), t.dtype, t.get_device(), tracking and t.requires_grad)
            for t in tensors
        ]
        layouts = frozenset(enumerate(each))  # which, unlike a tuple, keeps its hash
        if self._guard_type:
            guard = self._guard_type(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
            if len(self._known) >= _MOST_SHAPES:
                self._known.clear()
            self._known[key] = ((guard.check, layouts), *known[: _MOST_PER_SHAPE - 1])
        return layouts
