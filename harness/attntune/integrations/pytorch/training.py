"""The operators of attention: forward, backward and the probabilities, and their autograd.

In place of q, k and v, a call's tensors may hold `qkv`, or q and `kv`, which pack them along the
third axis from the end. A packed tensor gets one gradient, which the kernels write in place.
"""

from collections.abc import Sequence
from typing import Any

import torch

from attntune.errors import InputError
from attntune.integrations.pytorch.arrays import DTYPES, TORCH
from attntune.integrations.pytorch.modes import is_traced
from attntune.integrations.pytorch.operators import Operator, call_of
from attntune.integrations.pytorch.refusal import detached, without_gradient
from attntune.problem import TENSOR_ARGUMENTS
from attntune.runtime.call import Call, Tensors, checked, dtype_name
from attntune.runtime.execute import backward, execute, saved_results
from attntune.runtime.margins import clear_margins
from attntune.runtime.probs import attention_probs

OPERANDS = ("qkv", "q", "kv", "k", "v")
LEARNED = tuple(name for name, argument in TENSOR_ARGUMENTS.items() if argument.differentiable)
DIFFERENTIABLE = (*OPERANDS, *LEARNED)
_IMMUTABLE = frozenset((type(None), int, float, tuple))


def first(tensors: Tensors) -> Any:
    return tensors["q"] if "q" in tensors else tensors["qkv"]


def unpacked(tensors: Tensors) -> Tensors:
    if "v" in tensors:
        return tensors
    packed = "qkv" if "qkv" in tensors else "kv"
    parts = dict(zip(packed, tensors[packed].unbind(-3), strict=True))
    rest = {name: x for name, x in tensors.items() if name != packed}
    return {"q": None, **parts, **rest}


def attend(call: Call) -> tuple[Any, ...]:
    """The output and LSE. Without a cache, rows outside every sequence are 0 and -inf."""
    if is_traced(first(call.tensors)) or not torch.is_grad_enabled():
        return tuple(_FORWARD(call)[:2])
    if not {type(call.scale), type(call.softcap), type(call.window)} <= _IMMUTABLE:
        call = checked(call)  # a list or a tensor could change before the backward pass
    return tuple(Attntune.apply(call, *call.tensors.values())[:2])


def _forward(call: Call) -> tuple[Any, ...]:
    tensors = call.tensors
    whole = call if "v" in tensors else call.with_tensors(unpacked(tensors))
    out, lse, *residual = execute(TORCH, whole, saved_results(tensors))
    if "cu_seqlens_k" in tensors and out.element_size() == 2:
        clear_margins(TORCH, out, lse, tensors["cu_seqlens_q"].contiguous(), call.table)
    return out, lse, *residual


def fake_forward(call: Call) -> tuple[Any, ...]:
    """The results' shapes and types. The options are checked only when the traced call runs."""
    q, v = [unpacked(call.tensors)[name] for name in "qv"]
    if q.dim() not in (3, 4) or v.dim() not in (3, 4):
        raise InputError(
            f"q and v have shapes {tuple(q.shape)} and {tuple(v.shape)}. Pass [batch, tokens, "
            "heads, dim], or [total, heads, dim] with cu_seqlens."
        )
    *batch, tokens, heads, _ = q.shape
    dtype = torch.bfloat16 if q.dtype == torch.float8_e4m3fn else q.dtype
    dtype = DTYPES[dtype_name("out_dtype", call.out_dtype)] if call.out_dtype else dtype
    out = q.new_empty((*batch, tokens, heads, v.shape[-1]), dtype=dtype)
    by_rows = saved_results(call.tensors)[1:]
    return out, *[q.new_empty((*batch, heads, tokens), dtype=torch.float32) for _ in by_rows]


def _has_gradient(name: str, call: Call) -> bool:
    """The gradient of a bias is costly, so it is computed only if the bias requires it."""
    return name in DIFFERENTIABLE and (name != "bias" or call.bias_grad)


