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

template <class T>
class GlobalPointer {
 public:
  explicit GlobalPointer(T* address) : address_(address) {}

  T* get() const { return address_; }
  void store(int index, T value) const {
    *reinterpret_cast<T*>(emu::global_bytes(reinterpret_cast<u64>(address_ + index), sizeof(T))) =
        value;
  }

 private:
  T* address_;
};

constexpr int kWidestAdd = kArch >= 90 ? 4 : 1;

template <int kCount = kWidestAdd>
void add_to_global(float* target, const float* values) {
  const u64 address = reinterpret_cast<u64>(target);
  if (address % (4 * kCount)) emu::fail("an atomic add is misaligned");
  emu::global_bytes(address, 4 * kCount);
  for (int i = 0; i < kCount; ++i) target[i] += values[i];
}

inline u32 load_acquire(const u32* counter) { return load_from_l2(counter); }
inline void count_release(u32* counter) { *counter = load_acquire(counter) + 1; }

// Blocks run one after another, as they may on a GPU that is shared.
inline void pause_for_other_blocks() { emu::fail("waits for a block that has not started"); }

}  // namespace ptx
