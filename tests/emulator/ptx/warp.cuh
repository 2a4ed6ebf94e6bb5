#pragma once
#include "ptx/base.cuh"

namespace ptx {

inline int uniform(int value) {
  if (static_cast<int>(emu::shuffle(value, 0)) != value) emu::fail("a value is not uniform");
  return value;
}

inline float shuffle_xor(float value, int lane_mask) {
  return __int_as_float(emu::shuffle(__float_as_int(value), threadIdx.x % kWarpSize ^ lane_mask));
}

inline bool any_lane(bool condition) { return emu::vote_any(condition); }
inline void sync_warp() { emu::across_warp("the rest of the warp", nullptr, nullptr); }

inline bool elect_one() {
  sync_warp();
  return threadIdx.x % kWarpSize == 0;
}

template <int kThreads>
void named_barrier_sync(int id) {
  emu::barrier(id, kThreads, true);
}

template <int kThreads>
void named_barrier_arrive(int id) {
  emu::barrier(id, kThreads, false);
}

template <int kRegisters>
void shrink_registers() {}

template <int kRegisters>
void grow_registers() {}

}  // namespace ptx
