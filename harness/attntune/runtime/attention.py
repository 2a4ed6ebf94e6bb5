"""The public forward calls: their arguments, in the plain form that finds a prepared call."""

import functools
import operator
from numbers import Real
from typing import Any

from attntune.errors import InputError
from attntune.problem import Window, length_class
from attntune.runtime.forward import forward
from attntune.runtime.tables import TableLike
from attntune.workloads import values

_NUMBERS = (float, Real)  # the first is quicker to test for
_SCALES = ("k_scales", "v_scales", "q_scales")  # in the order of an Options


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
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    quantize: str | None = None,
    accumulate: str = "fp32",
    return_lse: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    stream: Any = None,
    table: TableLike = None,
) -> Any:
    """Computes softmax(scale * q k^T) v with the config that the dispatch table holds for it.

    Args:
        q: fp16, bf16 or FP8 e4m3 `[batch, q_len, heads, dim]` on an NVIDIA GPU, with any strides.
        k, v: `[batch, kv_len, kv_heads, dim]`, where `heads` is a multiple of `kv_heads`.
            The dims go up to 256, and that of v, which the output takes, may differ.
        causal: query `i` sits at `p = i + kv_len - q_len`, and sees the keys up to `p`.
        scale: `dim ** -0.5` by default.
        window: `(left, right)` keeps the keys from `p - left` to `p + right`; -1 is no limit.
        softcap: a scaled score `s` becomes `softcap * tanh(s / softcap)`.
        sinks: `[heads]` logits that join the denominator, in float32 or the type of q.
        alibi_slopes: float32 `[heads]` or `[batch, heads]`; key `j` loses `slope * abs(p - j)`.
        cu_seqlens_q, cu_seqlens_k: int32 `[batch + 1]` offsets of a ragged batch's sequences.
            The tensors are then `[total, heads, dim]`.
        max_seqlen_q, max_seqlen_k: bounds on those sequences' lengths, for choosing the kernel.
        q_scale, k_scale, v_scale: what the values of e4m3 tensors are multiplied by: a number, or
            float32 `[batch, kv_heads]` on the GPU.
        quantize: `"int8"` or `"fp8"` rounds 16-bit tensors to 8 bits on the way, which is faster
            on long sequences and less exact.
        accumulate: `"fp16"` lets fp16 inputs be summed in fp16, where that is faster.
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
    tensors: tuple[Any, ...] = (q, k, v)
    names: tuple[str, ...] = ("q", "k", "v")
    if not (sinks is alibi_slopes is cu_seqlens_q is cu_seqlens_k is None):
        tensors, names = _with_given(
            tensors,
            names,
            sinks=sinks,
            alibi_slopes=alibi_slopes,
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_k=cu_seqlens_k,
        )
    options = _options(causal, scale, window, softcap, max_seqlen_q, max_seqlen_k, accumulate)
    if not (q_scale is k_scale is v_scale is quantize is out_dtype is None):
        if quantize not in (None, "int8", "fp8"):
            raise InputError(f"quantize is {quantize!r}. Pass 'int8', 'fp8' or None.")
        tensors, names, numbers = _with_scales(tensors, names, (k_scale, v_scale, q_scale))
        options += (None, *numbers, quantize, out_dtype if out_dtype is None else _type(out_dtype))
    return forward(tensors, names, options, return_lse, out, stream, table)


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
    k_scale: Any = None,
    v_scale: Any = None,
    return_lse: bool = False,
    out: Any = None,
    stream: Any = None,
    table: TableLike = None,
) -> Any:
    """Attention over a KV cache: decode, prefill, or a batch that mixes them.

    Arguments not listed here, and the result, are those of `attention`.

    Args:
        q: `[batch, q_len, heads, dim]`, or `[total, heads, dim]` with `cu_seqlens_q`.
        k_cache, v_cache: `[pages, page_size, kv_heads, dim]`, in the type of q, FP8 e4m3 or int8.
            The page size is a power of two up to 256.
        page_table: int32 `[batch, max_pages]`. None takes the caches as contiguous, with the batch
            in place of the pages.
        kv_lens: int32 `[batch]`: the keys of each sequence, those of its queries included.
        kv_layout: `"HND"` for caches of `[pages, kv_heads, page_size, dim]`.
        k_scale, v_scale: what the values of an 8-bit cache are multiplied by: a number, or
            float32 `[batch, kv_heads]` on the GPU.
    """
    if kv_layout not in ("NHD", "HND"):
        raise InputError(f"kv_layout is {kv_layout!r}. Pass 'NHD' or 'HND'.")
    if kv_lens is None:
        raise InputError("kv_lens is None. Pass each sequence's length, as int32 on the GPU.")
    tensors: tuple[Any, ...] = (q, k_cache, v_cache, kv_lens, page_table)
    names: tuple[str, ...] = ("q", "k", "v", "kv_lens", "page_table")
    if page_table is None:
        tensors, names = tensors[:-1], names[:-1]
    if not (sinks is alibi_slopes is cu_seqlens_q is None):
        tensors, names = _with_given(
            tensors, names, cu_seqlens_q=cu_seqlens_q, sinks=sinks, alibi_slopes=alibi_slopes
        )
    if not (k_scale is v_scale is None):
        tensors, names, (k_scale, v_scale) = _with_scales(tensors, names, (k_scale, v_scale))
    options = _options(causal, scale, window, softcap, max_seqlen_q, max_seqlen_k, "fp32")
    options += (kv_layout, k_scale, v_scale)
    return forward(tensors, names, options, return_lse, out, stream, table)


def _with_given(
    tensors: tuple[Any, ...], names: tuple[str, ...], **extras: Any
) -> tuple[tuple[Any, ...], tuple[str, ...]]:
    for name, tensor in extras.items():
        if tensor is not None:
            tensors += (tensor,)
            names += (name,)
    return tensors, names


def _with_scales(
    tensors: tuple[Any, ...], names: tuple[str, ...], scales: tuple[Any, ...]
) -> tuple[tuple[Any, ...], tuple[str, ...], list[Any]]:
    """Scales that are tensors join those. The numbers come back, with None in the others' place."""
    numbers = []
    for name, scale in zip(_SCALES, scales, strict=False):
        if scale is not None and not isinstance(scale, _NUMBERS):
            tensors, names, scale = (*tensors, scale), (*names, name), None
        numbers.append(scale)
    return tensors, names, numbers


