// Writes a warp's 16 rows of the LSE, if the caller wants it.
#pragma once
#include "attention/accumulator.cuh"
#include "attention/params.cuh"

DEVICE void store_lse(const Params& params, int batch, int head, int first_row, int lane,
                      const float (&lse)[kLaneRows]) {
  if (params.lse == nullptr || lane % kLanesPerRow != 0) return;
  float* head_lse = params.lse + static_cast<i64>(batch * params.heads + head) * params.q_len;
#pragma unroll
  for (int r = 0; r < kLaneRows; ++r) {
    const int row = first_row + row_in_warp(lane, r);
    if (row >= 0 && row < params.q_len) head_lse[row] = lse[r];
  }
}
