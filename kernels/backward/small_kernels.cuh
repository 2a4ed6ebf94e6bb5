// The small kernels before and after the passes. All are bound by memory.
#pragma once
#include "attention/lse.cuh"
#include "attention/tile_copy.cuh"
#include "backward/workspace.cuh"

constexpr bool kAligned = ALIGNED;
constexpr int kSmallThreads = SMALL_THREADS, kSmallWarps = kSmallThreads / kWarpSize;
constexpr int kSmallBlocksPerSm = 4;  // at least; left to itself, ptxas spills to fit more

// A block's slot of queries. Neighbouring blocks take neighbouring heads, which lie together in the
// usual layout.
struct BlockSlot {
  QuerySlot slot;
  int batch, head;
  int first_row;  // past the sequence's end for a spare slot
  Span queries;

  static DEVICE BlockSlot own(const BackwardParams& params) {
    const u32 index = blockIdx.x / params.heads, head = blockIdx.x % params.heads;
    auto first_of = [&](int batch) {
      return QuerySlot::first_of(params, batch, Sequence::of(params, batch).queries(params));
    };
    const int batch = Side<false>::offsets(params) ? last_at_most(params.batch, index, first_of)
                                                   : index / first_of(1);
    const Span queries = Sequence::of(params, batch).queries(params);
    const int row =
        index < first_of(batch) ? queries.length : (index - first_of(batch)) * kQueryStep;
    return {{head * params.slots_per_head + index}, batch, static_cast<int>(head), row, queries};
  }

  DEVICE u16* row_in(const StridedTensor& tensor, int row) const {
    return tensor.values + batch * tensor.batch_stride + head * tensor.head_stride +
           (queries.start + row) * tensor.row_stride;
  }
};

// ---- Before ----

constexpr int kLanesPerQuery = kSmallThreads / kFragmentColumns;

// This lane's share of the dot product of two rows as wide as the values.
DEVICE float dot_share(const u16* a, const u16* b, bool inside) {
  constexpr int kWidth = kAligned ? kChunkColumns : 1;
  float sum = 0.f;
#pragma unroll
  for (int first = 0; first < kValueDim; first += kLanesPerQuery * kWidth) {
    const int column = first + threadIdx.x % kLanesPerQuery * kWidth;
    alignas(kChunkBytes) u32 x[4] = {}, y[4] = {};
    if (inside && column < kValueDim) {
      if constexpr (kAligned) {
        ptx::load_once<4>(x, a + column);
        ptx::load_once<4>(y, b + column);
      } else {
        x[0] = a[column], y[0] = b[column];
      }
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      sum = fmaf(ptx::unpack<kDtype>(x[i / 2], i % 2), ptx::unpack<kDtype>(y[i / 2], i % 2), sum);
    }
  }
  return sum;
}

// A ragged tensor may have rows that belong to no sequence, such as padding. No pass writes those.
template <bool kKeys, int kDim>
DEVICE void clear_strays(const BackwardParams& params, const StridedTensor& gradient) {
  const int* offsets = Side<kKeys>::offsets(params);
  if (!offsets) return;
  const int rows = Side<kKeys>::rows(params), first = min(max(offsets[0], 0), rows);
  const int used = min(max(offsets[params.batch], first), rows) - first;
#pragma unroll 1
  for (int stray = blockIdx.x; stray < rows - used; stray += gridDim.x) {
    u16* row = gradient.values + (stray < first ? stray : stray + used) * gradient.row_stride;
#pragma unroll 1
    for (i64 i = threadIdx.x; i < static_cast<i64>(Side<kKeys>::heads(params)) * kDim;
         i += kSmallThreads) {
      row[i / kDim * gradient.head_stride + i % kDim] = 0;
    }
  }
}

// No tile meets a slot whose queries have no keys, so none would write its rows of dQ.
DEVICE void clear_dq_without_keys(const BackwardParams& params, const BlockSlot& own) {
  if (Band::of<false>(params, Sequence::of(params, own.batch)).end(own.first_row) > 0) return;
  const int rows = min(own.queries.length - own.first_row, kQueryStep);
#pragma unroll 1
  for (int i = threadIdx.x; i < rows * kHeadDim; i += kSmallThreads) {
    own.row_in(params.dq, own.first_row + i / kHeadDim)[i % kHeadDim] = 0;
  }
}

