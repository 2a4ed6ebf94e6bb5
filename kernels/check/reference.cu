// Attention as the textbook has it, in fp32 and without tensor cores.
//
// With `plain`, the scaled queries, scores, probabilities and output are each rounded to the
// input type, as a framework's plain attention would. That result's error is the yardstick.
#include "check/dropping.cuh"

struct ReferenceParams {
  const Query* q;
  const Stored *k, *v;
  float *out, *lse;  // any of these three may be null
  Output* rounded_out;
  const float *sinks, *slopes;  // one for each head, or null
  Shape shape;
  Dropping dropping;
  float scale, softcap;
  int plain;
};

constexpr int kWarps = 4, kRows = REFERENCE_ROWS, kRowsPerWarp = kRows / kWarps;
constexpr int kDimsPerLane = (kValueDim + kLanes - 1) / kLanes;
constexpr int kPaddedDim = (kDim + 3) / 4 * 4;  // dot products read four values at a time
constexpr int kWidestDim = ((kDim > kValueDim ? kDim : kValueDim) + 3) / 4 * 4;

struct alignas(16) Staging {
  float q[kRows][kPaddedDim];
  float keys_or_values[kLanes][kWidestDim + 4];  // the 4 spreads the lanes' keys over the banks
  float probabilities[kRows][kLanes];
  Index kv_rows[kLanes];  // -1 past the end
};
static_assert(sizeof(Staging) == SMEM_BYTES, "Python's shared-memory figure is out of date");

// A thread block's rows. Lane l scores key l of each 32, and owns output dims l, l + 32, ...
struct Rows {
  const ReferenceParams& params;
  Staging& smem;
  int batch, head, first_row, warp_row, lane;

  __device__ float rounded(float value) const {
    return params.plain ? widen(narrow(value)) : value;
  }

  __device__ void stage_queries() const {
    for (int i = threadIdx.x; i < kRows * kPaddedDim; i += blockDim.x) {
      const int row = min(first_row + i / kPaddedDim, params.shape.sequences[batch].q_len - 1),
                dim = i % kPaddedDim;
      const float q =
          dim < kDim ? params.q[params.shape.q_row(batch, row, head) * kDim + dim].get() : 0.f;
      smem.q[i / kPaddedDim][dim] = params.plain ? rounded(q * params.scale) : q;
    }
  }

  template <int kWidth>
  __device__ void stage(const Stored* tensor, int first_key) const {
    constexpr int kPadded = (kWidth + 3) / 4 * 4;
    const int stride = params.shape.kv_stride(kWidth);
    if (threadIdx.x < kLanes) {
      const bool exists = first_key + lane < params.shape.sequences[batch].kv_len;
      smem.kv_rows[lane] = exists ? params.shape.kv_row(batch, first_key + lane, head) : -1;
    }
    __syncthreads();
#pragma unroll 8
    for (int i = threadIdx.x; i < kLanes * kPadded; i += kWarps * kLanes) {
      const int key = i / kPadded, dim = i % kPadded;
      const Index row = smem.kv_rows[key];
      const bool exists = row >= 0 && dim < kWidth;
      smem.keys_or_values[key][dim] = exists ? tensor[row * stride + dim].get() : 0.f;
    }
    __syncthreads();
  }

  __device__ void score(int first_key, float (&scores)[kRowsPerWarp]) const {
    stage<kDim>(params.k, first_key);
    for (int r = 0; r < kRowsPerWarp; ++r) scores[r] = 0.f;
#pragma unroll 4
    for (int dim = 0; dim < kDim; dim += 4) {
      const float4 k = *reinterpret_cast<float4*>(&smem.keys_or_values[lane][dim]);
      for (int r = 0; r < kRowsPerWarp; ++r) {
        const float4 q = *reinterpret_cast<float4*>(&smem.q[warp_row + r][dim]);
        scores[r] += q.x * k.x + q.y * k.y + q.z * k.z + q.w * k.w;
      }
    }
    for (int r = 0; r < kRowsPerWarp; ++r) {
      const Shape& shape = params.shape;
      const int key = first_key + lane, row = first_row + warp_row + r;
      const bool visible = shape.sees(batch, head, row, key);
      float score = params.plain ? rounded(scores[r]) : scores[r] * params.scale;
      if (params.softcap) score = rounded(params.softcap * tanhf(score / params.softcap));
      if (params.slopes) score -= params.slopes[head] * fabsf(shape.position(batch, row) - key);
      scores[r] = visible ? score + shape.bias_of(batch, head, row, key) : -infinity();
    }
  }
};

