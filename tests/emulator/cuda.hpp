// The parts of the CUDA language that the kernels use. It is included ahead of each of them.
#pragma once
#include "runtime/emulator.hpp"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__
#define threadIdx emu::thread_index
#define blockIdx emu::block_index
#define blockDim emu::block_size
#define gridDim emu::grid_size

struct alignas(16) uint4 {
  unsigned x, y, z, w;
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
inline float fabsf(float x) { return __builtin_fabsf(x); }
// The product of two floats is exact in a double.
inline float fmaf(float a, float b, float c) { return static_cast<double>(a) * b + c; }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }

inline void __syncthreads() { emu::barrier(0, blockDim.x, true); }

inline unsigned atomicInc(unsigned* counter, unsigned last) {
  emu::global_bytes(reinterpret_cast<emu::u64>(counter), 4);
  const unsigned old = *counter;
  *counter = old >= last ? 0 : old + 1;
  return old;
}

// Defines the function that the emulator calls for each thread.
#define EMU_ENTRY(kernel)                                   \
  template <class Params>                                   \
  static void call(void (*function)(Params), void* bytes) { \
    function(*static_cast<Params*>(bytes));                 \
  }                                                         \
  extern "C" void emu_entry(void* parameters) { call(kernel, parameters); }
