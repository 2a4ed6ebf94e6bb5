"""The public forward call. Every line of its warm path is host time in somebody's model."""

from typing import Any

from attntune.errors import InputError
from attntune.gpu.memory import View
from attntune.runtime.call import Call
from attntune.runtime.libraries import library_of, stream_handle
from attntune.runtime.tables import TableLike, resolve_table
from attntune.runtime.validate import problem_of

_MAX_CACHED_CALLS = 4096
_calls: dict[tuple[Any, ...], Call] = {}


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    out: Any = None,
    stream: Any = None,
    table: TableLike = None,
) -> Any:
    """Computes softmax(scale * q k^T) v with the config that the dispatch table holds for it.

    Args:
        q: fp16 or bf16 `[batch, q_len, heads, dim]` on an NVIDIA GPU, with any strides.
        k, v: `[batch, kv_len, kv_heads, dim]`, where `heads` is a multiple of `kv_heads`.
        causal: query `i` sees the keys up to `i + kv_len - q_len`.
        scale: `dim ** -0.5` by default.
        return_lse: also return each row's log-sum-exp, float32 `[batch, heads, q_len]`.
        out: where to write. Required unless q comes from PyTorch or CuPy.
        stream: a CUDA stream or its handle; the current stream of q's library by default.
        table: a `DispatchTable` or its path; by default the file that `ATTNTUNE_TABLE` names.

    Returns:
        The output, or `(output, lse)`. A row that sees no key is 0, and its LSE is -inf.

    Raises:
        ValueError: for tensors that it cannot take.
    """
    library = library_of(q.__class__)
    describe = library.describe
    handle = 0 if stream is None else stream_handle(stream)
    q_at, q_layout = describe(q, "q", handle)
    shape, _, _, device = q_layout
    if stream is None:
        handle = library.current_stream(device)
    k_at, k_layout = describe(k, "k", handle)
    v_at, v_layout = describe(v, "v", handle)
    if out is not None:
        out_at, out_layout = describe(out, "out", handle)
    elif library.allocates_results:
        out_at, out_layout = 0, None
    else:
        raise InputError("Pass out=: attention() allocates only for PyTorch and CuPy.")

    if scale is not None and type(scale) is not float:
        scale = _as_float(scale)
    if causal not in (False, True):
        raise InputError(f"causal is {causal!r}. Pass True or False.")
    key = (q_layout, k_layout, v_layout, out_layout, causal, scale, resolve_table(table))
    call = _calls.get(key) or _prepare(key)

    if out is None:
        out, out_at = library.empty_like(q, q_layout, handle)
    lse, lse_at = None, 0
    if return_lse:
        lse, lse_at = library.empty((shape[0], shape[2], shape[1]), "fp32", device, handle)
    if call is not None:
        call.run(library, (q_at, k_at, v_at, out_at), lse_at, handle)
    return (out, lse) if return_lse else out


def _as_float(scale: Any) -> float:
    try:
        return float(scale)
    except (TypeError, ValueError):
        raise InputError(f"scale is {scale!r}. Pass a number.") from None


def _prepare(key: tuple[Any, ...]) -> Call | None:
    *described, causal, scale, table = key
    layouts = [View(0, *layout) for layout in described if layout is not None]
    problem = problem_of(layouts, bool(causal), scale)
    if problem is None:
        return None
    if len(_calls) >= _MAX_CACHED_CALLS:
        _calls.clear()
    _calls[key] = call = Call(problem, layouts, table)
    return call
