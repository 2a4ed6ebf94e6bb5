"""Appending to a cache and attending to it, for both versions of `flash_attn_with_kvcache`."""

from typing import Any, NamedTuple

import torch

from attntune.errors import InputError
from attntune.integrations.flash_attn import pieces
from attntune.integrations.flash_attn.appending import append_by_token
from attntune.integrations.flash_attn.conventions import require_axes, require_indices
from attntune.integrations.pytorch import routing
from attntune.integrations.pytorch.caches import READ_PARTS, append
from attntune.integrations.pytorch.modes import autocast_type
from attntune.integrations.pytorch.refusal import detached
from attntune.problem import PAGE_SIZES
from attntune.runtime.call import Call, Tensors, given

NO_GRADIENT = "flash_attn_with_kvcache has no backward pass. Train with flash_attn_func."
_CAST = ("q", "k", "v", "rotary_cos", "rotary_sin")
_BY_TOKEN = frozenset(("cu_seqlens_q", "cu_seqlens_k_new", "rotary_seqlens"))


class Places(NamedTuple):
    """Where in the cache each sequence lies."""

    table: Any = None
    slots: Any = None
    leftpad: Any = None
    table_name: str = "block_table"

    def capacity(self, cache: Any) -> Any:
        return cache.shape[1] * (1 if self.table is None else self.table.shape[1])


def with_cache(
    call: Call,
    k_cache: Any,
    v_cache: Any,
    lengths: Any,
    places: Places,
    new: Tensors,
    interleaved: bool,
    advance: bool,
) -> Call:
    """Appends the `new` tensors, if any, and gives the call over the cache. It has no gradients."""
    require_caches(("k_cache", "v_cache"), k_cache, v_cache)
    q, offsets = call.tensors["q"], call.tensors.get("cu_seqlens_q")
    batch = q.shape[0] if offsets is None else offsets.shape[0] - 1
    _check_places(batch, k_cache, places)
    _check_new(batch, new, lengths)
    tensors = {"q": q, **new}
    if (dtype := autocast_type(q, k_cache, v_cache, cached=True)) is not None:
        tensors |= {name: tensors[name].to(dtype) for name in _CAST if name in tensors}
    if places.table is None and places.slots is None and k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    tensors, caches = detached(tensors), detached({"k": k_cache, "v": v_cache})

    capacity = places.capacity(k_cache)
    lengths, most_keys = capacity if lengths is None else lengths, None
    if isinstance(lengths, (int, torch.SymInt)):
        most_keys = lengths + (new["k"].shape[1] if "k" in new and new["k"].dim() == 4 else 0)
        if lengths < 0 or most_keys > capacity:
            raise InputError(
                f"cache_seqlens is {lengths}, and the cache has room for {capacity} tokens, "
                "the new ones included. Pass a length that fits."
            )
        lengths = torch.full((batch,), lengths, dtype=torch.int32, device=q.device)
    require_indices("cache_seqlens", lengths, "batch", batch)
    q = tensors["q"]
    if "k" in new:
        tensors |= given(cache_batch_idx=places.slots, block_table=places.table)
        tensors |= given(cache_seqlens=lengths, cu_seqlens_q=offsets)
        is_plain = _BY_TOKEN.isdisjoint(tensors) and k_cache.element_size() == 2
        rotated, lengths = (append if is_plain else append_by_token)(
            caches["k"], caches["v"], tensors, bool(interleaved), advance
        )
        q = rotated if "rotary_cos" in new else q
    if places.leftpad is not None:  # a length beyond the cache must stay so, to give NaN
        lengths = torch.where(lengths > capacity, lengths, lengths - places.leftpad)
    inputs = {**detached(call.tensors), "q": q, **caches, "kv_lens": lengths}
    return call._replace(tensors=inputs, kv_layout="NHD", max_seqlen_k=most_keys)


