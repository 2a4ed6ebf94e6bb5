// A matrix of 16-bit values in shared memory, swizzled so that ldmatrix and wgmma read it without
// bank conflicts. The layout is the one that TMA writes.
#pragma once
#include "attention/accumulator.cuh"

constexpr int kElementBytes = 2;
constexpr int kChunkBytes = 16;
constexpr int kChunkColumns = kChunkBytes / kElementBytes;

// The columns are cut into panels as wide as the swizzle.
template <int kRowCount, int kColumns, int kPanelWidth>
struct alignas(1024) SharedTile {
  static constexpr int kRows = kRowCount;
  static constexpr int kPanelColumns = kPanelWidth;
  static constexpr int kPanels = kColumns / kPanelColumns;
  static constexpr int kRowBytes = kPanelColumns * kElementBytes;
  static constexpr int kRowChunks = kRowBytes / kChunkBytes;
  static constexpr int kPanelBytes = kRows * kRowBytes;
  static constexpr int kFragmentsPerPanel = kPanelColumns / kFragmentColumns;
  static_assert(kColumns % kPanelColumns == 0, "panels must cover the columns exactly");
  static_assert(kRows % 8 == 0, "each panel must start a swizzle pattern");

  char panels[kPanels][kPanelBytes];

  // Within a panel.
  static DEVICE int chunk_offset(int row, int chunk) {
    constexpr int kLineBytes = 128;
    const int row_offset = row * kRowBytes;
    const int swizzle = row_offset / kLineBytes % kRowChunks;
    return row_offset + (chunk ^ swizzle) * kChunkBytes;
  }

  // `first_row` is a multiple of 8, which keeps it out of the swizzle and lets that be hoisted.
  DEVICE char* chunk_address(int panel, int first_row, int row, int chunk) {
    return panels[panel] + first_row * kRowBytes + chunk_offset(row, chunk);
  }

  // A lane's address for the 16 x 16 block at (first_row, 16 * index): to load or store it as an A
  // operand or, transposed, to load it as a B operand that is summed over rows (V).
  DEVICE char* fragment_address(int first_row, int index, int lane) {
    return chunk_address(index / kFragmentsPerPanel, first_row, lane % 16,
                         index % kFragmentsPerPanel * 2 + lane / 16);
  }

  // The same block as a B operand that is summed over columns (K).
  DEVICE char* operand_address(int first_row, int index, int lane) {
    return chunk_address(index / kFragmentsPerPanel, first_row, lane % 8 + lane / 16 * 8,
                         index % kFragmentsPerPanel * 2 + lane / 8 % 2);
  }
};
