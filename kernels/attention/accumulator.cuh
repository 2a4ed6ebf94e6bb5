// A warp's rows of an MMA result, as both mma.sync and wgmma spread them over its lanes.
#pragma once
#include "ptx/math.cuh"
#include "ptx/matrix.cuh"
#include "ptx/warp.cuh"

constexpr int kWarpRows = 16;
constexpr int kOctetRows = 8;
constexpr int kLaneRows = 2;
constexpr int kLanesPerRow = 4;
constexpr int kFragmentColumns = 16;

// Row r (0 or 1) of a lane, counted from the warp's first row.
DEVICE int row_in_warp(int lane, int r) { return lane / kLanesPerRow + 8 * r; }

// The lanes that share a row: those whose numbers differ only in the bits from kLowest to kHighest.
template <int kLowest, int kHighest>
struct LaneSet {
  static DEVICE float max(float value) {
#pragma unroll
    for (int bit = kLowest; bit <= kHighest; bit *= 2)
      value = fmaxf(value, ptx::shuffle_xor(value, bit));
    return value;
  }

  static DEVICE float sum(float value) {
#pragma unroll
    for (int bit = kLowest; bit <= kHighest; bit *= 2) value += ptx::shuffle_xor(value, bit);
    return value;
  }
};

// The sum over this lane and all lower ones.
DEVICE u32 running_sum(u32 value) {
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    const u32 earlier = ptx::shuffle_up(value, step);
    if (lane >= step) value += earlier;
  }
  return value;
}

// 16 query rows on the M side.
struct RowLanes : LaneSet<1, 2> {
  static constexpr int kColumnsPerValue = 2;
  static constexpr int row_of(int i) { return i / 2 % 2; }
  static constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
  static DEVICE int first_column(int lane) { return lane % kLanesPerRow * 2; }
};

// Eight query rows on the N side. A lane has rows 2 * (lane % 4) and the next.
struct OctetLanes : LaneSet<4, 16> {
  static constexpr int kColumnsPerValue = 4;
  static constexpr int row_of(int i) { return i % 2; }
  static constexpr int column_of(int i) { return i / 2 * 8; }
  static DEVICE int first_column(int lane) { return lane / 4; }
};

// 0, 1, 8, 9, 2, 3, 10, 11 and so on: a lane's four neighbouring bytes are its own four of 16
// columns.
constexpr int column_at_byte(int byte) {
  return byte / 16 * 16 + byte % 16 / 4 * 2 + byte % 4 / 2 * 8 + byte % 2;
}

template <int kColumns, class Lanes = RowLanes>
struct Accumulator {
  static constexpr int kCount = kColumns / Lanes::kColumnsPerValue;
  static constexpr int kFragments = kColumns / kFragmentColumns;

  float values[kCount];

  // Calls visit(value, r, column), where the true column is `column + first_column(lane)`.
  template <class Visit>
  DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) visit(values[i], Lanes::row_of(i), Lanes::column_of(i));
  }

  static DEVICE int first_column(int lane) { return Lanes::first_column(lane); }

  DEVICE void fill(float with) {
    for_each([&](float& value, int, int) { value = with; });
  }
  DEVICE void clear() { fill(0.f); }

  DEVICE void scale_rows(const float (&factors)[kLaneRows]) {
    for_each([&](float& value, int r, int) { value *= factors[r]; });
  }

  // Columns 16 * index onwards as an A operand. The layouts agree, so no shuffle is needed.
  // In e4m3 it is 32 columns, and each 16 of them come in the order of column_at_byte().
  template <Dtype kType>
  DEVICE ptx::Fragment fragment(int index) const {
    if constexpr (kType == Dtype::kE4m3) {
      auto word = [](const float* v) { return ptx::pack_e4m3(v[0], v[1], v[4], v[5]); };
      const float* v = values + 16 * index;
      return {word(v), word(v + 2), word(v + 8), word(v + 10)};
    } else {
      const float* v = values + 8 * index;
      return {ptx::pack<kType>(v[0], v[1]), ptx::pack<kType>(v[2], v[3]),
              ptx::pack<kType>(v[4], v[5]), ptx::pack<kType>(v[6], v[7])};
    }
  }
};

template <int kColumns>
using OctetAccumulator = Accumulator<kColumns, OctetLanes>;

constexpr float kLn2 = 0.69314718056f, kLog2e = 1.44269504089f;

DEVICE float minus_infinity() { return __int_as_float(0xff800000); }
