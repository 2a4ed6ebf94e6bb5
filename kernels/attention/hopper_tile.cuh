// A shared tile that TMA fills, a box for each panel, and that wgmma reads.
#pragma once
#include "attention/sequence.cuh"
#include "attention/shared_tile.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

// TMA clips a box at the tensor's end alone. So where lengths vary, a map has two indices in place
// of the head, which together move it by any distance, until its last row is that of the sequence
// or page. Loads then give zeros past that end, and stores leave the next sequence alone.
//
// Such a map has the same number of rows whatever its tensor has, so the host need not encode it
// again for each new total of a ragged batch.
//
// A move backwards wraps round the address space. Starting the map before its tensor would be
// simpler, but TMA reads the map's own address for every element that it fills with zeros.
constexpr int kMapRank = kVariableLengths ? 5 : 4;
// As in attntune/gpu/tensor_map.py.
constexpr int kNearStepBits = 4, kFarStepBits = 34, kMapRows = 1 << 29;

// Where lengths vary, `row` must not be negative.
DEVICE ptx::BoxOrigin box_at(const StridedTensor& tensor, Span span, int row, int head, int batch) {
  if constexpr (!kVariableLengths) return {0, row, head, batch};
  const i64 moved_rows = span.start + span.length - kMapRows;
  const u64 bytes = (head * tensor.head_stride + moved_rows * static_cast<int>(tensor.row_stride)) *
                    kElementBytes;
  const int near = bytes % (1ull << kFarStepBits) >> kNearStepBits, far = bytes >> kFarStepBits;
  return {0, kMapRows - span.length + row, near, batch, far};
}

template <int kRows, int kColumns, int kPanelColumns>
DEVICE ptx::MatrixDescriptor descriptor_of(const SharedTile<kRows, kColumns, kPanelColumns>* tile) {
  using Layout = SharedTile<kRows, kColumns, kPanelColumns>;
  return ptx::MatrixDescriptor::of<Layout::kRowBytes, Layout::kPanelBytes>(tile->panels);
}

template <int kRows, int kColumns, int kPanelColumns>
struct HopperTile : SharedTile<kRows, kColumns, kPanelColumns> {
  using Layout = SharedTile<kRows, kColumns, kPanelColumns>;

  static constexpr int kBytes = Layout::kPanels * Layout::kPanelBytes;

  // As many rows as the map's box has. `full` must expect the whole tile's bytes.
  DEVICE void load(int first_row, const ptx::TensorMap& map, ptx::BoxOrigin at,
                   ptx::Mbarrier& full) {
#pragma unroll
    for (int p = 0; p < Layout::kPanels; ++p) {
      at.column = p * kPanelColumns;
      ptx::tma_load<kMapRank>(this->panels[p] + first_row * Layout::kRowBytes, map, at, full);
    }
  }

  static DEVICE void prefetch(const ptx::TensorMap& map, ptx::BoxOrigin at) {
#pragma unroll
    for (int p = 0; p < Layout::kPanels; ++p) {
      at.column = p * kPanelColumns;
      ptx::tma_prefetch_to_l2<kMapRank>(map, at);
    }
  }

  // Columns 16 * step onwards, for a product that sums over columns (Q and K).
  DEVICE ptx::MatrixDescriptor column_slice(int step) const {
    return descriptor().advanced(column_offset(step));
  }

  static DEVICE int column_offset(int step) {
    const int panel = step / Layout::kFragmentsPerPanel, within = step % Layout::kFragmentsPerPanel;
    return panel * Layout::kPanelBytes + within * kFragmentColumns * kElementBytes;
  }

  // Rows 16 * step onwards, for a product that sums over rows (V, with transpose_b).
  DEVICE ptx::MatrixDescriptor row_slice(int step) const {
    return descriptor().advanced(step * kFragmentColumns * Layout::kRowBytes);
  }

  DEVICE ptx::MatrixDescriptor descriptor() const { return descriptor_of(this); }
};

// A warp's rows go out through its own few buffers, a panel at a time.
template <int kPanels, int kColumns = kOutColumns, class Rows, class Panel, int kBuffers>
DEVICE void store_by_panels(const Rows& rows, Panel (&buffers)[kBuffers], const ptx::TensorMap& map,
                            ptx::BoxOrigin origin, int lane) {
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
    Panel& buffer = buffers[panel % kBuffers];
    ptx::tma_wait_for_store_reads<kBuffers - 1>();
    ptx::sync_warp();
#pragma unroll
    for (int i = 0; i < Panel::kFragmentsPerPanel; ++i) {
      const int index = panel * Panel::kFragmentsPerPanel + i;
      if (index * kFragmentColumns >= kColumns) break;
      ptx::store_matrix(buffer.fragment_address(0, i, lane),
                        rows.template fragment<kOutType>(index));
    }
    ptx::fence_async_proxy();
    ptx::sync_warp();
    origin.column = panel * Panel::kPanelColumns;
    ptx::tma_store_if<kMapRank>(lane == 0, map, origin, &buffer);
  }
}
