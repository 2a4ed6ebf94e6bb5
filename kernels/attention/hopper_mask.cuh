// On Hopper, a block's mask and bias come into shared memory with its stage of a ring. They count
// towards that stage's barrier, so a consumer waits for nothing more.
#pragma once
#include "attention/block_mask.cuh"
#include "attention/shared_tile.cuh"
#include "ptx/tma.cuh"

// What a loader tells the consumers of a block. Each of them has one band of the tile's rows.
template <bool kByKeys, int kRows, int kStep>
class StagedMask {
 public:
  using Rows = MaskRows<kByKeys, kRows, kStep>;

  struct Cells {
    int numbers[Rows::kBands][Rows::kCells];

    // Call this before the wait for a free stage, which hides the latency.
    static DEVICE Cells of(const Rows& rows, int block) {
      Cells cells;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        cells.numbers[i / Rows::kCells][i % Rows::kCells] =
            rows.cell(i / Rows::kCells, block, i % Rows::kCells);
      }
      return cells;
    }
  };

  int block, head;
  int more;  // whether the tile has further blocks

  // Returns the bytes that load() will bring. The loader's arrival makes this visible.
  DEVICE int announce(const Cells& cells) {
    cells_ = cells;
    int partial = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) partial += at(cells, i) >= kFirstPartial;
    return partial * sizeof(CellWords);
  }

  DEVICE void load(const Params& params, const Cells& cells, ptx::Mbarrier& full) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (at(cells, i) < kFirstPartial) continue;
      ptx::bulk_load(words_[i], Rows::words_of(params, at(cells, i)), sizeof(CellWords), full);
    }
  }

  // `warp` counts through all consumers.
  DEVICE KeptScores<kStep> kept(u32 warp, int lane) const {
    const int band = warp / kWarpsPerGroup, thread = warp % kWarpsPerGroup * kWarpSize + lane;
    KeptScores<kStep> scores;
#pragma unroll
    for (int i = 0; i < Rows::kCells; ++i) {
      scores.set(i, cells_.numbers[band][i], words_[band * Rows::kCells + i][thread], block);
    }
    return scores;
  }

 private:
  static constexpr int kCount = Rows::kBands * Rows::kCells;

  static DEVICE int at(const Cells& cells, int i) {
    return cells.numbers[i / Rows::kCells][i % Rows::kCells];
  }

  alignas(32) Cells cells_;
  alignas(128) CellWords words_[kCount];
};

// A block of the bias, queries by keys. A float32 value takes two 16-bit columns.
//
// Where all queries share a row, as with additive padding masks, only 16 copies of it are loaded.
// A whole tile's worth would have every SM queue for the same few lines of the L2.
template <int kQueries, int kKeys>
class BiasTile {
  static constexpr int kColumnsPerValue = kFp32Bias ? 2 : 1, kPanelColumns = 64;
  static constexpr int kColumns = round_up(kKeys * kColumnsPerValue, kPanelColumns);
  using Layout = SharedTile<kQueries, kColumns, kPanelColumns>;

 public:
  static DEVICE int bytes(const Params& params) {
    return (params.bias.row_stride ? kQueries : kWarpRows) * kColumns * kElementBytes;
  }

  // The map's box has as many rows as bytes() counts. TMA gives zeros past the edges.
  DEVICE void load(const ptx::TensorMap& map, int batch, int head, int query, int key,
                   ptx::Mbarrier& full) {
#pragma unroll
    for (int p = 0; p < Layout::kPanels; ++p) {
      const int column = key * kColumnsPerValue + p * kPanelColumns;
      ptx::tma_load<4>(tile_.panels[p], map, {column, query, head, batch}, full);
    }
  }

  // The 16 rows of the scores that one warp has. See Scoring::add_bias.
  template <bool kByKeys>
  struct OfWarp {
    Layout& tile;
    u32 warp, lane;
    u32 slab_rows;  // from one 16 queries to the next

    template <class Visit>
    DEVICE void for_each(Visit visit) const {
#pragma unroll
      for (int n = 0; n < (kByKeys ? kQueries : kKeys) / kFragmentColumns; ++n) {
        if constexpr (kFp32Bias) {
#pragma unroll
          for (int i = 8 * n; i < 8 * n + 8; i += 2) {
            const float2 pair = fp32_pair(i);
            visit(i, pair.x), visit(i + 1, pair.y);
          }
        } else {
          const ptx::Fragment fragment =
              ptx::load_matrix<kByKeys>(kByKeys ? tile.operand_address(n * slab_rows, warp, lane)
                                                : tile.fragment_address(warp * slab_rows, n, lane));
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            visit(8 * n + i, ptx::unpack<kDtype>(fragment.pairs[i / 2], i % 2));
          }
        }
      }
    }

    // For values i and i + 1 of the accumulator.
    DEVICE float2 fp32_pair(int i) const {
      const u32 row = warp * (kByKeys ? kWarpRows : slab_rows) + 8 * RowLanes::row_of(i);
      const u32 column =
          i / 8 * (kByKeys ? slab_rows : kFragmentColumns) + RowLanes::column_of(i % 8);
      const u32 down = lane / kLanesPerRow, across = RowLanes::first_column(lane);
      if constexpr (kByKeys) {
        return {*fp32_at(column, across, row, down), *fp32_at(column, across + 1, row, down)};
      } else {
        return *reinterpret_cast<const float2*>(fp32_at(row, down, column, across));
      }
    }

    // Each position comes as a multiple of 8 and the rest.
    DEVICE const float* fp32_at(u32 queries, u32 query, u32 keys, u32 key) const {
      constexpr int kPerPanel = kPanelColumns / 2, kPerChunk = kChunkColumns / 2;
      const int chunk = keys % kPerPanel / kPerChunk + key / kPerChunk;
      const char* address = tile.chunk_address(keys / kPerPanel, queries, query, chunk);
      return reinterpret_cast<const float*>(address) + key % kPerChunk;
    }
  };

  template <bool kByKeys>
  DEVICE OfWarp<kByKeys> of_warp(const Params& params, u32 warp, u32 lane) {
    return {tile_, warp, lane, params.bias.row_stride ? kWarpRows : 0u};
  }

 private:
  Layout tile_;
};

// An array that takes no room unless its feature is on.
template <bool kUsed, class Each, int kCount>
struct ArrayIf {
  using Item = Each;
  Item items[kCount];

  DEVICE Item& operator[](int index) { return items[index]; }
};

template <class Each, int kCount>
struct ArrayIf<false, Each, kCount> {
  using Item = Each;

  DEVICE Item& operator[](int) { __builtin_unreachable(); }
};
