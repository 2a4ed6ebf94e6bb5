"""flash-attn 2's `flash_attn_with_kvcache`: one launch appends and rotates, and one attends."""

from typing import Any

from attntune.integrations.flash_attn.caches import NO_GRADIENT, Places, read_cache, with_cache
from attntune.integrations.flash_attn.conventions import call_of, flash_lse, require_axes
from attntune.integrations.pytorch.refusal import without_gradient
from attntune.problem import Window
from attntune.runtime.call import given


def flash_attn_with_kvcache(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    k: Any = None,
    v: Any = None,
    rotary_cos: Any = None,
    rotary_sin: Any = None,
    cache_seqlens: Any = None,
    cache_batch_idx: Any = None,
    cache_leftpad: Any = None,
    block_table: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Any = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Attention over a cache, to which it first appends k and v in place. It has no backward pass.

    Args:
        q: `[batch, q_len, heads, dim]`.
        k_cache, v_cache: `[slots, capacity, kv_heads, dim]`, or `[blocks, block_size, kv_heads,
            dim]` with `block_table`.
        k, v: `[batch, new_len, kv_heads, dim]`. A sequence whose new tokens do not all fit
            in the cache gives NaN.
        rotary_cos, rotary_sin: `[positions, rotary_dim / 2]`, for q and k. Both start at
            `cache_seqlens`. Without `causal` or a window, all queries stay at that position.
        cache_seqlens: where each sequence ends before appending: a number, or int32 `[batch]`.
            By default the cache is full.
        cache_batch_idx: int32 `[batch]`: each sequence's slot.
        cache_leftpad: int32 `[batch]`: where in its slot each sequence starts.
        block_table: int32 `[batch, max_blocks]`.
        rotary_interleaved: pairs neighbouring columns; otherwise those `rotary_dim / 2` apart.
        num_splits: a hint, which is not read: the dispatch table decides it.

    Returns:
        The output, or `(output, lse)`. The LSE of a row without keys is +inf.
    """
    require_axes("q", q, "batch, tokens, heads, dim")
    call = call_of({"q": q}, softmax_scale, causal, window_size, softcap, alibi_slopes)
    places = Places(block_table, cache_batch_idx, cache_leftpad)
    new = given(k=k, v=v, rotary_cos=rotary_cos, rotary_sin=rotary_sin)
    advance = bool(causal) or call.window is not None
    call = with_cache(
        call, k_cache, v_cache, cache_seqlens, places, new, rotary_interleaved, advance
    )
    results = read_cache(call, places, return_softmax_lse)
    if return_softmax_lse:
        lse = flash_lse(results[1], call, call.tensors["kv_lens"], places.capacity(k_cache))
        results = (results[0], lse)
    sources = [q, *new.values(), k_cache, v_cache, alibi_slopes, softmax_scale, softcap]
    results = without_gradient(results, sources, NO_GRADIENT)
    return results if return_softmax_lse else results[0]
