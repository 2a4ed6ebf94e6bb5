// The types of a KV cache. One of 8 bits meets the tensor cores as fp16.
#pragma once
#include "attention/variant.cuh"
#include "ptx/global.cuh"
#include "ptx/math.cuh"

enum class CacheType { k16Bit, kE4m3, kInt8 };

constexpr CacheType kCacheType = CACHE_TYPE;
constexpr bool k8BitCache = kCacheType != CacheType::k16Bit;
constexpr int kCacheBytes = k8BitCache ? 1 : 2;
constexpr Dtype kMathType = k8BitCache ? Dtype::kFp16 : kDtype;

// The low or high two bytes of a word, as a pair of fp16. Every value is exact.
DEVICE u32 widen_bytes(u32 word, int half) {
  constexpr u32 kOnes = 0x3c003c00, k256s = 0x5c005c00, kMinus1152s = 0xe480e480;
  if constexpr (kCacheType == CacheType::kInt8) {
    // 0x6400 is 1024, whose last place is 1.
    const u32 biased = __byte_perm(word ^ 0x80808080u, 0x64, half ? 0x4342 : 0x4140);
    return ptx::fma_fp16(biased, kOnes, kMinus1152s);
  } else if constexpr (kArch >= 89) {
    return ptx::widen_e4m3(word, half);
  } else {
    // With the fields in place, the exponent's bias is 8 too large.
    const u32 spread = __byte_perm(word, 0, half ? 0x3424 : 0x1404);
    return ptx::fma_fp16(spread & 0x80008000u | spread >> 1 & 0x3f803f80u, k256s, 0);
  }
}

DEVICE uint4 widen_chunk(u32 low, u32 high) {
  return {widen_bytes(low, 0), widen_bytes(low, 1), widen_bytes(high, 0), widen_bytes(high, 1)};
}

// bf16 queries follow it to fp16, whose range is narrower. This power of two brings a row's largest
// value to about 2^13.
DEVICE float fp16_gain(float largest) {
  constexpr int kBias = 127, kMantissaBits = 23, kTarget = 13;
  const int excess = max((__float_as_int(largest) >> kMantissaBits) - kBias - kTarget, 1 - kBias);
  return __int_as_float((kBias - excess) << kMantissaBits);
}

// Exact, for a power of two.
DEVICE float inverse_of_power(float power) {
  return __int_as_float(0x7f000000 - __float_as_int(power));
}

template <int kBytes>
DEVICE void prefetch_row(const void* row) {
#pragma unroll
  for (int offset = 0; offset < kBytes; offset += ptx::kLineBytes) {
    ptx::prefetch_line(static_cast<const char*>(row) + offset);
  }
}
