"""Sequences cut into the pieces that the kernels take as sequences of their own.

That is how chunked attention runs, and how unused tokens are skipped. The host reads no length.
"""

from typing import Any, NamedTuple

import torch

from attntune.runtime.call import SCALES, Tensors


class Pieces(NamedTuple):
    """Each field has an element for each piece. Places count from the start of its sequence."""

    sequence: Any
    first_query: Any
    query_end: Any
    first_key: Any
    key_end: Any


def int32_range(count: int, like: Any) -> Any:
    return torch.arange(count, dtype=torch.int32, device=like.device)


def as_ragged(x: Any, offsets: Any) -> tuple[Any, Any]:
    """`[total, heads, dim]` and its offsets, also for a tensor that has a batch axis."""
    if offsets is not None:
        return x, offsets
    return x.flatten(0, 1), int32_range(x.shape[0] + 1, x) * x.shape[1]


def with_batch_axis(results: tuple[Any, ...], batch: int, length: int) -> tuple[Any, ...]:
    """The output, and perhaps the LSE, of queries that `as_ragged` has put end to end."""
    out, *lses = results
    by_batch = (lse.unflatten(1, (batch, length)).transpose(0, 1).contiguous() for lse in lses)
    return (out.unflatten(0, (batch, length)), *by_batch)


def whole(queries: Any, keys: Any) -> Pieces:
    zeros = torch.zeros_like(queries)
    return Pieces(int32_range(queries.shape[0], queries), zeros, queries, zeros, keys)


def in_chunks(queries: Any, keys: Any, total_queries: int, chunk: int) -> Pieces:
    """A piece for each chunk of keys that holds a query's position, and then empty pieces."""
    batch, shift = queries.shape[0], keys - queries
    first = shift // chunk  # below 0 where queries lie before the first key
    counts = ((keys - 1) // chunk - first + 1) * (queries > 0)
    ends, numbers = counts.cumsum(0), int32_range(total_queries // chunk + 2 * batch, queries)
    sequence = torch.searchsorted(ends, numbers, right=True).clamp(max=batch - 1)
    borders = (
        (first - ends + counts)[sequence] + numbers + int32_range(2, queries)[:, None]
    ) * chunk
    of_queries = (borders - shift[sequence]).clamp(min=0).minimum(queries[sequence]).int()
    of_keys = borders.clamp(min=0).minimum(keys[sequence]).int()
    return Pieces(sequence, *of_queries.unbind(), *of_keys.unbind())


def ragged_offsets(pieces: Pieces, offsets_q: Any, offsets_k: Any) -> tuple[Any, Any]:
    """Three sequences for each piece: itself, the keys up to the next, and the queries up to it."""
    base_q, base_k = offsets_q[pieces.sequence], offsets_k[pieces.sequence]
    query_end, first_key = base_q + pieces.query_end, base_k + pieces.first_key
    next_key = torch.cat((first_key[1:], offsets_k[-1:]))
    of_queries = torch.stack((base_q + pieces.first_query, query_end, query_end), 1)
    of_keys = torch.stack((first_key, base_k + pieces.key_end, next_key), 1)
    return (
        torch.cat((of_queries.flatten(), offsets_q[-1:])),
        torch.cat((of_keys.flatten(), offsets_k[-1:])),
    )


def scales_by_piece(tensors: Tensors, sequence: Any) -> Tensors:
    names = (f"{scale}s" for scale in SCALES)
    return {name: tensors[name][sequence] for name in names if name in tensors}
