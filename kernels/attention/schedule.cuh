// Hands the tiles of a launch to its thread blocks, without help from the host.
#pragma once
#include "attention/block_mask.cuh"
#include "attention/mask.cuh"

// A tile is `warps` slabs of query rows. They follow one another in one head or, with `pack_heads`,
// go through the heads of a group first, which then share their loads of K and V.
struct TileShape {
  int warps, slab_rows, keys;
  bool pack_heads;
  int key_alignment = 1;  // of a tile's first key

  constexpr int rows() const { return warps * slab_rows; }
};

struct Slab {
  int head, row;  // the row may lie outside the sequence, on either side
};

struct KeyRange {
  int begin, end;
};

// Some slabs, and the key blocks that they see. With kMask, any of those but the last may be empty.
struct alignas(16) Tile {
  int batch, head, kv_head;
  // Its first row or, with packed heads, slab. Negative where the first tile of a causal sequence
  // overhangs its start.
  int first;
  int first_block, end_block;
  Sequence sequence;

  // Every real tile has a block, so a zeroed one marks the end of the work.
  DEVICE bool exists() const { return end_block > 0; }

  template <TileShape kShape>
  DEVICE Slab slab(const Params& params, int warp) const {
    if constexpr (!kShape.pack_heads) return {head, first + warp * kShape.slab_rows};
    if (first + warp < 0) return {head, -kShape.slab_rows};
    const u32 index = first + warp;
    return {head + static_cast<int>(params.group.remainder(index)),
            static_cast<int>(params.group.quotient(index) * kShape.slab_rows)};
  }

  // The keys that a window has dropped from the front of the sequence.
  DEVICE int dropped_keys(const Params& params) const {
    if constexpr (!kWindow || kMaskOrBias) return 0;
    return Sequence::of(params, batch).keys(params).length - sequence.keys(params).length;
  }

  template <TileShape kShape>
  DEVICE auto mask_rows(const Params& params) const {
    return MaskRows<false, kShape.rows(), kShape.keys>(params, batch, head, first);
  }

  // The block to visit after this one, or a number below first_block.
  template <TileShape kShape>
  DEVICE int block_after(const Params& params, int block) const {
    if constexpr (kMask) return mask_rows<kShape>(params).last_kept(first_block, block);
    return block - 1;
  }

  // The keys that all rows of a warpgroup see.
  template <TileShape kShape>
  DEVICE KeyRange plain_keys(const Params& params, int warpgroup) const {
    auto row_of = [&](int warp) {
      return slab<kShape>(params, warpgroup * kWarpsPerGroup + warp).row;
    };
    const int top = row_of(0), bottom = row_of(kWarpsPerGroup - 1) + kShape.slab_rows - 1;
    const bool any = top >= 0 && top < sequence.queries(params).length;
    const Mask mask = Mask::of(params, sequence);
    return {kWindow ? ptx::uniform(mask.begin(bottom)) : 0, ptx::uniform(any ? mask.end(top) : 0)};
  }
};

