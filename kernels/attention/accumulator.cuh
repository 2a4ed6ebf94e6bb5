// A warp's 16 rows of an MMA result, as both mma.sync and wgmma spread them over its lanes.
#pragma once
#include "ptx/math.cuh"
#include "ptx/matrix.cuh"
#include "ptx/warp.cuh"

constexpr int kWarpRows = 16;
constexpr int kLaneRows = 2;
constexpr int kLanesPerRow = 4;
constexpr int kFragmentColumns = 16;

// Row r (0 or 1) of a lane, counted from the warp's first row.
DEVICE int row_in_warp(int lane, int r) { return lane / kLanesPerRow + 8 * r; }

DEVICE float row_max(float value) {
  value = fmaxf(value, ptx::shuffle_xor(value, 1));
  return fmaxf(value, ptx::shuffle_xor(value, 2));
}

DEVICE float row_sum(float value) {
  value += ptx::shuffle_xor(value, 1);
  return value + ptx::shuffle_xor(value, 2);
}

template <int kColumns>
struct Accumulator {
  static constexpr int kCount = kColumns / 2;
  static constexpr int kFragments = kColumns / kFragmentColumns;

  float values[kCount];

  // Calls visit(value, r, column), where the true column is `column + first_column(lane)`.
  template <class Visit>
  DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) visit(values[i], i / 2 % 2, i / 4 * 8 + i % 2);
  }

  static DEVICE int first_column(int lane) { return lane % kLanesPerRow * 2; }

  DEVICE void clear() {
    for_each([](float& value, int, int) { value = 0.f; });
  }

  DEVICE void scale_rows(const float (&factors)[kLaneRows]) {
    for_each([&](float& value, int r, int) { value *= factors[r]; });
  }

  // Columns 16 * index onwards as an A operand. The layouts agree, so no shuffle is needed.
  template <Dtype kDtype>
  DEVICE ptx::Fragment fragment(int index) const {
    const float* v = values + 8 * index;
    return {ptx::pack<kDtype>(v[0], v[1]), ptx::pack<kDtype>(v[2], v[3]),
            ptx::pack<kDtype>(v[4], v[5]), ptx::pack<kDtype>(v[6], v[7])};
  }
};

DEVICE float minus_infinity() { return __int_as_float(0xff800000); }
