// A shared tile that TMA fills, a box for each panel, and that wgmma reads.
#pragma once
#include "attention/shared_tile.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

template <int kRows, int kColumns, int kPanelColumns>
struct HopperTile : SharedTile<kRows, kColumns, kPanelColumns> {
  using Layout = SharedTile<kRows, kColumns, kPanelColumns>;

  DEVICE void load(const ptx::TensorMap& map, int row, int head, int batch, ptx::Mbarrier& full) {
    full.arrive_expecting(Layout::kPanels * Layout::kPanelBytes);
#pragma unroll
    for (int p = 0; p < Layout::kPanels; ++p) {
      ptx::tma_load(this->panels[p], map, {p * kPanelColumns, row, head, batch}, full);
    }
  }

  static DEVICE void prefetch(const ptx::TensorMap& map, int row, int head, int batch) {
#pragma unroll
    for (int p = 0; p < Layout::kPanels; ++p) {
      ptx::tma_prefetch_to_l2(map, {p * kPanelColumns, row, head, batch});
    }
  }

  // Columns 16 * step onwards, for a product that sums over columns (Q and K).
  DEVICE ptx::MatrixDescriptor column_slice(int step) const {
    const int panel = step / Layout::kFragmentsPerPanel, within = step % Layout::kFragmentsPerPanel;
    return descriptor().advanced(panel * Layout::kPanelBytes +
                                 within * kFragmentColumns * kElementBytes);
  }

  // Rows 16 * step onwards, for a product that sums over rows (V, with transpose_b).
  DEVICE ptx::MatrixDescriptor row_slice(int step) const {
    return descriptor().advanced(step * kFragmentColumns * Layout::kRowBytes);
  }

  DEVICE ptx::MatrixDescriptor descriptor() const {
    return ptx::MatrixDescriptor::of<Layout::kRowBytes, Layout::kPanelBytes>(this->panels);
  }
};
