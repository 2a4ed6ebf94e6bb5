#pragma once
#include "ptx/matrix.cuh"

namespace ptx {

template <Dtype kDtype>
void mma(float* d, const Fragment& a, const Fragment& b) {
  emu::mma(kDtype, d, nullptr, a.pairs, b.pairs);
}

template <Dtype kDtype>
void mma_octet(float* d, const Fragment& a, u32 b0, u32 b1) {
  float both[8] = {d[0], d[1], d[2], d[3]};
  mma<kDtype>(both, a, {b0, b1, 0, 0});
  __builtin_memcpy(d, both, 4 * sizeof(float));
}

inline void mma_fp16(Fragment& d, const Fragment& a, const Fragment& b) {
  emu::mma(Dtype::kFp16, nullptr, d.pairs, a.pairs, b.pairs);
}

}  // namespace ptx
