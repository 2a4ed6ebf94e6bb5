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
    handle = 0 if stream is None else stream_handle(stream)
    q_view = library.view(q, "q", handle)
    _, shape, _, dtype, device = q_view
    if stream is None:
        handle = library.current_stream(device)
    k_view = library.view(k, "k", handle)
    v_view = library.view(v, "v", handle)

    own_out = out is None
    if own_out:
        if not library.allocates_results:
            raise InputError("Pass out=: attention() allocates only for PyTorch and CuPy.")
        if dtype not in ("fp16", "bf16"):
            problem_of(q_view, k_view, v_view, None, False, None)  # raises the error
        out = library.empty(shape, dtype, device, handle)
    out_view = library.view(out, "out", handle)
    views = [q_view, k_view, v_view, out_view]

    if scale is not None and type(scale) is not float:
        scale = _as_float(scale)
    if causal not in (False, True):
        raise InputError(f"causal is {causal!r}. Pass True or False.")
    key = (q_view[1:], k_view[1:], v_view[1:], out_view[1:], causal, scale, resolve_table(table))
    call = _calls.get(key) or _prepare(key, views)

    if not return_lse:
        if call is not None:
            call.run(library, views, own_out, 0, handle)
        return out
    lse = library.empty((shape[0], shape[2], shape[1]), "fp32", device, handle)
    if call is not None:
        call.run(library, views, own_out, library.view(lse, "lse", handle).address, handle)
    return out, lse


def _as_float(scale: Any) -> float:
    try:
        return float(scale)
    except (TypeError, ValueError):
        raise InputError(f"scale is {scale!r}. Pass a number.") from None


def _prepare(key: tuple[Any, ...], views: list[View]) -> Call | None:
    *_, causal, scale, table = key
    q, k, v, out = views
    problem = problem_of(q, k, v, out, bool(causal), scale)
    if problem is None:
        return None
    if any(view.address == 0 and 0 not in view.shape for view in views):
        raise InputError("A tensor has no memory behind it. Pass plain tensors.")
    if len(_calls) >= _MAX_CACHED_CALLS:
        _calls.clear()
    _calls[key] = call = Call(problem, views, table)
    return call
