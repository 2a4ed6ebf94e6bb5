// The end of a row: its head's sink joins the denominator, and its LSE is written.
#pragma once
#include "attention/sequence.cuh"
#include "attention/softmax.cuh"

DEVICE float sink_of(const Params& params, int head) {
  return params.sinks_are_fp32
             ? static_cast<const float*>(params.sinks)[head]
             : ptx::unpack<kDtype>(static_cast<const u16*>(params.sinks)[head], 0);
}

// NaN if some of the sequence's keys have no place in the cache, as no number would be right then.
DEVICE float checked_sum(const Params& params, int batch, float sum) {
  if (kVariableLengths && !k8BitScores && params.kv_lens && params.kv_lens[batch] > params.kv_len) {
    return __int_as_float(0x7fffffff);
  }
  return sum;
}

DEVICE void finish_row(const Params& params, int head, RowTotal total, float& normalizer,
                       float& lse) {
  normalizer = total.normalizer();
  lse = kBias ? total.natural_lse() : total.lse(params.scale_log2);
  if constexpr (kSinks) {
    const float sink = sink_of(params, head);
    const float lead = sink == minus_infinity() ? sink : (sink - lse) * kLog2e;
    normalizer *= ptx::reciprocal(1.f + ptx::exp2(lead));
    lse = fmaf(ptx::log2(1.f + ptx::exp2(-fabsf(lead))), kLn2, fmaxf(lse, sink));
  }
}

// What to take from a row's exponents to get its weights back: infinity if it has no keys. Past
// 2^23 the LSE's own rounding is more than 1. Nothing can restore such a row's weights, so they are
// at least kept from overflowing.
DEVICE float lse_in_log2(float lse) {
  if (lse == minus_infinity()) return -lse;
  const float converted = lse * kLog2e, size = fabsf(converted);
  return size > 0x1p23f ? fmaf(size, 0x1p-17f, converted) : converted;
}

// In the LSE, or anything else with one entry for each query row.
DEVICE i64 first_row_of_head(const Params& params, int batch, int head) {
  if (kVariableLengths && params.cu_seqlens_q) batch = 0;
  return static_cast<i64>(batch * params.heads + head) * params.q_len;
}

DEVICE float* lse_of_head(const Params& params, int batch, int head) {
  return params.lse + first_row_of_head(params, batch, head);
}

// Additive masks give whole rows a huge bias, such as -1e9, and the LSE of such a row rounds the
// log of its sum away. So a call with a bias saves what the LSE lacks, for its backward pass.
DEVICE void store_lse_residual(const Params& params, int batch, int head, int row, int lane,
                               float reference, float normalizer, float lse) {
  if (!params.lse_residual || lane % kLanesPerRow != 0 || row < 0 || row >= params.q_len) return;
  params.lse_residual[first_row_of_head(params, batch, head) + row] =
      normalizer == 0.f ? 0.f : fmaf(ptx::log2(normalizer), -kLn2, reference - lse);
}

// A warp's 16 rows, if the caller wants them.
DEVICE void store_lse(const Params& params, int batch, int head, Span queries, int first_row,
                      int lane, const float (&lse)[kLaneRows]) {
  if (params.lse == nullptr || lane % kLanesPerRow != 0) return;
  float* own_lse = lse_of_head(params, batch, head) + queries.start;
#pragma unroll
  for (int r = 0; r < kLaneRows; ++r) {
    const int row = first_row + row_in_warp(lane, r);
    if (row >= 0 && row < queries.length) own_lse[row] = lse[r];
  }
}
