// Ranks kernels by how they fill the GPU. attntune/families/estimates.py explains each step, and
// the two must agree to the last bit.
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

inline i64 overlapped(i64 a, i64 b) {
  const i64 longer = std::max<i64>({a, b, 1}), shorter = std::min(a, b);
  return longer + shorter * (16 * shorter / longer) / 64;
}

inline i64 estimate_ns(const TileRule& rule, const Problem& key, i64 keys, i64 sm_count) {
  const i64 rows = rule.warps * rule.slab_rows, packed = rule.pack_heads ? key.group() : 1;
  const i64 queries = key.ragged() ? ceil_div(key.tokens, key.batch) : key.seqlen;
  const i64 per_head =
      key.ragged() ? std::max(key.tokens * packed / rows + key.batch / 2, key.batch)
                   : key.batch * ceil_div(ceil_div(queries, rule.slab_rows) * packed, rule.warps);
  const i64 tiles = per_head * (key.heads / packed);

  const i64 span = std::min(rows / packed, queries);
  i64 longest = key.window ? std::min(keys + span, std::max<i64>(key.kv_len, 1)) : keys;
  longest = ceil_div(longest, rule.key_tile) * rule.key_tile + kTileOverheadKeys;
  i64 busiest = ceil_div(tiles, sm_count) * longest;
  if (!key.window && (key.causal || key.ragged())) {
    const i64 unseen = key.causal ? std::min(queries - span, keys) / 2 : 0;
    const i64 average = keys - unseen + rule.key_tile / 2 + kTileOverheadKeys;
    const i64 evened = tiles * average / sm_count + (average - unseen) / 2;
    busiest = std::min(busiest, std::max(evened, longest));
  }
  const i64 dims = key.head_dim + key.value_dim;
  return kTileLaunchNs + busiest * rows * dims / 50 * rule.pace / kSmFlopsPerNs;
}

inline i64 estimate_ns(const SplitRule& rule, const Problem& key, i64 keys, i64 sm_count) {
  const Grid grid = rule.grid(key, sm_count);
  const i64 warps = rule.team_warps / rule.cluster, rounds = ceil_div(keys, rule.round_keys);
  const i64 splits = std::min(grid.splits, ceil_div(rounds, rule.split_rounds));
  const i64 blocks = grid.tasks * splits * rule.cluster;
  const i64 usable = rule.cluster <= 2 ? sm_count : std::max<i64>(sm_count * 10 / 11, 1);
  const i64 waves = ceil_div(blocks, usable * rule.blocks_per_sm);
  const i64 sharing = ceil_div(std::min(ceil_div(blocks, usable), rule.blocks_per_sm) * warps, 4);

  const i64 dims = key.head_dim + key.value_dim, bytes = key.kv_dtype == key.dtype ? 2 : 1;
  const i64 step_ns = rule.round_keys / rule.team_warps * dims / kElementsPerNs;
  const i64 walking_ns = waves * ceil_div(rounds, splits) * (kTripNs + step_ns);
  const i64 reading_ns = grid.tasks * keys * dims * bytes / sm_count * 10 / (kSmBytesPerUs / 100);
  i64 total = kSplitLaunchNs + waves * kWaveNs + sharing * step_ns;
  if (splits > 1) {
    const i64 rows = ceil_div(std::min(rule.query_rows, key.seqlen * key.group()), rule.cluster);
    total +=
        kMergeNs + ceil_div(rows * key.value_dim, 128 * warps) * ceil_div(splits, 4) * kMergePassNs;
  }
  return total + overlapped(walking_ns, reading_ns);
}

inline i64 log_estimate(const Rule& rule, const Problem& key, i64 sm_count) {
  auto at = [&](i64 keys) {
    return fixed_log2(
        std::visit([&](const auto& own) { return estimate_ns(own, key, keys, sm_count); }, rule));
  };
  const i64 keys = std::clamp<i64>(key.keys_seen(), 1, kMostKeys);
  if (std::holds_alternative<TileRule>(rule) || !key.cached) return at(keys);
  return (at(keys) + at(std::min(keys, kShortKeys))) / 2;
}

}  // namespace attntune
