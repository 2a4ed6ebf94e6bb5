"""The public calls. Each gathers its arguments, and hands them to the runtime or PyTorch's glue."""

import sys
from collections.abc import Iterable
from typing import Any

from attntune.block_mask import add_mask
from attntune.dispatch.resolve import TableLike
from attntune.errors import InputError
from attntune.integrations.libraries import is_from, library_of
from attntune.problem import Window
from attntune.runtime import merge, probs
from attntune.runtime.call import Call, given, number_or_tensor
from attntune.runtime.execute import forward


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    alibi_slopes: Any = None,
    mask: Any = None,
    bias: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    quantize: str | None = None,
    accumulate: str = "fp32",
    dropout: float = 0.0,
    seed: Any = None,
    deterministic: bool = False,
    return_lse: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    stream: Any = None,
    table: TableLike = None,
) -> Any:
    """Computes softmax(scale * q k^T) v with the config that the dispatch table holds for it.

    With PyTorch's tensors it takes part in autograd, autocast and `torch.compile`.

    Args:
        q: fp16, bf16 or FP8 e4m3 `[batch, q_len, heads, dim]` on an NVIDIA GPU, with any strides.
        k, v: `[batch, kv_len, kv_heads, dim]`, where `heads` is a multiple of `kv_heads`.
            The dims go up to 256, or 512 in a 16-bit forward pass. That of v, which the output
            takes, may differ.
        causal: query `i` sits at `p = i + kv_len - q_len`, and sees the keys up to `p`.
        scale: `dim ** -0.5` by default.
        window: `(left, right)` keeps the keys from `p - left` to `p + right`; -1 is no limit.
        softcap: a scaled score `s` becomes `softcap * tanh(s / softcap)`.
        sinks: `[heads]` logits that join the denominator, in float32 or the type of q.
        alibi_slopes: float32 `[heads]` or `[batch, heads]`; key `j` loses `slope * abs(p - j)`.
        mask: a `BlockMask`, or a boolean tensor that is true where a query sees a key. It
            broadcasts to `[batch, heads, q_len, kv_len]`, and narrows `causal` and `window`.
        bias: is added to the scaled and capped scores. It broadcasts likewise, is float32 or of
            the type of q, and may hold -inf.
        cu_seqlens_q, cu_seqlens_k: int32 `[batch + 1]` offsets of a ragged batch's sequences.
            The tensors are then `[total, heads, dim]`.
        max_seqlen_q, max_seqlen_k: bounds on those sequences' lengths, for choosing the kernel.
        q_scale, k_scale, v_scale: what the values of e4m3 tensors are multiplied by: a number, or
            float32 `[batch, kv_heads]` on the GPU.
        quantize: `"int8"` or `"fp8"` rounds 16-bit tensors to 8 bits on the way, which is faster
            on long sequences and less exact.
        accumulate: `"fp16"` lets fp16 inputs be summed in fp16, where that is faster.
        dropout: the share of the weights to drop; the rest are scaled up to make up for them.
        seed: what decides which are dropped: a whole number, or int64 `[1]` on the GPU. With
            PyTorch's tensors it is drawn from that library's generator by default.
        deterministic: makes gradients bit-identical from run to run, as the output always is.
        return_lse: also return each row's log-sum-exp, float32 `[batch, heads, q_len]`, or
            `[heads, total]` for a ragged batch.
        out: where to write. Required unless q comes from PyTorch or CuPy.
        out_dtype: for e4m3 inputs, `"bf16"`, `"fp16"` or `"e4m3"`, or a library's name for one.
            By default it is that of `out`, or else bf16.
        stream: a CUDA stream or its handle; the current stream of q's library by default.
        table: a `DispatchTable` or its path; by default the file that `ATTNTUNE_TABLE` names.

    Returns:
        The output, or `(output, lse)`. A row that sees no key is 0, and its LSE is -inf.

    Raises:
        ValueError: for arguments that it cannot take.
    """
    tensors = {"q": q, "k": k, "v": v}
    if not (sinks is alibi_slopes is bias is cu_seqlens_q is cu_seqlens_k is out is None):
        tensors.update(
            given(
                sinks=sinks,
                alibi_slopes=alibi_slopes,
                bias=bias,
                cu_seqlens_q=cu_seqlens_q,
                cu_seqlens_k=cu_seqlens_k,
                out=out,
            )
        )
    if not (q_scale is k_scale is v_scale is None):
        q_scale = number_or_tensor(q_scale, "q_scales", tensors)
        k_scale = number_or_tensor(k_scale, "k_scales", tensors)
        v_scale = number_or_tensor(v_scale, "v_scales", tensors)
    call = Call(
        tensors,
        stream,
        table,
        number_or_tensor(seed, "seed", tensors) if dropout else None,
        max_seqlen_q,
        max_seqlen_k,
        None,
        causal,
        scale,
        window,
        softcap,
        dropout,
        deterministic,
        accumulate,
        quantize,
        out_dtype,
        q_scale,
        k_scale,
        v_scale,
    )
    if mask is not None:
        add_mask(call, mask)
    return _attend(q, call, return_lse)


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
    """Attention over a KV cache: decode, prefill, or a batch that mixes them.

    Arguments not listed here, and the result, are those of `attention`.

    Args:
        q: `[batch, q_len, heads, dim]`, or `[total, heads, dim]` with `cu_seqlens_q`. Over an
            e4m3 cache it may be e4m3 too. The output is then bf16, unless `out` or `out_dtype`
            says fp16.
        k_cache, v_cache: `[pages, page_size, kv_heads, dim]`, in the type of q, FP8 e4m3 or int8.
            The page size is a power of two up to 256. For latent attention (MLA), pass a cache
            of 576 columns, and `cache[..., :512]` as the values.
        page_table: int32 `[batch, max_pages]`. None takes the caches as contiguous, with the batch
            in place of the pages.
        kv_lens: int32 `[batch]`: the keys of each sequence, those of its queries included.
        kv_layout: `"HND"` for caches of `[pages, kv_heads, page_size, dim]`.
        draft_mask: bool `[batch or 1, q_len, q_len]`: which of its sequence's new tokens each query
            may see, as in a tree of drafts. With `cu_seqlens_q`, a sequence with fewer queries
            uses its top left corner, and one with more is not narrowed.
        q_scale, k_scale, v_scale: what the values of an 8-bit tensor are multiplied by: a number,
            or float32 `[batch, kv_heads]` on the GPU.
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
    return _attend(q, call, return_lse)


def attention_probs(
    q: Any,
    k: Any,
    lse: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dropout: float = 0.0,
    seed: Any = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """The weights that `attention` gave the values, from the LSE that it returned.

    The arguments are those of that call, in fp16 or bf16. Its sinks are in the LSE already. With
    dropout, pass that call's `seed`: a dropped weight is 0, and the others are scaled up.

    Returns:
        float32 `[batch, heads, q_len, kv_len]`, with zeros wherever the mask is. For a ragged batch
        the last two are `max_seqlen_q` and `max_seqlen_k`, and each sequence fills the top left.
        It takes no part in autograd.

    Raises:
        ValueError: for arguments that it cannot take.
    """
    tensors = {"q": q, "k": k, "lse": lse}
    tensors |= given(
        alibi_slopes=alibi_slopes, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, probs=out
    )
    call = Call(
        tensors,
        stream,
        seed=number_or_tensor(seed, "seed", tensors) if dropout else None,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        causal=causal,
        scale=scale,
        window=window,
        softcap=softcap,
        dropout=dropout,
    )
    return probs.attention_probs(library_of(q), call)


def merge_states(outs: Iterable[Any], lses: Iterable[Any]) -> tuple[Any, Any]:
    """Joins results for the same queries over separate keys into the result over all of them.

    Args:
        outs: the outputs, all `[batch, q_len, heads, dim]` or all `[total, heads, dim]`: a list,
            or one tensor that stacks them.
        lses: their LSEs, as `return_lse=True` gives them. Sinks belong in one state only.

    Returns:
        `(output, lse)`, on the current stream. Rows that saw no key in any state give 0 and -inf.
    """
    try:
        outs, lses = list(outs), list(lses)
    except TypeError:
        raise InputError("outs and lses must be lists of tensors, or stacked tensors.") from None
    if not outs or len(outs) != len(lses):
        raise InputError(f"There are {len(outs)} outs and {len(lses)} lses. Pass one LSE for each.")
    if is_from("torch", "Tensor", outs[0]):
        import attntune.integrations.pytorch.routing as routing

        return routing.merge_states(outs, lses)
    return merge.merge_states(library_of(outs[0]), outs, lses)


def _attend(q: Any, call: Call, return_lse: bool) -> Any:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(q, torch.Tensor):
        import attntune.integrations.pytorch.routing as routing

        return routing.attend(call, return_lse)
    return forward(library_of(q), call, return_lse)
