"""The calls that start from the LSE of an earlier call."""

from collections.abc import Iterable
from typing import Any

from attntune.errors import InputError
from attntune.integrations.libraries import is_from, library_of
from attntune.problem import Window
from attntune.runtime import merge, probs
from attntune.runtime.call import Call, given, number_or_tensor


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
    """Recomputes the weights that `attention` gave the values, for inspection and tests.

    Pass the arguments of that call, in fp16 or bf16, and the LSE that it returned. Its sinks are in
    the LSE already. A call with `mask` or `bias` is not supported.

    Example:
        out, lse = attntune.attention(q, k, v, causal=True, dropout=0.1, seed=7, return_lse=True)
        probs = attntune.attention_probs(q, k, lse, causal=True, dropout=0.1, seed=7)

    Args:
        max_seqlen_q, max_seqlen_k: Required for a ragged batch. They are the sizes of the result's
            last two axes, and each sequence fills the top left.
        seed: With dropout, the seed of that call.
        out: A contiguous float32 tensor to write the weights to.

    Returns:
        float32 `[batch, heads, q_len, kv_len]`. Masked and dropped weights are 0, and with dropout
        the others are scaled up. The result takes no part in autograd.

    Raises:
        `ValueError` for arguments that it cannot take.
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
    """Joins results for the same queries over separate keys into the result over all the keys.

    An example is a shared prefix and the rest of each sequence. Pass sinks to only one of the
    calls. It runs on the current stream.

    Example:
        out, lse = attntune.merge_states([out_a, out_b], [lse_a, lse_b])

    Args:
        outs: The outputs, all `[batch, q_len, heads, dim]` or all `[total, heads, dim]`, as a list
            or as one tensor that stacks them.
        lses: Their LSEs, as `return_lse=True` gives them. An infinite LSE means that the row had no
            keys in that state.

    Returns:
        `(output, lse)`. A row that saw no key in any state gives 0 and -inf.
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
