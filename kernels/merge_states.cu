// Joins the outputs of attention over separate sets of keys, by their LSEs. All tensors are dense.
//
// The capitalized constants come from attntune/runtime/merge.py.
#include "attention/merge.cuh"

constexpr Dtype kDtype = DTYPE;
constexpr bool kAligned = ALIGNED;  // whether four values can move as one

struct MergeParams {
  const u16* outs[MAX_STATES];
  const float* lses[MAX_STATES];
  u16* out;
  float* lse;
  i64 batch, rows, heads, dim;
  int count;
};

DEVICE float4 load_quad(const u16* values, int columns) {
  u32 pairs[2] = {};
  if constexpr (kAligned) {
    const uint2 both = *reinterpret_cast<const uint2*>(values);
    pairs[0] = both.x, pairs[1] = both.y;
  } else {
#pragma unroll
    for (int i = 0; i < kQuadColumns; ++i) {
      if (i < columns) pairs[i / 2] |= static_cast<u32>(values[i]) << i % 2 * 16;
    }
  }
  return {ptx::unpack<kDtype>(pairs[0], 0), ptx::unpack<kDtype>(pairs[0], 1),
          ptx::unpack<kDtype>(pairs[1], 0), ptx::unpack<kDtype>(pairs[1], 1)};
}

DEVICE void store_quad(u16* values, int columns, uint2 pairs) {
  if constexpr (kAligned) {
    *reinterpret_cast<uint2*>(values) = pairs;
  } else {
#pragma unroll
    for (int i = 0; i < kQuadColumns; ++i) {
      if (i < columns) values[i] = (i < 2 ? pairs.x : pairs.y) >> i % 2 * 16;
    }
  }
}

extern "C" __global__ void merge_states(const __grid_constant__ MergeParams params) {
  const i64 quads = (params.dim + kQuadColumns - 1) / kQuadColumns;
  const i64 count = params.batch * params.rows * params.heads * quads;
  for (i64 i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    const i64 vector = i / quads, token = vector / params.heads;
    const int column = i % quads * kQuadColumns, columns = params.dim - column;
    const i64 at = vector * params.dim + column;
    const i64 lse_at = (token / params.rows * params.heads + vector % params.heads) * params.rows +
                       token % params.rows;

    const Partial sum = Partial::merged<2>(params.count, kLog2e, [&](int state) {
      const float lse = params.lses[state][lse_at];
      const Partial part = {load_quad(params.outs[state] + at, columns), {lse, 1.f}};
      // FlashAttention-2 marks a row without keys with plus infinity.
      return -fabsf(lse) == minus_infinity() ? Partial{} : part;
    });
    store_quad(params.out + at, columns, sum.packed<kDtype>(sum.total.normalizer()));
    if (column == 0) params.lse[lse_at] = sum.total.natural_lse();
  }
}
