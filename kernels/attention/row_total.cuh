// What a softmax knows of a row when it is done with some of its keys.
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
  // For a reference in the LSE's own unit. No finite one overflows.
  DEVICE float natural_lse() const { return fmaf(ptx::log2(sum), kLn2, reference); }
};
