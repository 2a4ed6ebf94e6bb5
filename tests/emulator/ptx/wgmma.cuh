#pragma once
#include "ptx/descriptor.cuh"  // the real one: it holds no PTX
#include "ptx/matrix.cuh"

namespace ptx {

template <Dtype kDtype, int kN, Dtype kSum = kDtype>
struct Wgmma {
  template <WgmmaOptions kOptions>
  static void run(float (&d)[kN / 2], MatrixDescriptor a, MatrixDescriptor b) {
    issue(kOptions, d, nullptr, a.bits(), b);
  }

  // The registers are read when the wgmma completes, so overwriting them early shows.
  template <WgmmaOptions kOptions>
  static void run(float (&d)[kN / 2], const Fragment& a, MatrixDescriptor b) {
    issue(kOptions, d, a.pairs, 0, b);
  }

  static void issue(WgmmaOptions o, float* d, const u32* registers, u64 a, MatrixDescriptor b) {
    emu::wgmma_issue({kDtype, kN, o.accumulate, o.negate, o.transpose_a, o.transpose_b, d,
                      registers, a, b.bits()});
  }
};

inline void wgmma_fence() {}
inline void wgmma_commit() { emu::wgmma_commit(); }

template <int kPending>
void wgmma_wait() {
  emu::wgmma_wait(kPending);
}

}  // namespace ptx
