// Joins results for the same row over different keys. Each keeps its reference score and its sum
// apart, since an LSE would lose the sum to rounding under huge logits.
#pragma once
#include "attention/row_total.cuh"

constexpr int kQuadColumns = 4;

// Four columns of a row, not yet divided by its sum.
struct Partial {
  float4 out = {};
  RowTotal total = {minus_infinity(), 0.f};

  // Takes fetch(0) to fetch(count - 1), kAtOnce at a time so that their loads overlap. The order is
  // fixed, and so are the result's bits.
  template <int kAtOnce, class Fetch>
  static DEVICE Partial merged(int count, float scale_log2, Fetch fetch) {
    Partial sum;
#pragma unroll 1
    for (int first = 0; first < count; first += kAtOnce) {
      Partial parts[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i < count) parts[i] = fetch(first + i);
      }
      float top = sum.total.reference;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) top = fmaxf(top, parts[i].total.reference);

      const Partial earlier = sum;
      sum = {.total = {top, 0.f}};
      if (first > 0) sum.add(earlier, scale_log2);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) sum.add(parts[i], scale_log2);
    }
    return sum;
  }

  DEVICE Partial of_lane_xor(int mask) const {
    auto of = [&](float value) { return ptx::shuffle_xor(value, mask); };
    return {{of(out.x), of(out.y), of(out.z), of(out.w)}, {of(total.reference), of(total.sum)}};
  }

  template <Dtype kType>
  DEVICE uint2 packed(float factor) const {
    return {ptx::pack<kType>(out.x * factor, out.y * factor),
            ptx::pack<kType>(out.z * factor, out.w * factor)};
  }

 private:
  DEVICE void add(const Partial& part, float scale_log2) {
    const float weight =
        ptx::exp2((part.total.reference - finite_or_zero(total.reference)) * scale_log2);
    total.sum = fmaf(weight, part.total.sum, total.sum);
    out = {fmaf(weight, part.out.x, out.x), fmaf(weight, part.out.y, out.y),
           fmaf(weight, part.out.z, out.z), fmaf(weight, part.out.w, out.w)};
  }
};
