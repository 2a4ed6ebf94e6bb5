// What a backward pass keeps for each query. A head's queries lie in slots of kQueryStep, and each
// sequence has whole steps of kValueStep, so that no block ever reaches into the next sequence.
#pragma once
#include "backward/pass.cuh"
#include "ptx/global.cuh"

// For 16 queries. A weight is 2^(score * scale_log2 - lse), and its score's gradient is the weight
// times (dP - delta). An LSE of plus infinity stands for a row without keys, or no row at all.
//
// With a bias, a huge LSE comes in two parts: the score first loses the shift, which
// is the saved LSE, and then `lse` is only its residual. Other rows have a shift of 0.
struct alignas(16) QueryStats {
  enum Kind { kLse, kDelta, kShift };
  enum { kKinds = kBias ? 3 : 2 };

  float values[kKinds][kFragmentColumns];
};

constexpr int kStatsPerSlot = kQueryStep / kFragmentColumns;

// dQ is summed transposed, and lies as a warp's accumulators hold it: 16 dims by a slot's queries.
constexpr int kSumsPerPiece = kWarpRows * kQueryStep;
constexpr int kPiecesPerSlot = fragments_of(0);

struct QuerySlot {
  u32 index;

  // Within a head.
  static DEVICE u32 first_of(const Params& params, int batch, Span queries) {
    const u32 steps = Side<false>::offsets(params)
                          ? static_cast<u32>(queries.start) / kValueStep + batch
                          : batch * (static_cast<u32>(params.q_len + kValueStep - 1) / kValueStep);
    return steps * (kValueStep / kQueryStep);
  }

  static DEVICE QuerySlot of(const BackwardParams& params, const PassTile& tile, int head,
                             int block) {
    const u32 first = first_of(params, tile.batch, tile.sequence.queries(params));
    return {head * params.slots_per_head + first + block};
  }

  DEVICE QueryStats* stats(const BackwardParams& params) const {
    return params.stats + static_cast<u64>(index) * kStatsPerSlot;
  }

  DEVICE u32* delivered(const BackwardParams& params) const { return params.dq_delivered + index; }

  DEVICE float* sums(const BackwardParams& params, int piece) const {
    return params.dq_sums + (static_cast<u64>(index) * kPiecesPerSlot + piece) * kSumsPerPiece;
  }
};

// Where a lane's value i lies in a piece, for i in steps of kWidestAdd. The lanes of one atomic add
// cover whole lines.
template <class Float>
DEVICE Float* place_in_piece(Float* piece, int i, int lane) {
  return piece + lane * ptx::kWidestAdd + i * kWarpSize;
}

// `sums` is a piece, or one from some multiple of 16 queries on.
template <int kQueries>
DEVICE void add_to_sums(float* sums, const Accumulator<kQueries>& share, int lane) {
  const ptx::GlobalPointer first(place_in_piece(sums, 0, lane));  // or each add computes an address
#pragma unroll
  for (int i = 0; i < share.kCount; i += ptx::kWidestAdd) {
    ptx::add_to_global(place_in_piece(first.get(), i, 0), share.values + i);
  }
}
