"""FlashAttention-3's three functions.

`num_splits`, `pack_gqa`, `sm_margin` and `scheduler_metadata` are hints to its own scheduler, and
never change a result. The dispatch table decides those things here, so they are not read.
"""

from typing import Any

import torch

from attntune.errors import InputError
from attntune.integrations.flash_attn import pieces
from attntune.integrations.flash_attn.caches import NO_GRADIENT, Places, read_cache, with_cache
from attntune.integrations.flash_attn.conventions import call_of, require_axes, require_indices
from attntune.integrations.pytorch import routing
from attntune.integrations.pytorch.refusal import without_gradient
from attntune.problem import MAX_LENGTH, Window
from attntune.runtime.call import Call, Tensors, given


def flash_attn_func(
    q: Any,
    k: Any,
    v: Any,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Any = None,
    q_descale: Any = None,
    k_descale: Any = None,
    v_descale: Any = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`attention()` over q `[batch, q_len, heads, dim]`, k and v `[batch, kv_len, kv_heads, dim]`.

    Args:
        q_descale, k_descale, v_descale: float32 `[batch, kv_heads]`, for e4m3 tensors.
        attention_chunk: cuts the keys into chunks of this size. A query sees only the chunk that
            holds its position.

    Returns:
        The output or, with `return_attn_probs`, `(output, lse)`.
    """
    return flash_attn_varlen_func(
        *(q, k, v, None, None, None, None, None, None, softmax_scale, causal, qv),
        *(q_descale, k_descale, v_descale, window_size, attention_chunk, softcap),
        deterministic=deterministic,
        return_attn_probs=return_attn_probs,
    )


def flash_attn_varlen_func(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Any = None,
    seqused_k: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Any = None,
    q_descale: Any = None,
    k_descale: Any = None,
    v_descale: Any = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """As `flash_attn_func`, over a ragged batch `[total, heads, dim]`. The LSE is `[heads, total]`.

    Args:
        cu_seqlens_q, cu_seqlens_k: None for a side whose tensors have a batch axis.
        seqused_q, seqused_k: int32 `[batch]`: only so many of each sequence's first tokens count.
    """
    batch = _batch_of("q", q, "cu_seqlens_q", cu_seqlens_q)
    for name, tensor in (("k", k), ("v", v)):
        if (own := _batch_of(name, tensor, "cu_seqlens_k", cu_seqlens_k)) != batch:
            raise InputError(f"{name} has {own} sequences. Pass {batch}, as q has.")
    tensors = {"q": q, "k": k, "v": v, **_scales(q, k, batch, q_descale, k_descale, v_descale)}
    call, chunk = _call_of(
        tensors, qv, softmax_scale, causal, window_size, softcap, attention_chunk
    )
    if deterministic:
        call = call._replace(deterministic=deterministic)
    if cu_seqlens_q is None and cu_seqlens_k is None and seqused_q is None and seqused_k is None:
        is_one_chunk = not chunk or q.shape[1] <= k.shape[1] <= chunk
        if is_one_chunk:
            return routing.attend(call, return_attn_probs)

    longest_q = max_seqlen_q if q.dim() == 3 else q.shape[1]
    longest_k = max_seqlen_k if k.dim() == 3 else k.shape[1]
    tensors["q"], offsets_q = pieces.as_ragged(q, cu_seqlens_q)
    tensors["k"], offsets_k = pieces.as_ragged(k, cu_seqlens_k)
    tensors["v"] = v.flatten(0, -3)
    if batch and (chunk or seqused_q is not None or seqused_k is not None):
        queries = _used("seqused_q", seqused_q, offsets_q)
        keys = _used("seqused_k", seqused_k, offsets_k)
        if chunk:
            cut = pieces.in_chunks(queries, keys, tensors["q"].shape[0], chunk)
            longest_q, longest_k = min(longest_q or chunk, chunk), min(longest_k or chunk, chunk)
        else:
            cut = pieces.whole(queries, keys)
        offsets_q, offsets_k = pieces.ragged_offsets(cut, offsets_q, offsets_k)
        if q.element_size() == 1:
            tensors |= pieces.scales_by_piece(tensors, cut.sequence.repeat_interleave(3))
    tensors |= {"cu_seqlens_q": offsets_q, "cu_seqlens_k": offsets_k}
    call = call._replace(tensors=tensors, max_seqlen_q=longest_q, max_seqlen_k=longest_k)
    results = routing.attend(call, True) if return_attn_probs else (routing.attend(call),)
    if cu_seqlens_q is None:
        results = pieces.with_batch_axis(results, *q.shape[:2])
    return results if return_attn_probs else results[0]


def flash_attn_with_kvcache(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    k: Any = None,
    v: Any = None,
    qv: Any = None,
    rotary_cos: Any = None,
    rotary_sin: Any = None,
    cache_seqlens: Any = None,
    cache_batch_idx: Any = None,
    cache_leftpad: Any = None,
    page_table: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k_new: Any = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Any = None,
    q_descale: Any = None,
    k_descale: Any = None,
    v_descale: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Any = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """As the function of this name in `attntune.flash_attn`, with `page_table` for `block_table`.

    Args:
        cu_seqlens_q, cu_seqlens_k_new: make q, or the new k and v, `[total, heads, dim]`.
        rotary_seqlens: int32 `[batch]`: where the rotary positions start, if not at the lengths.
        cache_batch_idx: with `page_table`, each sequence's row of it.

    Returns:
        The output, or `(output, lse, ...)`. The last two are empty, and stand for the partial
        results that FlashAttention-3 has when it splits the keys.
    """
    batch = _batch_of("q", q, "cu_seqlens_q", cu_seqlens_q)
    require_axes("k_cache", k_cache, "slots or blocks, tokens, kv_heads, dim")
    tensors = {"q": q, **_scales(q, k_cache, batch, q_descale, k_descale, v_descale)}
    call, chunk = _call_of(
        tensors, qv, softmax_scale, causal, window_size, softcap, attention_chunk
    )
    if cu_seqlens_q is not None:
        tensors["cu_seqlens_q"] = cu_seqlens_q
        call = call._replace(max_seqlen_q=max_seqlen_q)
    if page_table is not None and cache_batch_idx is not None:
        require_axes("page_table", page_table, "slots, max_blocks")
        require_indices("cache_batch_idx", cache_batch_idx, "batch", batch)
        page_table, cache_batch_idx = page_table[cache_batch_idx], None
    places = Places(page_table, cache_batch_idx, cache_leftpad, "page_table")
    new = given(k=k, v=v, rotary_cos=rotary_cos, rotary_sin=rotary_sin)
    if k is not None:
        new |= given(cu_seqlens_k_new=cu_seqlens_k_new, rotary_seqlens=rotary_seqlens)
    advance = bool(causal or chunk) or call.window is not None
    cached = with_cache(
        call, k_cache, v_cache, cache_seqlens, places, new, rotary_interleaved, advance
    )
    results = read_cache(cached, places, return_softmax_lse, chunk if batch else 0)
    sources = [*tensors.values(), *new.values(), k_cache, v_cache, softmax_scale, softcap]
    out, *lses = without_gradient(results, sources, NO_GRADIENT)
    return (out, lses[0], lses[0].new_empty(0), lses[0].new_empty(0)) if lses else out


def _call_of(
    tensors: Tensors, qv: Any, scale: Any, causal: Any, window: Any, softcap: Any, chunk: Any
) -> tuple[Call, int]:
    """The call, and the size of its chunks or 0."""
    if qv is not None:
        raise InputError(
            "qv is for latent attention, which no kernel takes this way. Leave it out."
        )
    if not isinstance(chunk, (int, torch.SymInt)) or chunk > MAX_LENGTH:
        raise InputError(
            f"attention_chunk is {chunk!r}. Pass 0, or a whole number up to {MAX_LENGTH:,}."
        )
    return call_of(tensors, scale, causal, window, softcap, None), max(chunk, 0)


def _batch_of(name: str, tensor: Any, offsets_name: str, offsets: Any) -> Any:
    if offsets is None:
        require_axes(name, tensor, "batch, tokens, heads, dim")
        return tensor.shape[0]
    require_axes(name, tensor, "total, heads, dim")
    require_axes(offsets_name, offsets, "batch + 1")
    require_indices(offsets_name, offsets, "batch + 1", max(offsets.shape[0], 1))
    return offsets.shape[0] - 1


def _scales(q: Any, k: Any, batch: int, *descales: Any) -> Tensors:
    """Contiguous descales of the 8-bit tensors. FlashAttention-3 ignores those of 16-bit ones."""
    scales = {}
    for side, scaled, scale in zip("qkv", (q, k, k), descales, strict=True):
        if scale is not None and scaled.element_size() == 1:
            require_axes(f"{side}_descale", scale, "batch, kv_heads")
            if scale.shape[0] != batch:
                raise InputError(f"{side}_descale has {scale.shape[0]} rows. Pass {batch}.")
            scales[f"{side}_scales"] = scale.contiguous()
    return scales


def _used(name: str, used: Any, offsets: Any) -> Any:
    """The used lengths, clamped to each sequence's length so that offsets never decrease."""
    if used is None:
        return offsets.diff()
    require_indices(name, used, "batch", offsets.shape[0] - 1)
    return used.clamp(min=0).minimum(offsets.diff())
