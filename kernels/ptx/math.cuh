// Approximate transcendentals and packing.
#pragma once
#include "ptx/base.cuh"

namespace ptx {

DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float tanh(float x) {
  if constexpr (kArch >= 75) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
  } else {
    return tanhf(x);
  }
}

// cvt puts its first source in the high half.
template <Dtype kDtype>
DEVICE u32 pack(float low, float high) {
  u32 pair;
  if constexpr (kDtype == Dtype::kBf16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else if constexpr (kArch >= 80) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("{.reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
        : "=r"(pair)
        : "f"(low), "f"(high));
  }
  return pair;
}

template <Dtype kDtype>
DEVICE float unpack(u32 pair, int half) {
  if constexpr (kDtype == Dtype::kBf16)
    return __int_as_float(half ? pair & 0xffff0000u : pair << 16);
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<u16>(pair >> 16 * half)));
  return value;
}

// In one instruction, which the compiler would split where two operands are constants.
DEVICE u32 select_bits(u32 mask, u32 where_set, u32 where_clear) {
  asm("lop3.b32 %0, %0, %1, %2, 0xe2;" : "+r"(where_set) : "r"(mask), "r"(where_clear));
  return where_set;
}

// On pairs.
DEVICE u32 fma_fp16(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

DEVICE u32 add_fp16(u32 a, u32 b) {
  asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

DEVICE u32 multiply_fp16(u32 a, u32 b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// From Ampere on. Whatever is negative becomes zero.
DEVICE u32 pack_fp16_or_zero(float low, float high) {
  u32 pair;
  asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// From Ada on. Whatever lies past 448 becomes 448.
DEVICE u32 pack_e4m3(float a, float b, float c, float d) {
  u32 bytes;
  asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      " cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high};}"
      : "=r"(bytes)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return bytes;
}

// The same for two pairs of fp16.
DEVICE u32 narrow_to_e4m3(u32 low, u32 high) {
  u32 bytes;
  asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f16x2 low, %1;"
      " cvt.rn.satfinite.e4m3x2.f16x2 high, %2; mov.b32 %0, {low, high};}"
      : "=r"(bytes)
      : "r"(low), "r"(high));
  return bytes;
}

// The low or high two bytes of a word to a pair of fp16, from Ada on. A shift in place of the move
// would cost an instruction.
DEVICE u32 widen_e4m3(u32 word, int half) {
  u16 low, high;
  u32 pair;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(word));
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(half ? high : low));
  return pair;
}

}  // namespace ptx
