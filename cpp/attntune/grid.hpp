// How many blocks a launch gets, as attntune/backends/families/grids.py has it.
#pragma once
#include <variant>

#include "constants.hpp"
#include "problem.hpp"

namespace attntune {

struct Grid {
  i64 blocks, counters, workspace_bytes;
  i64 parts, tasks, splits, split_budget;  // where the keys may be split
};

struct TileRule {
  i64 warps, slab_rows, key_tile, block_ns, tile_ns;
  bool pack_heads;
  i64 l2_group_bytes, resident_blocks_per_sm;  // 0 unless it is persistent
  bool dynamic_order;

  Grid grid(const Problem& p, i64 sm_count) const {
    const i64 packed = pack_heads ? p.group() : 1;
    const Problem largest = p.size_class();
    const i64 slots_per_head =
        p.ragged() ? (largest.tokens / slab_rows + largest.batch) * packed / warps + largest.batch
                   : p.batch * ceil_div(ceil_div(p.seqlen, slab_rows) * packed, warps);
    const i64 slots = p.heads / packed * slots_per_head,
              resident = sm_count * resident_blocks_per_sm;
    return {resident ? std::min(slots, resident) : slots, dynamic_order, 0, 0, 0, 0, 0};
  }
};

struct SplitRule {
  i64 query_rows, cluster, team_warps, round_keys, warps_per_sm, split_rounds, result_bytes,
      blocks_per_sm;

  Grid grid(const Problem& p, i64 sm_count) const {
    const i64 parts = p.kv_heads * ceil_div(p.seqlen * p.group(), query_rows);
    require(parts <= ((i64{1} << 31) - 1) / query_rows / p.batch,
            "The call has too many query rows. Pass max_seqlen_q, or split it.");
    const i64 tasks = p.batch * parts, keys = std::min(length_class(p.kv_len), p.seqlen + p.left);
    const i64 most_splits = ceil_div(keys, round_keys * split_rounds);
    const i64 most_teams =
        std::min({most_splits > 1 ? tasks * most_splits : 0, kMaxCounters / cluster,
                  kMaxScratchBytes / (2 * result_bytes)});
    const i64 wanted =
        std::max<i64>(std::min(sm_count * warps_per_sm / team_warps, most_teams) / parts, 1);
    const i64 teams = std::min(std::max(tasks, wanted * parts), kMaxTeams);
    const i64 at_once = usable_sms(sm_count) * blocks_per_sm / cluster;
    const i64 budget =
        p.batch > 1 ? std::max<i64>(std::min({teams, at_once, most_teams}) / parts, 1) : 1;
    const i64 slots = std::max(wanted, budget) > 1 ? std::max(wanted, budget) * parts : 0;
    const i64 splits = std::max<i64>(wanted / p.batch, 1);
    return {cluster * teams, slots * cluster, 2 * slots * result_bytes, parts, tasks,
            splits,          budget};
  }

  i64 usable_sms(i64 sm_count) const {
    return cluster <= 2 ? sm_count : std::max<i64>(sm_count * 10 / 11, 1);
  }
};

struct QueueRule {
  i64 query_tile, key_tile, block_ns, light_rows, light_ns, block_bytes, piece_ns, result_row_bytes,
      l2_group_bytes, blocks_per_sm;

  Grid grid(const Problem& p, i64 sm_count) const {
    const Problem largest = p.size_class();
    const i64 rows = (p.ragged() ? largest.tokens : p.batch * p.seqlen) * p.group();
    require(rows * p.kv_heads < i64{1} << 31, "The call has too many query rows. Split it.");
    const i64 blocks = ceil_div(std::min(length_class(p.kv_len), p.left + p.right + 1), key_tile);
    const i64 splits = blocks > kFewestBlocksToSplit ? std::min(blocks, kMaxSplits) : 1;
    const i64 resident = sm_count * blocks_per_sm;
    const i64 tiles = p.kv_heads * (rows / query_tile + largest.batch);
    const i64 result_rows = (splits > 1) * std::min({2 * rows * p.kv_heads * splits,
                                                     kMostSplitWaves * resident * query_tile,
                                                     kMaxScratchBytes / result_row_bytes});
    return {std::min(resident, tiles * splits),
            2,
            result_rows * result_row_bytes,
            0,
            0,
            splits,
            result_rows};
  }
};

using Rule = std::variant<TileRule, SplitRule, QueueRule>;

inline Grid grid_of(const Rule& rule, const Problem& problem, i64 sm_count) {
  return std::visit([&](const auto& own) { return own.grid(problem, sm_count); }, rule);
}

}  // namespace attntune
