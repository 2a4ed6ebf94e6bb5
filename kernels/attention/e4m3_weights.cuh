// The way from an exponent to an e4m3 weight. It leads through pairs of fp16, which hold half the
// registers and can be summed two at a time.
#pragma once
#include "ptx/math.cuh"

// The special-function unit does the exponentials, and limits small head dims. Both of these trade
// its time against that of the other units.
struct E4m3Recipe {
  bool converts = false;  // rounds by the conversion instruction, and not by integer arithmetic
  int rough_eighths = 0;  // the share of weights that may take rough_exp2()
};

template <E4m3Recipe kRecipe>
struct E4m3Weights {
  // The fp16 that becomes an e4m3 of 256. An fp16 below 2 has the bits of the e4m3 that is 256
  // times as large, one place down.
  static constexpr int kLog2Of256 = kRecipe.converts ? 8 : 0;

  static constexpr bool may_be_rough(int column) {
    return column / 8 * kRecipe.rough_eighths % 8 < kRecipe.rough_eighths;
  }

  // 2^(score * factor + offset) of two scores, for weights within e4m3's range. It is exact at
  // whole exponents and else within 1%, where the rounding that follows errs by up to 6%.
  static DEVICE u32 rough_exp2(float low, float high, float factor, float offset) {
    // Below 2^-13, fp16 counts evenly. So converting gives the lifted exponent in 64ths, or else 0.
    constexpr float kUnit = 0x1p-18f, kLift = 27 - kLog2Of256 + 27.f / 64;
    factor *= kUnit, offset = fmaf(offset, kUnit, kLift * kUnit);
    const u32 bits =
        16 * ptx::pack_fp16_or_zero(fmaf(low, factor, offset), fmaf(high, factor, offset));
    // Its whole part is now an fp16's exponent, and its fraction f the mantissa. (1 + f)^2 + 1.98
    // is in proportion to 2^f, and 4 at f = 27/64. That comes out scaled down by the lift.
    constexpr u32 kMantissas = 0x03ff03ff, kDoubling = 0x04000400;
    constexpr u32 kRootExponent = (8 + kLog2Of256 / 2) * kDoubling;
    constexpr u32 kAddend = 0x07ea07ea + kLog2Of256 * kDoubling;
    const u32 root = ptx::select_bits(kMantissas, bits, kRootExponent);
    return ptx::multiply_fp16(ptx::fma_fp16(root, root, kAddend), bits & ~kMantissas);
  }

  // What to keep of a pair for word(). Integer arithmetic leaves each e4m3 in its half's top byte.
  static DEVICE u32 kept(u32 pair) { return kRecipe.converts ? pair : 2 * pair + 0x00800080; }

  static DEVICE u32 word(u32 low, u32 high) {
    if constexpr (kRecipe.converts) return ptx::narrow_to_e4m3(low, high);
    return __byte_perm(low, high, 0x7531);
  }
};
