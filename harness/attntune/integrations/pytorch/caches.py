"""The operators that append to a KV cache, and that read chosen parts of one without copying it."""

import math
from typing import Any

import torch

from attntune.gpu.tensor_map import ALIGNMENT_BYTES
from attntune.integrations.pytorch.arrays import TORCH
from attntune.integrations.pytorch.modes import is_traced
from attntune.integrations.pytorch.operators import Operator
from attntune.integrations.pytorch.training import fake_forward
from attntune.problem import PAGE_SIZES
from attntune.runtime.append import append_to_cache
from attntune.runtime.call import Call, Tensors
from attntune.runtime.execute import forward

_MAX_PAGES = (1 << 31) - 1


def append(k_cache: Any, v_cache: Any, others: Tensors, interleaved: bool, advance: bool) -> Any:
    """The rotated queries, which are empty without rotary tables, and the new lengths."""
    function = torch.ops.attntune.append_to_cache if is_traced(others["q"]) else _append
    return function(k_cache, v_cache, list(others.values()), " ".join(others), interleaved, advance)


def _append(
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    others: list[torch.Tensor],
    names: str,
    interleaved: bool,
    advance: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    tensors = dict(zip(names.split(), others, strict=True), k_cache=k_cache, v_cache=v_cache)
    rotated, lengths = append_to_cache(TORCH, tensors, interleaved, advance)
    return tensors["q"].new_empty(0) if rotated is None else rotated, lengths


def _fake_append(_k: Any, _v: Any, others: list[Any], names: str, *_: bool) -> tuple[Any, Any]:
    q = others[0]
    rotated = q.new_empty(q.shape if "rotary_cos" in names else 0)
    return rotated, q.new_empty(q.shape[:1], dtype=torch.int32)


def _as_pages(cache: Any, page_rows: int) -> tuple[Any, tuple[int, int]] | None:
    """A view in which a page starts at every `page_rows` rows of each slice, and maybe between.

    Also how many pages on the next slice starts, and the slice's next page. None if the kernels
    would have to copy the view, which with its overlapping pages can be many times the cache.
    """
    counts = (cache.shape[0], cache.shape[1] // page_rows)
    by_slice = cache.stride(0) if counts[0] > 1 else 0
    by_page = cache.stride(1) * page_rows if counts[1] > 1 else 0
    unit = math.gcd(by_slice, by_page)
    steps = (by_slice // unit, by_page // unit) if unit else (0, 0)
    pages = 1 + sum(step * (count - 1) for step, count in zip(steps, counts, strict=True))
    starts = (cache.data_ptr(), *(cache.itemsize * stride for stride in cache.stride()[:3]))
    in_place = cache.stride(3) == 1 and not any(start % ALIGNMENT_BYTES for start in starts)
    if pages > math.prod(counts) and not (in_place and pages <= _MAX_PAGES):
        return None
    return cache.as_strided(
        (pages, page_rows, *cache.shape[2:]), (unit, *cache.stride()[1:])
    ), steps


def _read_parts(call: Call) -> Any:
    tensors = dict(call.tensors)
    q, k, v = tensors["q"], tensors["k"], tensors["v"]
    slices, rows = tensors.pop("slices"), tensors.pop("rows", None)
    first_keys, chunk = tensors.pop("first_keys", None), call.max_seqlen_k or 0
    if k.numel() == 0:
        tensors["k"], tensors["v"] = (x.new_empty((len(slices), 0, *x.shape[2:])) for x in (k, v))
        return forward(TORCH, call.with_tensors(tensors), True)
    page_rows = math.gcd(k.shape[1], PAGE_SIZES[-1]) if rows is None else 1
    page_rows = page_rows if first_keys is None else math.gcd(page_rows, chunk)
    keys, values = _as_pages(k, page_rows), _as_pages(v, page_rows)
    if not (keys and values and keys[1] == values[1]):  # one table must serve both
        keys, values = (_as_pages(x.contiguous(), page_rows) for x in (k, v))
    assert keys and values
    by_slice, by_page = keys[1]
    if rows is None:
        rows = torch.arange(k.shape[1] // page_rows, dtype=torch.int32, device=q.device)
        slices = slices[..., None]
    table = torch.add(rows if by_page == 1 else rows * by_page, slices, alpha=by_slice).flatten(1)
    if first_keys is not None:
        count = min(chunk // page_rows, table.shape[1])
        pages = first_keys[:, None] // page_rows + torch.arange(count, device=q.device)
        table = table.gather(1, pages.clamp(max=table.shape[1] - 1))
    tensors |= {"k": keys[0], "v": values[0], "page_table": table}
    return forward(TORCH, call.with_tensors(tensors), True)


torch.library.custom_op(
    "attntune::append_to_cache", _append, mutates_args=("k_cache", "v_cache")
).register_fake(_fake_append)
# The caches are [slices, rows, kv_heads, dim], with any number of rows. A sequence's keys are those
# of its int32 `slices` [batch, count] in turn. With int32 `rows` [batch, count], they are those
# rows of its one slice. With int32 `first_keys` [batch], multiples of `max_seqlen_k`, it has at
# most that many of them, from there on.
READ_PARTS = Operator("attention_over_parts", _read_parts, fake_forward)
