// One thread that feeds a ring of K or V tiles by TMA, from a tensor or from pages.
#pragma once
#include "attention/hopper_tile.cuh"
#include "attention/pipeline.cuh"
#include "attention/prepared.cuh"

// What the barrier of a buffer waits for.
template <class Buffer>
constexpr int kLoadedBytes = Buffer::kBytes;
template <class Base>
constexpr int kLoadedBytes<TileAndOutliers<Base>> = Base::kBytes + Base::kRows * kOutlierRowBytes;

template <class Buffer, int kStages, int kBoxRows>
class RingLoader {
 public:
  DEVICE RingLoader(const Params& params, const StridedTensor& tensor, const ptx::TensorMap& map,
                    Buffer (&buffers)[kStages], Pipeline<kStages>& pipe, Cursor<kStages> at = {})
      : params_(params), tensor_(tensor), map_(map), buffers_(buffers), pipe_(pipe), at_(at) {}

  // Backwards, with a call of before_last() ahead of the last block.
  template <class Hook>
  DEVICE void load(const Tile& tile, Hook before_last) {
    constexpr bool kPagesFitRegisters = kPageSize == kBoxRows && kBoxes <= 12;
#pragma unroll 1
    for (int block = tile.end_block - 1; block >= tile.first_block; --block, at_.advance()) {
      if (block == tile.first_block) before_last();
      const int key = block * Buffer::kRows;
      const Span keys = tile.sequence.keys(params_);
      if constexpr (kPageSize == 0) {
        const ptx::BoxOrigin origin = box_at(tensor_, keys, key, tile.kv_head, tile.batch);
        ptx::Mbarrier& full = acquire();
        buffers_[at_.stage].load(0, map_, origin, full);
        if constexpr (kQuantizes) {
          using Slot = KeySlot<Buffer::kRows>;
          const char* image = Slot::of(params_, tile, key).outliers(params_);
          ptx::bulk_load(&buffers_[at_.stage].outliers, image, Slot::kOutlierBytes, full);
        }
      } else if (kPagesFitRegisters && key + Buffer::kRows <= keys.length) {
        load_full_pages(tile, keys.start + key);
      } else {
        load_any_pages(tile, keys.start + key, keys.start + keys.length);
      }
    }
  }

  // Backwards, without the blocks that the tile's mask leaves empty.
  template <TileShape kShape>
  DEVICE void load_kept(const Tile& tile) {
#pragma unroll 1
    for (int block = tile.end_block - 1; block >= tile.first_block;
         block = tile.block_after<kShape>(params_, block), at_.advance()) {
      const ptx::BoxOrigin origin = box_at(tensor_, tile.sequence.keys(params_),
                                           block * Buffer::kRows, tile.kv_head, tile.batch);
      buffers_[at_.stage].load(0, map_, origin, acquire());
    }
  }

  // The same, and with each block its mask and bias, in arrays of attention/hopper_mask.cuh. Near
  // the end it arrives once on `tile_wanted`.
  template <TileShape kShape, class Masks, class Biases>
  DEVICE void load_with(const Tile& tile, Masks& masks, Biases& biases,
                        ptx::Mbarrier& tile_wanted) {
    // Finding a tile in a mask takes several trips to the L2, so it is asked for this much sooner.
    constexpr int kLeadBlocks = kMask ? 256 / Buffer::kRows : 0;
    bool asked = false;
#pragma unroll 1
    for (int block = tile.end_block - 1, next; block >= tile.first_block;
         block = next, at_.advance()) {
      const int key = block * Buffer::kRows;
      const bool has_keys = key < params_.kv_len, has_bias = kBias && has_keys;
      typename Masks::Item::Cells cells = {};
      if (kMask && has_keys) cells = cells.of(tile.mask_rows<kShape>(params_), block);
      next = tile.block_after<kShape>(params_, block);
      const bool near_end = next < tile.first_block + kLeadBlocks;
      tile_wanted.arrive_if(near_end && !asked);
      asked = near_end;

      ptx::Mbarrier& full = pipe_.acquire(at_);
      int bytes = kLoadedBytes<Buffer> + has_bias * Biases::Item::bytes(params_);
      if constexpr (kMask) {
        auto& mask = masks[at_.stage];
        mask.block = block, mask.more = next >= tile.first_block;
        bytes += mask.announce(cells);
      }
      full.arrive_expecting(bytes);
      const Span keys = tile.sequence.keys(params_);
      buffers_[at_.stage].load(0, map_, box_at(tensor_, keys, key, tile.kv_head, tile.batch), full);
      if (has_bias) {
        biases[at_.stage].load(params_.bias_map, tile.batch, tile.head, tile.first, key, full);
      }
      if constexpr (kMask) masks[at_.stage].load(params_, cells, full);
    }
  }

  // Transposed values, which lie ready in the workspace.
  template <int kKeys>
  DEVICE void load_prepared(const Tile& tile) {
#pragma unroll 1
    for (int block = tile.end_block - 1; block >= tile.first_block; --block, at_.advance()) {
      const char* image = KeySlot<kKeys>::of(params_, tile, block * kKeys).values(params_);
      ptx::bulk_load(&buffers_[at_.stage], image, Buffer::kBytes, acquire());
    }
  }

 private:
  static constexpr int kBoxes = Buffer::kRows / kBoxRows;

  DEVICE ptx::Mbarrier& acquire() {
    ptx::Mbarrier& full = pipe_.acquire(at_);
    full.arrive_expecting(kLoadedBytes<Buffer>);
    return full;
  }

  // The usual block of small pages, where each box must cost only a few instructions. The table is
  // read before the wait for a free stage. TMA itself gives zeros for a bad page id.
  DEVICE void load_full_pages(const Tile& tile, u32 position) {
    const int* entries = page_entries(params_, tile.batch) + position / kPageKeys;
    int pages[kBoxes];
#pragma unroll
    for (int i = 0; i < kBoxes; ++i) pages[i] = entries[i];
    ptx::Mbarrier& full = acquire();
#pragma unroll
    for (int i = 0; i < kBoxes; ++i) {
      const ptx::BoxOrigin origin = box_at(tensor_, {0, kPageSize}, 0, tile.kv_head, pages[i]);
      buffers_[at_.stage].load(i * kPageSize, map_, origin, full);
    }
  }

  // The table is read one box ahead. Unrolled, this would not fit in a producer's registers.
  DEVICE void load_any_pages(const Tile& tile, int position, int end) {
    u32 entry = page_entry(params_, tile.batch, position);
    ptx::Mbarrier& full = acquire();
#pragma unroll 1
    for (int row = 0; row < Buffer::kRows; row += kBoxRows) {
      const KeyPlace place = KeyPlace::of(params_, tile.batch, entry, position);
      const Span filled = {0, min(max(end - (position - place.row), 0), kPageSize)};
      position += kBoxRows;
      if (row + kBoxRows < Buffer::kRows) entry = page_entry(params_, tile.batch, position);
      const ptx::BoxOrigin origin = box_at(tensor_, filled, place.row, tile.kv_head, place.slice);
      buffers_[at_.stage].load(row, map_, origin, full);
    }
  }

  const Params& params_;
  const StridedTensor& tensor_;
  const ptx::TensorMap& map_;
  Buffer (&buffers_)[kStages];
  Pipeline<kStages>& pipe_;
  Cursor<kStages> at_;
};
