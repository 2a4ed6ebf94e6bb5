"""The functions that can train: dense and ragged, with q, k and v apart or packed."""

from typing import Any

import torch

from attntune.errors import InputError
from attntune.integrations.flash_attn.caches import Places, read_cache, require_caches
from attntune.integrations.flash_attn.conventions import (
    call_of,
    flash_lse,
    require_axes,
    require_indices,
)
from attntune.integrations.pytorch import calls, routing, training
from attntune.integrations.pytorch.dropout import with_seed
from attntune.integrations.pytorch.modes import is_recorded
from attntune.integrations.pytorch.refusal import detached, without_gradient
from attntune.problem import Window
from attntune.runtime.call import Call


def flash_attn_func(
    q: Any,
    k: Any,
    v: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`attention()` over q `[batch, q_len, heads, dim]`, k and v `[batch, kv_len, kv_heads, dim]`.

    Returns:
        The output or, with `return_attn_probs`, `(output, lse, probs)`. The LSE of a row without
        keys is +inf. `probs` is empty without dropout. With it, it is `[batch, heads, q_len,
        kv_len]` in the type of q, and the weights that were dropped are negative.
    """
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        require_axes(name, tensor, "batch, tokens, heads, dim")
    call = call_of(
        {"q": q, "k": k, "v": v}, softmax_scale, causal, window_size, softcap, alibi_slopes
    )
    return _attend(call, dropout_p, deterministic, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Any,
    kv: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn_func`, with kv `[batch, kv_len, 2, kv_heads, dim]`."""
    require_axes("q", q, "batch, tokens, heads, dim")
    require_axes("kv", kv, "batch, tokens, 2, kv_heads, dim")
    call = call_of({"q": q, "kv": kv}, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(call, dropout_p, deterministic, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Any,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn_func`, with qkv `[batch, tokens, 3, heads, dim]`."""
    require_axes("qkv", qkv, "batch, tokens, 3, heads, dim")
    call = call_of({"qkv": qkv}, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(call, dropout_p, deterministic, return_attn_probs)


def flash_attn_varlen_func(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Any = None,
) -> Any:
    """As `flash_attn_func`, over a ragged batch `[total, heads, dim]`. The LSE is `[heads, total]`.

    With `block_table`, k and v are `[blocks, block_size, kv_heads, dim]`, and there is neither
    dropout nor a backward pass.
    """
    require_axes("q", q, "total, heads, dim")
    call = call_of(
        {"q": q, "k": k, "v": v}, softmax_scale, causal, window_size, softcap, alibi_slopes
    )
    call = _ragged(call, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    if block_table is not None:
        if dropout_p:
            raise InputError("dropout_p does not go with block_table. Leave one out.")
        return _attend_to_blocks(call, block_table, return_attn_probs)
    for name, tensor in (("k", k), ("v", v)):
        require_axes(name, tensor, "total, kv_heads, dim")
    return _attend(call, dropout_p, deterministic, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Any,
    kv: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn_varlen_func`, with kv `[total, 2, kv_heads, dim]`."""
    require_axes("q", q, "total, heads, dim")
    require_axes("kv", kv, "total, 2, kv_heads, dim")
    call = call_of({"q": q, "kv": kv}, softmax_scale, causal, window_size, softcap, alibi_slopes)
    call = _ragged(call, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return _attend(call, dropout_p, deterministic, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Any,
    cu_seqlens: Any,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Any = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn_varlen_func`, with qkv `[total, 3, heads, dim]`."""
    require_axes("qkv", qkv, "total, 3, heads, dim")
    call = call_of({"qkv": qkv}, softmax_scale, causal, window_size, softcap, alibi_slopes)
    call = _ragged(call, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    return _attend(call, dropout_p, deterministic, return_attn_probs)


def _ragged(call: Call, cu_seqlens_q: Any, cu_seqlens_k: Any, max_q: int, max_k: int) -> Call:
    require_axes("cu_seqlens_q", cu_seqlens_q, "batch + 1")
    require_indices("cu_seqlens_k", cu_seqlens_k, "batch + 1", cu_seqlens_q.shape[0])
    tensors = {**call.tensors, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    return call._replace(tensors=tensors, max_seqlen_q=max_q, max_seqlen_k=max_k)


def _attend(call: Call, dropout: float, deterministic: bool, with_probs: bool) -> Any:
    if dropout or deterministic:
        call = call._replace(dropout=dropout, deterministic=deterministic)
    tensors = call.tensors
    if not (with_probs or is_recorded(training.first(tensors), tensors.values())):
        return routing.attend(
            call if "v" in tensors else call.with_tensors(training.unpacked(tensors))
        )

    call = with_seed(calls.autocast(call))
    out, lse = calls.recorded(call)
    if not with_probs:
        return out
    tensors = training.unpacked(call.tensors)
    keys = most_keys = tensors["k"].shape[-3]
    if "cu_seqlens_k" in tensors:
        keys, most_keys = tensors["cu_seqlens_k"].diff(), call.max_seqlen_k
    probs = _signed_probs(call.with_tensors(tensors), lse) if dropout else out.new_empty(0)
    return out, flash_lse(lse, call, keys, most_keys), probs


def _signed_probs(call: Call, lse: Any) -> Any:
    q, k = call.tensors["q"], call.tensors["k"]
    tensors = detached({**{name: x for name, x in call.tensors.items() if name != "v"}, "lse": lse})
    (kept,) = training.PROBS(call.with_tensors(tensors))
    (every,) = training.PROBS(call._replace(tensors=tensors, dropout=None))
    # A weight that rounded to -0 would pass for one that was kept.
    dropped = -every.clamp(min=torch.finfo(q.dtype).tiny)
    probs = torch.where((kept == 0) & (every > 0), dropped, every).to(q.dtype)
    why = "The probabilities of return_attn_probs have no gradient. Detach them."
    return without_gradient([probs], [q, k], why)[0]


def _attend_to_blocks(call: Call, block_table: Any, with_probs: bool) -> Any:
    tensors = dict(call.tensors)
    require_caches(("k", "v"), tensors["k"], tensors["v"])
    tensors["kv_lens"] = tensors.pop("cu_seqlens_k").diff()
    require_indices("block_table", block_table, "batch, max_blocks", tensors["kv_lens"].shape[0])
    call = calls.autocast(call._replace(tensors=detached(tensors), kv_layout="NHD"))
    results = read_cache(call, Places(block_table), with_probs)
    if with_probs:
        results = (results[0], flash_lse(results[1], call, tensors["kv_lens"], call.max_seqlen_k))
    why = "A call with block_table has no backward pass. Train on keys that are not in blocks."
    results = without_gradient(results, list(tensors.values()), why)
    return (*results, results[0].new_empty(0)) if with_probs else results[0]
