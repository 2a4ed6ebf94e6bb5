"""A rough time for a launch, to rank configs by how they fill the GPU. It is never shown.

The constants are fitted to an H100 and an H200. Only whole numbers are used, so that
cpp/attntune/estimate.hpp comes to the same answers on any compiler.
"""

from attntune.backends.families.grids import QueueRule, Rule, SplitRule, TileRule, ceil_div
from attntune.problem import Problem

OCTAVE = 1024  # the unit of log2()
MOST_KEYS = 1 << 20  # longer sequences rank configs alike, and would overflow 64 bits

SM_BYTES_PER_US = 24_400  # an SM's share of the memory's rate
LONE_SM_BYTES_PER_NS = 53  # the most that it reads while others leave the memory to it
TILE_LAUNCH_NS, SM_STREAMED_BYTES_PER_NS = 4_200, 314
L2_KEPT_BYTES = 24 << 20  # an SM finds only about half of the L2 near it
LONE_BLOCK_NS = 520  # however few its keys, as each waits for the memory
SPLIT_LAUNCH_NS, WAVE_NS, TRIP_NS, MERGE_NS, MERGE_PASS_NS = 490, 1_700, 880, 1_850, 130
ELEMENTS_PER_NS = 12
LEAST_RESIDENT_WARPS = 8  # as a thread has at most 255 registers
QUEUE_LAUNCH_NS, QUEUE_MERGE_NS, MERGE_NS_PER_SPLIT, RESULT_BYTES_PER_NS = 6_500, 4_500, 60, 20

# A cache with room for more keys than this is seldom full, and its config must suit any length.
LONGEST_LIKELY_KEYS, SHORTEST_LIKELY_KEYS = 1 << 16, 1 << 10
SKEW = 8  # how much longer than the mean a batch's longest sequence may well be
# It must suit any card too. An H200's memory is busy only while this many eighths of its SMs read.
READING_EIGHTHS = 5


def log2(number: int) -> int:
    """Rounded down, in units of 1 / OCTAVE. Each squaring yields one bit."""
    whole = max(number, 1).bit_length() - 1
    mantissa, result = max(number, 1) << 30 >> whole, whole
    for _ in range(OCTAVE.bit_length() - 1):
        mantissa, result = mantissa * mantissa >> 30, 2 * result
        if mantissa >> 31:
            mantissa, result = mantissa >> 1, result + 1
    return result


def may_have_any_length(key: Problem) -> bool:
    """As under a CUDA graph, where the hint is the model's whole context."""
    return key.cached and key.keys_seen > LONGEST_LIKELY_KEYS


def log_estimate(rule: Rule, key: Problem, sm_count: int) -> int:
    """All rules are judged on the same lengths, so that any two families can be compared.

    The host knows only the longest of a cache's lengths. So a batch is judged both as if all were
    that long, and as if the others were much shorter.
    """
    any_length, keys_seen = may_have_any_length(key), key.keys_seen
    steps, total = 4 if any_length else 2 if key.cached and key.batch > 1 else 1, 0
    for step in range(steps):
        length = max(SHORTEST_LIKELY_KEYS << 2 * step, key.seqlen) if any_length else keys_seen
        longest = min(max(length, 1), MOST_KEYS)
        keys = _shorter_keys(key, longest) if step % 2 else longest
        total += log2(_estimate_ns(rule, key, keys, longest, sm_count))
    return total // steps


