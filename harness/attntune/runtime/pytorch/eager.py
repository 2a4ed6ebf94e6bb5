"""The usual eager training call, with no tensor but q, k and v, by the shortest way.

Between a model's other layers Python runs from cold caches, and the general way through `calls`
and `training` then takes longer than a small model's kernels.
"""

from typing import Any

import torch

from attntune.runtime.backward import backward
from attntune.runtime.forward import forward
from attntune.runtime.pytorch.refusal import NO_SECOND_DERIVATIVE, without_gradient
from attntune.runtime.pytorch.watching import is_traced
from attntune.runtime.tables import TableLike

_TYPES = (torch.float16, torch.bfloat16)


def takes(q: Any, k: Any, v: Any, scale: Any, softcap: Any) -> bool:
    return (
        not is_traced(torch, q)
        and isinstance(k, torch.Tensor)
        and isinstance(v, torch.Tensor)
        and q.dtype in _TYPES
        and q.dtype == k.dtype == v.dtype
        and not isinstance(scale, torch.Tensor)
        and not isinstance(softcap, torch.Tensor)
    )


class Attntune(torch.autograd.Function):  # type: ignore[misc]
    """`options` are those of `arguments.common_options`."""

    @staticmethod
    def forward(
        ctx: Any, q: Any, k: Any, v: Any, options: Any, deterministic: bool, table: TableLike
    ) -> Any:
        results = forward((q, k, v), ("q", "k", "v"), options, True, None, None, table)
        ctx.save_for_backward(q, k, v, *results)
        ctx.set_materialize_grads(False)
        ctx.rest = options, deterministic, table
        return results

    @staticmethod
    def backward(ctx: Any, d_out: Any, d_lse: Any) -> tuple[Any, ...]:
        (causal, scale, window, softcap, *_), deterministic, table = ctx.rest
        saved = ctx.saved_tensors
        with torch.no_grad():
            gradients = backward(
                torch.zeros_like(saved[3]) if d_out is None else d_out,
                *saved,
                d_lse=d_lse,
                causal=causal,
                scale=scale,
                window=window,
                softcap=softcap,
                deterministic=deterministic or torch.are_deterministic_algorithms_enabled(),
                table=table,
            )[:3]
        if torch.is_grad_enabled():  # under create_graph=True
            gradients = without_gradient(gradients, (d_out, d_lse, *saved), NO_SECOND_DERIVATIVE)
        return (*gradients, None, None, None)
