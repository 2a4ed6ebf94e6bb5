// A warp's matrix products on mma.sync, for several slabs of 16 rows at once.
#pragma once
#include "attention/accumulator.cuh"
#include "ptx/mma.cuh"

// sums += a * b, where a(slab, step) and b(step, n) give 16 x 16 blocks. Each block of b serves
// every slab. fp16 accumulators last for this one product, and are then added in fp32.
template <Dtype kType, int kSteps, bool kFp16Sums = false, int kColumns, int kSlabs, class A,
          class B>
DEVICE void multiply(Accumulator<kColumns> (&sums)[kSlabs], A a, B b) {
  constexpr int kBlocks = Accumulator<kColumns>::kFragments;
  ptx::Fragment partial[kSlabs][kFp16Sums ? kBlocks : 1] = {};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    ptx::Fragment left[kSlabs];
#pragma unroll
    for (int s = 0; s < kSlabs; ++s) left[s] = a(s, step);
#pragma unroll
    for (int n = 0; n < kBlocks; ++n) {
      const ptx::Fragment right = b(step, n);
#pragma unroll
      for (int s = 0; s < kSlabs; ++s) {
        if constexpr (kFp16Sums) {
          ptx::mma_fp16(partial[s][n], left[s], right);
        } else {
          ptx::mma<kType>(sums[s].values + 8 * n, left[s], right);
        }
      }
    }
  }
  if constexpr (kFp16Sums) {
#pragma unroll
    for (int s = 0; s < kSlabs; ++s) {
#pragma unroll
      for (int i = 0; i < 8 * kBlocks; ++i) {
        sums[s].values[i] += ptx::unpack<Dtype::kFp16>(partial[s][i / 8].pairs[i / 2 % 4], i % 2);
      }
    }
  }
}

// The same for one slab, where a(step) gives its block.
template <Dtype kType, int kSteps, int kColumns, class A, class B>
DEVICE void multiply(Accumulator<kColumns>& sums, A a, B b) {
  multiply<kType, kSteps>(
      reinterpret_cast<Accumulator<kColumns>(&)[1]>(sums), [&](int, int step) { return a(step); },
      b);
}