def _backward(call: Call) -> list[Any]:
    """A gradient for each of the call's differentiable tensors, in their order."""
    tensors = call.tensors
    if torch.are_deterministic_algorithms_enabled():
        call = call._replace(deterministic=True)
    if call.bias_grad and call.deterministic:
        # Each element is then written once, and PyTorch sums them in a fixed order.
        whole = tensors["bias"].expand(*tensors["lse"].shape, unpacked(tensors)["k"].shape[1])
        call = call.with_tensors({**tensors, "bias": whole})
    if "v" in tensors:
        found = backward(TORCH, call)
        gradients = {name: found["d" + name] for name in "qkv"}
    else:
        gradients = {name: x.new_empty(x.shape) for name, x in tensors.items() if name in OPERANDS}
        parts = {"d" + name: x for name, x in unpacked(gradients).items()}
        found = backward(TORCH, call.with_tensors({**unpacked(call.tensors), **parts}))
    return [
        gradients[name]
        if name in gradients
        else found["d_" + name].sum_to_size(x.shape).to(x.dtype)
        for name, x in tensors.items()
        if _has_gradient(name, call)
    ]


def _fake_backward(call: Call) -> list[Any]:
    return [x.new_empty(x.shape) for name, x in call.tensors.items() if _has_gradient(name, call)]


def _fake_probs(call: Call) -> list[Any]:
    q, k, offsets = map(call.tensors.get, ("q", "k", "cu_seqlens_q"))
    assert q is not None and k is not None
    if offsets is None:
        shape = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    else:
        shape = (offsets.shape[0] - 1, q.shape[1], call.max_seqlen_q, call.max_seqlen_k)
    return [q.new_empty(shape, dtype=torch.float32)]


def _save(ctx: Any, call: Call, results: Sequence[Any]) -> None:
    """Saves all tensors with `save_for_backward`, so checkpoints and version checks see them."""
    ctx.save_for_backward(*call.tensors.values(), *results)
    ctx.inputs, ctx.call = tuple(call.tensors), call.with_tensors({})
    ctx.names = (*call.tensors, *saved_results(call.tensors))
    if "bias" in call.tensors:
        ctx.call = ctx.call._replace(bias_grad=call.tensors["bias"].requires_grad)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_out: Any, d_lse: Any, *_: Any) -> list[Any]:
    """A gradient, or None, for each of the forward call's tensors."""
    tensors = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
    tensors["d_out"] = torch.zeros_like(tensors["out"]) if d_out is None else d_out
    if d_lse is not None:
        tensors["d_lse"] = d_lse
    if torch.is_grad_enabled():  # under create_graph=True
        why = "attention() has no second derivative. Use plain PyTorch where one is needed."
        found = _BACKWARD(ctx.call.with_tensors(detached(tensors)))
        found = without_gradient(found, tensors.values(), why)
    else:
        found = _BACKWARD(ctx.call.with_tensors(tensors))
    gradients = iter(found)
    return [next(gradients) if _has_gradient(name, ctx.call) else None for name in ctx.inputs]


class Attntune(torch.autograd.Function):  # type: ignore[misc]
    """Autograd for eager calls. It costs less host time than the operator's autograd."""

    @staticmethod
    def forward(ctx: Any, call: Call, *_: Any) -> Any:
        results = _forward(call)
        _save(ctx, call, results)
        return results

    @staticmethod
    def backward(ctx: Any, *d_results: Any) -> tuple[Any, ...]:
        return (None, *_differentiate(ctx, *d_results))


_FORWARD = Operator("attention", _forward, fake_forward)
_FORWARD.definition.register_autograd(
    lambda ctx, d_results: (_differentiate(ctx, *d_results), *[None] * (len(Call._fields) - 1)),
    setup_context=lambda ctx, inputs, output: _save(ctx, call_of(inputs), output),
)
_BACKWARD = Operator("attention_backward", _backward, _fake_backward)
PROBS = Operator("attention_probs", lambda call: [attention_probs(TORCH, call)], _fake_probs)
