// The parts of the CUDA language that the kernels use. It is included ahead of each of them.
#pragma once
#include "runtime/emulator.hpp"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__
#define __cluster_dims__(...)
#define __shared__
#define threadIdx emu::thread_index
#define blockIdx emu::block_index
#define blockDim emu::block_size
#define gridDim emu::grid_size

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

struct alignas(8) uint2 {
  unsigned x, y;
};

struct alignas(16) float4 {
  float x, y, z, w;
};

struct alignas(8) float2 {
  float x, y;
};

// As in CUDA, mixing signed and unsigned gives unsigned.
template <class A, class B>
auto min(A a, B b) -> decltype(a + b) {
  return static_cast<decltype(a + b)>(a) < static_cast<decltype(a + b)>(b) ? a : b;
}

template <class A, class B>
auto max(A a, B b) -> decltype(a + b) {
  return static_cast<decltype(a + b)>(a) < static_cast<decltype(a + b)>(b) ? b : a;
}

inline float fmaxf(float a, float b) { return a != a || b > a ? b : a; }
inline float fminf(float a, float b) { return a != a || b < a ? b : a; }
inline float fabsf(float x) { return __builtin_fabsf(x); }
// The product of two floats is exact in a double.
inline float fmaf(float a, float b, float c) { return static_cast<double>(a) * b + c; }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float expf(float x) { return __builtin_expf(x); }
inline float logf(float x) { return __builtin_logf(x); }
inline float tanhf(float x) { return __builtin_tanhf(x); }
inline float sqrtf(float x) { return __builtin_sqrtf(x); }
inline float rintf(float x) { return __builtin_rintf(x); }
inline float cospif(float x) { return __builtin_cos(3.141592653589793 * x); }

inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const emu::u64 bytes = static_cast<emu::u64>(high) << 32 | low;
  unsigned word = 0;
  for (int i = 0; i < 4; ++i) word |= (bytes >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return word;
}

inline float __shfl_xor_sync(unsigned, float value, int lane_mask) {
  return __uint_as_float(emu::shuffle(__float_as_uint(value), threadIdx.x % 32 ^ lane_mask));
}

inline void __syncthreads() { emu::barrier(0, blockDim.x, true); }

inline unsigned atomicInc(unsigned* counter, unsigned last) {
  emu::global_bytes(reinterpret_cast<emu::u64>(counter), 4);
  const unsigned old = *counter;
  *counter = old >= last ? 0 : old + 1;
  return old;
}

inline void atomicAdd(float* target, float value) { *target += value; }
inline void atomicMax(emu::u64* target, emu::u64 value) { *target = max(*target, value); }

#ifndef CLUSTER
#define CLUSTER 1
#endif
extern "C" unsigned emu_cluster() { return CLUSTER; }

template <class Params>
void emu_call(void (*function)(Params), void* bytes) {
  function(*static_cast<Params*>(bytes));
}

// Defines the function that the emulator calls for each thread of a kernel.
#define EMU_ENTRY(name, kernel) \
  extern "C" void emu_##name(void* parameters) { emu_call(kernel, parameters); }
