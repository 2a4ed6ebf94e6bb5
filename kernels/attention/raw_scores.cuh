// Scores as 8-bit tensor cores leave them.
#pragma once
#include "attention/accumulator.cuh"
#include "attention/variant.cuh"

// An int8 product is summed on top of this float's bits, and so needs no conversion.
constexpr float kRawZero = kScoreType == Dtype::kInt8 ? 0x1.8p20f : 0.f;
constexpr float kCountsPerRaw = kScoreType == Dtype::kInt8 ? 8.f : 1.f;

DEVICE float counts_of(float raw) { return kRawZero ? raw - kRawZero : raw; }

// From raw scores to true ones, and to exponents.
struct RawUnits {
  float scales[kLaneRows];  // not below zero
  float scale_log2;

  DEVICE float true_score(float raw, int r) const { return counts_of(raw) * scales[r]; }
  DEVICE float factor(int r) const { return scales[r] * scale_log2; }
  DEVICE float offset(float of_true, int r) const {
    return kRawZero ? fmaf(-kRawZero, factor(r), of_true) : of_true;
  }
  // Past this bound, kRawZero times the factor would swamp the offset that it joins.
  DEVICE bool usable(int r) const { return !kRawZero || factor(r) <= 0.125f; }
};

// A lane's largest raw scores, or 0 if that is more. Positive floats order as their bits do, and
// Hopper takes the maximum of three integers in one instruction.
class RawTops {
 public:
  template <class Scores>
  DEVICE explicit RawTops(Scores& scores) {
    scores.for_each(
        [&](float& score, int r, int) { bits_[r] = max(bits_[r], __float_as_int(score)); });
  }

  DEVICE float of_row(int r) const { return __int_as_float(bits_[r]); }

 private:
  int bits_[kLaneRows] = {};
};
