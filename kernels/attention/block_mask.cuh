// Reading a BlockMask: which blocks a tile visits, and which of a lane's scores stay.
#pragma once
#include "attention/accumulator.cuh"
#include "attention/params.cuh"

struct BlockRange {
  int first, end;
};

// kRows rows of one head, which meet the columns in blocks of kStep.
template <bool kByKeys, int kRows, int kStep>
class MaskRows {
 public:
  static constexpr int kBands = ceil_div(kRows, kCellSize);
  static constexpr int kCells = ceil_div(kStep, kCellSize);  // of a band, in one block
  static_assert(!kMask || kStep % kCellSize == 0 || kCellSize % kStep == 0,
                "a block must be whole cells, or lie within one");

  // The rows must not reach into more than kBands bands.
  DEVICE MaskRows(const Params& params, int batch, int head, u32 first_row)
      : params_(params),
        slice_(batch * params.mask_batch_stride + head * params.mask_head_stride),
        band_(first_row / kCellSize) {}

  // The tile of kRows rows that has this rank, as BandHeader has them.
  static DEVICE u32 tile_at(const Params& params, int batch, int head, u32 rank) {
    static_assert(kRows % kCellSize == 0 && kBands <= kMostTileBands, "the index has no such tile");
    if (params.mask_shape.bands[kByKeys] == 1) return rank;
    return MaskRows(params, batch, head, rank * kCellSize).header(0)->tiles[kBands - 1];
  }

  // All blocks outside this are empty.
  DEVICE BlockRange extent() const {
    int first = kMostCells, end = 0;
#pragma unroll
    for (int i = 0; i < kBands; ++i) {
      first = min(first, header(i)->first), end = max(end, header(i)->end);
    }
    return {first * kCellSize / kStep, (end * kCellSize + kStep - 1) / kStep};
  }

  // The last block of the range that is not empty, or else a number below `first`.
  DEVICE int last_kept(int first, int end) const {
    if (end <= first) return -1;
    const u32 column = end * kStep - 1;
    int word = column / (kCellSize * kCellsPerWord);
    u32 kept = kept_cells(word) & ~0u >> (kCellsPerWord - 1 - column / kCellSize % kCellsPerWord);
#pragma unroll 1
    while (kept == 0) {
      if (word * (kCellSize * kCellsPerWord / kStep) <= first) return -1;
      kept = kept_cells(--word);
    }
    const u32 end_column = ((word + 1) * kCellsPerWord - __clz(kept)) * kCellSize;
    return min(end_column - 1, column) / kStep;
  }

  // Cell `index` of a block, in one of the bands. The matrix must have columns.
  DEVICE int cell(int band, u32 block, int index) const {
    const MaskShape& shape = params_.mask_shape;
    const int column = min(block * kStep / kCellSize + index, shape.bands[!kByKeys] - 1);
    return params_.mask_cells[shape.cell_at(slice_, kByKeys, clamped(band), column)];
  }

  static DEVICE const CellWords& words_of(const Params& params, int partial_cell) {
    return params.mask_bits[partial_cell - kFirstPartial].sides[kByKeys];
  }

 private:
  DEVICE int clamped(int band) const {
    return min(band_ + band, params_.mask_shape.bands[kByKeys] - 1);
  }

  DEVICE const BandHeader* header(int band) const {
    const u32 offset = params_.mask_shape.band_at(slice_, kByKeys, clamped(band));
    return reinterpret_cast<const BandHeader*>(params_.mask_index + offset);
  }

  DEVICE u32 kept_cells(int word) const {
    word = min(word, params_.mask_shape.words(kByKeys) - 1);
    u32 kept = 0;
#pragma unroll
    for (int i = 0; i < kBands; ++i) kept |= reinterpret_cast<const u32*>(header(i) + 1)[word];
    return kept;
  }

  const Params& params_;
  u32 slice_;
  int band_;
};

// A bit for each of a lane's scores in a block of kStep columns. Without a mask, all are kept.
template <int kStep>
class KeptScores {
 public:
  static constexpr int kCells = ceil_div(kStep, kCellSize);

  // `word` is the lane's own of that cell, and counts only if the cell is partial.
  DEVICE void set(int index, int cell, u32 word, u32 block) {
    if constexpr (kStep < kCellSize) word >>= block * kStep % kCellSize / 2;
    words_[index] = cell >= kFirstPartial ? word : cell == kFullCell ? ~0u : 0u;
  }

  // For a warp's 16 rows from `row` on, straight from global memory. False if all cells are empty.
  template <bool kByKeys>
  DEVICE bool load(const Params& params, int batch, int head, u32 row, int block, int lane) {
    using Rows = MaskRows<kByKeys, kWarpRows, kStep>;
    bool any = false;
#pragma unroll
    for (int i = 0; i < kCells; ++i) {
      const int cell = Rows(params, batch, head, row).cell(0, block, i);
      const int thread = row % kCellSize / kWarpRows * kWarpSize + lane;
      set(i, cell, cell >= kFirstPartial ? Rows::words_of(params, cell)[thread] : 0, block);
      any |= cell != kEmptyCell;
    }
    return any;
  }

  // These two are about the whole warp.
  DEVICE bool keeps_any() const {
    if constexpr (!kMask) return true;
    u32 any = 0;
#pragma unroll
    for (const u32 word : words_) any |= word;
    return ptx::any_lane(any & kUsedBits);
  }

  DEVICE bool drops_any() const {
    if constexpr (!kMask) return false;
    u32 all = ~0u;
#pragma unroll
    for (const u32 word : words_) all &= word;
    return ptx::any_lane(~all & kUsedBits);
  }

  DEVICE void apply(Accumulator<kStep>& scores) const {
#pragma unroll
    for (int i = 0; kMask && i < scores.kCount; ++i) {
      if (!(words_[i / 32] & 1u << i % 32)) scores.values[i] = minus_infinity();
    }
  }

 private:
  static constexpr u32 kUsedBits = kStep < kCellSize ? (1u << kStep / 2 % 32) - 1 : ~0u;

  u32 words_[kCells];
};
