// Moves four 8 x 8 matrices of 16-bit values between shared memory and a warp's registers.
// Lanes 8j to 8j + 7 pass the addresses of matrix j's rows, and lane l holds two neighbours from
// row l / 4 of each.
#pragma once
#include "ptx/warp.cuh"

namespace ptx {

struct Fragment {
  u32 pairs[4];
};

// For GPUs without ldmatrix or stmatrix: the address of an element, from the lane with its row.
DEVICE u32 element_address(const void* own_row, int matrix, int row, int column) {
  return __shfl_sync(kAllLanes, shared_address(own_row), 8 * matrix + row) + 2 * column;
}

template <bool kTranspose = false>
DEVICE Fragment load_matrix(const void* row) {
  Fragment f;
  if constexpr (kArch >= 75 && kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.pairs[0]), "=r"(f.pairs[1]), "=r"(f.pairs[2]), "=r"(f.pairs[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else if constexpr (kArch >= 75) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.pairs[0]), "=r"(f.pairs[1]), "=r"(f.pairs[2]), "=r"(f.pairs[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    const int across = threadIdx.x % kWarpSize / 4, along = threadIdx.x % 4 * 2;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if constexpr (kTranspose) {
        asm volatile(
            "{.reg .b16 a, b; ld.shared.b16 a, [%1]; ld.shared.b16 b, [%2]; mov.b32 %0, {a, b};}"
            : "=r"(f.pairs[j])
            : "r"(element_address(row, j, along, across)),
              "r"(element_address(row, j, along + 1, across))
            : "memory");
      } else {
        asm volatile("ld.shared.b32 %0, [%1];"
                     : "=r"(f.pairs[j])
                     : "r"(element_address(row, j, across, along))
                     : "memory");
      }
    }
  }
  return f;
}

// One such matrix, in registers. From Turing on.
DEVICE u32 transpose_matrix(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

template <bool kTranspose = false>
DEVICE void store_matrix(void* row, const Fragment& f) {
  if constexpr (kArch >= 90 && kTranspose) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     shared_address(row)),
                 "r"(f.pairs[0]), "r"(f.pairs[1]), "r"(f.pairs[2]), "r"(f.pairs[3])
                 : "memory");
  } else if constexpr (kArch >= 90) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     shared_address(row)),
                 "r"(f.pairs[0]), "r"(f.pairs[1]), "r"(f.pairs[2]), "r"(f.pairs[3])
                 : "memory");
  } else {
    const int across = threadIdx.x % kWarpSize / 4, along = threadIdx.x % 4 * 2;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      asm volatile("st.shared.b32 [%0], %1;" ::"r"(element_address(row, j, across, along)),
                   "r"(kTranspose ? transpose_matrix(f.pairs[j]) : f.pairs[j])
                   : "memory");
    }
  }
}

// A plain load would be hoisted out of its loop, into the registers that it is meant to spare.
DEVICE uint4 load_shared(const uint4* source) {
  uint4 words;
  asm volatile("ld.volatile.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(shared_address(source))
               : "memory");
  return words;
}

// Stops the compiler from moving reads and writes of these registers past this point. It does not
// know that wgmma is asynchronous, so every fence and wait needs this.
template <int kCount>
DEVICE void pin(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int kCount>
DEVICE void pin(u32 (&words)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(words[i])::"memory");
}

template <int kCount>
DEVICE void pin(Fragment (&fragments)[kCount]) {
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) {
    asm volatile("" : "+r"(fragments[i / 4].pairs[i % 4])::"memory");
  }
}

}  // namespace ptx
