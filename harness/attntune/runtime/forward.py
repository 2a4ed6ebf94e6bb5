"""What the public forward calls share. Every line of the warm path is host time in a model."""

from typing import Any

from attntune.errors import InputError
from attntune.gpu.memory import View
from attntune.runtime.call import Call
from attntune.runtime.libraries import library_of, stream_handle
from attntune.runtime.tables import TableLike, resolve_table
from attntune.runtime.validate import Options, request_of

_MAX_CACHED_CALLS = 4096
_calls: dict[tuple[Any, ...], Call] = {}


def forward(
    q: Any,
    k: Any,
    v: Any,
    extras: dict[str, Any] | None,
    options: tuple[Any, ...],
    return_lse: bool,
    out: Any,
    stream: Any,
    table: TableLike,
) -> Any:
    """`extras` are the further tensors by their names in Params, or None; `options` an Options."""
    library = library_of(q.__class__)
    describe = library.describe
    handle = 0 if stream is None else stream_handle(stream)
    q_at, q_layout = describe(q, "q", handle)
    shape, _, dtype, device = q_layout
    if stream is None:
        handle = library.current_stream(device)
    k_at, k_layout = describe(k, "k", handle)
    v_at, v_layout = describe(v, "v", handle)
    if out is not None:
        out_at, out_layout = describe(out, "out", handle)
    elif library.allocates_results:
        out_at, out_layout = 0, None
    else:
        raise InputError("Pass out=: attntune allocates it only for PyTorch and CuPy.")
    extras_at: tuple[int, ...] = ()
    named: tuple[Any, ...] = ()
    if extras:
        for name, tensor in extras.items():
            if tensor is not None:
                address, layout = describe(tensor, name, handle)
                extras_at += (address,)
                named += ((name, layout),)

    key = (q_layout, k_layout, v_layout, out_layout, named, options, resolve_table(table))
    call = _calls.get(key) or _prepare(key)

    if out is None and v_layout[0][-1] == shape[-1]:
        out, out_at = library.empty_like(q, q_layout, handle)
    elif out is None:
        out, out_at = library.empty((*shape[:-1], v_layout[0][-1]), dtype, device, handle)
    lse, lse_at = None, 0
    if return_lse:
        lse, lse_at = library.empty((*shape[:-3], shape[-2], shape[-3]), "fp32", device, handle)
    if call is not None:
        call.run(library, (q_at, k_at, v_at, out_at, *extras_at), lse_at, handle)
    return (out, lse) if return_lse else out


def _prepare(key: tuple[Any, ...]) -> Call | None:
    q, k, v, out, named, options, table = key
    layouts = (("q", q), ("k", k), ("v", v), ("out", out), *named)
    views = {name: View(0, *layout) for name, layout in layouts if layout is not None}
    request = request_of(views, Options(*options))
    if request is None:
        return None
    if len(_calls) >= _MAX_CACHED_CALLS:
        _calls.clear()
    _calls[key] = call = Call(request, table)
    return call
