// The online softmax over a warp's rows, one block of keys at a time.
#pragma once
#include "attention/accumulator.cuh"

// While a row has seen no key, subtracting its maximum would give NaN.
DEVICE float finite_or_zero(float top) { return top == minus_infinity() ? 0.f : top; }

// A row's weights, summed against a reference score. A row without keys gets a normalizer of 0 and
// an LSE of minus infinity.
struct RowTotal {
  float reference, sum;

  DEVICE float normalizer() const { return sum == 0.f ? 0.f : ptx::reciprocal(sum); }
  DEVICE float lse(float scale_log2) const {
    return fmaf(reference, scale_log2, ptx::log2(sum)) * kLn2;
  }
};

// Weights are 2^((score - reference) * scale_log2). The reference is the running row maximum or,
// with kLazy, an earlier maximum that stands until a score passes its ceiling, which spares most
// blocks the shuffles and the rescaling of the output.
template <Dtype kWeightType, bool kLazy, class Lanes = RowLanes>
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
  template <bool kFirst, int kKeys>
  DEVICE void absorb(Accumulator<kKeys, Lanes>& scores, float scale_log2) {
    float offset[kLaneRows] = {-reference_[0] * scale_log2, -reference_[1] * scale_log2};
    must_rescale = false;
    if (kFirst || !kLazy || may_pass_ceiling(scores)) {
      raise_reference<kFirst>(scores, scale_log2, offset);
    }
    scores.for_each([&](float& score, int r, int) {
      score = ptx::exp2(fmaf(score, scale_log2, offset[r]));
      sum_[r] += score;
    });
  }

  DEVICE RowTotal total(int r) const { return {reference_[r], Lanes::sum(sum_[r])}; }

 private:
  // In log2. A ceiling lies kHeadroom above its reference, or at 0 if that is higher and weights of
  // 2^kWidestHeadroom, which still fit the type, cover it.
  static constexpr float kHeadroom = 8.f;
  static constexpr float kWidestHeadroom = kWeightType == Dtype::kBf16 ? 32.f : 15.f;
  static constexpr float kLargestFusedOffset = 1024.f;
  static constexpr int kNoCeiling = -0x7fffffff - 1;

  // Positive floats order as their bits do, and Hopper takes the maximum of three integers in one
  // instruction. That needs a ceiling of 0 or more; a row with kNoCeiling always says yes.
  template <int kKeys>
  DEVICE bool may_pass_ceiling(Accumulator<kKeys, Lanes>& scores) const {
    int top[kLaneRows] = {kNoCeiling, kNoCeiling};
    scores.for_each([&](float& score, int r, int) { top[r] = max(top[r], __float_as_int(score)); });
    return ptx::any_lane(top[0] >= ceiling_[0] || top[1] >= ceiling_[1]);
  }

  template <bool kFirst, int kKeys>
  DEVICE void raise_reference(Accumulator<kKeys, Lanes>& scores, float scale_log2,
                              float (&offset)[kLaneRows]) {
    float top[kLaneRows] = {reference_[0], reference_[1]};
    scores.for_each([&](float& score, int r, int) { top[r] = fmaxf(top[r], score); });

    float finite_top[kLaneRows];
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      top[r] = Lanes::max(top[r]);
      finite_top[r] = finite_or_zero(top[r]);
      if constexpr (!kFirst) {
        rescale[r] = ptx::exp2((reference_[r] - finite_top[r]) * scale_log2);
        sum_[r] *= rescale[r];
      }
      reference_[r] = top[r];
      offset[r] = -finite_top[r] * scale_log2;
      const float ceiling = fmaf(kHeadroom, ptx::reciprocal(scale_log2), top[r]);
      const bool covers_zero = top[r] * scale_log2 > -kWidestHeadroom;
      ceiling_[r] = covers_zero ? max(__float_as_int(ceiling), 0) : kNoCeiling;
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
  float sum_[kLaneRows];    // this lane's share; the lanes of a row meet in total()
  int ceiling_[kLaneRows];  // the bits of the largest score that the reference still covers
};