// Works out a slot's stats, and clears its sums or counter and its share of the bias's gradient.
extern "C" __global__ void __launch_bounds__(kSmallThreads, kSmallBlocksPerSm)
    prepare_queries(const __grid_constant__ BackwardParams params) {
  const BlockSlot own = BlockSlot::own(params);
  const int query = threadIdx.x / kLanesPerQuery;
  float dots[kStatsPerSlot];
#pragma unroll
  for (int i = 0; i < kStatsPerSlot; ++i) {
    const int row = own.first_row + i * kFragmentColumns + query;
    dots[i] = dot_share(own.row_in(params.out, row), own.row_in(params.d_out, row),
                        row < own.queries.length);
  }
  if constexpr (kFusesDq) {
    if (threadIdx.x == 0) *own.slot.delivered(params) = 0;
    clear_dq_without_keys(params, own);
  } else if (kSumsDq && own.first_row < own.queries.length) {
    float4* sums = reinterpret_cast<float4*>(own.slot.sums(params, 0));
    for (int i = threadIdx.x; i < kPiecesPerSlot * kSumsPerPiece / 4; i += kSmallThreads)
      sums[i] = {};
  }

  // Lane i of a query's lanes writes for the i-th 16 queries.
  static_assert(kStatsPerSlot <= kLanesPerQuery, "a slot has too many queries");
  const int part = threadIdx.x % kLanesPerQuery;
  float delta = 0.f, lse = -minus_infinity(), shift = 0.f;
#pragma unroll
  for (int i = 0; i < kStatsPerSlot; ++i) {
    const float dot = LaneSet<1, kLanesPerQuery / 2>::sum(dots[i]);
    if (i == part) delta = dot;
  }
  if (part < kStatsPerSlot) {
    if (const int row = own.first_row + part * kFragmentColumns + query; row < own.queries.length) {
      const i64 at = first_row_of_head(params, own.batch, own.head) + own.queries.start + row;
      lse = lse_in_log2(params.lse[at]);
      if constexpr (kBias) {
        constexpr float kLargestWholeLse = 1024.f;  // its rounding is then 1e-4 of a weight
        const float own_lse = params.lse[at];
        if (fabsf(own_lse) > kLargestWholeLse && own_lse != minus_infinity()) {
          shift = own_lse, lse = params.lse_residual ? params.lse_residual[at] * kLog2e : 0.f;
        }
      }
      if (params.d_lse) delta -= params.d_lse[at];
      if (lse == -minus_infinity())
        delta = 0.f;  // whatever came back from an LSE of minus infinity
    }
    QueryStats& stats = own.slot.stats(params)[part];
    stats.values[QueryStats::kLse][query] = lse;
    if constexpr (kBias) stats.values[QueryStats::kShift][query] = shift;
    stats.values[QueryStats::kDelta][query] =
        kDropout ? delta * ptx::reciprocal(params.dropout_gain) : delta;
  }

  if constexpr (kBiasGrad) {
    const i64 threads = static_cast<i64>(gridDim.x) * kSmallThreads;
    for (i64 i = static_cast<i64>(blockIdx.x) * kSmallThreads + threadIdx.x; i < params.d_bias_size;
         i += threads) {
      reinterpret_cast<float*>(params.d_bias.values)[i] = 0.f;
    }
  }
  clear_strays<false, kHeadDim>(params, params.dq);
  clear_strays<true, kHeadDim>(params, params.dk);
  clear_strays<true, kValueDim>(params, params.dv);
}

// ---- After ----

using QueryGradients = PaddedTile<kQueryStep, kHeadDim>;
static_assert(sizeof(QueryGradients) == SMALL_SMEM_BYTES, "Python's figure is out of date");

// Turns a slot's sums into rows of dQ.
extern "C" __global__ void __launch_bounds__(kSmallThreads, kSmallBlocksPerSm)
    finish_dq(const __grid_constant__ BackwardParams params) {
  if constexpr (kSumsDq && !kFusesDq) {
    const BlockSlot own = BlockSlot::own(params);
    if (own.first_row >= own.queries.length) return;
    QueryGradients& tile = ptx::dynamic_shared<QueryGradients>();
    const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
#pragma unroll 1
    for (int piece = warp; piece < kPiecesPerSlot; piece += kSmallWarps) {
      Accumulator<kQueryStep> sums;
#pragma unroll
      for (int i = 0; i < sums.kCount; i += ptx::kWidestAdd) {
        u32 words[ptx::kWidestAdd];
        ptx::load_once<ptx::kWidestAdd>(words,
                                        place_in_piece(own.slot.sums(params, piece), i, lane));
#pragma unroll
        for (int j = 0; j < ptx::kWidestAdd; ++j)
          sums.values[i + j] = __uint_as_float(words[j]) * params.gradient_gain;
      }
#pragma unroll
      for (int i = 0; i < sums.kFragments; ++i) {
        ptx::store_matrix<true>(tile.operand_address(i * kFragmentColumns, piece, lane),
                                sums.fragment<kDtype>(i));
      }
    }
    __syncthreads();
    const HeadRows<kHeadDim, kAligned> rows(params, params.dq, own.batch, own.head, own.queries);
#pragma unroll 1
    for (int row = warp * kOctetRows; row < kQueryStep; row += kSmallWarps * kOctetRows) {
      rows.store<kOctetRows>(tile, row, own.first_row + row, lane);
    }
  }
}

