"""Running a call on the tensors of any library. Every line here is host time in a user's model."""

from typing import Any

from attntune.backends.families.backward_launch import GRADIENTS
from attntune.dispatch.resolve import resolve_table
from attntune.dispatch.table import DispatchTable, may_compile
from attntune.gpu.device import open_device
from attntune.gpu.driver import api, checked
from attntune.gpu.memory import Layout, View, element_bytes
from attntune.problem import TENSOR_ARGUMENTS
from attntune.runtime.arrays import Library, release, stream_handle
from attntune.runtime.block_mask import with_packed_mask
from attntune.runtime.call import HINTS, Call, Tensors, seed_bits
from attntune.runtime.helpers import copy_tensor
from attntune.runtime.plans import MAX_CALLS, PreparedCall, prepare, remember

_OUT, _OUT_AND_LSE = ("out",), ("out", "lse")
_LEARNED = [name for name, argument in TENSOR_ARGUMENTS.items() if argument.differentiable]


def forward(library: Library, call: Call, return_lse: bool = False) -> Any:
    """The output or, with `return_lse`, the output and the LSE."""
    made = execute(library, call, _OUT_AND_LSE if return_lse else _OUT)
    if "out" in call.tensors:
        library.mark_written(out := call.tensors["out"])
    else:
        out = made[0]
    return (out, made[-1]) if return_lse else out


def saved_results(tensors: Tensors) -> tuple[str, ...]:
    """The results of a forward pass that its backward pass reads.

    A huge bias leaves a float32 LSE no bits for the row's sum. The residual is what it lacks.
    """
    return (*_OUT_AND_LSE, "lse_residual") if "bias" in tensors else _OUT_AND_LSE


def forward_again(library: Library, tensors: Tensors, options: tuple[Any, ...]) -> Any:
    """The output of a call that `forward` has lately prepared for one of our kernels, or else None.

    It has the default table and stream, no `out` and no dropout. `options` are its `[HINTS:]`.
    """
    layouts, addresses, producers = library.read(tensors, None)
    prepared = resolve_table(None)._calls.get((tuple(tensors), layouts, _OUT, options))
    if prepared is None or prepared.plan is None or producers:
        return None
    out, address = library.empty_like(tensors["q"], prepared.made[0])
    addresses.append(address)
    prepared.run(library, addresses, library.current_stream(prepared.signature.device), 0)
    return out


def prepared_as(alias: object) -> PreparedCall | None:
    """What `prepare_as` has lately given."""
    return resolve_table(None)._calls.get(alias)


def prepare_as(
    alias: object,
    library: Library,
    call: Call,
    layouts: tuple[Layout, ...],
    results: tuple[str, ...],
) -> PreparedCall | None:
    """For a caller that runs it by itself. None if the table prefers another backend to ours.

    The call has the default table and stream. The `layouts` count in place of its tensors' own, and
    `alias` is any key that stands for them and for the options.
    """
    table = resolve_table(None)
    key = (tuple(call.tensors), layouts, results, call[HINTS:])
    prepared, other = prepare(library, call, key, table, None)
    return None if other else remember(table._calls, alias, prepared, MAX_CALLS)


def backward(library: Library, call: Call) -> Tensors:
    """The gradients dq, dk and dv, and a float32 one such as d_sinks for each other that has one.

    The call is the forward one, with the same seed. Its tensors also hold the `saved_results`,
    `d_out` and perhaps `d_lse`. Gradients among them are written in place, apart from the inputs.
    Rows of a ragged tensor that lie in no sequence get zeros. d_bias comes only with `bias_grad`,
    and is summed in no fixed order over the axes that the bias lacks.
    """
    tensors = call.tensors
    learned = [name for name in _LEARNED if name in tensors and (name != "bias" or call.bias_grad)]
    results = (*GRADIENTS, *[f"d_{name}" for name in learned])
    made = iter(execute(library, call, results))
    return {name: tensors[name] if name in tensors else next(made) for name in results}


def execute(library: Library, call: Call, results: tuple[str, ...]) -> list[Any]:
    """Returns those of the results that the call did not bring."""
    tensors, table = call.tensors, call.table
    stream = None if call.stream is None else stream_handle(call.stream)
    layouts, addresses, producers = library.read(tensors, stream)
    if results[0] not in tensors:
        library.require_allocator()
    if table.__class__ is not DispatchTable:
        table = resolve_table(table)
    key = (tuple(tensors), layouts, results, call[HINTS:])
    try:
        prepared = table._calls.get(key)
    except TypeError:  # an option cannot be hashed
        prepared = None
    if prepared is None:
        if "mask" in tensors:  # a boolean one, so this call is never prepared as it stands
            packed = with_packed_mask(library, call, stream, may_compile(table))
            return execute(library, packed, results)
        prepared, other = prepare(library, call, key, table, stream)
        if other and not producers:
            theirs = other.run(library, tensors, addresses, stream)
            if theirs is not None:
                return theirs
    seed = seed_bits(call) if call.dropout else 0

    made: list[Any] = []
    signature = prepared.signature
    handle = library.current_stream(signature.device) if stream is None else stream
    for shape in prepared.made:
        dtype = signature.made_dtypes[len(made)]
        if stream is None and dtype == signature.dtype:
            tensor, address = library.empty_like(tensors["q"], shape)
        else:
            tensor, address = library.empty(shape, dtype, signature.device, handle)
        made.append(tensor)
        addresses.append(address)

    if prepared.plan:
        prepared.run(library, addresses, handle, seed)
    elif "dq" in results:  # without queries, all gradients are 0
        views = prepared.views(addresses)
        for name in results:
            _clear(library, views[name], handle, may_compile(table))
    if producers:
        release(producers, signature.device, handle)
    return made


def _clear(library: Library, view: View, stream: int, compiling: bool) -> None:
    if 0 in view.shape:
        return
    device, size = open_device(view.device), element_bytes(view.dtype)
    with device.current():
        _owner, address = library.scratch((1,), view.dtype, view.device, stream)
        checked(api().cuMemsetD8Async(address, 0, size, stream))
        zeros = view._replace(address=address, strides=(0,) * len(view.shape))
        copy_tensor(device, zeros, view, stream, compiling)
