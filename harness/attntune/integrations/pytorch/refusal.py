"""Results without a backward pass. Making one is no error, as inference often forgets no_grad."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from attntune.errors import InputError
from attntune.integrations.pytorch.modes import tracked


def detached(arguments: dict[str, Any]) -> dict[str, Any]:
    return {
        name: x.detach() if isinstance(x, torch.Tensor) and x.requires_grad else x
        for name, x in arguments.items()
    }


def without_gradient(results: Sequence[Any], sources: Iterable[Any], why: str) -> tuple[Any, ...]:
    """The results, but such that a backward pass through them to any of the sources raises."""
    sources = tracked(sources)
    if not sources:
        return tuple(results)
    return tuple([torch.ops.attntune.without_gradient(result, sources, why) for result in results])


def _copy(result: torch.Tensor, sources: list[torch.Tensor], why: str) -> torch.Tensor:
    return result.clone()


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _, sources, ctx.why = inputs
    ctx.layouts = [(source.shape, source.dtype) for source in sources]


def _backward(ctx: Any, d_result: Any) -> tuple[Any, ...]:
    # torch.compile traces this whether or not a gradient is ever asked for, so the error has to
    # come from an operator. Taking d_result keeps that out of the forward graph.
    refuse = torch.ops.attntune.refuse_gradient
    return d_result, [refuse(d_result, *layout, ctx.why) for layout in ctx.layouts], None


def _refuse(d_result: torch.Tensor, shape: list[int], dtype: torch.dtype, why: str) -> torch.Tensor:
    raise InputError(why)


def _fake_refuse(d_result: Any, shape: list[int], dtype: Any, why: str) -> Any:
    return d_result.new_empty(shape, dtype=dtype)


_without_gradient = torch.library.custom_op("attntune::without_gradient", _copy, mutates_args=())
_without_gradient.register_fake(_copy)
_without_gradient.register_autograd(_backward, setup_context=_save)
_refusal = torch.library.custom_op("attntune::refuse_gradient", _refuse, mutates_args=())
_refusal.register_fake(_fake_refuse)
