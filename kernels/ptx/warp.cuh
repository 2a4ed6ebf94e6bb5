// Shuffles, votes, named barriers and register reallocation.
#pragma once
#include "ptx/base.cuh"

namespace ptx {

constexpr u32 kAllLanes = 0xffffffffu;

// For a value that all lanes already share. The shuffle proves it to ptxas, which then keeps the
// value in a uniform register and does not treat branches on it as divergent.
DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

DEVICE float shuffle_xor(float value, int lane_mask) {
  return __shfl_xor_sync(kAllLanes, value, lane_mask);
}

DEVICE u32 shuffle(u32 value, int lane) { return __shfl_sync(kAllLanes, value, lane); }

// From the lane that many below, or the lane's own if there is none.
DEVICE u32 shuffle_up(u32 value, int lanes) { return __shfl_up_sync(kAllLanes, value, lanes); }

// These two need Ampere.
DEVICE u32 sum_of_lanes(u32 value) {
  asm volatile("redux.sync.add.u32 %0, %0, 0xffffffff;" : "+r"(value));
  return value;
}

DEVICE u32 max_of_lanes(u32 value) {
  asm volatile("redux.sync.max.u32 %0, %0, 0xffffffff;" : "+r"(value));
  return value;
}

// As uniform(), from Ampere on. The result starts in a uniform register, and nothing that follows
// from it is hoisted out of a loop.
DEVICE int in_uniform_register(int value) { return max_of_lanes(value); }

// threadIdx.x for code that seldom runs, whose addresses would otherwise be worked out once and
// then hold registers throughout.
DEVICE u32 thread_anew() {
  u32 thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

// A loop that runs once, which ptxas cannot tell. It moves nothing across, and so cannot start more
// independent work than there are registers for.
DEVICE void end_scheduling_block() {
  asm volatile(
      "{.reg .pred p; AGAIN: setp.ge.u32 p, %0, 2048;"
      " vote.sync.any.pred p, p, 0xffffffff; @p bra AGAIN;}" ::"r"(thread_anew())
      : "memory");
}

DEVICE bool any_lane(bool condition) { return __any_sync(kAllLanes, condition); }

DEVICE void sync_warp() { __syncwarp(); }

// True in one lane of a converged warp, the same lane every time.
DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

template <int kThreads>
DEVICE void named_barrier_sync(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

template <int kThreads>
DEVICE void named_barrier_arrive(int id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

template <int kRegisters>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Blocks until other warpgroups have given up enough registers.
template <int kRegisters>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace ptx
