// Ranks kernels by how they fill the GPU. attntune/backends/families/estimates.py explains each
// step, and the two must agree to the last bit.
#pragma once
#include "grid.hpp"

namespace attntune {

inline i64 fixed_log2(i64 signed_number) {
  const std::uint64_t number = std::max<i64>(signed_number, 1);
  int whole = 0;
  while (number >> whole > 1) ++whole;
  std::uint64_t mantissa = whole > 30 ? number >> (whole - 30) : number << (30 - whole);
  i64 result = whole;
  for (i64 unit = 1; unit < kOctave; unit *= 2) {
    mantissa = mantissa * mantissa >> 30;
    const int carry = static_cast<int>(mantissa >> 31);
    mantissa >>= carry;
    result = 2 * result + carry;
  }
  return result;
}

// As under a CUDA graph, where the hint is the model's whole context.
inline bool may_have_any_length(const Problem& key) {
  return key.cached && key.keys_seen() > kLongestLikelyKeys;
}

inline i64 reading_ns(i64 bytes, i64 sm_count) {
  return bytes / sm_count * 10 / (kSmBytesPerUs / 100);
}

inline i64 overlapped(i64 a, i64 b) {
  const i64 longer = std::max<i64>({a, b, 1}), shorter = std::min(a, b);
  return longer + shorter * (16 * shorter / longer) / 64;
}

inline i64 with_streaming(i64 busy_ns, i64 sm_bytes, i64 memory_ns) {
  const i64 streaming_ns = sm_bytes / kSmStreamedBytesPerNs;
  return busy_ns + streaming_ns * std::min<i64>(64 * memory_ns / busy_ns, 64) / 64;
}

inline i64 tile_count(const TileRule& rule, const Problem& key) {
  const i64 packed = rule.pack_heads ? key.group() : 1;
  if (!key.ragged()) {
    const i64 slabs = ceil_div(key.seqlen, rule.slab_rows) * packed;
    return key.heads / packed * key.batch * ceil_div(slabs, rule.warps);
  }
  const i64 per_head = (key.tokens * packed - 1) / (rule.warps * rule.slab_rows) + key.batch / 2;
  return key.heads / packed * std::max(per_head, key.batch);
}

inline bool rereads_keys(const TileRule& rule, const Problem& key, i64 keys, i64 row_bytes,
                         i64 sm_count) {
  if (!key.causal || key.group() > 1) return false;
  if (key.ragged() || key.cached || key.window()) return false;
  const i64 heads = std::min(rule.l2_group_bytes / (keys * row_bytes), key.batch * key.heads);
  return 2 * heads > sm_count && heads * (keys + key.seqlen) * row_bytes > kL2KeptBytes;
}

inline i64 tiles_ns(const TileRule& rule, const Problem& key, i64 keys, i64 sm_count) {
  using std::max, std::min;
  auto tile_ns = [&](i64 seen) {
    return ceil_div(max<i64>(seen, 1), rule.key_tile) * rule.block_ns + rule.tile_ns;
  };
  const i64 tiles = tile_count(rule, key),
            rows = key.ragged() ? key.tokens : key.batch * key.seqlen;
  const i64 positions = rule.warps * rule.slab_rows / (rule.pack_heads ? key.group() : 1);
  i64 queries = ceil_div(rows, key.batch);
  const i64 span = min(max(positions, rule.slab_rows), queries);
  if (key.window()) keys = min(keys + span, max<i64>(key.kv_len, 1));
  i64 most_keys = keys;
  if (key.ragged() && !key.cached) {
    queries = keys = min(keys, queries * 8 / 5);
    most_keys = max(most_keys * 3 / 4, keys);
  }
  const i64 unseen = key.causal && !key.window() ? std::clamp<i64>(queries - span, 0, keys) / 2 : 0;
  const i64 average_keys = max(keys - unseen + rule.key_tile * 2 / 5, rule.key_tile);
  const i64 longest_ns = tile_ns(most_keys), shortest_ns = tile_ns(keys - 2 * unseen);

  const bool paired = rule.resident_blocks_per_sm == 2;
  const i64 turns = ceil_div(tiles, sm_count), alone_ns = paired ? longest_ns * 2 / 5 : 0;
  i64 busiest_ns = turns * longest_ns + turns % 2 * alone_ns;
  if (!key.window() && (key.causal || key.ragged())) {
    const i64 all_ns = tiles * (average_keys * rule.block_ns / rule.key_tile + rule.tile_ns);
    i64 evened_ns = all_ns / sm_count + shortest_ns * (paired ? 6 : 3) / 5;
    if (rule.resident_blocks_per_sm && !rule.dynamic_order) evened_ns += evened_ns / 10;
    const i64 last_ns = longest_ns - (longest_ns - shortest_ns) * (turns - 1) * sm_count / tiles;
    const i64 least_ns = max(longest_ns + alone_ns, key.ragged() ? 0 : turns * last_ns);
    busiest_ns = min(busiest_ns, max(evened_ns, least_ns));
  }

  const i64 row_bytes = 2 * (key.head_dim + key.value_dim);
  i64 memory_ns =
      reading_ns((rows * key.heads + key.batch * key.kv_heads * keys) * row_bytes, sm_count);
  busiest_ns = with_streaming(busiest_ns, tiles * average_keys / sm_count * row_bytes, memory_ns);
  if (3 * memory_ns > 4 * busiest_ns && rereads_keys(rule, key, keys, row_bytes, sm_count)) {
    const i64 later_tiles = tiles - key.batch * key.heads;
    memory_ns += reading_ns(later_tiles * (keys - 2 * unseen) * row_bytes, sm_count);
  }
  const i64 first_block_ns = rule.key_tile * row_bytes / kLoneSmBytesPerNs;
  return kTileLaunchNs + first_block_ns + overlapped(busiest_ns, memory_ns);
}

inline i64 splits_ns(const SplitRule& rule, const Problem& key, i64 keys, i64 longest,
                     i64 sm_count) {
  using std::max, std::min;
  const Grid grid = rule.grid(key, sm_count);
  const i64 warps = rule.team_warps / rule.cluster, rounds = ceil_div(keys, rule.round_keys);
  const i64 most_rounds = ceil_div(longest, rule.round_keys);
  const i64 splits = min(grid.splits, ceil_div(rounds, rule.split_rounds));
  i64 most_splits = min(grid.splits, ceil_div(most_rounds, rule.split_rounds));
  i64 teams = grid.tasks * splits, steps = ceil_div(rounds, splits);
  i64 most_steps = ceil_div(most_rounds, most_splits);
  if (keys < longest && grid.split_budget > 1) {
    const i64 quota = ceil_div(key.batch * (rounds + 1), grid.split_budget);
    if (quota < most_steps) {
      teams = grid.split_budget * grid.parts;
      most_splits = ceil_div(most_rounds, quota);
      steps = most_steps = quota;
    }
  }

  const i64 blocks = teams * rule.cluster, usable = rule.usable_sms(sm_count);
  const i64 resident = max(rule.blocks_per_sm, kLeastResidentWarps / warps);
  const i64 earlier_waves = (blocks - 1) / (usable * resident);
  const i64 last_blocks = blocks - earlier_waves * usable * resident;
  const i64 sharing = ceil_div(min(ceil_div(blocks, usable), resident) * warps, 4);

  const i64 dims = key.head_dim + key.value_dim, bytes = key.kv_dtype == key.dtype ? 2 : 1;
  const i64 step_ns = rule.round_keys / rule.team_warps * dims / kElementsPerNs;
  i64 total = (earlier_waves + 1) * kWaveNs + sharing * step_ns;
  if (most_splits > 1) {
    const i64 rows = ceil_div(min(rule.query_rows, key.seqlen * key.group()), rule.cluster);
    const i64 passes = ceil_div(rows * key.value_dim, 128 * warps) * ceil_div(most_splits, 4);
    total += kMergeNs + passes * kMergePassNs;
  }

  const i64 size_bytes = grid.tasks * keys * dims * bytes;
  const i64 walking_ns = steps * (kTripNs + step_ns);
  i64 memory_ns = reading_ns(size_bytes, sm_count);
  if (may_have_any_length(key) && 8 * grid.blocks < kReadingEighths * sm_count) {
    memory_ns = memory_ns * kReadingEighths * sm_count / (8 * grid.blocks);
  }
  const i64 last_ns = earlier_waves ? memory_ns / blocks * last_blocks : memory_ns;
  const i64 busiest_ns = ceil_div(last_blocks, usable) * (size_bytes / blocks) / kLoneSmBytesPerNs;
  total += overlapped(earlier_waves * walking_ns, memory_ns - last_ns);
  total += overlapped(max(walking_ns, busiest_ns), last_ns);
  return kSplitLaunchNs + max(total, kWaveNs + most_steps * (kTripNs + step_ns));
}

inline i64 queue_ns(const QueueRule& rule, const Problem& key, i64 keys, i64 sm_count) {
  using std::max, std::min;
  const i64 tokens = key.ragged() ? key.tokens : key.batch * key.seqlen;
  const bool is_mixed = key.cached && 4 * tokens < key.batch * key.seqlen;
  const i64 prompts = is_mixed ? ceil_div(tokens, key.seqlen) : key.batch;
  const i64 queries =
      is_mixed ? max<i64>(tokens - key.batch, 0) / prompts + 1 : ceil_div(tokens, prompts);
  if (key.ragged() && !key.cached) keys = min(keys, queries * 8 / 5);
  const i64 rows = queries * key.group(),
            span = min(max<i64>(rule.query_tile / key.group(), 1), queries);
  const i64 tiles = prompts * key.kv_heads * ceil_div(rows, rule.query_tile);
  const i64 decodes = (key.batch - prompts) * key.kv_heads;
  auto piece_ns = [&](i64 seen, i64 own_rows) {
    const i64 block_ns = own_rows <= rule.light_rows ? rule.light_ns : rule.block_ns;
    return ceil_div(max<i64>(seen, 1), rule.key_tile) * block_ns + rule.piece_ns;
  };

  keys += key.window() ? span : 0;
  const i64 unseen = key.causal && !key.window() ? min(queries - span, keys) / 2 : 0;
  const i64 longest_ns = piece_ns(keys, rows), shortest_ns = piece_ns(keys - 2 * unseen, rows);
  const i64 blocks = sm_count * rule.blocks_per_sm;
  const i64 load_ns =
      (tiles * (longest_ns + shortest_ns) / 2 + decodes * piece_ns(keys, key.group())) / blocks;
  const i64 whole_ns =
      max({longest_ns, ceil_div(tiles, blocks) * shortest_ns, load_ns + shortest_ns / 3});
  const i64 extra_ns =
      rule.piece_ns + min(rows, rule.query_tile) * rule.result_row_bytes / kResultBytesPerNs;
  const i64 extras_ns = extra_ns * max(2 * tiles, blocks) / blocks;
  const i64 split_ns = max(load_ns + load_ns / 12, rule.block_ns) + extras_ns + kQueueMergeNs;
  const i64 dims = key.head_dim + key.value_dim, bytes = key.kv_dtype == key.dtype ? 2 : 1;
  const i64 size_bytes = (2 * tokens * key.heads + key.batch * key.kv_heads * keys * bytes) * dims;
  const i64 memory_ns = reading_ns(size_bytes, sm_count);
  i64 busy_ns = min(whole_ns, split_ns);
  if (!key.cached) {
    const i64 streamed_bytes =
        tiles * (keys - unseen) / sm_count * rule.block_bytes / rule.key_tile;
    busy_ns = with_streaming(busy_ns, streamed_bytes, memory_ns);
  }
  return kQueueLaunchNs + overlapped(busy_ns, memory_ns);
}

inline i64 shorter_keys(const Problem& key, i64 longest) {
  if (key.window() || key.batch == 1) return longest;
  const i64 skew = key.ragged() && !key.decode() ? longest : std::min(key.batch, kSkew);
  return std::max(longest / skew, std::min(key.seqlen, longest));
}

inline i64 estimate_ns(const Rule& rule, const Problem& key, i64 keys, i64 longest, i64 sm_count) {
  if (auto* queue = std::get_if<QueueRule>(&rule)) return queue_ns(*queue, key, keys, sm_count);
  if (auto* split = std::get_if<SplitRule>(&rule)) {
    return splits_ns(*split, key, keys, longest, sm_count);
  }
  const TileRule& tiles = std::get<TileRule>(rule);
  const i64 all_ns = tiles_ns(tiles, key, keys, sm_count);
  if (longest <= 2 * key.seqlen && longest == keys) return all_ns;
  const i64 alone_ns =
      kTileLaunchNs + longest / tiles.key_tile * std::max(tiles.block_ns, kLoneBlockNs);
  return std::max(all_ns, alone_ns) + (longest > keys ? std::min(all_ns, alone_ns) / 4 : 0);
}

inline i64 log_estimate(const Rule& rule, const Problem& key, i64 sm_count) {
  const bool any_length = may_have_any_length(key);
  const int steps = any_length ? 4 : key.cached && key.batch > 1 ? 2 : 1;
  i64 sum = 0;
  for (int step = 0; step < steps; ++step) {
    const i64 length =
        any_length ? std::max(kShortestLikelyKeys << 2 * step, key.seqlen) : key.keys_seen();
    const i64 longest = std::clamp<i64>(length, 1, kMostKeys);
    const i64 keys = step % 2 ? shorter_keys(key, longest) : longest;
    sum += fixed_log2(estimate_ns(rule, key, keys, longest, sm_count));
  }
  return sum / steps;
}

}  // namespace attntune
