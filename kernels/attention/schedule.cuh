// Hands the tiles of a launch to its thread blocks, without help from the host.
#pragma once
#include "attention/mask.cuh"

// Some query rows of one head, and the key blocks that they see.
struct alignas(16) Tile {
  int batch, head, kv_head;
  int row;  // negative where the first tile of a causal sequence overhangs its start
  int first_block, end_block;

  // Every real tile has a block, so a zeroed one marks the end of the work.
  DEVICE bool exists() const { return end_block > 0; }
};

// Heads are taken in groups whose keys and values fit in `l2_group_bytes`, and the longest tiles
// of a group come first. A smaller group, if any, leads: the launch then ends on a full group's
// short tiles, which even out the blocks' finishing times.
template <int kRows, int kKeys, int kKvBytesPerKey>
class Scheduler {
 public:
  DEVICE explicit Scheduler(const Params& params) : params_(params), index_(blockIdx.x) {
    const u32 fitting = params.l2_group_bytes / kKvBytesPerKey / max(params.kv_len, 1u);
    const u32 kv_heads = min(max(fitting, 1u), params.batch * params.kv_heads);
    group_heads_ = kv_heads * heads_per_kv_head();
  }

  DEVICE Tile current() const {
    if (index_ >= tile_count()) return {};
    const u32 from_end = tile_count() - 1 - index_;
    const u32 group_tiles = group_heads_ * tiles_per_head();
    const u32 first_head = from_end / group_tiles * group_heads_;
    const u32 heads = min(group_heads_, params_.batch * params_.heads - first_head);
    const u32 in_group = from_end % group_tiles;
    const u32 flat_head = first_head + in_group % heads;

    Tile tile;
    tile.batch = flat_head / params_.heads;
    tile.head = flat_head % params_.heads;
    tile.kv_head = tile.head / heads_per_kv_head();
    tile.row = in_group / heads * kRows - overhang();
    const int end_key = Mask::of(params_).end(tile.row + kRows - 1);
    // Rows without keys get one block past the tensor's end, which loads as zeros and is masked.
    tile.first_block = end_key > 0 ? 0 : params_.kv_len / kKeys + 1;
    tile.end_block = end_key > 0 ? (end_key + kKeys - 1) / kKeys : tile.first_block + 1;
    return tile;
  }

  // Call this once for each tile, as late as possible: a tile claimed early may wait behind a
  // long one while other blocks are idle.
  DEVICE void advance() {
    if (params_.tile_order == TileOrder::kDynamic) {
      // There are as many claims as tiles, so the last one wraps the counter back to zero.
      index_ = gridDim.x + atomicInc(params_.counter, tile_count() - 1);
    } else {
      index_ += gridDim.x;
    }
  }

 private:
  DEVICE u32 heads_per_kv_head() const {
    return static_cast<u32>(params_.heads) / params_.kv_heads;
  }
  DEVICE u32 tiles_per_head() const { return static_cast<u32>(params_.q_len + kRows - 1) / kRows; }
  DEVICE u32 tile_count() const { return params_.batch * params_.heads * tiles_per_head(); }

  // Under a causal mask the partly filled tile should be the first, which sees the fewest keys.
  // Whole warps overhang, because a TMA store cannot start at a negative row.
  DEVICE int overhang() const {
    return params_.causal ? (tiles_per_head() * kRows - params_.q_len) / kWarpRows * kWarpRows : 0;
  }

  const Params& params_;
  u32 index_;
  u32 group_heads_;
};
