"""`attention()` and `paged_attention()` where autograd, autocast or a tracer is at work."""

from collections.abc import Callable
from typing import Any

import torch

from attntune.errors import InputError
from attntune.runtime import attention as public
from attntune.runtime.libraries import on_torch_stream, stream_handle
from attntune.runtime.pytorch import inference, training
from attntune.runtime.pytorch.refusal import detached, without_gradient
from attntune.runtime.pytorch.watching import autocast_type, is_traced, tracked

_TENSORS = ("k", "v", "k_cache", "v_cache", "page_table", "kv_lens", "sinks", "alibi_slopes", "out")
_TENSORS_AND_OFFSETS = (*_TENSORS, "cu_seqlens_q", "cu_seqlens_k")
_EIGHT_BIT_ONLY = ("q_scale", "k_scale", "v_scale", "quantize", "out_dtype")


def autocast(q: Any, k: Any, v: Any, sinks: Any = None, cached: bool = False) -> tuple[Any, ...]:
    dtype = autocast_type(q, k, v, cached)
    if dtype is None:
        return q, k, v, sinks
    if isinstance(sinks, torch.Tensor) and sinks.dtype != dtype:
        sinks = sinks.float()
    return (q.to(dtype), k, v, sinks) if cached else (q.to(dtype), k.to(dtype), v.to(dtype), sinks)


def attention(q: Any, k: Any, v: Any, *, sinks: Any, **options: Any) -> Any:
    q, k, v, sinks = autocast(q, k, v, sinks)
    return _route(public.attention, _attend, {"q": q, "k": k, "v": v, "sinks": sinks, **options})


def paged_attention(
    q: Any, k_cache: Any, v_cache: Any, page_table: Any, kv_lens: Any, *, sinks: Any, **options: Any
) -> Any:
    q, _, _, sinks = autocast(q, k_cache, v_cache, sinks, cached=True)
    cache = {"k_cache": k_cache, "v_cache": v_cache, "page_table": page_table, "kv_lens": kv_lens}
    return _route(public.paged_attention, _read_cache, {"q": q, "sinks": sinks, **cache, **options})


def _route(
    plain: Callable[..., Any], operate: Callable[..., Any], arguments: dict[str, Any]
) -> Any:
    q, stream, out = arguments["q"], arguments["stream"], arguments["out"]
    needs_graph = len(tracked(torch, list(arguments.values()))) > 0
    if not (needs_graph or is_traced(torch, q)):
        return plain(**arguments)

    foreign = [name for name in _TENSORS_AND_OFFSETS if _is_foreign(arguments, name)]
    if torch.compiler.is_dynamo_compiling() and (foreign or stream is not None):
        return _outside_graph(plain, arguments)
    if foreign:
        raise InputError(
            f"{foreign[0]} is a {type(arguments[foreign[0]]).__name__}, and PyTorch is recording "
            "this call. Pass a tensor of PyTorch's."
        )
    if stream is not None:  # autograd runs the backward pass on the forward one's current stream
        with on_torch_stream(stream_handle(stream), q.get_device()):
            return _route(plain, operate, {**arguments, "stream": None})
    if out is not None and needs_graph:
        raise InputError(
            "A call with out= has no backward pass, and a tensor requires a gradient. "
            "Leave out= out, or make the call under torch.no_grad()."
        )

    if out is not None and q.dtype == torch.float8_e4m3fn and arguments.get("out_dtype") is None:
        arguments = {**arguments, "out_dtype": out.dtype}
    result, lse = operate(**_without(arguments, ("stream", "out", "return_lse")))
    if out is not None:
        result = _written(result, out, arguments["cu_seqlens_q"])
    return (result, lse) if arguments["return_lse"] else result


def _is_foreign(arguments: dict[str, Any], name: str) -> bool:
    if arguments.get(name) is None:
        return name in arguments and name in ("k", "v", "k_cache", "v_cache")
    return not isinstance(arguments[name], torch.Tensor)


def _outside_graph(plain: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    torch._dynamo.graph_break(msg="attntune was given stream=, or a tensor of another library.")
    return torch.compiler.disable(plain)(**arguments)


def _without(arguments: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in names}


def _written(result: Any, out: Any, offsets: Any) -> Any:
    """Rows outside every sequence stay as they are."""
    if out.shape != result.shape or out.dtype != result.dtype:
        raise InputError(
            f"out is {out.dtype} {tuple(out.shape)}. It needs {result.dtype} {tuple(result.shape)}."
        )
    if offsets is not None:
        rows = torch.arange(out.shape[0], device=out.device)[:, None, None]
        result = torch.where((rows >= offsets[0]) & (rows < offsets[-1]), result, out)
    return out.copy_(result)


def _attend(q: Any, dropout: Any, seed: Any, **arguments: Any) -> tuple[Any, ...]:
    if q.dtype == torch.float8_e4m3fn or arguments["quantize"] is not None:
        if dropout:
            raise InputError("dropout is for fp16 and bf16, without quantize.")
        return _attend_in_eight_bits(q=q, **arguments)
    for name in ("q_scale", "k_scale", "v_scale"):
        if isinstance(arguments[name], torch.Tensor) or arguments[name] not in (None, 1):
            raise InputError(f"{name} is for 8-bit tensors, and q is {q.dtype}. Leave it out.")
    if arguments["out_dtype"] is not None and inference.dtype_of(arguments["out_dtype"]) != q.dtype:
        raise InputError(f"out_dtype is for e4m3 inputs, and {q.dtype} gives itself. Leave it out.")
    dropping = training.seeding(dropout, seed, q)
    return training.attend(q=q, **_without(arguments, _EIGHT_BIT_ONLY), **dropping)


def _attend_in_eight_bits(out_dtype: Any, deterministic: bool, **arguments: Any) -> tuple[Any, ...]:
    results = inference.EIGHT_BIT(
        out_dtype=None if out_dtype is None else inference.dtype_of(out_dtype),
        **inference.with_scales_apart(detached(arguments)),
    )
    why = "8-bit attention has no backward pass. Train in fp16 or bf16, without quantize."
    return without_gradient(results, list(arguments.values()), why)


def _read_cache(**arguments: Any) -> tuple[Any, ...]:
    results = inference.PAGED(**inference.with_scales_apart(detached(arguments)))
    why = "paged_attention() has no backward pass. Train with attention()."
    return without_gradient(results, list(arguments.values()), why)
