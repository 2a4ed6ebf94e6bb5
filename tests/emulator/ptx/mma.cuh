#pragma once
#include "ptx/matrix.cuh"

namespace ptx {

template <Dtype kDtype>
void mma(float* d, const Fragment& a, const Fragment& b) {
  emu::mma(kDtype, d, nullptr, a.pairs, b.pairs);
}

inline void mma_fp16(Fragment& d, const Fragment& a, const Fragment& b) {
  emu::mma(Dtype::kFp16, nullptr, d.pairs, a.pairs, b.pairs);
}

}  // namespace ptx
