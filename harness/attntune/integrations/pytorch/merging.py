"""`merge_states()` as an operator. With its gradient, attention that is split by keys can train."""

from collections.abc import Sequence
from typing import Any

import torch

from attntune.errors import InputError
from attntune.integrations.pytorch.arrays import TORCH
from attntune.runtime import merge


def merge_states(outs: Sequence[Any], lses: Sequence[Any]) -> tuple[Any, Any]:
    for name, states in (("outs", outs), ("lses", lses)):
        for index, x in enumerate(states):
            first = states[0]
            if not isinstance(x, torch.Tensor) or x.shape != first.shape or x.dtype != first.dtype:
                raise InputError(f"{name}[{index}] must be a tensor of PyTorch's, like {name}[0].")
    out, lse = torch.ops.attntune.merge_states(torch.stack(list(outs)), torch.stack(list(lses)))
    return out, lse


def _merge(outs: torch.Tensor, lses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return merge.merge_states(TORCH, outs.unbind(), lses.unbind())


def _fake(outs: Any, lses: Any) -> tuple[Any, Any]:
    return outs.new_empty(outs.shape[1:]), lses.new_empty(lses.shape[1:])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    ctx.save_for_backward(*inputs, *output)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_out: Any, d_lse: Any) -> tuple[Any, Any]:
    outs, lses, out, lse = ctx.saved_tensors
    # A state without keys has an infinite LSE, and its output may hold anything.
    absent = lses.isinf()
    # A huge merged LSE has rounded the states' sum away, so it cannot normalize their weights.
    weights = lses.masked_fill(absent, -torch.inf).softmax(0).masked_fill(absent, 0)
    d_weights = torch.zeros_like(lse) if d_lse is None else d_lse
    d_outs = None
    if d_out is not None:
        d_outs = (weights.transpose(-1, -2)[..., None] * d_out).to(outs.dtype)
        d_weights = d_weights + ((outs - out.float()) * d_out).sum(-1).transpose(-1, -2)
    return d_outs, (weights * d_weights).masked_fill(absent, 0)


_MERGE = torch.library.custom_op("attntune::merge_states", _merge, mutates_args=())
_MERGE.register_fake(_fake)
_MERGE.register_autograd(_differentiate, setup_context=_save)
