"""Which problems may share a config, and how far apart they are. lookup.hpp has a C++ twin."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from attntune.backends.families.estimates import OCTAVE, log2
from attntune.problem import COMPILED, Problem

MAX_DISTANCE = 4 * OCTAVE

_log2 = functools.lru_cache(maxsize=1024)(log2)


def kind_of(problem: Problem) -> tuple[object, ...]:
    """What an entry must share with a problem. Features change which configs spill."""
    p = problem
    cached = p.cached or p.served_as == "decode"  # as in its key
    ragged = p.ragged and p.served_as != "decode"  # a decode's configs suit either form
    shape = (p.served_as, p.head_dim, p.head_dim_v, p.causal, ragged, cached)
    precision = (p.accumulate, p.kv_dtype, p.dtype == "e4m3", p.quantize)
    features = (feature.is_on(p) for feature in COMPILED.values() if not feature.shares_configs)
    return (*shape, *precision, *features)


class Position(NamedTuple):
    """Sizes as logarithms, each weighted by how much it moves the best config."""

    queries: int
    keys: int
    work: int
    group: int
    dtype: str
    page_size: int | None
    features: tuple[bool, ...]  # those with which problems still share configs


def position_of(key: Problem) -> Position:
    """Each size counts only up to where the best config stops changing with it."""
    group, keys = _log2(key.group) // 4, _log2(min(key.keys_seen, 1 << 15))
    if key.op == "decode":  # it fits its splits to the real lengths
        tasks = min(key.batch * key.kv_heads, 1 << 10)
        sizes = (_log2(key.seqlen), keys // 4, _log2(tasks) // 2)
    else:
        rows = min((key.tokens or key.batch * key.seqlen) * key.heads, 1 << 20)
        sizes = (_log2(min(key.seqlen, 1 << 12)) // 2, keys // 2, _log2(rows) // 2)
    features = tuple(f.is_on(key) for f in COMPILED.values() if f.shares_configs)
    return Position(*sizes, group, key.dtype, key.page_size, features)


def distances(origin: Position, others: Iterable[Position]) -> list[int]:
    queries, keys, work, group, dtype, page_size, features = origin
    return [
        abs(q - queries)
        + abs(k - keys)
        + abs(w - work)
        + abs(g - group)
        + ((d != dtype) + (p != page_size) + (f != features)) * (OCTAVE // 4)
        for q, k, w, g, d, p, f in others
    ]
