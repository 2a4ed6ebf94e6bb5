// A lane's share of a block of the bias, for GPUs without TMA. See Scoring::add_bias.
#pragma once
#include "attention/accumulator.cuh"
#include "attention/params.cuh"

// Loading is apart from use, so that the scores' product runs while the values are on their way.
template <int kColumns>
class HeldBias {
 public:
  // For 16 rows from `row` on. Positions past the edge repeat the last, and are masked later.
  template <bool kByKeys, bool kAligned>
  DEVICE void load(const Params& params, int batch, int head, int row, int column, int lane) {
    const StridedTensor& bias = params.bias;
    const Value* matrix = reinterpret_cast<const Value*>(bias.values) + batch * bias.batch_stride +
                          head * bias.head_stride;
    auto place_of = [&](int i) {
      const int own_row = row + row_in_warp(lane, RowLanes::row_of(i));
      const int own_column = column + RowLanes::first_column(lane) + RowLanes::column_of(i);
      return matrix + min(kByKeys ? own_column : own_row, params.q_len - 1) * bias.row_stride +
             min(kByKeys ? own_row : own_column, params.kv_len - 1);
    };
    if (kAligned && !kByKeys && column + kColumns <= params.kv_len) {
      const Value* rows[kLaneRows] = {place_of(0), place_of(2)};
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        pairs_[i / 2] =
            *reinterpret_cast<const Pair*>(rows[RowLanes::row_of(i)] + RowLanes::column_of(i));
      }
    } else {
#pragma unroll
      for (int i = 0; i < kCount; i += 2) pairs_[i / 2] = pair_of(*place_of(i), *place_of(i + 1));
    }
  }

  // Calls visit(index into an accumulator's values, the bias there).
  template <class Visit>
  DEVICE void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) visit(i, half_of(pairs_[i / 2], i % 2));
  }

 private:
  using Value = Either<kFp32Bias, float, u16>;
  using Pair = Either<kFp32Bias, float2, u32>;
  static constexpr int kCount = Accumulator<kColumns>::kCount;

  static DEVICE float2 pair_of(float low, float high) { return {low, high}; }
  static DEVICE u32 pair_of(u16 low, u16 high) { return low | static_cast<u32>(high) << 16; }
  static DEVICE float half_of(float2 pair, int half) { return half ? pair.y : pair.x; }
  static DEVICE float half_of(u32 pair, int half) { return ptx::unpack<kDtype>(pair, half); }

  Pair pairs_[kCount / 2];
};
