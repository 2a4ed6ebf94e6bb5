#pragma once
#include "ptx/base.cuh"

namespace ptx {

inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? x * 0.f : x; }
inline float exp2(float x) { return flushed(__builtin_exp2f(x)); }
inline float log2(float x) { return __builtin_log2f(flushed(x)); }
inline float reciprocal(float x) { return flushed(1.f / flushed(x)); }

template <Dtype kDtype>
u32 pack(float low, float high) {
  return emu::narrow(kDtype, low) | emu::narrow(kDtype, high) << 16;
}

inline float unpack_fp16(u32 pair, int half) { return emu::widen(Dtype::kFp16, pair >> 16 * half); }

}  // namespace ptx
