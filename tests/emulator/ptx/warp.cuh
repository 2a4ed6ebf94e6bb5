#pragma once
#include "ptx/base.cuh"

namespace ptx {

inline int uniform(int value) {
  if (static_cast<int>(emu::shuffle(value, 0)) != value) emu::fail("a value is not uniform");
  return value;
}

inline float shuffle_xor(float value, int lane_mask) {
  return __shfl_xor_sync(~0u, value, lane_mask);
}

inline u32 shuffle(u32 value, int lane) { return emu::shuffle(value, lane); }

inline u32 shuffle_up(u32 value, int lanes) {
  const int lane = threadIdx.x % kWarpSize;
  return emu::shuffle(value, lane >= lanes ? lane - lanes : lane);
}

inline u32 sum_of_lanes(u32 value) {
  return emu::reduce(value, [](u32 a, u32 b) { return a + b; });
}

inline u32 max_of_lanes(u32 value) { return emu::reduce(value, max<u32, u32>); }

inline int in_uniform_register(int value) { return uniform(value); }
inline u32 thread_anew() { return threadIdx.x; }
inline void end_scheduling_block() {}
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
