// A block mask's memory, as attntune/runtime/block_mask.py lays it out.
#pragma once
#include "constants.hpp"
#include "problem.hpp"

namespace attntune {

// The three tensors of kernels/attention/mask_layout.cuh lie in one block: bits, cells, index.
struct MaskLayout {
  i64 slices, query_bands, key_bands;

  static MaskLayout of(const PairShape& shape) {
    const auto [least, most] = std::minmax({shape.batch, shape.heads, shape.rows, shape.columns});
    require(least >= 0 && most <= kMaxLength, "A mask's size is negative, or over 2^29.");
    const MaskLayout layout = {shape.batch * shape.heads, ceil_div(shape.rows, kCellSize),
                               ceil_div(shape.columns, kCellSize)};
    const i64 each = std::max<i64>(layout.query_bands, 1) * std::max<i64>(layout.key_bands, 1);
    require(layout.slices <= kMaxCells / each, "A mask is limited to 2^28 blocks of 64 x 64.");
    return layout;
  }

  i64 cells() const { return slices * query_bands * key_bands; }
  i64 cells_at() const { return cells() * 2 * kCellWords * 4; }
  i64 index_at() const { return cells_at() + cells() * 4; }

  i64 bytes() const {
    auto words = [](i64 bands, i64 others) {
      return bands * (kHeaderWords + ceil_div(others, 32));
    };
    return index_at() +
           4 * slices * (words(query_bands, key_bands) + words(key_bands, query_bands));
  }
};

// The argument of kernels/pack_mask.cu.
struct PackParams {
  const void* keep;
  i64 strides[4];
  const char *cells, *index, *bits;
  int sizes[4], bands[2];

  static PackParams of(const PairTensor& keep, const void* memory) {
    const PairShape& shape = keep.shape;
    const MaskLayout layout = MaskLayout::of(shape);
    const char* bits = static_cast<const char*>(memory);
    return {keep.data,
            {keep.batch_stride, keep.head_stride, keep.row_stride, 1},
            bits + layout.cells_at(),
            bits + layout.index_at(),
            bits,
            {int(shape.batch), int(shape.heads), int(shape.rows), int(shape.columns)},
            {int(layout.query_bands), int(layout.key_bands)}};
  }
};

}  // namespace attntune
