"""A rough time for a launch, to rank configs by how they fill the GPU. It is never shown.

The constants are fitted to an H100. Only whole numbers are used, so that
cpp/attntune/estimate.hpp comes to the same answers on any compiler.
"""

from attntune.families.grids import SplitRule, TileRule, ceil_div
from attntune.problem import Problem

OCTAVE = 1024  # the unit of log2()
MOST_KEYS = 1 << 20  # longer sequences rank configs alike, and would overflow 64 bits

SM_BYTES_PER_US = 24_600
SM_FLOPS_PER_NS = 6_400
TILE_LAUNCH_NS = 3_000
TILE_OVERHEAD_KEYS = 96

SPLIT_LAUNCH_NS, WAVE_NS, TRIP_NS, MERGE_NS, MERGE_PASS_NS = 400, 1_650, 660, 1_000, 120
ELEMENTS_PER_NS = 12
SHORT_KEYS = 1_024


def log2(number: int) -> int:
    """Rounded down, in units of 1 / OCTAVE. Each squaring yields one bit."""
    whole = max(number, 1).bit_length() - 1
    mantissa, result = max(number, 1) << 30 >> whole, whole
    for _ in range(OCTAVE.bit_length() - 1):
        mantissa = mantissa * mantissa >> 30
        carry = mantissa >> 31
        mantissa, result = mantissa >> carry, 2 * result + carry
    return result


def log_estimate(
    rule: TileRule | SplitRule, key: Problem, sm_count: int, at_bound: bool = False
) -> int:
    """`at_bound` takes a cache to be as long as its key says."""
    keys = min(max(key.keys_seen, 1), MOST_KEYS)
    if isinstance(rule, TileRule):
        return log2(_tiles_ns(rule, key, keys, sm_count))
    # A cache's length is only a bound, so a config should not be poor on short ones either.
    short = min(keys, SHORT_KEYS) if key.cached and not at_bound else keys
    return (
        log2(_splits_ns(rule, key, keys, sm_count)) + log2(_splits_ns(rule, key, short, sm_count))
    ) // 2


def _overlapped(a: int, b: int) -> int:
    """Two limits at once: the longer, and up to a quarter more as they draw level."""
    longer, shorter = max(a, b, 1), min(a, b)
    return longer + shorter * (16 * shorter // longer) // 64


def _tiles_ns(rule: TileRule, key: Problem, keys: int, sm_count: int) -> int:
    rows, packed = rule.warps * rule.slab_rows, key.group if rule.pack_heads else 1
    if key.tokens is None:
        queries = key.seqlen
        per_head = key.batch * ceil_div(ceil_div(queries, rule.slab_rows) * packed, rule.warps)
    else:  # on average, a sequence leaves half a tile empty
        queries = ceil_div(key.tokens, key.batch)
        per_head = max(key.tokens * packed // rows + key.batch // 2, key.batch)
    tiles = per_head * (key.heads // packed)

    span = min(rows // packed, queries)  # of one tile's positions
    longest = min(keys + span, max(key.kv_len, 1)) if key.window else keys
    longest = ceil_div(longest, rule.key_tile) * rule.key_tile + TILE_OVERHEAD_KEYS
    busiest = ceil_div(tiles, sm_count) * longest
    if key.window is None and (key.causal or key.ragged):
        # Tiles differ, and the short ones fill the gaps.
        unseen = min(queries - span, keys) // 2 if key.causal else 0
        average = keys - unseen + rule.key_tile // 2 + TILE_OVERHEAD_KEYS
        shortest = average - unseen
        evened = tiles * average // sm_count + shortest // 2
        busiest = min(busiest, max(evened, longest))
    dims = key.head_dim + key.value_dim
    return TILE_LAUNCH_NS + busiest * rows * dims // 50 * rule.pace // SM_FLOPS_PER_NS


def _splits_ns(rule: SplitRule, key: Problem, keys: int, sm_count: int) -> int:
    params, warps = rule.grid(key, sm_count).params, rule.team_warps // rule.cluster
    rounds = ceil_div(keys, rule.round_keys)
    splits = min(params["splits"], ceil_div(rounds, rule.split_rounds))
    blocks = params["tasks"] * splits * rule.cluster
    # A cluster lies within one group of SMs, so large ones leave some SMs over.
    usable = sm_count if rule.cluster <= 2 else max(sm_count * 10 // 11, 1)
    waves = ceil_div(blocks, usable * rule.blocks_per_sm)
    sharing = ceil_div(min(ceil_div(blocks, usable), rule.blocks_per_sm) * warps, 4)

    dims = key.head_dim + key.value_dim
    step_ns = rule.round_keys // rule.team_warps * dims // ELEMENTS_PER_NS
    walking_ns = waves * ceil_div(rounds, splits) * (TRIP_NS + step_ns)
    sm_bytes = params["tasks"] * keys * dims * key.kv_element_bytes // sm_count
    reading_ns = sm_bytes * 10 // (SM_BYTES_PER_US // 100)
    total = SPLIT_LAUNCH_NS + waves * WAVE_NS + sharing * step_ns
    if splits > 1:
        rows = ceil_div(min(rule.query_rows, key.seqlen * key.group), rule.cluster)
        passes = ceil_div(rows * key.value_dim, 128 * warps) * ceil_div(splits, 4)
        total += MERGE_NS + passes * MERGE_PASS_NS
    return total + _overlapped(walking_ns, reading_ns)
