// Which keys a query sees.
#pragma once
#include "attention/accumulator.cuh"
#include "attention/params.cuh"

struct Mask {
  // A row number that sees no key at all, for warps that lie outside the sequence.
  static constexpr int kNoRow = -(1 << 30);

  int kv_len;
  int reach;  // query i sees the keys below i + reach

  // The causal diagonal ends in the bottom right corner.
  static DEVICE Mask of(const Params& params) {
    return {params.kv_len, params.causal ? params.kv_len - params.q_len + 1 : params.kv_len};
  }

  // One past the last key that the row sees; zero or less if it sees none.
  DEVICE int end(int row) const { return min(kv_len, row + reach); }

  template <int kKeys>
  DEVICE void apply(Accumulator<kKeys>& scores, int warp_row, int first_key, int lane) const {
    int ends[kLaneRows];
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      ends[r] = end(warp_row + row_in_warp(lane, r)) - first_key - scores.first_column(lane);
    }
    scores.for_each([&](float& score, int r, int column) {
      if (column >= ends[r]) score = minus_infinity();
    });
  }
};