def _shorter_keys(key: Problem, longest: int) -> int:
    """Among prompts, the longest context may be a decode's, while they have none."""
    if key.window or key.batch == 1:
        return longest
    skew = longest if key.ragged and key.op == "prefill" else min(key.batch, SKEW)
    return max(longest // skew, min(key.seqlen, longest))


def _estimate_ns(rule: Rule, key: Problem, keys: int, longest: int, sm_count: int) -> int:
    if isinstance(rule, TileRule):
        all_ns = _tiles_ns(rule, key, keys, sm_count)
        if longest <= 2 * key.seqlen and longest == keys:
            return all_ns
        # Only this rule leaves a long context to one SM, which may get to it late.
        alone_ns = TILE_LAUNCH_NS + longest // rule.key_tile * max(rule.block_ns, LONE_BLOCK_NS)
        return max(all_ns, alone_ns) + (min(all_ns, alone_ns) // 4 if longest > keys else 0)
    if isinstance(rule, QueueRule):
        return _queue_ns(rule, key, keys, sm_count)
    return _splits_ns(rule, key, keys, longest, sm_count)


def _reading_ns(size_bytes: int, sm_count: int) -> int:
    return size_bytes // sm_count * 10 // (SM_BYTES_PER_US // 100)


def _overlapped(a: int, b: int) -> int:
    """Two limits at once: the longer, and up to a quarter more as they draw level."""
    longer, shorter = max(a, b, 1), min(a, b)
    return longer + shorter * (16 * shorter // longer) // 64


def _with_streaming(busy_ns: int, sm_bytes: int, reading_ns: int) -> int:
    """Each tile streams its keys through the L2, which tells once the memory is busy as well."""
    streaming_ns = sm_bytes // SM_STREAMED_BYTES_PER_NS
    return busy_ns + streaming_ns * min(64 * reading_ns // busy_ns, 64) // 64


def _tile_count(rule: TileRule, key: Problem) -> int:
    packed = key.group if rule.pack_heads else 1
    if key.tokens is None:
        slabs = ceil_div(key.seqlen, rule.slab_rows) * packed
        return key.heads // packed * key.batch * ceil_div(slabs, rule.warps)
    # On average, a sequence leaves half a tile empty. Most of a size class has fewer tokens.
    per_head = (key.tokens * packed - 1) // (rule.warps * rule.slab_rows) + key.batch // 2
    return key.heads // packed * max(per_head, key.batch)


def _tiles_ns(rule: TileRule, key: Problem, keys: int, sm_count: int) -> int:
    def tile_ns(seen: int) -> int:
        return ceil_div(max(seen, 1), rule.key_tile) * rule.block_ns + rule.tile_ns

    tiles, rows = _tile_count(rule, key), key.tokens or key.batch * key.seqlen
    queries, positions = ceil_div(rows, key.batch), rule.warps * rule.slab_rows
    span = min(max(positions // (key.group if rule.pack_heads else 1), rule.slab_rows), queries)
    most_keys = keys = min(keys + span, max(key.kv_len, 1)) if key.window else keys
    if key.ragged and not key.cached:  # its key rounds up, and long sequences have more tiles
        queries = keys = min(keys, queries * 8 // 5)
        most_keys = max(most_keys * 3 // 4, keys)
    unseen = min(max(queries - span, 0), keys) // 2 if key.causal and not key.window else 0
    average_keys = max(keys - unseen + rule.key_tile * 2 // 5, rule.key_tile)
    longest_ns, shortest_ns = tile_ns(most_keys), tile_ns(keys - 2 * unseen)

    # Two blocks that share an SM hide each other's waits, so one that is left alone is slower.
    paired, turns = rule.resident_blocks_per_sm == 2, ceil_div(tiles, sm_count)
    alone_ns = longest_ns * 2 // 5 if paired else 0
    busiest_ns = turns * longest_ns + turns % 2 * alone_ns
    if key.window is None and (key.causal or key.ragged):
        # Short tiles fill the gaps, but some SM still takes one of the last turn's.
        all_ns = tiles * (average_keys * rule.block_ns // rule.key_tile + rule.tile_ns)
        evened_ns = all_ns // sm_count + shortest_ns * (6 if paired else 3) // 5
        if rule.resident_blocks_per_sm and rule.tile_order == "static":
            evened_ns += evened_ns // 10
        last_ns = longest_ns - (longest_ns - shortest_ns) * (turns - 1) * sm_count // tiles
        least_ns = max(longest_ns + alone_ns, 0 if key.ragged else turns * last_ns)
        busiest_ns = min(busiest_ns, max(evened_ns, least_ns))

    row_bytes = 2 * (key.head_dim + key.value_dim)
    reading_ns = _reading_ns(
        (rows * key.heads + key.batch * key.kv_heads * keys) * row_bytes, sm_count
    )
    streamed_bytes = tiles * average_keys // sm_count * row_bytes
    busiest_ns = _with_streaming(busiest_ns, streamed_bytes, reading_ns)
    # A second reading tells only where the memory is clearly the limit.
    if 3 * reading_ns > 4 * busiest_ns and _rereads_keys(rule, key, keys, row_bytes, sm_count):
        later_tiles = tiles - key.batch * key.heads
        reading_ns += _reading_ns(later_tiles * (keys - 2 * unseen) * row_bytes, sm_count)
    first_block_ns = rule.key_tile * row_bytes // LONE_SM_BYTES_PER_NS  # nothing hides its load
    return TILE_LAUNCH_NS + first_block_ns + _overlapped(busiest_ns, reading_ns)


def _rereads_keys(rule: TileRule, key: Problem, keys: int, row_bytes: int, sm_count: int) -> bool:
    """Whether a head's keys have left the L2 when its next tile wants them.

    Short heads are so many to a group that their tiles run in different waves. Between those, the
    whole group's queries and output pass through the L2 as well. Only dense causal prefill without
    grouped heads has been seen to lose by that.
    """
    if key.op == "backward" or not key.causal or key.group > 1:
        return False
    if key.ragged or key.cached or key.window:
        return False
    heads = min(rule.l2_group_bytes // (keys * row_bytes), key.batch * key.heads)
    return 2 * heads > sm_count and heads * (keys + key.seqlen) * row_bytes > L2_KEPT_BYTES


def _splits_ns(rule: SplitRule, key: Problem, keys: int, longest: int, sm_count: int) -> int:
    """The sequences have `keys` on average. The longest one decides whether a merge is needed."""
    grid = rule.grid(key, sm_count)
    params, warps = grid.params, rule.team_warps // rule.cluster
    rounds, most_rounds = ceil_div(keys, rule.round_keys), ceil_div(longest, rule.round_keys)
    splits = min(params["splits"], ceil_div(rounds, rule.split_rounds))
    most_splits = min(params["splits"], ceil_div(most_rounds, rule.split_rounds))
    teams, steps = params["tasks"] * splits, ceil_div(rounds, splits)
    most_steps, budget = ceil_div(most_rounds, most_splits), params["split_budget"]
    if keys < longest and budget > 1:  # the teams may take equal stretches of an uneven batch
        quota = ceil_div(key.batch * (rounds + 1), budget)
        if quota < most_steps:
            teams, most_splits = budget * params["parts"], ceil_div(most_rounds, quota)
            steps = most_steps = quota

    blocks, usable = teams * rule.cluster, rule.usable_sms(sm_count)
    resident = max(rule.blocks_per_sm, LEAST_RESIDENT_WARPS // warps)
    earlier_waves = (blocks - 1) // (usable * resident)
    last_blocks = blocks - earlier_waves * usable * resident
    sharing = ceil_div(min(ceil_div(blocks, usable), resident) * warps, 4)

    dims = key.head_dim + key.value_dim
    step_ns = rule.round_keys // rule.team_warps * dims // ELEMENTS_PER_NS
    total = (earlier_waves + 1) * WAVE_NS + sharing * step_ns
    if most_splits > 1:
        rows = ceil_div(min(rule.query_rows, key.seqlen * key.group), rule.cluster)
        passes = ceil_div(rows * key.value_dim, 128 * warps) * ceil_div(most_splits, 4)
        total += MERGE_NS + passes * MERGE_PASS_NS

    size_bytes = params["tasks"] * keys * dims * key.kv_element_bytes
    walking_ns, reading_ns = steps * (TRIP_NS + step_ns), _reading_ns(size_bytes, sm_count)
    if 8 * grid.blocks < READING_EIGHTHS * sm_count and may_have_any_length(key):
        reading_ns = reading_ns * READING_EIGHTHS * sm_count // (8 * grid.blocks)
    # A last wave of few blocks cannot keep the memory busy, and lasts as long as its busiest SM.
    last_ns = reading_ns // blocks * last_blocks if earlier_waves else reading_ns
    busiest_ns = ceil_div(last_blocks, usable) * (size_bytes // blocks) // LONE_SM_BYTES_PER_NS
    total += _overlapped(earlier_waves * walking_ns, reading_ns - last_ns)
    total += _overlapped(max(walking_ns, busiest_ns), last_ns)
    return SPLIT_LAUNCH_NS + max(total, WAVE_NS + most_steps * (TRIP_NS + step_ns))


def _queue_ns(rule: QueueRule, key: Problem, keys: int, sm_count: int) -> int:
    """A ragged batch with few tokens for its size is taken as a few prompts among decodes."""
    tokens = key.tokens or key.batch * key.seqlen
    is_mixed = key.cached and 4 * tokens < key.batch * key.seqlen
    prompts = ceil_div(tokens, key.seqlen) if is_mixed else key.batch
    queries = max(tokens - key.batch, 0) // prompts + 1 if is_mixed else ceil_div(tokens, prompts)
    if key.ragged and not key.cached:
        keys = min(keys, queries * 8 // 5)
    rows, span = queries * key.group, min(max(rule.query_tile // key.group, 1), queries)
    tiles = prompts * key.kv_heads * ceil_div(rows, rule.query_tile)
    decodes = (key.batch - prompts) * key.kv_heads

    def piece_ns(seen: int, own_rows: int) -> int:
        block_ns = rule.light_ns if own_rows <= rule.light_rows else rule.block_ns
        return ceil_div(max(seen, 1), rule.key_tile) * block_ns + rule.piece_ns

    keys += span if key.window else 0
    unseen = min(queries - span, keys) // 2 if key.causal and not key.window else 0
    longest_ns, shortest_ns = piece_ns(keys, rows), piece_ns(keys - 2 * unseen, rows)
    blocks = sm_count * rule.blocks_per_sm
    load_ns = (
        tiles * (longest_ns + shortest_ns) // 2 + decodes * piece_ns(keys, key.group)
    ) // blocks
    whole_ns = max(longest_ns, ceil_div(tiles, blocks) * shortest_ns, load_ns + shortest_ns // 3)
    extra_ns = (
        rule.piece_ns + min(rows, rule.query_tile) * rule.result_row_bytes // RESULT_BYTES_PER_NS
    )
    extras_ns = extra_ns * max(2 * tiles, blocks) // blocks  # every tile is split, or none
    split_ns = max(load_ns + load_ns // 12, rule.block_ns) + extras_ns + QUEUE_MERGE_NS
    dims = key.head_dim + key.value_dim
    size_bytes = (
        2 * tokens * key.heads + key.batch * key.kv_heads * keys * key.kv_element_bytes
    ) * dims
    reading_ns = _reading_ns(size_bytes, sm_count)
    busy_ns = min(whole_ns, split_ns)
    if not key.cached:  # over a cache, a close call should go to the rule that suits any lengths
        streamed_bytes = tiles * (keys - unseen) // sm_count * rule.block_bytes // rule.key_tile
        busy_ns = _with_streaming(busy_ns, streamed_bytes, reading_ns)
    return QUEUE_LAUNCH_NS + _overlapped(busy_ns, reading_ns)
