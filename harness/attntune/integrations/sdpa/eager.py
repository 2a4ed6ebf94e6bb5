"""Launches and autograd for tensors of `[batch, heads, tokens, dim]`, outside any graph.

A view of a tensor costs a tenth of a whole call, and a node of autograd more. So the runtime gets
the tensors' addresses and their layouts with two axes swapped, and nothing is transposed.
"""

import math
import operator
import threading
from dataclasses import dataclass
from typing import Any

import torch

from attntune.integrations.pytorch.arrays import TORCH
from attntune.problem import MASK_TENSORS
from attntune.runtime.block_mask import Packer
from attntune.runtime.call import Call, Tensors
from attntune.runtime.execute import execute, prepare_as, prepared_as, saved_results

Names = tuple[str, ...]
_OUT, _GRADIENTS = ("out",), ("dq", "dk", "dv")
_BY_HEAD = frozenset(("q", "k", "v", "out", "d_out", *_GRADIENTS))
_MASK = 3  # its place among a call's tensors
_swap = operator.itemgetter(0, 2, 1, 3)
_state = threading.local()


@dataclass(frozen=True, eq=False)
class Route:
    """A call's options. Each set of layouts has a route of its own, so it also serves as a key."""

    call: Call
    packer: Packer | None = None  # of its boolean mask


def attend(route: Route, tensors: Tensors, addresses: list[int], trains: bool) -> Any:
    """Runs the call. Returns None inside a backend that calls SDPA, to avoid endless recursion."""
    if _state.__dict__.get("in_backend"):
        return None
    if packer := route.packer:
        keep = tensors["mask"]
        tensors["mask"] = packed = keep.new_empty(packer.words, dtype=torch.int32)
        addresses[_MASK:] = TORCH.addresses([packed])
        stream = TORCH.current_stream(packer.device.ordinal)
        packer.run(keep.data_ptr(), packer.addresses_in(addresses[_MASK]), stream)
    if route.call.dropout:
        import attntune.integrations.pytorch.dropout as dropout

        tensors["seed"] = dropout.new_seed(tensors["q"])
        addresses += TORCH.addresses([tensors["seed"]])
    if trains:
        return _apply((route, tensors, addresses), *tensors.values())
    out = empty_output(tensors["q"], tensors["v"].shape[3])
    return _launch(route, route, tensors, addresses, _OUT, [out])[0]


def empty_output(q: Any, dim: int) -> Any:
    """An output with q's order of axes in memory, as in PyTorch. Programs call `view` on it."""
    if q.shape[3] == dim and q.stride(3) == 1:
        return torch.empty_like(q)
    order = [axis for axis in q.dim_order() if axis != 3] if q.stride(3) == 1 else [0, 1, 2]
    return torch.empty_permuted((*q.shape[:3], dim), (*order, 3), dtype=q.dtype, device=q.device)


def _launch(
    alias: object,
    route: Route,
    tensors: Tensors,
    addresses: list[int],
    names: Names,
    results: list[Any],
) -> list[Any]:
    """Fills `results` and returns them. A preferred backend returns new ones, laid out alike."""
    if (prepared := prepared_as(alias)) is None:
        if route.packer:
            tensors = _with_mask_tensors(tensors, route.packer)
        if (prepared := _prepare(alias, route.call, tensors, names, results)) is None:
            return _launch_preferred(route.call, tensors, names, results)
    if route.packer:
        addresses[_MASK : _MASK + 1] = route.packer.addresses_in(addresses[_MASK])
    addresses += TORCH.addresses(results)
    prepared.run(TORCH, addresses, TORCH.current_stream(prepared.signature.device), 0)
    return results


def _with_mask_tensors(tensors: Tensors, packer: Packer) -> Tensors:
    """Replaces the packed mask's buffer by views of its parts. Only a first call needs them."""
    parts = zip(MASK_TENSORS, packer.starts, packer.shapes, strict=True)
    items = list(tensors.items())
    items[_MASK : _MASK + 1] = [
        (name, tensors["mask"][start : start + math.prod(shape)].view(shape))
        for name, start, shape in parts
    ]
    return dict(items)


def _prepare(alias: object, call: Call, tensors: Tensors, names: Names, results: list[Any]) -> Any:
    """Prepares the launch. Results in the default layout are left out, which saves some checks."""
    named = dict(zip(names, results, strict=True))
    if not all(x.transpose(1, 2).is_contiguous() for name, x in named.items() if name in _BY_HEAD):
        tensors = tensors | named
    layouts = [
        (_swap(x.shape), _swap(x.stride()), x.dtype, x.device)
        if name in _BY_HEAD
        else (x.shape, x.stride(), x.dtype, x.device)
        for name, x in tensors.items()
    ]
    return prepare_as(alias, TORCH, call.with_tensors(tensors), tuple(layouts), names)


def _launch_preferred(call: Call, tensors: Tensors, names: Names, results: list[Any]) -> list[Any]:
    """Runs a library or a user's backend, which allocates its own results."""
    given = {name: x.transpose(1, 2) if name in _BY_HEAD else x for name, x in tensors.items()}
    _state.in_backend = True
    try:
        made = execute(TORCH, call.with_tensors(given), names)
    finally:
        _state.in_backend = False
    # Autograd would forbid changing a view in place that was made without it.
    pairs = zip(made, results, strict=True)
    return [x.as_strided(like.shape, like.stride()).detach() for x, like in pairs]


class Attntune(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, arguments: tuple[Route, Tensors, list[int]], *_: Any) -> Any:
        route, tensors, addresses = arguments
        q, names = tensors["q"], saved_results(tensors)
        batch, heads, tokens, _dim = q.shape  # PyTorch parses numbers faster than a `Size`
        results = [empty_output(q, tensors["v"].shape[3])]
        for _name in names[1:]:
            results.append(q.new_empty(batch, heads, tokens, dtype=torch.float32))
        results = _launch((route, names), route, tensors, addresses, names, results)
        ctx.save_for_backward(*tensors.values(), *results)
        ctx.route, ctx.names = route, (*tensors, *names, "d_out")
        return results[0]

    @staticmethod
    def backward(ctx: Any, d_out: Any) -> tuple[Any, ...]:
        tensors = dict(zip(ctx.names, (*ctx.saved_tensors, d_out), strict=True))
        if not torch.is_grad_enabled():
            gradients = _gradients(ctx.route, tensors)
        else:  # under create_graph=True
            from attntune.integrations.pytorch.refusal import detached, without_gradient

            why = (
                "attntune's scaled_dot_product_attention has no second derivative. Make the call "
                "under torch.nn.attention.sdpa_kernel(SDPBackend.MATH)."
            )
            found = _gradients(ctx.route, detached(tensors))
            gradients = list(without_gradient(found, tensors.values(), why))
        return (None, *gradients, *[None] * (len(ctx.needs_input_grad) - 1 - len(gradients)))


# `Function.apply` is a wrapper for transforms such as vmap, whose calls never come here.
_apply = super(torch.autograd.Function, Attntune).apply


def _gradients(route: Route, tensors: Tensors) -> list[Any]:
    # Hooks on saved tensors may give them back with other strides.
    layouts, addresses, _ = TORCH.read(tensors, None)
    results = [torch.empty_like(tensors[name]) for name in "qkv"]
    deterministic = torch.are_deterministic_algorithms_enabled()
    alias = (route, layouts, deterministic)
    if deterministic:
        route = Route(route.call._replace(deterministic=True), route.packer)
    return _launch(alias, route, tensors, addresses, _GRADIENTS, results)
