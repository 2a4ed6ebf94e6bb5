// Accesses to global memory that need more than plain C++.
#pragma once
#include "ptx/base.cuh"

namespace ptx {

constexpr int kLineBytes = 128;

// For what is read once, and does not change during the launch. It is volatile so that the loads
// go out where they are written, and not just before their first use.
template <int kWords>
DEVICE void load_once(u32* words, const void* source) {
  static_assert(4 % kWords == 0, "a load takes 4, 8 or 16 bytes");
  if constexpr (kWords == 1) {
    asm volatile("ld.global.nc.L1::no_allocate.L2::128B.u32 %0, [%1];"
                 : "=r"(words[0])
                 : "l"(source));
  } else if constexpr (kWords == 4) {
    asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(source));
  } else {
    asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v2.u32 {%0, %1}, [%2];"
                 : "=r"(words[0]), "=r"(words[1])
                 : "l"(source));
  }
}

DEVICE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// For what other blocks of this launch wrote.
template <class T>
DEVICE T load_from_l2(const T* source) {
  return __ldcg(source);
}

// Worked out where it is made, and not just before its first use.
template <class T>
class GlobalPointer {
 public:
  DEVICE explicit GlobalPointer(T* address) : address_(address) {
    asm volatile("" : "+l"(address_));
  }

  DEVICE T* get() const { return address_; }
  DEVICE void store(int index, T value) const { __stwb(address_ + index, value); }

 private:
  T* address_;
};

// Adds this many floats or else one, each atomically.
constexpr int kWidestAdd = kArch >= 90 ? 4 : 1;

template <int kCount = kWidestAdd>
DEVICE void add_to_global(float* target, const float* values) {
  if constexpr (kCount == 4) {
    asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(target),
                 "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
  } else {
    asm volatile("red.relaxed.gpu.global.add.f32 [%0], %1;" ::"l"(target), "f"(values[0]));
  }
}

// A counter by which blocks hand data to one another. The data may also be read or written by TMA.
DEVICE void count_release(u32* counter) {
  asm volatile("fence.proxy.async.global; red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter)
               : "memory");
}

DEVICE u32 load_acquire(const u32* counter) {
  u32 count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1]; fence.proxy.async.global;"
               : "=r"(count)
               : "l"(counter)
               : "memory");
  return count;
}

DEVICE void pause_for_other_blocks() { asm volatile("nanosleep.u32 32;"); }

}  // namespace ptx
