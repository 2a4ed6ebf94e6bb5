#pragma once
#include "ptx/base.cuh"

namespace ptx {

constexpr int kLineBytes = 128;

template <int kWords>
void load_once(u32* words, const void* source) {
  const u64 address = reinterpret_cast<u64>(source);
  if (address % (4 * kWords)) emu::fail("a load is misaligned");
  __builtin_memcpy(words, emu::global_bytes(address, 4 * kWords), 4 * kWords);
}

inline void prefetch_line(const void* address) {
  emu::global_bytes(reinterpret_cast<u64>(address), 1);
}

template <class T>
T load_from_l2(const T* source) {
  return *reinterpret_cast<T*>(emu::global_bytes(reinterpret_cast<u64>(source), sizeof(T)));
}

}  // namespace ptx
