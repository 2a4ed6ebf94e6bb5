"""Where flash-attn 2 spells an argument or a result in its own way."""

from typing import Any

import torch

from attntune.errors import InputError
from attntune.runtime.call import Call, Tensors


def call_of(
    tensors: Tensors, softmax_scale: Any, causal: Any, window_size: Any, softcap: Any, slopes: Any
) -> Call:
    """A `Call` from flash-attn's arguments. A negative window side or softcap turns it off."""
    try:
        left, right = window_size
        window = None if left < 0 and right < 0 else (max(left, -1), max(right, -1))
    except (TypeError, ValueError):
        raise InputError(
            f"window_size is {window_size!r}. Pass (left, right), with -1 for no limit."
        ) from None
    return Call(
        tensors if slopes is None else {**tensors, "alibi_slopes": slopes},
        scale=softmax_scale,
        causal=causal,
        window=window,
        softcap=None if isinstance(softcap, (int, float)) and softcap <= 0 else softcap,
    )


def flash_lse(lse: Any, call: Call, key_lengths: Any, most_keys: Any) -> Any:
    """The LSE as flash-attn 2 gives it, where a row without keys has plus infinity.

    Under a plain causal mask its ALiBi adds `slope * j`, and not `-slope * (p - j)`. That leaves
    the weights as they are, and raises the LSE by `slope * p`. It drops a left side of the window
    that is at least `most_keys`. `key_lengths` is a number, or has one for each sequence.
    """
    left, right = call.window or (-1, -1)
    slopes, offsets = call.tensors.get("alibi_slopes"), call.tensors.get("cu_seqlens_q")
    if slopes is not None and (call.causal or right == 0) and (left < 0 or left >= most_keys):
        slopes, rows = slopes.detach(), torch.arange(lse.shape[-1], device=lse.device)
        if offsets is None:
            keys = (
                key_lengths[:, None, None] if isinstance(key_lengths, torch.Tensor) else key_lengths
            )
            lse = lse + slopes[..., None] * (rows + keys - lse.shape[-1])
        else:
            ends = offsets[1:].contiguous()
            sequence = torch.bucketize(rows, ends, right=True).clamp(max=ends.shape[0] - 1)
            slopes = slopes[sequence].T if slopes.dim() == 2 else slopes[:, None]
            lse = lse + slopes * (rows + (key_lengths - ends)[sequence])
    return lse.masked_fill(lse.isneginf(), torch.inf)


def require_axes(name: str, tensor: Any, axes: str) -> None:
    """`axes` has their names, or a number for one of a fixed size, as in "total, 3, heads, dim"."""
    if not isinstance(tensor, torch.Tensor):
        raise InputError(f"{name} is a {type(tensor).__name__}. Pass PyTorch's tensor [{axes}].")
    wanted = axes.split(", ")
    if tensor.dim() != len(wanted) or (len(wanted) > 3 and _is_mispacked(tensor, wanted[-3])):
        raise InputError(f"{name} has shape {tuple(tensor.shape)}. Pass [{axes}].")


def _is_mispacked(tensor: Any, axis: str) -> bool:
    return axis in ("2", "3") and tensor.shape[-3] != int(axis)


def require_indices(name: str, tensor: Any, axes: str, count: int) -> None:
    require_axes(name, tensor, axes)
    if tensor.dtype != torch.int32 or tensor.shape[0] != count:
        raise InputError(
            f"{name} is {tensor.dtype} {tuple(tensor.shape)}. Pass int32 [{axes}], where the first "
            f"is {count}."
        )
