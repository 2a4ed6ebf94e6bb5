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

  // What a weight of 1 comes to in weights(), inverted. e4m3 weights are scaled up, or most would
  // fall among its few subnormal numbers.
  static constexpr float kWeightUnit = kWeightType == Dtype::kE4m3 ? 1.f / 32 : 1.f;

  DEVICE void reset() {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      reference_[r] = minus_infinity();
      sum_[r] = 0.f;
      ceiling_[r] = kNoCeiling;
      raw_offset_[r] = -minus_infinity();
    }
  }

  // Turns scores into weights in place. Masked scores are minus infinity.
  template <bool kFirst, int kKeys>
  DEVICE void absorb(Accumulator<kKeys, Lanes>& scores, float scale_log2) {
    float offset[kLaneRows] = {offset_for(reference_[0], scale_log2),
                               offset_for(reference_[1], scale_log2)};
    must_rescale = false;
    if (kFirst || !kLazy ||
        any_top(scores, kNoCeiling, [&](int top, int r) { return top >= ceiling_[r]; })) {
      raise_reference<kFirst>(scores, scale_log2, offset);
    }
    weigh(scores, [&](float score, int r) { return fmaf(score, scale_log2, offset[r]); });
  }

  // These two are the lazy way for unmasked scores as 8-bit tensor cores leave them, of which
  // widen(score) * factors[r] is an exponent. The first says whether the reference can stand, and
  // says no to a factor of NaN, which must take the place of one below zero.
  template <int kKeys, class Widen>
  DEVICE bool covers_raw(Accumulator<kKeys, Lanes>& scores, Widen widen, int least_bits,
                         const float (&factors)[kLaneRows]) const {
    return !any_top(scores, least_bits, [&](int top, int r) {
      return !(fmaf(widen(__int_as_float(top)), factors[r], raw_offset_[r]) <
               kWeightLog2 + kHeadroom);
    });
  }

  template <int kKeys, class Widen>
  DEVICE void absorb_raw(Accumulator<kKeys, Lanes>& scores, Widen widen,
                         const float (&factors)[kLaneRows]) {
    weigh(scores,
          [&](float score, int r) { return fmaf(widen(score), factors[r], raw_offset_[r]); });
  }

  // In place of those two, for e4m3 weights: weighs first, and tells from the sums whether all fit.
  // If not, nothing has been counted, and mend() is next.
  template <int kKeys, class Widen>
  DEVICE bool try_raw(Accumulator<kKeys, Lanes>& scores, Widen widen,
                      const float (&factors)[kLaneRows]) {
    // Each half of a sum takes few enough weights that it fits if none is above the reference's.
    constexpr int kParts = (kKeys + 95) / 96;
    u32 sums[kParts][kLaneRows], excess = 0;
    keep_pairs(scores, sums, [&](const float* v, int r) {
      auto weight = [&](float raw) {
        return ptx::exp2(fmaf(widen(raw), factors[r], raw_offset_[r]));
      };
      return ptx::pack<Dtype::kFp16>(weight(v[0]), weight(v[1]));
    });
    ptx::pin(scores.values);  // or the moves sink to where the next product waits for them
#pragma unroll
    for (int i = 0; i < kParts * kLaneRows; ++i) {
      excess |= sums[i / kLaneRows][i % kLaneRows] + (0x8000 - kFirstUnfit) * kBothHalves;
    }
    if (ptx::any_lane(excess & 0x8000 * kBothHalves)) return false;
    count_pairs(sums);
    return true;
  }

  // Raises the reference to a row's largest weight, and scales the block's weights down to match.
  // False if they went past what fp16 can restore. The scores are then lost.
  template <int kKeys>
  DEVICE bool mend(Accumulator<kKeys, Lanes>& scores, float scale_log2) {
    u32 tops[kLaneRows] = {};
#pragma unroll
    for (int i = 0; i < scores.kCount; i += 2) {
      u32& top = tops[Lanes::row_of(i)];
      top = __vmaxu2(top, pair_in(scores.values[i]));  // as integers, so that NaN wins
    }
    for (u32& top : tops) top = max(top >> 16, top & 0xffff);
    if (ptx::any_lane(max(tops[0], tops[1]) > kLargestMended)) return false;

    constexpr float kOwnWeight = 1.f / (1 << -kWeightLog2);
    u32 gains[kLaneRows], sums[1][kLaneRows];
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const float top = Lanes::max(ptx::unpack<Dtype::kFp16>(tops[r], 0));
      const float gain = top > kOwnWeight ? kOwnWeight * ptx::reciprocal(top) : 1.f;
      gains[r] = ptx::pack<Dtype::kFp16>(gain, gain);
      rescale[r] = ptx::unpack<Dtype::kFp16>(gains[r], 0);
      sum_[r] *= rescale[r];
      reference_[r] = fmaf(-ptx::log2(rescale[r]), ptx::reciprocal(scale_log2), reference_[r]);
      raw_offset_[r] = offset_for(reference_[r], scale_log2);
    }
    must_rescale = true;
    keep_pairs(scores, sums,
               [&](const float* v, int r) { return ptx::fma_fp16(pair_in(v[0]), gains[r], 0); });
    count_pairs(sums);
    return true;
  }

  // What absorbing has left in `scores`, as an A operand. Cleared scores give zeros.
  template <int kKeys>
  static DEVICE ptx::Fragment weights(const Accumulator<kKeys, Lanes>& scores, int step) {
    if constexpr (kThroughFp16) {
      auto word = [&](int i) {
        const float* v = scores.values + 16 * step + i;
        return __byte_perm(__float_as_uint(v[0]), __float_as_uint(v[4]), 0x7531);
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
    return {reference_[r], Lanes::sum(sum_[r]) * (1 << -kWeightLog2)};
  }

 private:
  // e4m3 weights go by way of fp16, in which they are summed in pairs and hold half the registers.
  // An fp16 below 2 has the bits of the e4m3 that is 256 times as large, one place down.
  static constexpr bool kThroughFp16 = kWeightType == Dtype::kE4m3;
  static constexpr int kWeightLog2 = kThroughFp16 ? -3 : 0;

  // In log2. A ceiling lies kHeadroom above its reference, or at 0 if that is higher and weights of
  // 2^kWidestHeadroom, which still fit the type, cover it.
  static constexpr float kHeadroom = kThroughFp16 ? 0.75f - kWeightLog2 : 8.f;
  static constexpr float kWidestHeadroom = kWeightType == Dtype::kBf16   ? 32.f
                                           : kWeightType == Dtype::kFp16 ? 15.f
                                                                         : kHeadroom;
  static constexpr float kLargestFusedOffset = 1024.f;
  static constexpr int kNoCeiling = -0x7fffffff - 1;

  // The bits of fp16 weights: one just past the headroom, and 1024, whose gain is still normal.
  static constexpr u32 kFirstUnfit = 0x3ec0, kLargestMended = 0x6400, kBothHalves = 0x00010001;

  static DEVICE float offset_for(float reference, float scale_log2) {
    return kWeightLog2 ? fmaf(-reference, scale_log2, kWeightLog2) : -reference * scale_log2;
  }

  // Leaves pair_of(two neighbours, their row) in the first of them, moved so that the upper byte of
  // each half is its e4m3, rounded.
  template <int kKeys, int kParts, class PairOf>
  static DEVICE void keep_pairs(Accumulator<kKeys, Lanes>& scores, u32 (&sums)[kParts][kLaneRows],
                                PairOf pair_of) {
#pragma unroll
    for (int i = 0; i < scores.kCount; i += 2) {
      float* v = scores.values + i;
      const int r = Lanes::row_of(i), turn = i / (2 * kLaneRows);
      const u32 pair = pair_of(v, r);
      u32& sum = sums[turn % kParts][r];
      sum = turn < kParts ? pair : ptx::add_fp16(sum, pair);
      v[0] = __uint_as_float(2 * pair + 0x80 * kBothHalves);
    }
  }

  static DEVICE u32 pair_in(float kept) { return (__float_as_uint(kept) - 0x80 * kBothHalves) / 2; }

  template <int kParts>
  DEVICE void count_pairs(const u32 (&sums)[kParts][kLaneRows]) {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      u32 sum = sums[0][r];
#pragma unroll
      for (int part = 1; part < kParts; ++part) sum = ptx::add_fp16(sum, sums[part][r]);
      sum_[r] += ptx::unpack<Dtype::kFp16>(sum, 0) + ptx::unpack<Dtype::kFp16>(sum, 1);
    }
  }

  template <int kKeys, class Exponent>
  DEVICE void weigh(Accumulator<kKeys, Lanes>& scores, Exponent exponent) {
    if constexpr (kThroughFp16) {
      u32 sums[1][kLaneRows];
      keep_pairs(scores, sums, [&](const float* v, int r) {
        return ptx::pack<Dtype::kFp16>(ptx::exp2(exponent(v[0], r)), ptx::exp2(exponent(v[1], r)));
      });
      count_pairs(sums);
    } else {
      scores.for_each([&](float& score, int r, int) {
        score = ptx::exp2(exponent(score, r));
        sum_[r] += score;
      });
    }
  }

  // Positive floats order as their bits do, and Hopper takes the maximum of three integers in one
  // instruction. That needs a ceiling of 0 or more; a row with kNoCeiling always says yes.
  template <int kKeys, class Passes>
  static DEVICE bool any_top(Accumulator<kKeys, Lanes>& scores, int least_bits, Passes passes) {
    int top[kLaneRows] = {least_bits, least_bits};
    scores.for_each([&](float& score, int r, int) { top[r] = max(top[r], __float_as_int(score)); });
    return ptx::any_lane(passes(top[0], 0) | passes(top[1], 1));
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
      raw_offset_[r] = offset_for(top[r], scale_log2);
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
  float raw_offset_[kLaneRows];  // infinite where the reference covers nothing
};
