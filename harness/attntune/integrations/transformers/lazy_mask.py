"""A mask tensor that is built only if something reads it, as its size is the length squared."""

import re
from collections.abc import Callable
from typing import Any

import torch

# The placeholder answers these. They include all that Dynamo asks about an input, whose guards fail
# if some answers come from the values instead.
_PROPERTIES = (
    *("shape", "ndim", "dtype", "device", "layout", "requires_grad", "grad", "grad_fn", "_base"),
    *("is_cuda", "is_leaf", "is_mkldnn", "is_nested", "is_quantized", "is_sparse"),
)
_METHODS = (
    *("size", "dim", "stride", "storage_offset", "untyped_storage"),
    *("is_floating_point", "is_conj", "is_neg", "_is_view"),
)
_NEEDS_NO_VALUES = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(torch.Tensor, name) for name in _METHODS),
    torch.Tensor.requires_grad.__set__,
    torch.is_floating_point,
}
# generate(), checkpointing and device maps call these on a layer's arguments.
_KEEPS_VALUES = (torch.Tensor.contiguous, torch.Tensor.detach, torch.Tensor.to)
_IN_PLACE = re.compile(r"[a-z_]*[a-z]_|__(setitem|iand|ior|ixor|iadd|imul)__")


class LazyMask(torch.Tensor):  # type: ignore[misc]
    """To a model it is SDPA's mask. What a model computes from it is a plain tensor."""

    attntune_plan: Any
    _build: Callable[[], Any]
    _built: Any

    @staticmethod
    def of(shape: tuple[int, ...], device: Any, build: Callable[[], Any]) -> Any:
        placeholder = torch.empty((), dtype=torch.bool, device=device).expand(shape)
        # Dynamo would also examine a view's base. `as_subclass` makes a view, and `data` does not.
        mask = torch.Tensor._make_subclass(LazyMask, placeholder.data)
        mask._build, mask._built, mask.attntune_plan = build, None, None
        return mask

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _NEEDS_NO_VALUES:
            return super().__torch_function__(func, types, args, kwargs)
        if func in _KEEPS_VALUES and isinstance(mask := args[0], LazyMask):
            sample = func(torch.empty(0, dtype=torch.bool, device=mask.device), *args[1:], **kwargs)
            if sample.dtype == torch.bool:
                moved = LazyMask.of(
                    mask.shape, sample.device, lambda: func(built(mask), *args[1:], **kwargs)
                )
                moved.attntune_plan = mask.attntune_plan
                return moved
        if args and isinstance(mask := args[0], LazyMask):
            if mask._built is None:  # even in a graph, as the result may be a view that is edited
                mask._built = built(mask)
            if _IN_PLACE.fullmatch(func.__name__):
                mask.attntune_plan = None
        return func(*built(args), **{name: built(x) for name, x in kwargs.items()})


def built(value: Any) -> Any:
    """The value with plain tensors in the place of any lazy masks."""
    if type(value) in (list, tuple):
        return type(value)(built(x) for x in value)
    if not isinstance(value, LazyMask):
        return value
    if value._built is None:
        if torch.compiler.is_compiling():  # a checkpointed layer may have no side effects
            return value._build()
        value._built = with_version_counter(value._build())
    return value._built


def with_version_counter(mask: Any) -> Any:
    """The same memory, in a tensor that counts its edits even under `inference_mode()`."""
    if torch.compiler.is_compiling() or not mask.is_inference():
        return mask
    with torch.inference_mode(False):
        return mask.new_empty(0).set_(mask).data  # `data` starts the count from 0


def drop_plan_if_edited(mask: Any) -> None:
    """For the edits that pass by `__torch_function__`: those through a view, or to a plain mask."""
    if getattr(mask, "attntune_plan", None) is not None and not torch.compiler.is_compiling():
        values = getattr(mask, "_built", mask)
        # A compiled graph may have made it, without a counter.
        if values is not None and not values.is_inference() and values._version:
            mask.attntune_plan = None