template <int kDim>
DEVICE void add_up(const BackwardParams& params, const StridedTensor& parts,
                   const StridedTensor& whole) {
  constexpr int kWidth = kAligned ? kChunkColumns : 1, kChunks = kDim / kWidth;
  struct alignas(kWidth * sizeof(u16)) Chunk {
    u16 values[kWidth];
  };
  // The parts are dense, and only a launch of few tiles has any, so 32 bits are enough.
  const u32 rows = (Side<true>::offsets(params) ? 1 : params.batch) * params.kv_len;
  for (u32 i = blockIdx.x * kSmallThreads + threadIdx.x; i < rows * params.kv_heads * kChunks;
       i += gridDim.x * kSmallThreads) {
    const u32 chunk = i % kChunks, flat_head = i / kChunks, row = flat_head / params.kv_heads;
    float sums[kWidth] = {};
    for (u32 part = 0; part < params.group_parts.value; ++part) {
      const u64 index = static_cast<u64>(flat_head) * params.group_parts.value + part;
      const Chunk own = reinterpret_cast<const Chunk*>(parts.values)[index * kChunks + chunk];
#pragma unroll
      for (int j = 0; j < kWidth; ++j) sums[j] += ptx::unpack<kDtype>(own.values[j], 0);
    }
    Chunk total;
#pragma unroll
    for (int j = 0; j < kWidth; ++j) total.values[j] = ptx::pack<kDtype>(sums[j], 0.f);
    u16* target = whole.values + row / params.kv_len * whole.batch_stride +
                  row % params.kv_len * whole.row_stride +
                  flat_head % params.kv_heads * whole.head_stride;
    reinterpret_cast<Chunk*>(target)[chunk] = total;
  }
}

extern "C" __global__ void __launch_bounds__(kSmallThreads, kSmallBlocksPerSm)
    sum_parts(const __grid_constant__ BackwardParams params) {
  add_up<kHeadDim>(params, params.dk, params.whole_dk);
  add_up<kValueDim>(params, params.dv, params.whole_dv);
}

// A sink is one more key, whose value is zero. A block sums a head's rows, always in one order.
extern "C" __global__ void __launch_bounds__(kSmallThreads, kSmallBlocksPerSm)
    sum_d_sinks(const __grid_constant__ BackwardParams params) {
  if constexpr (kSinks) {
    const float sink = sink_of(params, blockIdx.x) * kLog2e;
    const QueryStats* stats = QuerySlot{blockIdx.x * params.slots_per_head}.stats(params);
    const int place = threadIdx.x % kFragmentColumns;
    float sum = 0.f;
#pragma unroll 8
    for (u32 i = threadIdx.x / kFragmentColumns; i < params.slots_per_head * kStatsPerSlot;
         i += kSmallThreads / kFragmentColumns) {
      float exponent = sink;
      if constexpr (kBias) {
        exponent = sink_of(params, blockIdx.x) - stats[i].values[QueryStats::kShift][place];
        exponent *= kLog2e;
      }
      const float weight = ptx::exp2(exponent - stats[i].values[QueryStats::kLse][place]);
      sum = fmaf(-weight, stats[i].values[QueryStats::kDelta][place], sum);
    }
    auto& by_warp = ptx::dynamic_shared<float[kSmallWarps]>();
    sum = LaneSet<1, kWarpSize / 2>::sum(sum);
    if (threadIdx.x % kWarpSize == 0) by_warp[threadIdx.x / kWarpSize] = sum;
    __syncthreads();
    if (threadIdx.x > 0) return;
    for (int warp = 1; warp < kSmallWarps; ++warp) sum += by_warp[warp];
    params.d_sinks[blockIdx.x] = sum * params.dropout_gain;
  }
}
