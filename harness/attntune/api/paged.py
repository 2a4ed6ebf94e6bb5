"""`paged_attention()`: attention over a KV cache."""

from typing import Any

from attntune.api.dense import attend
from attntune.dispatch.resolve import TableLike
from attntune.errors import InputError
from attntune.problem import Window
from attntune.runtime.call import Call, given, number_or_tensor


def paged_attention(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    page_table: Any,
    kv_lens: Any,
    *,
    causal: bool = True,
    kv_layout: str = "NHD",
    cu_seqlens_q: Any = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    alibi_slopes: Any = None,
    draft_mask: Any = None,
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    return_lse: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    stream: Any = None,
    table: TableLike = None,
) -> Any:
    """Computes attention over a KV cache: a decode, a prefill, or a batch that mixes them.

    Pass a server's whole step in one call. From Ampere on, one launch takes any mix of prompts,
    drafts and decodes, splits long contexts, and shares out the work by the real lengths. The
    result, and the arguments that are not listed here, are those of `attention`.

    Example:
        # q: [batch, 1, heads, dim], caches: [pages, 16, kv_heads, dim]
        out = attntune.paged_attention(q, k_cache, v_cache, page_table, kv_lens)

    Args:
        q: The queries, `[batch, q_len, heads, dim]`, or `[total, heads, dim]` with `cu_seqlens_q`.
        k_cache, v_cache: The caches, `[pages, page_size, kv_heads, dim]`. The page size is a power
            of two up to 256. They have the type of `q` or, from Ampere on, FP8 e4m3 or int8. An
            8-bit cache needs dims that are multiples of 16, and is widened to fp16 for the
            products.
        page_table: Each sequence's pages, int32 `[batch, max_pages]`. With `None` the caches are
            contiguous, and their first two axes are the batch and any length.
        kv_lens: The number of keys of each sequence, including its new tokens, as int32 `[batch]`.
        kv_layout: `"HND"` takes caches of `[pages, kv_heads, page_size, dim]`.
        max_seqlen_q: A hint to pass with `cu_seqlens_q`. It makes a small batch of decodes a few
            microseconds faster.
        max_seqlen_k: A hint for the config and the number of splits. The default is the capacity of
            the page table.
        draft_mask: Which of its sequence's new tokens each query may see, as bool
            `[batch or 1, q_len, q_len]` with any strides. It needs Ampere or newer.
        q_scale, k_scale, v_scale: The factors on the values of 8-bit tensors. Each is a number, or
            float32 `[batch, kv_heads]` on the GPU.

    Lengths and pages:
        A cache may hold anything past a sequence's end, even NaN. Entries of the page table may be
        -1 there, and for pages that lie wholly before a window. A length beyond the cache or its
        page table gives NaN for that sequence. A CUDA graph stays right when the lengths and the
        page table change.

        The same call always gives the same bits. But the splits depend on the whole batch, so a
        sequence's last bits may change with its neighbours.

    Latent attention:
        ```python
        # q: [batch, q_len, heads, 576], cache: [pages, page_size, 1, 576]
        out = attntune.paged_attention(q, cache, cache[..., :512], page_table, kv_lens, scale=scale)
        ```

        This is the decode of multi-head latent attention (MLA), as in DeepSeek V3 and Kimi K2. A
        row of the cache has 512 latent columns, which are also the values, and then 64 rotary ones.
        The cache is read from memory once. Pass the model's `scale`, which is not `576 ** -0.5`.
        The cache may be in 8 bits, and `k_scale` and `v_scale` are then usually the same.

        A call is latent if its `k_cache` is wider than both 256 and its `v_cache`. It is refused
        unless `v_cache` is a view of the first columns. In C++, give `v` the address and the
        strides of `k`.

    Trees of drafts:
        In speculative decoding, a draft token sees the whole context but only its own branch of the
        new tokens:

        ```python
        tree = torch.tensor([[[1, 0, 0], [1, 1, 0], [1, 0, 1]]], dtype=torch.bool, device="cuda")
        out = attntune.paged_attention(q, k_cache, v_cache, page_table, kv_lens, draft_mask=tree)
        ```

        Entry `[b, i, j]` says whether query `i` may see new token `j`, which is key
        `kv_lens[b] - q_len + j`. A key must pass `causal` and `window` too. The window and ALiBi
        count a token's place in the cache, and not its depth in the tree. The kernel reads the mask
        in place, so a CUDA graph can be replayed with another tree.

        With `cu_seqlens_q`, the mask may have any side. A sequence with fewer queries uses its top
        left corner. One with more, such as a prefill in the same step, is not masked by it.

    FP8 queries:
        Over an e4m3 cache, `q` may be e4m3 too, as vLLM passes it. The output is then bf16, or fp16
        if `out` or `out_dtype` says so. The kernel widens the queries exactly and computes in 16
        bits, so they are no faster than 16-bit ones. Pass those if you have them.
    """
    if kv_layout is None:
        raise InputError("kv_layout is None. Pass 'NHD' or 'HND'.")
    if kv_lens is None:
        raise InputError("kv_lens is None. Pass each sequence's length, as int32 on the GPU.")
    tensors = {"q": q, "k": k_cache, "v": v_cache, "kv_lens": kv_lens}
    if page_table is not None:
        tensors["page_table"] = page_table
    if not (sinks is alibi_slopes is cu_seqlens_q is out is None):
        tensors.update(
            given(sinks=sinks, alibi_slopes=alibi_slopes, cu_seqlens_q=cu_seqlens_q, out=out)
        )
    if draft_mask is not None:
        tensors["draft_mask"] = draft_mask
    if not (q_scale is k_scale is v_scale is None):
        q_scale = number_or_tensor(q_scale, "q_scales", tensors)
        k_scale = number_or_tensor(k_scale, "k_scales", tensors)
        v_scale = number_or_tensor(v_scale, "v_scales", tensors)
    call = Call(
        tensors,
        stream,
        table,
        None,
        max_seqlen_q,
        max_seqlen_k,
        kv_layout,
        causal,
        scale,
        window,
        softcap,
        out_dtype=out_dtype,
        q_scale=q_scale,
        k_scale=k_scale,
        v_scale=v_scale,
    )
    return attend(q, call, return_lse)
