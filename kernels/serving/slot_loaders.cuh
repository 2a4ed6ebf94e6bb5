// The loaders of wide_wgmma.cu, which fill one ring of large slots. A piece takes its slots in the
// order Q, K0, K1, V0, K2, V1 and so on, as they are needed. Latent attention has no slots for V.
//
// The slot for Q is only handed over: the warps that need the queries copy them.
#pragma once
#include "attention/hopper_loader.cuh"
#include "serving/cache_copy.cuh"
#include "serving/producer.cuh"

constexpr bool kLatent = LATENT;
constexpr int kStages = STAGES;
constexpr int kStagedBlocks = STAGED_BLOCKS;  // of an 8-bit cache, on their way or waiting
constexpr int kKeyBoxRows = KEY_BOX_ROWS;     // 0 without TMA
constexpr bool kTma = kKeyBoxRows > 0;

static_assert(kLatent || kHeadDim == kValueDim, "a slot takes K and V alike");

using Slot = HopperTile<kKeyTile, padded_columns(kHeadDim), kPanelColumns>;
using Copier = CacheCopier<kWarpsPerGroup>;

// Calls load(is_values, is_earlier) for each slot that follows a block's turn in the order above.
template <class Load>
DEVICE void for_each_slot(Position at, Load load) {
#pragma unroll 1
  for (int i = 0; i < (kLatent ? 1 : 2 + at.is_last); ++i) {
    if (i != 1 || !at.is_top) load(i > 0, i == 1);
  }
}

// It does not prefetch into the L2 while a slot is in use: that makes a decode 10% slower.
template <class Storage>
class TmaSlotLoader {
 public:
  static constexpr int kWarps = 1, kArrivals = 1;

  DEVICE TmaSlotLoader(const Params& params, Storage& smem, int) : params_(params), smem_(smem) {}

  DEVICE void begin(const Piece&) {
    ptx::Mbarrier& full = smem_.slot_pipe.acquire(at_);
    ptx::sync_warp();
    full.arrive_if(ptx::elect_one());
    at_.advance();
  }

  DEVICE void load(const Piece& piece, Position at) {
    for_each_slot(at, [&](bool is_values, bool is_earlier) {
      Tile one = piece;
      one.first_block = at.block + is_earlier, one.end_block = one.first_block + 1;
      const StridedTensor& tensor = is_values ? params_.v : params_.k;
      const ptx::TensorMap& map = is_values ? params_.maps.v : params_.maps.k;
      RingLoader<Slot, kStages, kBoxRows> ring(params_, tensor, map, smem_.slots, smem_.slot_pipe,
                                               at_);
      if (ptx::elect_one()) ring.load(one, [] {});
      ptx::sync_warp();
      at_.advance();
    });
  }

  DEVICE void finish() {}

 private:
  static constexpr int kBoxRows = kTma ? kKeyBoxRows : kKeyTile;

  const Params& params_;
  Storage& smem_;
  Cursor<kStages> at_;
};

// All four warps copy. An 8-bit block is widened kStagedBlocks later, across the borders of pieces.
template <class Storage>
class CopySlotLoader {
 public:
  static constexpr int kWarps = kWarpsPerGroup;
  static constexpr int kArrivals = k8BitCache ? kWarpsPerGroup : kWarpgroupSize;

  DEVICE CopySlotLoader(const Params& params, Storage& smem, int) : params_(params), smem_(smem) {}

  DEVICE void begin(const Piece&) {
    if constexpr (k8BitCache) {
      piece_starts_ |= 1 << staged_;
    } else {
      smem_.slot_pipe.acquire(at_).arrive_if(true);
      at_.advance();
    }
  }

  DEVICE void load(const Piece& piece, Position at) {
    for_each_slot(at, [&](bool is_values, bool is_earlier) {
      // The page table's entry arrives during the wait for a slot, where registers allow.
      if (k8BitCache && !kLatent && staged_ == kStagedBlocks) widen_oldest();
      const Copier::Rows rows = copier().find(piece, at.block + is_earlier);
      const StridedTensor& tensor = is_values ? params_.v : params_.k;
      const char* const& head = is_values ? piece.values : piece.keys;
      if constexpr (k8BitCache) {
        if (kLatent && staged_ == kStagedBlocks) widen_oldest();
        copier().template stage<kHeadDim>(staged(oldest_ + staged_), head, tensor, rows);
        ptx::commit_copies();
        ++staged_;
      } else {
        ptx::Mbarrier& full = smem_.slot_pipe.acquire(at_);
        copier().template copy<kHeadDim>(&smem_.slots[at_.stage], head, tensor, rows);
        full.arrive_after_copies();
        at_.advance();
      }
    });
  }

  DEVICE void finish() {
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
    if constexpr (k8BitCache) {
#pragma unroll 1
      while (staged_ > 0) widen_oldest();
    }
  }

 private:
  // Made anew for each use, or its addresses would hold registers all the time.
  DEVICE Copier copier() const { return {params_, ptx::thread_anew()}; }

  DEVICE Copier::Staged& staged(u32 index) {
    return reinterpret_cast<Copier::Staged*>(&smem_.staged)[index % kStagedBlocks];
  }

  DEVICE void widen_oldest() {
    if (piece_starts_ & 1) {
      ptx::Mbarrier& for_queries = smem_.slot_pipe.acquire(at_);
      ptx::sync_warp();
      for_queries.arrive_if(ptx::elect_one());
      at_.advance();
    }
    ptx::wait_for_copies<kStagedBlocks - 1>();
    ptx::Mbarrier& full = smem_.slot_pipe.acquire(at_);
    copier().template widen<kHeadDim>(&smem_.slots[at_.stage], staged(oldest_));
    ptx::fence_async_proxy();
    ptx::sync_warp();
    full.arrive_if(ptx::elect_one());
    at_.advance(), ++oldest_;
    --staged_, piece_starts_ >>= 1;
  }

  const Params& params_;
  Storage& smem_;
  Cursor<kStages> at_;
  u32 oldest_ = 0;
  int staged_ = 0;
  // A bit for each staged block, from the oldest, that a slot for Q precedes.
  u32 piece_starts_ = 0;
};
