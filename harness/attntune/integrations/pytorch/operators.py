"""A function of a `Call` as `torch.ops.attntune.NAME`, so that tracers can record it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from attntune.dispatch.table import DispatchTable, live_tables
from attntune.errors import InputError
from attntune.integrations.pytorch.modes import is_traced
from attntune.runtime.call import FEATURE_OPTIONS, SCALES, Call, dtype_name

_BY_VALUE = {"switch": "bool", "number": "float?", "window": "SymInt[]?", "dropout": "float?"}
_TYPES = {
    **dict.fromkeys(("table", "kv_layout", "accumulate", "quantize", "out_dtype"), "str?"),
    **dict.fromkeys(("seed", "max_seqlen_q", "max_seqlen_k"), "SymInt?"),
    "heads_first": "bool",
    **dict.fromkeys(SCALES, "float?"),
    **{name: _BY_VALUE[value] for name, value in FEATURE_OPTIONS.items()},
}
_FIELDS = Call._fields[2:]  # all but the tensors and the stream
_SCHEMA = ", ".join(("Tensor[] tensors", "str names", *(f"{_TYPES[f]} {f}" for f in _FIELDS)))
_TABLE_PREFIX = "<DispatchTable>"
_pinned: dict[str, DispatchTable] = {}  # a compiled graph holds only a table's name

OfCall = Callable[[Call], Sequence[Any]]


class Operator:
    """A custom operator. Eager calls skip the dispatcher, which costs more than a launch."""

    def __init__(self, name: str, run: OfCall, fake: OfCall) -> None:
        self._run = run
        self.definition = torch.library.custom_op(
            f"attntune::{name}",
            lambda *values: list(run(_with_table(call_of(values)))),
            mutates_args=(),
            schema=f"({_SCHEMA}) -> Tensor[]",
        )
        self.definition.register_fake(lambda *values: list(fake(call_of(values))))
        self._overload = getattr(torch.ops.attntune, name).default

    def __call__(self, call: Call) -> Sequence[Any]:
        tensors = list(call.tensors.values())
        if not is_traced(tensors[0]):
            return self._run(call)
        others = [_for_schema(name, getattr(call, name)) for name in _FIELDS]
        return tuple(self._overload(tensors, " ".join(call.tensors), *others))


def call_of(values: Sequence[Any]) -> Call:
    """Rebuilds the `Call` from an operator's arguments."""
    tensors, names, *others = values
    return Call(dict(zip(names.split(), tensors, strict=True)), None, *others)


def _for_schema(name: str, value: Any) -> Any:
    if value is None or isinstance(value, (int, float, str, torch.SymInt, torch.SymFloat)):
        return value
    if name == "table":
        return _TABLE_PREFIX + value._handle if isinstance(value, DispatchTable) else str(value)
    if name == "out_dtype":
        return dtype_name(name, value)
    convert = {"float?": float, "SymInt?": int, "SymInt[]?": list, "bool": bool, "str?": str}
    return convert[_TYPES[name]](value)


def _with_table(call: Call) -> Call:
    name = call.table
    if not (name and name.startswith(_TABLE_PREFIX)):
        return call
    table = _pinned.get(name) or live_tables.get(name.removeprefix(_TABLE_PREFIX))
    if table is None:
        raise InputError(
            "This graph was traced with a DispatchTable that is not in this process. "
            "Pass table= a path, or set ATTNTUNE_TABLE."
        )
    _pinned[name] = table
    return call._replace(table=table)
