"""Whether PyTorch must know of a call: for autograd, autocast or a tracer. Every call asks."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd import forward_ad

from attntune.errors import InputError

_16_BITS = (torch.float16, torch.bfloat16)
TRANSFORMED = "it is under a transform such as vmap, or under forward-mode autograd"


def is_recorded(first: Any, tensors: Iterable[Any]) -> bool:
    """Whether a tracer or autograd records the call. Only `first` must be a PyTorch tensor."""
    if is_traced(first):
        return True
    if forward_ad._current_level >= 0:
        _refuse_tangents(tensors)
    if torch.is_grad_enabled():
        for tensor in tensors:
            if getattr(tensor, "requires_grad", False):
                return True
    return False


def _refuse_tangents(values: Iterable[Any]) -> None:
    unpack = forward_ad.unpack_dual
    if any(isinstance(x, torch.Tensor) and unpack(x).tangent is not None for x in values):
        raise InputError("attntune has no forward-mode derivative. Pass tensors without tangents.")


def is_transformed() -> bool:
    """Whether a transform of `torch.func`, such as vmap, or forward-mode autograd is active."""
    return bool(torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0)


def is_traced(tensor: Any) -> bool:
    """Whether something records operators, and would miss a launch that is not one."""
    return bool(
        torch.compiler.is_dynamo_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()  # torch.jit.trace
        or (
            tensor.__class__ is not torch.Tensor
            and tensor.__class__.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        )
    )


def tracked(values: Iterable[Any]) -> list[Any]:
    """The tensors among the values for which autograd would expect a gradient."""
    if not torch.is_grad_enabled():
        return []
    return [x for x in values if x is not None and isinstance(x, torch.Tensor) and x.requires_grad]


def autocast_type(q: Any, k: Any, v: Any, cached: bool = False) -> Any:
    """What autocast makes of q, and of k and v unless they are a cache. None leaves all alone.

    Tensors that the kernels can take as they are keep their type, whichever autocast prefers.
    """
    if not torch._C._is_any_autocast_enabled():
        return None
    if not (isinstance(k, torch.Tensor) and isinstance(v, torch.Tensor)):
        return None
    types = (q.dtype,) if cached else (q.dtype, k.dtype, v.dtype)
    if q.dtype in _16_BITS and (q.dtype == k.dtype == v.dtype or k.dtype.itemsize == 1):
        return None
    if not all(each in (*_16_BITS, torch.float32) for each in types):
        return None
    if not torch.is_autocast_enabled(q.device.type):
        return None
    wanted = k.dtype if cached and k.dtype in _16_BITS else torch.get_autocast_dtype(q.device.type)
    return None if all(each == wanted for each in types) else wanted
