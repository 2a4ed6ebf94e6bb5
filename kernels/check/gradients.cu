// Attention's gradients as the textbook has them, in fp32 and without tensor cores.
//
// It is launched twice. First a block's rows are queries, and it gives dQ and each row's sum of
// out * d_out. Then they are keys, and it gives dK and dV. With `plain`, every step is rounded to
// the input type, and so are the tensors that are Results. That error is the yardstick.
#include "check/dropping.cuh"

union Result {
  float* exact;
  Output* rounded;
};

struct GradientsParams {
  const Query *q, *k, *v, *d_out;
  Result out, dq, dk, dv;
  const float *lse, *slopes;
  float* row_sums;  // laid out as the LSE
  // For each row of dQ or dK, the mean square that its terms would have if none cancelled. Or null.
  float* term_squares;
  PairTensor d_bias;  // float32, and zero at the start
  Shape shape;
  Dropping dropping;
  float scale, softcap;
  int plain, rows_are_keys;
};

constexpr int kWarps = 4, kRows = REFERENCE_ROWS, kRowsPerWarp = kRows / kWarps;

// Columns are the keys where rows are queries, and the reverse.
template <int kWidth>
struct alignas(16) Vectors {
  static constexpr int kPadded = (kWidth + 3) / 4 * 4;  // dot products read four values at a time
  float rows[kRows][kPadded];
  float columns[kLanes][kPadded + 4];  // the 4 spreads the lanes' columns over the banks
  float factors[kRows][kLanes];        // of each column, in a row's gradient
};

struct Staging {
  Vectors<kDim> scoring;       // q and k
  Vectors<kValueDim> valuing;  // d_out and v
};
static_assert(sizeof(Staging) == SMEM_BYTES, "Python's shared-memory figure is out of date");

// A warp's rows of a gradient. Lane l owns dims l, l + 32, ...
template <int kWidth>
using Sums = float[kRowsPerWarp][(kWidth + kLanes - 1) / kLanes];

// A thread block's rows. Lane l scores column l of each 32.
struct Rows {
  const GradientsParams& params;
  Staging& smem;
  int batch, first_row, warp_row, lane;
  int head;  // of the queries
  bool are_keys;

  __device__ float rounded(float value) const {
    return params.plain ? widen(narrow(value)) : value;
  }

  __device__ int length(bool of_keys) const {
    const Sequence& sequence = params.shape.sequences[batch];
    return of_keys ? sequence.kv_len : sequence.q_len;
  }

  __device__ Index vector(bool of_keys, int token) const {
    return of_keys ? params.shape.kv_row(batch, token, head)
                   : params.shape.q_row(batch, token, head);
  }

  template <int kWidth, int kCount, int kPitch>
  __device__ void stage(float (&staged)[kCount][kPitch], const Query* tensor, bool of_keys,
                        int first, float gain) const {
    constexpr int kPadded = Vectors<kWidth>::kPadded;
    const Query* values = tensor + vector(of_keys, first) * kWidth;
    const Index pitch = Index{kWidth} * (of_keys ? params.shape.kv_heads : params.shape.heads);
    const int count = length(of_keys) - first;
#pragma unroll 4
    for (int i = threadIdx.x; i < kCount * kPadded; i += kWarps * kLanes) {
      const int token = i / kPadded, dim = i % kPadded;
      const float value = token < count && dim < kWidth ? values[token * pitch + dim].get() : 0.f;
      staged[token][dim] = gain == 1.f ? value : rounded(value * gain);
    }
  }

  template <class Scoring, class Valuing>
  __device__ void stage_side(Scoring& scoring, Valuing& valuing, bool of_keys, int first) const {
    __syncthreads();
    stage<kDim>(scoring, of_keys ? params.k : params.q, of_keys, first,
                of_keys ? 1.f : params.scale);
    stage<kValueDim>(valuing, of_keys ? params.v : params.d_out, of_keys, first, 1.f);
    __syncthreads();
  }

  template <int kWidth>
  __device__ void multiply(const Vectors<kWidth>& vectors, float (&dots)[kRowsPerWarp]) const {
#pragma unroll 2
    for (int dim = 0; dim < kWidth; dim += 4) {
      const float4 a = *reinterpret_cast<const float4*>(&vectors.columns[lane][dim]);
      for (int r = 0; r < kRowsPerWarp; ++r) {
        const float4 b = *reinterpret_cast<const float4*>(&vectors.rows[warp_row + r][dim]);
        dots[r] = dots[r] + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
      }
    }
  }

  __device__ void sum_rows() const {
    for (int row = warp_row; row < warp_row + kRowsPerWarp; ++row) {
      if (first_row + row >= length(false)) return;
      float sum = 0.f;
      for (int dim = lane; dim < kValueDim; dim += kLanes) {
        const Index at = vector(false, first_row + row) * kValueDim + dim;
        const float out = params.plain ? params.out.rounded[at].get() : params.out.exact[at];
        sum += out * smem.valuing.rows[row][dim];
      }
      sum = sum_over_lanes(sum);
      if (lane == 0) params.row_sums[params.shape.lse_index(batch, first_row + row, head)] = sum;
    }
  }

