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

  // e4m3 weights are this much larger, or most would fall among its few subnormal numbers. The
  // output then is too; total() is not.
  static constexpr int kWeightLog2 = kWeightType == Dtype::kE4m3 ? 6 : 0;
  static constexpr float kWeightUnit = 1.f / (1 << kWeightLog2);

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
    float offset[kLaneRows] = {offset_for(reference_[0], scale_log2),
                               offset_for(reference_[1], scale_log2)};
    must_rescale = false;
    if (kFirst || !kLazy || any_top(scores, [&](int top, int r) { return top >= ceiling_[r]; })) {
      raise_reference<kFirst>(scores, scale_log2, offset);
    }
    scores.for_each([&](float& score, int r, int) { weigh(score, r, scale_log2, offset[r]); });
  }

  // The same for unmasked scores as 8-bit tensor cores leave them, whose true size is
  // widen(score) * gains[r]. If the reference has to rise, it does nothing and returns false.
  template <int kKeys, class Widen>
  DEVICE bool absorb_raw(Accumulator<kKeys, Lanes>& scores, Widen widen,
                         const float (&gains)[kLaneRows], float scale_log2) {
    auto passes = [&](int top, int r) {
      return gains[r] < 0.f || __float_as_int(widen(__int_as_float(top)) * gains[r]) >= ceiling_[r];
    };
    if (any_top(scores, passes)) return false;
    must_rescale = false;
    scores.for_each([&](float& score, int r, int) {
      score = widen(score);
      weigh(score, r, gains[r] * scale_log2, offset_for(reference_[r], scale_log2));
    });
    return true;
  }

  // Makes `rescale` also take the output from one unit to another.
  DEVICE void change_unit(float from, float to) {
    if (!ptx::any_lane(from != to)) return;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      rescale[r] = (must_rescale ? rescale[r] : 1.f) * (from * ptx::reciprocal(to));
    }
    must_rescale = true;
  }

  DEVICE float reference(int r) const { return reference_[r]; }
  DEVICE RowTotal total(int r) const { return {reference_[r], Lanes::sum(sum_[r]) * kWeightUnit}; }

 private:
  // In log2. A ceiling lies kHeadroom above its reference, or at 0 if that is higher and weights of
  // 2^kWidestHeadroom, which still fit the type, cover it.
  static constexpr float kHeadroom = kWeightType == Dtype::kE4m3 ? 8.75f - kWeightLog2 : 8.f;
  static constexpr float kWidestHeadroom = kWeightType == Dtype::kBf16   ? 32.f
                                           : kWeightType == Dtype::kFp16 ? 15.f
                                                                         : kHeadroom;
  static constexpr float kLargestFusedOffset = 1024.f;
  static constexpr int kNoCeiling = -0x7fffffff - 1;

  static DEVICE float offset_for(float reference, float scale_log2) {
    return kWeightLog2 ? fmaf(-reference, scale_log2, kWeightLog2) : -reference * scale_log2;
  }

  DEVICE void weigh(float& score, int r, float factor, float offset) {
    score = ptx::exp2(fmaf(score, factor, offset));
    sum_[r] += score;
  }

  // Positive floats order as their bits do, and Hopper takes the maximum of three integers in one
  // instruction. That needs a ceiling of 0 or more; a row with kNoCeiling always says yes.
  template <int kKeys, class Passes>
  static DEVICE bool any_top(Accumulator<kKeys, Lanes>& scores, Passes passes) {
    int top[kLaneRows] = {kNoCeiling, kNoCeiling};
    scores.for_each([&](float& score, int r, int) { top[r] = max(top[r], __float_as_int(score)); });
    return ptx::any_lane(passes(top[0], 0) || passes(top[1], 1));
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
      offset[r] = offset_for(finite_top[r], scale_log2);
      const float ceiling = fmaf(kHeadroom, ptx::reciprocal(scale_log2), top[r]);
      const bool covers_zero = top[r] * scale_log2 > -kWidestHeadroom;
      ceiling_[r] = covers_zero ? max(__float_as_int(ceiling), 0) : kNoCeiling;
    }
    must_rescale = !kFirst;

    // The fused score * scale + offset carries the offset's rounding error into the exponent:
    // first as lost precision, at last as overflow. Such rows subtract first, in every block.
    if (ptx::any_lane(fmaxf(fabsf(offset[0]), fabsf(offset[1])) > kLargestFusedOffset)) {
      scores.for_each([&](float& score, int r, int) { score -= finite_top[r]; });
      offset[0] = offset[1] = kWeightLog2;
      ceiling_[0] = ceiling_[1] = kNoCeiling;
    }
  }

  float reference_[kLaneRows];
  float sum_[kLaneRows];    // this lane's share; the lanes of a row meet in total()
  int ceiling_[kLaneRows];  // the bits of the largest score that the reference still covers
};