// The last index below `count` whose rising start_of(index) is at most `slot`, or else 0.
template <class StartOf>
DEVICE int last_at_most(int count, u32 slot, StartOf start_of) {
  int low = 0;
#pragma unroll 1
  for (int high = count; high - low > 1;) {
    const int middle = low + (high - low) / 2;
    if (start_of(middle) <= slot) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

// Slots are counted through a group of heads first, and the groups follow one another.
struct SlotPlace {
  u32 flat_head, slot;

  static DEVICE SlotPlace of(u32 index, u32 heads, u32 slots_per_head, u32 group_heads) {
    const u32 group_slots = group_heads * slots_per_head;
    const u32 first_head = index / group_slots * group_heads;
    const u32 group_size = min(group_heads, heads - first_head);
    const u32 in_group = index % group_slots;
    return {first_head + in_group % group_size, in_group / group_size};
  }
};

// Where the whole batch shares a bias, the heads of one KV head go through the batch before the
// next KV head's start. Their bias then stays in the L2.
DEVICE u32 batch_first(const Params& params, u32 flat_head, u32 heads, u32 group) {
  if (!kBias || params.bias.batch_stride != 0 || params.bias.row_stride == 0) return flat_head;
  const u32 member = flat_head % group, flat_group = flat_head / group;
  return flat_group % params.batch * heads + flat_group / params.batch * group + member;
}

// Heads are taken in groups whose keys and values fit in `l2_group_bytes`, and the longest tiles
// of a group come first. A smaller group, if any, leads: the launch then ends on a full group's
// short tiles, which even out the blocks' finishing times.
//
// A ragged batch counts as one long sequence, with a few more slots than it can have tiles. That
// bound needs no prefix sum, so a slot's sequence is one binary search away; a spare slot is
// skipped. attntune/backends/families/params.py counts the slots in the same way.
template <TileShape kShape>
class Scheduler {
  static_assert(!(kMaskOrBias && kShape.pack_heads), "a tile reads the mask and bias of one head");

 public:
  DEVICE explicit Scheduler(const Params& params) : params_(params), index_(blockIdx.x) {
    constexpr int kBytesPerKey =
        (kHeadColumns + kValueDim / values_per_column(kWeightType)) * sizeof(u16);
    const u32 keys = kVariableLengths ? params.max_kv_len : params.kv_len;
    const u32 fitting = params.l2_group_bytes / kBytesPerKey / max(keys, 1u);
    const u32 kv_heads = min(max(fitting, 1u), sequences() * params.kv_heads);
    group_heads_ = kv_heads * heads_per_kv_head();
  }

  // A tile that does not exist for a spare slot, or past the end.
  DEVICE Tile current() const {
    if (index_ >= slot_count()) return {};
    auto [flat_head, slot] = SlotPlace::of(slot_count() - 1 - index_, sequences() * heads(),
                                           slots_per_head(), group_heads_);

    flat_head = batch_first(params_, flat_head, heads(), heads_per_kv_head());

    Tile tile;
    tile.batch = flat_head / heads();
    tile.head = flat_head % heads();
    tile.kv_head = tile.head / heads_per_kv_head();
    tile.head *= packed_heads();
    if (ragged()) {
      tile.batch = last_at_most(params_.batch, slot, [&](int b) { return first_slot(b); });
      slot -= first_slot(tile.batch);
    }
    tile.sequence = Sequence::of(params_, tile.batch);
    const int q_len = tile.sequence.queries(params_).length;
    if (kVariableLengths && slot >= tiles_for(q_len)) return {};
    if constexpr (kMask) {
      slot =
          decltype(tile.mask_rows<kShape>(params_))::tile_at(params_, tile.batch, tile.head, slot);
    }
    tile.first = slot * (kShape.pack_heads ? kShape.warps : kShape.rows()) - overhang(q_len);
    find_blocks(tile);
    return tile;
  }

  // For persistent kernels.
  DEVICE Tile current_skipping_spares() {
    for (;; advance()) {
      const Tile tile = current();
      if (!kVariableLengths || tile.exists() || index_ >= slot_count()) return tile;
    }
  }

  // Call this once for each tile, as late as possible: a tile claimed early may wait behind a
  // long one while other blocks are idle.
  DEVICE void advance() {
    if (params_.tile_order == TileOrder::kDynamic) {
      // There are as many claims as slots, so the last one wraps the counter back to zero.
      index_ = gridDim.x + atomicInc(params_.counter, slot_count() - 1);
    } else {
      index_ += gridDim.x;
    }
  }

 private:
  DEVICE bool ragged() const { return kVariableLengths && params_.cu_seqlens_q; }
  DEVICE int sequences() const { return ragged() ? 1 : params_.batch; }

  // From here on, the heads that a tile packs count as one.
  DEVICE u32 packed_heads() const { return kShape.pack_heads ? params_.group.value : 1; }
  DEVICE int heads() const { return kShape.pack_heads ? params_.kv_heads : params_.heads; }
  DEVICE u32 heads_per_kv_head() const {
    return kShape.pack_heads ? 1 : static_cast<u32>(params_.heads) / params_.kv_heads;
  }

  DEVICE u32 slabs_for(u32 q_len) const {
    return (q_len + kShape.slab_rows - 1) / kShape.slab_rows * packed_heads();
  }
  DEVICE u32 tiles_for(int q_len) const {
    if constexpr (kShape.pack_heads) return (slabs_for(q_len) + kShape.warps - 1) / kShape.warps;
    return static_cast<u32>(q_len + kShape.rows() - 1) / kShape.rows();
  }

  // Each earlier sequence may end in a partly filled slab, and in a partly filled tile.
  DEVICE u32 slots_before(u32 batch, u32 row) const {
    return (row / kShape.slab_rows + batch) * packed_heads() / kShape.warps + batch;
  }
  DEVICE u32 first_slot(int batch) const {
    return slots_before(batch, params_.cu_seqlens_q[batch]);
  }
  DEVICE u32 slots_per_head() const {
    return ragged() ? slots_before(params_.batch, params_.q_len) : tiles_for(params_.q_len);
  }
  DEVICE u32 slot_count() const { return sequences() * heads() * slots_per_head(); }

  // Under a causal mask the partly filled tile should be the first, which sees the fewest keys.
  // Whole warps overhang, because a TMA store cannot start at a negative row. Tiles with a mask
  // must start where its bands do.
  DEVICE int overhang(int q_len) const {
    if (!params_.causal || kMaskOrBias) return 0;
    if constexpr (kShape.pack_heads) return tiles_for(q_len) * kShape.warps - slabs_for(q_len);
    return (tiles_for(q_len) * kShape.rows() - q_len) / kWarpRows * kWarpRows;
  }

  // A mask and a bias count keys from the first, so a window drops none here.
  DEVICE void find_kept_blocks(Tile& tile) const {
    const Mask mask = Mask::of(params_, tile.sequence);
    int first = max(mask.begin(tile.first), 0) / kShape.keys;
    int end = (max(mask.end(tile.first + kShape.rows() - 1), 0) + kShape.keys - 1) / kShape.keys;
    if constexpr (kMask) {
      const auto rows = tile.mask_rows<kShape>(params_);
      const BlockRange extent = rows.extent();
      first = max(first, extent.first);
      end = rows.last_kept(first, min(end, extent.end)) + 1;
    }
    tile.first_block = end > first ? first : mask.kv_len / kShape.keys + 1;
    tile.end_block = end > first ? end : tile.first_block + 1;
  }

  DEVICE void find_blocks(Tile& tile) const {
    if constexpr (kMaskOrBias) return find_kept_blocks(tile);
    if constexpr (kWindow) {
      const int first_row = tile.slab<kShape>(params_, 0).row;
      tile.sequence.drop_keys_before<kShape.key_alignment>(
          Mask::of(params_, tile.sequence).begin(first_row));
    }
    const Mask mask = Mask::of(params_, tile.sequence);
    const int last_row = tile.slab<kShape>(params_, kShape.warps - 1).row + kShape.slab_rows - 1;
    const int end_key = mask.end(last_row);
    // Rows without keys get one block past the sequence's end, which loads as zeros and is masked.
    tile.first_block = end_key > 0 ? 0 : mask.kv_len / kShape.keys + 1;
    tile.end_block = end_key > 0 ? (end_key + kShape.keys - 1) / kShape.keys : tile.first_block + 1;
  }

  const Params& params_;
  u32 index_;
  u32 group_heads_;
};
