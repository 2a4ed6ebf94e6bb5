"""Dropout's seed, from PyTorch's generator."""

from numbers import Integral
from typing import Any

import torch
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from attntune.errors import InputError
from attntune.runtime.call import Call

SEED_LIMIT = 1 << 62


def with_seed(call: Call) -> Call:
    """Draws a seed if the call has none. A number is wrapped to int64, which operators take."""
    seed = call.seed
    if not call.dropout or "seed" in call.tensors:
        return call if seed is None else call._replace(seed=None)
    if seed is None:
        return call.with_tensors(
            {**call.tensors, "seed": new_seed(next(iter(call.tensors.values())))}
        )
    if not isinstance(seed, int) and isinstance(seed, Integral):
        seed = int(seed)
    if not isinstance(seed, (int, torch.SymInt)) or not -(1 << 63) <= seed < 1 << 64:
        raise InputError(
            f"seed is {seed!r}. Pass a whole number of at most 64 bits, or int64 [1] on the GPU."
        )
    return call._replace(seed=seed - (1 << 64) if seed >= 1 << 63 else seed)


def new_seed(like: Any) -> Any:
    """Draws a seed on the GPU, so that each replay of a CUDA graph gets a new one."""
    if not torch.compiler.is_dynamo_compiling():
        return torch.randint(SEED_LIMIT, (1,), device=like.device)
    # To save memory, the compiler may run any operation again in the backward pass, and would then
    # draw another seed. A checkpoint's policy can make it keep this one. With no memory at all it
    # keeps nothing, but restores the generator for what is inside a checkpoint.
    if _compiler_keeps_nothing():
        return checkpoint(draw_seed, like.device, use_reentrant=False)
    return checkpoint(draw_seed, like.device, use_reentrant=False, context_fn=_keep_everything)


def draw_seed(device: Any) -> Any:
    """Avoids `randint`, which Inductor would rewrite without the checkpoint's mark."""
    return torch.ops.aten.random.to(torch.empty(1, dtype=torch.int64, device=device), SEED_LIMIT)


def _keep_everything() -> Any:
    return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _compiler_keeps_nothing() -> bool:
    return bool(torch._functorch.config.activation_memory_budget == 0)