  // Stages the gradients of the scores, and the weights that met V.
  __device__ void weigh(int first_column, float (&weight_squares)[kRowsPerWarp]) const {
    const Shape& shape = params.shape;
    float scores[kRowsPerWarp] = {}, d_weights[kRowsPerWarp] = {};
    multiply(smem.scoring, scores);
    multiply(smem.valuing, d_weights);
    const unsigned long long stream = params.dropping.stream_of(batch, head);
#pragma unroll
    for (int r = 0; r < kRowsPerWarp; ++r) {
      const int row = first_row + warp_row + r, column = first_column + lane;
      const int query = are_keys ? column : row, key = are_keys ? row : column;
      float d_score = 0.f, dropped = 0.f;
      if (shape.sees(batch, head, query, key)) {
        float score = rounded(scores[r]), steepness = 1.f;
        if (params.softcap) {
          const float capped = tanhf(score / params.softcap);
          score = rounded(params.softcap * capped);
          steepness = 1.f - capped * capped;
        }
        if (params.slopes) score -= params.slopes[head] * fabsf(shape.position(batch, query) - key);
        score += shape.bias_of(batch, head, query, key);
        const Index at = shape.lse_index(batch, query, head);
        const float weight = rounded(expf(score - params.lse[at]));
        const float gain = params.dropping.gain(stream, query, key);
        const float d_weight = rounded(rounded(d_weights[r]) * gain);
        const float d_biased = rounded(weight * (d_weight - params.row_sums[at]));
        if (params.d_bias.values && are_keys) {
          atomicAdd(&params.d_bias.at<float>(batch, head, query, key), d_biased);
        }
        d_score = rounded(d_biased * steepness);
        dropped = rounded(weight * gain);
        weight_squares[r] += weight * weight;
      }
      smem.scoring.factors[warp_row + r][lane] = d_score;
      smem.valuing.factors[warp_row + r][lane] = dropped;
    }
    __syncthreads();
  }

  template <int kWidth>
  __device__ void add(const Vectors<kWidth>& vectors, Sums<kWidth>& sums) const {
#pragma unroll 4
    for (int column = 0; column < kLanes; ++column) {
      for (int i = 0; i * kLanes < kWidth; ++i) {
        const float value = vectors.columns[column][min(lane + i * kLanes, kWidth - 1)];
        for (int r = 0; r < kRowsPerWarp; ++r) {
          sums[r][i] += vectors.factors[warp_row + r][column] * value;
        }
      }
    }
  }

  template <int kWidth>
  __device__ void store(Result result, const Sums<kWidth>& sums, float gain) const {
#pragma unroll
    for (int r = 0; r < kRowsPerWarp; ++r) {
      const int row = first_row + warp_row + r;
#pragma unroll
      for (int i = 0; i * kLanes < kWidth; ++i) {
        if (row >= length(are_keys) || lane + i * kLanes >= kWidth) continue;
        const Index at = vector(are_keys, row) * kWidth + lane + i * kLanes;
        if (params.plain) {
          result.rounded[at].set(rounded(sums[r][i]) * gain);
        } else {
          result.exact[at] = sums[r][i] * gain;
        }
      }
    }
  }

  // The inputs have a variance of about 1.
  __device__ void store_term_squares(const float (&weight_squares)[kRowsPerWarp]) const {
#pragma unroll
    for (int r = 0; r < kRowsPerWarp; ++r) {
      const int row = first_row + warp_row + r;
      const float sum = sum_over_lanes(weight_squares[r]) * params.scale * params.scale * kValueDim;
      if (lane == 0 && row < length(are_keys)) {
        params.term_squares[vector(are_keys, row)] = sum;
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(kWarps* kLanes)
    gradients(const __grid_constant__ GradientsParams params) {
  extern __shared__ Staging staging[];
  Staging& smem = staging[0];
  const bool keys = params.rows_are_keys;
  const Shape& shape = params.shape;
  const int row_heads = keys ? shape.kv_heads : shape.heads;
  const int group = shape.heads / row_heads;
  const int blocks_per_head = gridDim.x / row_heads / shape.batch;
  const int flat_head = blockIdx.x / blocks_per_head, batch = flat_head / row_heads;
  const int first_row = blockIdx.x % blocks_per_head * kRows, last_row = first_row + kRows - 1;
  const int warp_row = threadIdx.x / kLanes * kRowsPerWarp, lane = threadIdx.x % kLanes;
  const int first_head = flat_head % row_heads * group;
  Rows rows{params, smem, batch, first_row, warp_row, lane, first_head, keys};
  if (first_row >= rows.length(keys)) return;

  const int shift = shape.position(batch, 0);
  const int begin =
      keys ? max(first_row - shift - shape.right, 0) : shape.first_key(batch, first_row);
  const int end = keys ? min(last_row - shift + shape.left + 1, rows.length(false))
                       : shape.end_key(batch, last_row);
  rows.stage_side(smem.scoring.rows, smem.valuing.rows, keys, first_row);
  if (!keys) rows.sum_rows();

  Sums<kDim> d_scoring = {};
  Sums<kValueDim> d_values = {};
  float weight_squares[kRowsPerWarp] = {};
  for (int member = 0; member < group; ++member) {
    rows.head = first_head + member;
    for (int first_column = begin; first_column < end; first_column += kLanes) {
      if (keys ? !shape.may_see(batch, rows.head, first_column, kLanes, first_row, kRows)
               : !shape.may_see(batch, rows.head, first_row, kRows, first_column, kLanes)) {
        continue;
      }
      rows.stage_side(smem.scoring.columns, smem.valuing.columns, !keys, first_column);
      rows.weigh(first_column, weight_squares);
      rows.add(smem.scoring, d_scoring);
      if (keys) rows.add(smem.valuing, d_values);
    }
  }

  // The staged queries had the scale in them.
  rows.store<kDim>(keys ? params.dk : params.dq, d_scoring, keys ? 1.f : params.scale);
  if (keys) rows.store<kValueDim>(params.dv, d_values, 1.f);
  if (params.term_squares) rows.store_term_squares(weight_squares);
}
