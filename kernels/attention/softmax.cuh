// The online softmax over a warp's rows, one block of keys at a time.
#pragma once
#include "attention/e4m3_weights.cuh"
#include "attention/raw_scores.cuh"
#include "attention/row_total.cuh"

// e4m3 weights are summed fastest in fp16, where any below 2^-22 of the reference's is lost. Over
// this many keys that comes to an ulp of bf16 at worst.
constexpr int kMostFp16Keys = 1 << 14;

// Weights are 2^((score - reference) * scale_log2). The reference is the running row maximum or,
// with kLazy, an earlier maximum that stands until a score passes its ceiling, which spares most
// blocks the shuffles and the rescaling of the output.
template <Dtype kWeightType, bool kLazy, class Lanes = RowLanes, E4m3Recipe kRecipe = E4m3Recipe{}>
class OnlineSoftmax {
 public:
  // Factors for the output accumulated so far. They hold only while `must_rescale` is set.
  float rescale[kLaneRows];
  bool must_rescale;

  // What a weight of 1 comes to in weights(), inverted. e4m3 weights are scaled up, or most would
  // fall among its few subnormal numbers.
  static constexpr float kWeightUnit = kWeightType == Dtype::kE4m3 ? 1.f / 32 : 1.f;

  DEVICE void reset(float sum = 0.f) {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      reference_[r] = minus_infinity();
      sum_[r] = sum;
      ceiling_[r] = kNoCeiling;
      raw_offset_[r] = -minus_infinity();
      raw_limit_[r] = kWeightLog2;
    }
  }

  // Turns scores into weights in place. Masked scores are minus infinity.
  template <bool kFirst, int kKeys>
  DEVICE void absorb(Accumulator<kKeys, Lanes>& scores, float scale_log2) {
    float offset[kLaneRows] = {offset_for(reference_[0], scale_log2),
                               offset_for(reference_[1], scale_log2)};
    must_rescale = false;
    if (kFirst || !kLazy || passes_ceiling(scores)) {
      raise_reference<kFirst>(scores, scale_log2, offset);
    }
    weigh<false>(scores, {scale_log2, scale_log2}, offset);
    set_raw_limits();
  }

  // The lazy way for raw scores that no mask cuts: absorb_covered() where the reference covers
  // them, and else absorb_rising(). kFewKeys says that a row has no more than kMostFp16Keys.
  DEVICE bool covers(const RawTops& tops, const RawUnits& raw, bool unless = false) const {
    auto covered = [&](int r) {
      const float top = fmaf(tops.of_row(r), raw.factor(r), raw.offset(raw_offset_[r], r));
      return raw.usable(r) & (top <= (kSparing ? raw_limit_[r] : kWeightLog2 + kHeadroom));
    };
    return !ptx::any_lane(unless | !covered(0) | !covered(1));
  }

  template <bool kFewKeys, int kKeys>
  DEVICE void absorb_covered(Accumulator<kKeys, Lanes>& scores, const RawUnits& raw) {
    // No weight here is a new reference's, which must be exact. Rough ones have no fp32 to sum.
    weigh<kFewKeys, kFewKeys>(scores, {raw.factor(0), raw.factor(1)},
                              {raw.offset(raw_offset_[0], 0), raw.offset(raw_offset_[1], 1)});
    must_rescale = false;
  }

  template <bool kFewKeys, int kKeys>
  DEVICE void absorb_rising(Accumulator<kKeys, Lanes>& scores, const RawTops& tops,
                            const RawUnits& raw) {
    float references[kLaneRows], factors[kLaneRows], offsets[kLaneRows];
    bool unsure = false;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const float top = Lanes::max(raw.true_score(tops.of_row(r), r));
      references[r] = fmaxf(top, reference_[r]);
      unsure |= !raw.usable(r) | (!kRawZero & (top == 0.f) & (top > reference_[r])) |
                !(fabsf(references[r] * raw.scale_log2) <= kLargestFusedOffset);
    }
    if (ptx::any_lane(unsure)) {
      scores.for_each([&](float& score, int r, int) { score = raw.true_score(score, r); });
      raise_reference<false>(scores, raw.scale_log2, offsets);
      factors[0] = factors[1] = raw.scale_log2;
    } else {
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) {
        move_reference<false>(r, references[r], raw.scale_log2);
        factors[r] = raw.factor(r), offsets[r] = raw.offset(raw_offset_[r], r);
      }
    }
    must_rescale = true;
    weigh<kFewKeys>(scores, factors, offsets);
    set_raw_limits();
  }

  // What absorbing has left in `scores`, as an A operand. Cleared scores give zeros.
  template <int kKeys>
  static DEVICE ptx::Fragment weights(const Accumulator<kKeys, Lanes>& scores, int step) {
    if constexpr (kThroughFp16) {
      auto word = [&](int i) {
        const float* v = scores.values + 16 * step + i;
        return E4m3::word(__float_as_uint(v[0]), __float_as_uint(v[4]));
      };
      return {word(0), word(2), word(8), word(10)};
    } else {
      return scores.template fragment<kWeightType>(step);
    }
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
  DEVICE RowTotal total(int r) const {
    return {reference_[r], Lanes::sum(sum_[r]) * (8.f / (1 << (kWeightLog2 + 3)))};
  }

 private:
  using E4m3 = E4m3Weights<kRecipe>;
  static constexpr bool kThroughFp16 = kWeightType == Dtype::kE4m3;
  static constexpr int kWeightLog2 = kThroughFp16 ? E4m3::kLog2Of256 - 3 : 0;  // of the reference

  // In log2. A ceiling lies kHeadroom above its reference, or at 0 if that is higher and weights of
  // 2^kWidestHeadroom, which still fit the type, cover it.
  static constexpr float kHeadroom = kThroughFp16 ? 3.75f : 8.f;
  static constexpr float kWidestHeadroom = kWeightType == Dtype::kBf16   ? 32.f
                                           : kWeightType == Dtype::kFp16 ? 15.f
                                                                         : kHeadroom;
  static constexpr float kLargestFusedOffset = 1024.f;
  static constexpr int kNoCeiling = -0x7fffffff - 1;

  // Of all e4m3 weights only the reference's own is exact. So it also rises for one that would be
  // over this share of its lane's sum, or about a twentieth of the row's, which keeps the error
  // within a tenth of an eager softmax's. Beside that of quantizing, it would not show.
  static constexpr bool kSparing = kThroughFp16 && !kQuantizes;
  static constexpr float kLargestShareLog2 = -2.25f;

  static DEVICE float offset_for(float reference, float scale_log2) {
    return kWeightLog2 ? fmaf(-reference, scale_log2, kWeightLog2) : -reference * scale_log2;
  }

  DEVICE void set_raw_limits() {
#pragma unroll
    for (int r = 0; r < kLaneRows && kSparing; ++r) {
      const float share = ptx::log2(sum_[r]) + kLargestShareLog2;
      raw_limit_[r] = fminf(fmaxf(share, kWeightLog2), kWeightLog2 + kHeadroom);
    }
  }

  template <bool kFewKeys, bool kRough = false, int kKeys>
  DEVICE void weigh(Accumulator<kKeys, Lanes>& scores, const float (&factors)[kLaneRows],
                    const float (&offsets)[kLaneRows]) {
    auto is_rough = [](int column) { return kRough && E4m3::may_be_rough(column); };
    // One by one, weights below 2^-24 of the sum would be lost. That is within the bounds of
    // 16-bit kernels, which have no registers to spare.
    float own_sums[kLaneRows] = {-0.f, -0.f};
    scores.for_each([&](float& score, int r, int column) {
      if (is_rough(column)) return;
      score = ptx::exp2(fmaf(score, factors[r], offsets[r]));
      (k8BitScores ? own_sums : sum_)[r] += score;
    });
    if constexpr (kThroughFp16) {
      u32 sums[kLaneRows];
#pragma unroll
      for (int i = 0; i < scores.kCount; i += 2) {
        const int r = Lanes::row_of(i);
        const float low = scores.values[i], high = scores.values[i + 1];
        const u32 pair = is_rough(Lanes::column_of(i))
                             ? E4m3::rough_exp2(low, high, factors[r], offsets[r])
                             : ptx::pack<Dtype::kFp16>(low, high);
        sums[r] = i < 2 * kLaneRows ? pair : ptx::add_fp16(sums[r], pair);
        scores.values[i] = __uint_as_float(E4m3::kept(pair));
      }
#pragma unroll
      for (int r = 0; r < kLaneRows && kFewKeys; ++r) {
        own_sums[r] = ptx::unpack<Dtype::kFp16>(sums[r], 0) + ptx::unpack<Dtype::kFp16>(sums[r], 1);
      }
    }
    if constexpr (k8BitScores) sum_[0] += own_sums[0], sum_[1] += own_sums[1];
  }

  // Positive floats order as their bits do, and Hopper takes the maximum of three integers in one
  // instruction. That needs a ceiling of 0 or more; a row with kNoCeiling always says yes.
  template <int kKeys>
  DEVICE bool passes_ceiling(Accumulator<kKeys, Lanes>& scores) const {
    int top[kLaneRows] = {kNoCeiling, kNoCeiling};
    scores.for_each([&](float& score, int r, int) { top[r] = max(top[r], __float_as_int(score)); });
    return ptx::any_lane((top[0] >= ceiling_[0]) | (top[1] >= ceiling_[1]));
  }

  template <bool kFirst>
  DEVICE void move_reference(int r, float top, float scale_log2) {
    if constexpr (!kFirst) {
      rescale[r] = ptx::exp2((reference_[r] - finite_or_zero(top)) * scale_log2);
      sum_[r] *= rescale[r];
    }
    reference_[r] = top;
    raw_offset_[r] = offset_for(top, scale_log2);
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
      move_reference<kFirst>(r, top[r], scale_log2);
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
      raw_offset_[0] = raw_offset_[1] = -minus_infinity();
    }
  }

  float reference_[kLaneRows];
  float sum_[kLaneRows];         // this lane's share; the lanes of a row meet in total()
  int ceiling_[kLaneRows];       // the bits of the largest score that the reference still covers
  float raw_limit_[kLaneRows];   // the largest exponent that it covers, with kSparing
  float raw_offset_[kLaneRows];  // infinite where the reference covers nothing
};
