"""A mask tensor that is built only if something reads it, as its size is the length squared."""

import re
from collections.abc import Callable
from typing import Any

import torch

_METADATA = ("shape", "ndim", "dtype", "device", "is_cuda", "requires_grad", "layout", "grad_fn")
_NEEDS_NO_VALUES = {
    *(getattr(torch.Tensor, name).__get__ for name in _METADATA),
    torch.Tensor.requires_grad.__set__,
    torch.Tensor.size,
    torch.Tensor.dim,
    torch.Tensor.stride,
    torch.Tensor.is_floating_point,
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
        mask = torch.empty((), dtype=torch.bool, device=device).expand(shape).as_subclass(LazyMask)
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
        if args and isinstance(args[0], LazyMask) and _IN_PLACE.fullmatch(func.__name__):
            args[0].attntune_plan = None
        return func(*built(args), **{name: built(x) for name, x in kwargs.items()})


def built(value: Any) -> Any:
    """The value with plain tensors in the place of any lazy masks."""
    if type(value) in (list, tuple):
        return type(value)(built(x) for x in value)
    if not isinstance(value, LazyMask):
        return value
    if value._built is None:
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
