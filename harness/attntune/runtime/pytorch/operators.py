"""A function on tensors as `torch.ops.attntune.NAME`, with a quicker way in for eager calls."""

from collections.abc import Callable
from typing import Any

import torch

from attntune.dispatch.table import DispatchTable, live_tables
from attntune.errors import InputError
from attntune.runtime.pytorch.watching import is_traced, tracked

# Takes the results' gradients, the results and the arguments. Returns gradients by argument.
Backward = Callable[..., dict[str, Any]]

_TABLE_PREFIX = "<DispatchTable>"
_pinned: dict[str, DispatchTable] = {}  # a compiled graph holds only a table's name


class Operator:
    """Everything is passed by name, and an argument that is left out is None."""

    def __init__(
        self,
        name: str,
        arguments: str,
        results: str,
        run: Callable[..., Any],
        fake: Callable[..., Any],
        backward: Backward | None = None,
    ) -> None:
        """`arguments` and `results` are the two sides of a schema, without the parentheses."""
        pairs = [each.split() for each in arguments.split(",")]
        self._kinds, self._names = (tuple(side) for side in zip(*pairs, strict=True))
        self._run, self._backward = run, backward
        definition = torch.library.custom_op(
            f"attntune::{name}",
            lambda *values: run(**_with_table(self._named(values))),
            mutates_args=[argument for kind, argument in pairs if "!" in kind],
            schema=f"({arguments}) -> ({results})",
        )
        definition.register_fake(lambda *values: fake(**self._named(values)))
        if backward:
            definition.register_autograd(self._differentiate, setup_context=self._save)
        self._overload = getattr(torch.ops.attntune, name).default

    def __call__(self, **given: Any) -> Any:
        if is_traced(torch, given[self._names[0]]):
            pairs = zip(self._kinds, self._names, strict=True)
            return self._overload(
                *[_for_schema(kind, name, given.get(name)) for kind, name in pairs]
            )
        values = [given.get(name) for name in self._names]
        if self._backward and tracked(torch, values):
            return Attntune.apply(self, *values)
        return self._run(**self._named(values))

    def _named(self, values: Any) -> dict[str, Any]:
        return dict(zip(self._names, values, strict=True))

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        arguments = self._named(inputs)
        ctx.saved_names = [name for name, x in arguments.items() if isinstance(x, torch.Tensor)]
        ctx.save_for_backward(*map(arguments.pop, ctx.saved_names), *output)
        ctx.others = arguments
        ctx.set_materialize_grads(False)

    def _differentiate(self, ctx: Any, *d_results: Any) -> tuple[Any, ...]:
        assert self._backward
        saved, count = ctx.saved_tensors, len(ctx.saved_names)
        tensors = dict(zip(ctx.saved_names, saved[:count], strict=True))
        gradients = self._backward(d_results, saved[count:], **tensors, **ctx.others)
        return tuple(gradients.get(name) for name in self._names)


class Attntune(torch.autograd.Function):  # type: ignore[misc]
    """Spares eager training the dispatcher, whose Python layers cost more than a launch."""

    @staticmethod
    def forward(ctx: Any, operator: Operator, *values: Any) -> Any:
        results = operator._run(**operator._named(values))
        operator._save(ctx, values, results)
        ctx.operator = operator
        return results

    @staticmethod
    def backward(ctx: Any, *d_results: Any) -> tuple[Any, ...]:
        return (None, *ctx.operator._differentiate(ctx, *d_results))


def _for_schema(kind: str, name: str, value: Any) -> Any:
    if value is None or isinstance(value, (int, float, str, torch.SymInt, torch.SymFloat)):
        return value
    if name == "table":
        return _TABLE_PREFIX + value._handle if isinstance(value, DispatchTable) else str(value)
    if kind.startswith("float"):
        return float(value)
    return int(value) if kind in ("SymInt", "SymInt?") else value


def _with_table(arguments: dict[str, Any]) -> dict[str, Any]:
    name = arguments.get("table")
    if name and name.startswith(_TABLE_PREFIX):
        table = _pinned.get(name) or live_tables.get(name.removeprefix(_TABLE_PREFIX))
        if table is None:
            raise InputError(
                "This graph was traced with a DispatchTable that is not in this process. "
                "Pass table= a path, or set ATTNTUNE_TABLE."
            )
        arguments["table"] = _pinned[name] = table
    return arguments
