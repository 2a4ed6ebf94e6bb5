"""Leaner forms of `attention()` and `paged_attention()`, for the layers of a model."""

import functools
from typing import Any

from attntune.integrations.pytorch import block_masks
from attntune.integrations.pytorch.arrays import TORCH
from attntune.integrations.pytorch.modes import is_recorded, is_transformed
from attntune.integrations.pytorch.routing import attend
from attntune.problem import MASK_TENSORS
from attntune.runtime.call import HINTS, Call, given
from attntune.runtime.execute import forward_again


def repeated_step(q: Any, k: Any, v: Any, scale: Any) -> Any:
    """The output of one query without a mask, if an earlier layer made this call. Else None.

    A model's other work pushes our code out of the CPU's caches, so each Python call costs twice
    what it does in a loop. This path makes half as many calls as the general one.
    """
    if q.shape[-2] != 1 or is_transformed() or is_recorded(q, (q, k, v)):
        return None
    return forward_again(TORCH, {"q": q, "k": k, "v": v}, _step_options(scale))


@functools.lru_cache(maxsize=64)
def _step_options(scale: Any) -> tuple[Any, ...]:
    return Call({}, causal=True, scale=scale, heads_first=True)[HINTS:]


def packed_mask(keep: Any) -> Any:
    return dict(zip(MASK_TENSORS, block_masks.from_dense(keep), strict=True))


def attention(
    q: Any, k: Any, v: Any, sinks: Any = None, mask: Any = None, bias: Any = None, **options: Any
) -> Any:
    """`mask` is what `packed_mask` gives."""
    tensors = {"q": q, "k": k, "v": v}
    if not (sinks is mask is bias is None):
        tensors.update(given(sinks=sinks, bias=bias))
        tensors.update(mask or {})
    if "cu_seqlens_q" in options:
        tensors["cu_seqlens_q"] = options.pop("cu_seqlens_q")
        tensors["cu_seqlens_k"] = options.pop("cu_seqlens_k")
    return attend(Call(tensors, **options))


def paged_attention(
    q: Any, k: Any, v: Any, page_table: Any, kv_lens: Any, kv_layout: str = "NHD", **options: Any
) -> Any:
    tensors = {"q": q, "k": k, "v": v, "kv_lens": kv_lens}
    if page_table is not None:
        tensors["page_table"] = page_table
    if (sinks := options.pop("sinks", None)) is not None:
        tensors["sinks"] = sinks
    return attend(Call(tensors, kv_layout=kv_layout, **options))