@functools.cache
def _type_spelled(spelling: str) -> str:
    try:
        return values.tensor_dtype(spelling)
    except InputError:
        raise InputError(f"out_dtype is {spelling}. Pass 'bf16', 'fp16' or 'e4m3'.") from None


def _type(dtype: Any) -> str:
    return _type_spelled(getattr(dtype, "__name__", None) or str(dtype))


def _options(
    causal: Any, scale: Any, window: Any, softcap: Any, max_q: Any, max_k: Any, accumulate: Any
) -> tuple[Any, ...]:
    """The first fields of an Options, as a plain tuple: those are quicker to build."""
    if causal not in (False, True):
        raise InputError(f"causal is {causal!r}. Pass True or False.")
    if accumulate not in ("fp32", "fp16"):
        raise InputError(f"accumulate is {accumulate!r}. Pass 'fp32' or 'fp16'.")
    return (
        causal,
        scale if scale is None or type(scale) is float else _number("scale", scale),
        window if window is None else _window(window),
        softcap if softcap is None or type(softcap) is float else _number("softcap", softcap),
        max_q if max_q is None else _hint("max_seqlen_q", max_q),
        max_k if max_k is None else _hint("max_seqlen_k", max_k),
        accumulate,
    )


def _number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise InputError(f"{name} is {value!r}. Pass a number.") from None


def _window(window: Any) -> Window:
    try:
        left, right = window
        return (operator.index(left), operator.index(right))
    except (TypeError, ValueError):
        raise InputError(
            f"window is {window!r}. Pass (left, right): the last 128 keys are (127, 0)."
        ) from None


def _hint(name: str, value: Any) -> int:
    """Rounded up, so that a length that grows with every step still finds its call."""
    try:
        length = operator.index(value)
    except TypeError:
        length = -1
    if length < 0:
        raise InputError(f"{name} is {value!r}. Pass a whole number from 0 up.")
    return length_class(length)
