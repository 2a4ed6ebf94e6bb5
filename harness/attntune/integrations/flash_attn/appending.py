"""Appends ragged or 8-bit tokens, or tokens with rotary positions of their own, to a cache.

The append kernel takes none of these. So each token is passed as a sequence, and PyTorch rotates.
"""

from typing import Any

import torch

from attntune.errors import InputError
from attntune.integrations.flash_attn.pieces import as_ragged, int32_range
from attntune.integrations.pytorch.caches import append
from attntune.runtime.call import Tensors

_NO_PLACE = 1 << 30


def append_by_token(
    k_cache: Any, v_cache: Any, tensors: Tensors, interleaved: bool, advance: bool
) -> tuple[Any, Any]:
    """As `append`. The tensors may also hold cu_seqlens_q, cu_seqlens_k_new and rotary_seqlens."""
    q, lengths = tensors["q"], tensors["cache_seqlens"]
    k, offsets = as_ragged(tensors["k"], tensors.get("cu_seqlens_k_new"))
    v, _ = as_ragged(tensors["v"], tensors.get("cu_seqlens_k_new"))
    if not k.dtype == v.dtype == k_cache.dtype == v_cache.dtype:
        raise InputError(f"k and v are {k.dtype} and {v.dtype}. Pass the cache's {k_cache.dtype}.")
    sequence, index, is_used = _places(k, offsets)
    if "rotary_cos" in tensors:
        starts: Any = tensors.get("rotary_seqlens", lengths)
        rows, offsets_q = as_ragged(q, tensors.get("cu_seqlens_q"))
        sequence_q, index_q, _ = _places(rows, offsets_q)
        positions = starts[sequence_q] + index_q * advance
        q = _rotated(rows, tensors, positions, interleaved).view(q.shape)
        k = _rotated(k, tensors, starts[sequence] + index, interleaved)
    if k.element_size() == 1:  # the kernel only copies these, two at a time
        k, v, k_cache, v_cache = (x.view(torch.float16) for x in (k, v, k_cache, v_cache))

    tokens = {"q": k[:, None], "k": k[:, None], "v": v[:, None]}
    tokens["cache_seqlens"] = torch.where(is_used, lengths[sequence] + index, _NO_PLACE)
    if "block_table" in tensors:
        tokens["block_table"] = tensors["block_table"][sequence]
    else:
        slots = tensors.get("cache_batch_idx")
        tokens["cache_batch_idx"] = sequence.int() if slots is None else slots[sequence]
    _, ends = append(k_cache, v_cache, tokens, interleaved, advance)
    return q, lengths.scatter_reduce(0, sequence, ends * is_used, "amax")


def _places(rows: Any, offsets: Any) -> tuple[Any, Any, Any]:
    """Each row's sequence, its index there, and whether it lies in a sequence at all."""
    numbers = int32_range(rows.shape[0], rows)
    sequence = torch.searchsorted(offsets[1:-1].contiguous(), numbers, right=True)
    return sequence, numbers - offsets[sequence], (numbers >= offsets[0]) & (numbers < offsets[-1])


def _rotated(x: Any, tensors: Tensors, positions: Any, interleaved: bool) -> Any:
    cos, sin = tensors["rotary_cos"], tensors["rotary_sin"]
    count, angles = cos.shape
    if sin.shape != cos.shape or 2 * angles > x.shape[2]:
        raise InputError(
            f"rotary_cos and rotary_sin have shapes {tuple(cos.shape)} and {tuple(sin.shape)}. "
            f"They must be alike, with at most {x.shape[2] // 2} columns."
        )
    cos, sin = (table[positions.clamp(0, count - 1), None].float() for table in (cos, sin))
    turned, rest = x.float().split((2 * angles, x.shape[2] - 2 * angles), 2)
    pair_axis = 3 if interleaved else 2
    a, b = turned.unflatten(2, (angles, 2) if interleaved else (2, angles)).unbind(pair_axis)
    turned = torch.stack((a * cos - b * sin, a * sin + b * cos), pair_axis).flatten(2)
    rotated = torch.cat((turned, rest), 2)
    # A position that the tables lack gives NaN, as a token without a place in the cache does.
    return rotated.masked_fill((positions >= count)[:, None, None], torch.nan).to(x.dtype)