extern "C" __global__ void __launch_bounds__(kWarps* kLanes)
    reference(const __grid_constant__ ReferenceParams params) {
  extern __shared__ Staging staging[];
  const Shape& shape = params.shape;
  const int blocks_per_head = (shape.longest_q + kRows - 1) / kRows;
  const int flat_head = blockIdx.x / blocks_per_head, lane = threadIdx.x % kLanes;
  const int first_row = blockIdx.x % blocks_per_head * kRows;
  const int warp_row = threadIdx.x / kLanes * kRowsPerWarp;
  const Rows rows{params,   staging[0], flat_head / shape.heads, flat_head % shape.heads, first_row,
                  warp_row, lane};
  const int q_len = shape.sequences[rows.batch].q_len;
  if (first_row >= q_len) return;
  const int begin = shape.first_key(rows.batch, first_row);
  // Rows outside the sample see no keys, and so get zeros.
  const bool sampled = shape.is_sampled(rows.batch, first_row, rows.head);
  const int end = sampled ? shape.end_key(rows.batch, first_row + kRows - 1) : begin;
  rows.stage_queries();

  // First pass: each row's maximum and denominator.
  float scores[kRowsPerWarp], top[kRowsPerWarp], total[kRowsPerWarp] = {};
  for (int r = 0; r < kRowsPerWarp; ++r) top[r] = -3.4e38f;
  for (int r = 0; r < kRowsPerWarp && params.sinks && lane == 0; ++r) {
    top[r] = params.sinks[rows.head];
    total[r] = 1.f;
  }
  for (int first_key = begin; first_key < end; first_key += kLanes) {
    if (!shape.may_see(rows.batch, rows.head, first_row, kRows, first_key, kLanes)) continue;
    rows.score(first_key, scores);
    for (int r = 0; r < kRowsPerWarp; ++r) {
      const float new_top = fmaxf(top[r], scores[r]);
      total[r] = total[r] * expf(top[r] - new_top) + expf(scores[r] - new_top);
      top[r] = new_top;
    }
  }
  for (int r = 0; r < kRowsPerWarp; ++r) {
    const float row_top = max_over_lanes(top[r]);
    total[r] = sum_over_lanes(total[r] * expf(top[r] - row_top));
    top[r] = row_top;
  }

  // Second pass: probabilities times values.
  float out[kRowsPerWarp][kDimsPerLane] = {};
  const unsigned long long stream = params.dropping.stream_of(rows.batch, rows.head);
  for (int first_key = begin; first_key < end; first_key += kLanes) {
    if (!shape.may_see(rows.batch, rows.head, first_row, kRows, first_key, kLanes)) continue;
    rows.score(first_key, scores);
    for (int r = 0; r < kRowsPerWarp; ++r) {
      const float probability = total[r] == 0.f ? 0.f : expf(scores[r] - top[r]) / total[r];
      const float gain = params.dropping.gain(stream, first_row + warp_row + r, first_key + lane);
      rows.smem.probabilities[warp_row + r][lane] = rows.rounded(rows.rounded(probability) * gain);
    }
    rows.stage<kValueDim>(params.v, first_key);
#pragma unroll 4
    for (int key = 0; key < kLanes; ++key) {
      for (int i = 0; i < kDimsPerLane; ++i) {
        const float v = rows.smem.keys_or_values[key][min(lane + i * kLanes, kValueDim - 1)];
        for (int r = 0; r < kRowsPerWarp; ++r) {
          out[r][i] += rows.smem.probabilities[warp_row + r][key] * v;
        }
      }
    }
  }

#pragma unroll
  for (int r = 0; r < kRowsPerWarp; ++r) {
    const int row = first_row + warp_row + r;
    if (row >= q_len) continue;
#pragma unroll
    for (int i = 0; i < kDimsPerLane; ++i) {
      if (lane + i * kLanes >= kValueDim) continue;
      const Index at = shape.q_row(rows.batch, row, rows.head) * kValueDim + lane + i * kLanes;
      if (params.rounded_out) params.rounded_out[at].set(out[r][i]);
      if (params.out) params.out[at] = out[r][i];
    }
    if (lane == 0 && params.lse) {
      params.lse[shape.lse_index(rows.batch, row, rows.head)] = top[r] + logf(total[r]);
    }
  }
}
