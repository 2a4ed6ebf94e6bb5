// A matrix of 16-bit values in shared memory, laid out as TMA writes it and wgmma reads it.
#pragma once
#include "attention/accumulator.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

constexpr int kElementBytes = 2;

// The columns are cut into panels as wide as the swizzle. Each panel is one TMA box.
template <int kRows, int kColumns, int kPanelColumns>
struct alignas(1024) SharedTile {
  static constexpr int kPanels = kColumns / kPanelColumns;
  static constexpr int kRowBytes = kPanelColumns * kElementBytes;
  static constexpr int kPanelBytes = kRows * kRowBytes;
  static constexpr int kFragmentsPerPanel = kPanelColumns / kFragmentColumns;
  static_assert(kColumns % kPanelColumns == 0, "panels must cover the columns exactly");
  static_assert(kPanelBytes % (8 * kRowBytes) == 0, "each panel must start a swizzle pattern");

  char panels[kPanels][kPanelBytes];

  DEVICE void load(const ptx::TensorMap& map, int row, int head, int batch, ptx::Mbarrier& full) {
    full.arrive_expecting(kPanels * kPanelBytes);
#pragma unroll
    for (int p = 0; p < kPanels; ++p) {
      ptx::tma_load(panels[p], map, {p * kPanelColumns, row, head, batch}, full);
    }
  }

  static DEVICE void prefetch(const ptx::TensorMap& map, int row, int head, int batch) {
#pragma unroll
    for (int p = 0; p < kPanels; ++p) {
      ptx::tma_prefetch_to_l2(map, {p * kPanelColumns, row, head, batch});
    }
  }

  // A lane's address for load_matrix or store_matrix. `warp_row` is a multiple of 16.
  DEVICE char* fragment_address(int warp_row, int index, int lane) {
    constexpr int kChunkBytes = 16, kLineBytes = 128;
    const int row_offset = lane % kWarpRows * kRowBytes;
    const int chunk = index % kFragmentsPerPanel * 2 + lane / kWarpRows;
    const int swizzle = row_offset / kLineBytes % (kRowBytes / kChunkBytes);
    return panels[index / kFragmentsPerPanel] + warp_row * kRowBytes + row_offset +
           (chunk ^ swizzle) * kChunkBytes;
  }

  // Columns 16 * step onwards, for a product that sums over columns (Q and K).
  DEVICE ptx::MatrixDescriptor column_slice(int step) const {
    return descriptor().advanced(step / kFragmentsPerPanel * kPanelBytes +
                                 step % kFragmentsPerPanel * kFragmentColumns * kElementBytes);
  }

  // Rows 16 * step onwards, for a product that sums over rows (V, with transpose_b).
  DEVICE ptx::MatrixDescriptor row_slice(int step) const {
    return descriptor().advanced(step * kFragmentColumns * kRowBytes);
  }

  DEVICE ptx::MatrixDescriptor descriptor() const {
    return ptx::MatrixDescriptor::of<kRowBytes, kPanelBytes>(panels);
  }
};
