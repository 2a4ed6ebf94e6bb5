// Plain C++ for the kernels that judge the families. It shares nothing with them, so that one
// mistake cannot hide in both. All tensors are dense, and the capitals are given.
#pragma once

using Half = unsigned short;  // the bits of an fp16 or a bf16
using Index = long long;

constexpr int kDim = HEAD_DIM, kValueDim = VALUE_DIM;
constexpr int kLanes = 32;

struct Shape {
  int batch, heads, kv_heads, q_len, kv_len, causal;

  // These count vectors, not values.
  __device__ Index q_row(Index b, Index row, int head) const {
    return (b * q_len + row) * heads + head;
  }
  __device__ Index kv_row(Index b, Index key, int head) const {
    return (b * kv_len + key) * kv_heads + head / (heads / kv_heads);
  }
  __device__ int visible_keys(int row) const {
    return causal ? min(max(row + kv_len - q_len + 1, 0), kv_len) : kv_len;
  }
};

__device__ inline float infinity() { return __uint_as_float(0x7f800000u); }

__device__ inline float widen(Half bits) {
  if (BF16) return __uint_as_float(static_cast<unsigned>(bits) << 16);
  const unsigned sign = (bits & 0x8000u) << 16, magnitude = (bits & 0x7fffu) << 13;
  if ((bits & 0x7c00u) == 0x7c00u) return __uint_as_float(sign | magnitude | 0x7f800000u);
  return __uint_as_float(sign | magnitude) * 0x1p112f;  // rebiases normals and subnormals alike
}

// Rounds to nearest, ties to even.
__device__ inline Half narrow(float value) {
  if (value != value) return 0x7fff;
  const unsigned bits = __float_as_uint(value);
  if (BF16) return (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
  const unsigned sign = bits >> 16 & 0x8000u;
  if (fabsf(value) < 0x1p-14f) return sign | static_cast<unsigned>(rintf(fabsf(value) * 0x1p24f));
  const unsigned rebiased = (bits & 0x7fffffffu) - (112u << 23);
  return sign | min((rebiased + 0xfffu + (rebiased >> 13 & 1)) >> 13, 0x7c00u);
}

__device__ inline float sum_over_lanes(float value) {
  for (int step = 1; step < kLanes; step *= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
}

__device__ inline float max_over_lanes(float value) {
  for (int step = 1; step < kLanes; step *= 2) {
    value = fmaxf(value, __shfl_xor_sync(~0u, value, step));
  }
  return value;
}

// The output function of SplitMix64.
__device__ inline unsigned long long scramble(unsigned long long x) {
  x *= 0x9e3779b97f4a7c15ull;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ x >> 27) * 0x94d049bb133111ebull;
  return x ^ x >> 31;
}

__device__ inline Index thread_index() {
  return static_cast<Index>(blockIdx.x) * blockDim.x + threadIdx.x;
}
__device__ inline Index thread_count() { return static_cast<Index>(gridDim.x) * blockDim.x; }
