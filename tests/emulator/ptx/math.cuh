#pragma once
#include "ptx/base.cuh"

namespace ptx {

inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? x * 0.f : x; }
inline float exp2(float x) { return flushed(__builtin_exp2f(x)); }
inline float log2(float x) { return __builtin_log2f(flushed(x)); }
inline float reciprocal(float x) { return flushed(1.f / flushed(x)); }
inline float tanh(float x) { return __builtin_tanhf(x); }

template <Dtype kDtype>
u32 pack(float low, float high) {
  return emu::narrow(kDtype, low) | emu::narrow(kDtype, high) << 16;
}

template <Dtype kDtype>
float unpack(u32 pair, int half) {
  return emu::widen(kDtype, pair >> 16 * half);
}

inline u32 select_bits(u32 mask, u32 where_set, u32 where_clear) {
  return where_set & mask | where_clear & ~mask;
}

inline u32 fma_fp16(u32 a, u32 b, u32 c) {
  auto own = [&](int half) {
    constexpr Dtype kHalf = Dtype::kFp16;
    return fmaf(unpack<kHalf>(a, half), unpack<kHalf>(b, half), unpack<kHalf>(c, half));
  };
  return pack<Dtype::kFp16>(own(0), own(1));
}

inline u32 add_fp16(u32 a, u32 b) { return fma_fp16(a, 0x3c003c00, b); }

inline u32 multiply_fp16(u32 a, u32 b) { return fma_fp16(a, b, 0x80008000); }

inline u32 pack_fp16_or_zero(float low, float high) {
  return pack<Dtype::kFp16>(low <= 0.f ? 0.f : low, high <= 0.f ? 0.f : high);
}

inline u32 pack_e4m3(float a, float b, float c, float d) {
  auto byte = [](float value) { return emu::narrow(Dtype::kE4m3, value); };
  return byte(a) | byte(b) << 8 | byte(c) << 16 | byte(d) << 24;
}

inline u32 narrow_to_e4m3(u32 low, u32 high) {
  constexpr auto half = unpack<Dtype::kFp16>;
  return pack_e4m3(half(low, 0), half(low, 1), half(high, 0), half(high, 1));
}

inline u32 widen_e4m3(u32 word, int half) {
  const u16 bytes = word >> 16 * half;
  return pack<Dtype::kFp16>(emu::widen(Dtype::kE4m3, bytes), emu::widen(Dtype::kE4m3, bytes >> 8));
}

}  // namespace ptx
