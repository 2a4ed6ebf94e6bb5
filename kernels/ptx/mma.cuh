// A warp's matrix product, d += a * b, 16 x 16 x 16, in the layouts of Ampere's m16n8k16.
// b's first two pairs are columns 0 to 7, and its last two are columns 8 to 15. With 8-bit
// operands, each pair is four values.
#pragma once
#include "ptx/matrix.cuh"

namespace ptx {

#define MMA_FP32(K, TYPE, d, a, b0, b1)                                  \
  asm("mma.sync.aligned.m16n8" K ".row.col.f32." TYPE "." TYPE           \
      ".f32"                                                             \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                   \
      : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), "r"(b0), "r"(b1))

struct Products {
  float values[8];
};

// Volta's m8n8k4 is four 8 x 8 products, one for each set of lanes that share bits 2 and 3. Here
// each takes a quarter of the tile. Rows and columns are dealt out so that a lane ends up with
// exactly the eight results that belong to the lane whose number has bits 0 and 2 swapped.
// Inlining its 40 shuffles at every use would take ptxas half a minute.
__device__ __noinline__ inline Products multiply_by_quarters(Fragment a, Fragment b) {
  auto bit = [](int index) { return threadIdx.x >> index & 1; };
  auto fetch = [](u32 first, u32 second, int source_lane, bool take_second) {
    first = __shfl_sync(kAllLanes, first, source_lane);
    second = __shfl_sync(kAllLanes, second, source_lane);
    return take_second ? second : first;
  };
  const int row = bit(0) | bit(3) << 1 | bit(4) << 2, column = bit(0) | bit(2) << 1 | bit(1) << 2;
  float c[8] = {};
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    asm("mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32 {%0, %1, %2, %3, %4, %5, %6, %7},"
        " {%8, %9}, {%10, %11}, {%0, %1, %2, %3, %4, %5, %6, %7};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]), "+f"(c[4]), "+f"(c[5]), "+f"(c[6]),
          "+f"(c[7])
        : "r"(fetch(a.pairs[0], a.pairs[1], 4 * row + k, bit(1))),
          "r"(fetch(a.pairs[2], a.pairs[3], 4 * row + k, bit(1))),
          "r"(fetch(b.pairs[0], b.pairs[2], 4 * column + k, bit(4))),
          "r"(fetch(b.pairs[1], b.pairs[3], 4 * column + k, bit(4))));
  }
  const int partner = (threadIdx.x & 0b11010) | bit(0) << 2 | bit(2);
  Products own;
#pragma unroll
  for (int i = 0; i < 8; ++i) own.values[i] = __shfl_sync(kAllLanes, c[i], partner);
  return own;
}

DEVICE void mma_int8(int* d, const Fragment& a, u32 b0, u32 b1) {
  if constexpr (kArch >= 80) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
        : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), "r"(b0), "r"(b1));
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
          : "+r"(d[i % 2 * 2]), "+r"(d[i % 2 * 2 + 1])
          : "r"(a.pairs[i]), "r"(i / 2 ? b1 : b0));
    }
  }
}

// Eight of the columns, in four accumulators: fp32 or, for int8, the bits of int32. From Turing on.
template <Dtype kDtype>
DEVICE void mma_octet(float* d, const Fragment& a, u32 b0, u32 b1) {
  static_assert(kArch >= 80 || kDtype != Dtype::kBf16, "bf16 needs Ampere");
  static_assert(kArch >= 89 || kDtype != Dtype::kE4m3, "e4m3 needs Ada");
  if constexpr (kDtype == Dtype::kInt8) {
    mma_int8(reinterpret_cast<int*>(d), a, b0, b1);
  } else if constexpr (kDtype == Dtype::kE4m3) {
    MMA_FP32("k32", "e4m3", d, a, b0, b1);
  } else if constexpr (kDtype == Dtype::kBf16) {
    MMA_FP32("k16", "bf16", d, a, b0, b1);
  } else if constexpr (kArch >= 80) {
    MMA_FP32("k16", "f16", d, a, b0, b1);
  } else {
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
          " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
          : "r"(a.pairs[2 * k]), "r"(a.pairs[2 * k + 1]), "r"(k ? b1 : b0));
    }
  }
}

// Eight accumulators.
template <Dtype kDtype>
DEVICE void mma(float* d, const Fragment& a, const Fragment& b) {
  if constexpr (kArch < 75) {
    static_assert(kArch >= 75 || kDtype == Dtype::kFp16, "bf16 needs Ampere");
    const Products products = multiply_by_quarters(a, b);
#pragma unroll
    for (int i = 0; i < 8; ++i) d[i] += products.values[i];
  } else {
#pragma unroll
    for (int n = 0; n < 2; ++n) mma_octet<kDtype>(d + 4 * n, a, b.pairs[2 * n], b.pairs[2 * n + 1]);
  }
}

// Four pairs of fp16 accumulators, from Turing on. Consumer cards run this at twice the rate.
DEVICE void mma_fp16(Fragment& d, const Fragment& a, const Fragment& b) {
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    if constexpr (kArch >= 80) {
      asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16"
          " {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, %1};"
          : "+r"(d.pairs[2 * n]), "+r"(d.pairs[2 * n + 1])
          : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), "r"(b.pairs[2 * n]),
            "r"(b.pairs[2 * n + 1]));
    } else {
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        asm("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3}, {%4}, {%0, %1};"
            : "+r"(d.pairs[2 * n]), "+r"(d.pairs[2 * n + 1])
            : "r"(a.pairs[2 * k]), "r"(a.pairs[2 * k + 1]), "r"(b.pairs[2 * n + k]));
      }
    }
  }
}

}  // namespace ptx
