"""A forward call where autograd, autocast, a tracer or PyTorch's generator takes part."""

from typing import Any

import torch

from attntune.errors import InputError
from attntune.integrations.pytorch import training
from attntune.integrations.pytorch.arrays import TORCH, on_stream
from attntune.integrations.pytorch.dropout import with_seed
from attntune.integrations.pytorch.modes import autocast_type, is_traced, tracked
from attntune.integrations.pytorch.refusal import detached, without_gradient
from attntune.runtime.arrays import stream_handle
from attntune.runtime.call import Call, Tensors
from attntune.runtime.execute import forward


def attend(call: Call, return_lse: bool) -> Any:
    q = call.tensors["q"]
    foreign = [name for name, x in call.tensors.items() if not isinstance(x, torch.Tensor)]
    if torch.compiler.is_dynamo_compiling() and (foreign or call.stream is not None):
        torch._dynamo.graph_break(msg="attntune was given stream=, or a tensor of another library.")
        return torch.compiler.disable(attend)(call, return_lse)
    # Casts must run on the call's stream too. Autograd then uses it for the backward pass.
    if call.stream is not None and q.is_cuda:
        with on_stream(stream_handle(call.stream), q.get_device()):
            return attend(call._replace(stream=None), return_lse)

    if call.heads_first:
        operands = {name: call.tensors[name].transpose(1, 2) for name in "qkv"}
        call = call._replace(tensors={**call.tensors, **operands}, heads_first=False)
    call = with_seed(autocast(call))
    tensors, needs_graph = call.tensors, len(tracked(call.tensors.values())) > 0
    if not (needs_graph or is_traced(q)):
        return forward(TORCH, call, return_lse)
    if foreign:
        raise InputError(
            f"{foreign[0]} is a {type(tensors[foreign[0]]).__name__}, and PyTorch is recording "
            "this call. Pass a tensor of PyTorch's."
        )
    if "out" not in tensors:
        results = recorded(call)
        return results if return_lse else results[0]

    if needs_graph:
        raise InputError(
            "A call with out= has no backward pass, and a tensor requires a gradient. "
            "Leave out= out, or make the call under torch.no_grad()."
        )
    out, inputs = tensors["out"], {name: x for name, x in tensors.items() if name != "out"}
    if q.dtype == torch.float8_e4m3fn and call.out_dtype is None:
        call = call._replace(out_dtype=out.dtype)
    result, lse = recorded(call.with_tensors(inputs))
    _write(result, out, tensors.get("cu_seqlens_q"))
    return (out, lse) if return_lse else out


def autocast(call: Call) -> Call:
    """The call with its tensors cast for autocast. A cache is never cast."""
    tensors, cached = call.tensors, call.kv_layout is not None
    operands = [name for name in training.OPERANDS if name in tensors]
    q, k, v = [tensors[operands[min(index, len(operands) - 1)]] for index in range(3)]
    dtype = autocast_type(q, k, v, cached)
    if dtype is None:
        return call
    cast: Tensors = {name: tensors[name].to(dtype) for name in operands[: 1 if cached else 3]}
    for name in training.LEARNED:
        own = tensors.get(name)
        if isinstance(own, torch.Tensor) and own.is_floating_point() and own.dtype != dtype:
            cast[name] = own.float()
    return call.with_tensors({**tensors, **cast})


def recorded(call: Call) -> tuple[Any, ...]:
    """The output and LSE, as autograd and tracers see them."""
    tensors = call.tensors
    others = [x for name, x in tensors.items() if name not in training.DIFFERENTIABLE]
    constants, why = [*others, call.scale, call.softcap], None
    if call.kv_layout is not None:
        why = "paged_attention() has no backward pass. Train with attention()."
    elif call.quantize is not None or training.first(tensors).dtype == torch.float8_e4m3fn:
        why = "8-bit attention has no backward pass. Train in fp16 or bf16, without quantize."
    elif tracked(constants):
        why = "alibi_slopes, scale and softcap have no gradient. Detach the one that requires it."
    if why is None:
        return training.attend(call)
    results = training.attend(call.with_tensors(detached(tensors)))
    return without_gradient(results, [*tensors.values(), call.scale, call.softcap], why)


def _write(result: Any, out: Any, offsets: Any) -> None:
    """Copies the result to `out`, except for the rows outside every sequence."""
    if out.shape != result.shape or out.dtype != result.dtype:
        raise InputError(
            f"out is {out.dtype} {tuple(out.shape)}. It needs {result.dtype} {tuple(result.shape)}."
        )
    if offsets is not None:
        rows = torch.arange(out.shape[0], device=out.device)[:, None, None]
        result = torch.where((rows >= offsets[0]) & (rows < offsets[-1]), result, out)
    out.copy_(result)