def read_cache(call: Call, places: Places, with_lse: bool, chunk: int = 0) -> tuple[Any, ...]:
    """Attends to the cache. Returns the output and, if asked for, the LSE."""
    tensors, (table, slots, leftpad, _) = dict(call.tensors), places
    q, rows = tensors["q"], tensors["k"].shape[1]
    if slots is None and leftpad is None and not chunk and (table is None or rows in PAGE_SIZES):
        call = call.with_tensors({**tensors, **given(page_table=table)})
        return tuple(routing.attend(call, True)) if with_lse else (routing.attend(call),)
    if table is None:
        table = (pieces.int32_range(len(tensors["kv_lens"]), q) if slots is None else slots)[
            :, None
        ]
    tensors["slices"] = table
    if leftpad is not None:
        tensors["rows"] = leftpad[:, None] + pieces.int32_range(rows, q)
    call = call.with_tensors(tensors)
    results = READ_PARTS(_in_chunks(call, places.capacity(tensors["k"]), chunk) if chunk else call)
    if chunk and q.dim() == 4:
        return pieces.with_batch_axis(tuple(results[: 1 + with_lse]), *q.shape[:2])
    return tuple(results[: 1 + with_lse])


def _in_chunks(call: Call, capacity: int, chunk: int) -> Call:
    tensors, lengths = call.tensors, call.tensors["kv_lens"]
    q, offsets = pieces.as_ragged(tensors["q"], tensors.get("cu_seqlens_q"))
    cut = pieces.in_chunks(offsets.diff(), lengths, q.shape[0], chunk)
    by_piece = pieces.scales_by_piece(tensors, cut.sequence)
    by_piece |= {key: tensors[key][cut.sequence] for key in ("slices", "rows") if key in tensors}
    by_piece["cu_seqlens_q"] = torch.cat((offsets[cut.sequence] + cut.first_query, offsets[-1:]))
    # A sequence that is longer than the cache gives NaN, in chunks too.
    too_long = lengths[cut.sequence] > capacity
    by_piece["kv_lens"] = torch.where(too_long, chunk + 1, cut.key_end - cut.first_key)
    longest = call.max_seqlen_q if tensors["q"].dim() == 3 else tensors["q"].shape[1]
    return call._replace(
        tensors={**tensors, **by_piece, "q": q, "first_keys": cut.first_key},
        max_seqlen_q=min(longest or chunk, chunk),
        max_seqlen_k=chunk,
    )


def require_caches(names: tuple[str, str], k_cache: Any, v_cache: Any) -> None:
    for name, cache in zip(names, (k_cache, v_cache), strict=True):
        require_axes(name, cache, "slots or blocks, tokens, kv_heads, dim")
    if k_cache.shape[:3] != v_cache.shape[:3]:
        raise InputError(
            f"{names[0]} and {names[1]} have shapes {tuple(k_cache.shape)} and "
            f"{tuple(v_cache.shape)}. They must be alike but for their dims."
        )


def _check_places(batch: int, cache: Any, places: Places) -> None:
    table, slots, leftpad, table_name = places
    for name, indices in (("cache_batch_idx", slots), ("cache_leftpad", leftpad)):
        if indices is not None:
            require_indices(name, indices, "batch", batch)
            if table is not None:
                raise InputError(f"{name} does not go with {table_name}. Leave one out.")
    if table is not None:
        require_indices(table_name, table, "batch, max_blocks", batch)
    elif slots is None and cache.shape[0] < batch:
        raise InputError(
            f"q has {batch} sequences, and k_cache {cache.shape[0]}. Pass a slot for each, or "
            "cache_batch_idx."
        )


def _check_new(batch: int, new: Tensors, lengths: Any) -> None:
    if ("k" in new) != ("v" in new) or ("rotary_cos" in new) != ("rotary_sin" in new):
        raise InputError("k goes with v, and rotary_cos with rotary_sin. Pass both or neither.")
    if "k" not in new and "rotary_cos" in new:
        raise InputError("rotary_cos and rotary_sin are for appending. Pass k and v too.")
    if "k" not in new:
        return
    if lengths is None:
        raise InputError("k and v need a place in the cache. Pass cache_seqlens.")
    is_ragged = "cu_seqlens_k_new" in new
    for name in "kv":
        require_axes(name, new[name], f"{'total' if is_ragged else 'batch, tokens'}, kv_heads, dim")
        if not is_ragged and new[name].shape[0] != batch:
            raise InputError(f"{name} has {new[name].shape[0]} sequences. Pass {batch}, as q has.")
    if is_ragged:
        require_indices("cu_seqlens_k_new", new["cu_seqlens_k_new"], "batch + 1", batch + 1)
    if "rotary_seqlens" in new:
        require_indices("rotary_seqlens", new["rotary_seqlens"], "batch", batch)
    if "rotary_cos" in new:
        require_axes("rotary_cos", new["rotary_cos"], "positions, rotary_dim / 2")
        require_axes("rotary_sin", new["rotary_sin"], "positions, rotary_dim / 2")
