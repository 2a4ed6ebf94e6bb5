// The online softmax over a warp's 16 rows, one block of keys at a time.
#pragma once
#include "attention/accumulator.cuh"

// Weights are 2^((score - reference) * scale_log2). The reference is the running row maximum or,
// with kLazy, an earlier maximum that is at most kHeadroom below it, which spares most blocks the
// shuffles and the rescaling of the output.
template <bool kLazy>
class OnlineSoftmax {
 public:
  // Factors for the output accumulated so far. They hold only while `must_rescale` is set.
  float rescale[kLaneRows];
  bool must_rescale;

  DEVICE void reset() {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      reference_[r] = minus_infinity();
      sum_[r] = 0.f;
      ceiling_[r] = kNoCeiling;
    }
  }

  // Turns scores into weights in place. Masked scores are minus infinity.
  template <bool kFirst, int kKeys, class Hook>
  DEVICE void absorb(Accumulator<kKeys>& scores, float scale_log2, Hook before_exp) {
    float offset[kLaneRows] = {-reference_[0] * scale_log2, -reference_[1] * scale_log2};
    must_rescale = false;
    if (kFirst || !kLazy || may_pass_ceiling(scores)) {
      raise_reference<kFirst>(scores, scale_log2, offset);
    }
    before_exp();
    scores.for_each([&](float& score, int r, int) {
      score = ptx::exp2(fmaf(score, scale_log2, offset[r]));
      sum_[r] += score;
    });
  }

  // A row without keys gets a normalizer of 0 and an LSE of minus infinity.
  DEVICE void finish(float scale_log2, float (&normalizer)[kLaneRows],
                     float (&lse)[kLaneRows]) const {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const float sum = row_sum(sum_[r]);
      normalizer[r] = sum == 0.f ? 0.f : ptx::reciprocal(sum);
      lse[r] = fmaf(reference_[r], scale_log2, ptx::log2(sum)) * kLn2;
    }
  }

 private:
  static constexpr float kLn2 = 0.69314718056f;
  static constexpr float kHeadroom = 8.f;  // in log2; weights of 2^8 still fit fp16
  static constexpr float kLargestFusedOffset = 1024.f;
  static constexpr int kNoCeiling = -0x7fffffff - 1;

  // Positive floats order as their bits do, and Hopper takes the maximum of three integers in one
  // instruction. A row whose ceiling is not positive has kNoCeiling, and always says yes.
  template <int kKeys>
  DEVICE bool may_pass_ceiling(Accumulator<kKeys>& scores) const {
#if EXPERIMENT & 1
    float top[kLaneRows] = {minus_infinity(), minus_infinity()};
    scores.for_each([&](float& score, int r, int) { top[r] = fmaxf(top[r], score); });
    return ptx::any_lane(__float_as_int(top[0]) >= ceiling_[0] || __float_as_int(top[1]) >= ceiling_[1]);
#else
    int top[kLaneRows] = {kNoCeiling, kNoCeiling};
    scores.for_each([&](float& score, int r, int) { top[r] = max(top[r], __float_as_int(score)); });
    return ptx::any_lane(top[0] >= ceiling_[0] || top[1] >= ceiling_[1]);
#endif
  }

  template <bool kFirst, int kKeys>
  DEVICE void raise_reference(Accumulator<kKeys>& scores, float scale_log2,
                              float (&offset)[kLaneRows]) {
    float top[kLaneRows] = {reference_[0], reference_[1]};
    scores.for_each([&](float& score, int r, int) { top[r] = fmaxf(top[r], score); });

    float finite_top[kLaneRows];
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      top[r] = row_max(top[r]);
      // While a row has seen no key, subtracting its maximum would give NaN.
      finite_top[r] = top[r] == minus_infinity() ? 0.f : top[r];
      if constexpr (!kFirst) {
        rescale[r] = ptx::exp2((reference_[r] - finite_top[r]) * scale_log2);
        sum_[r] *= rescale[r];
      }
      reference_[r] = top[r];
      offset[r] = -finite_top[r] * scale_log2;
      const float ceiling = fmaf(kHeadroom, ptx::reciprocal(scale_log2), top[r]);
      ceiling_[r] = ceiling > 0.f ? __float_as_int(ceiling) : kNoCeiling;
    }
    must_rescale = !kFirst;

    // The fused score * scale + offset carries the offset's rounding error into the exponent:
    // first as lost precision, at last as overflow. Such rows subtract first, in every block.
    if (ptx::any_lane(fmaxf(fabsf(offset[0]), fabsf(offset[1])) > kLargestFusedOffset)) {
      scores.for_each([&](float& score, int r, int) { score -= finite_top[r]; });
      offset[0] = offset[1] = 0.f;
      ceiling_[0] = ceiling_[1] = kNoCeiling;
    }
  }

  float reference_[kLaneRows];
  float sum_[kLaneRows];    // this lane's share; the lanes of a row meet in finish()
  int ceiling_[kLaneRows];  // the bits of the largest score that the reference still covers
};
