#pragma once
#include "ptx/mbarrier.cuh"

namespace ptx {

inline void cluster_arrive() { emu::cluster_arrive(); }
inline void cluster_wait() { emu::cluster_wait(); }
inline void publish_mbarriers() {}

template <class T>
void send_to_block(int rank, T* place, T value, Mbarrier& barrier) {
  emu::send(emu::in_block(place, rank), &value, sizeof value, emu::in_block(&barrier, rank));
}

inline void send_to_block_if(bool condition, int rank, float2* place, float2 value,
                             Mbarrier& barrier) {
  if (condition) send_to_block(rank, place, value, barrier);
}

inline bool arrive_last(u32* counter, u32 total) {
  return atomicInc(counter, total - 1) == total - 1;
}

inline void add_and_release(u32* counter, u32 count) { *counter += count; }

// Blocks run one after another here, so whatever has not happened yet never will.
inline void wait_until_at_least(const u32* counter, u32 least) {
  if (*counter < least) emu::fail("a block waits for a count that only later blocks can bring");
}

inline void overlap_launches() {}

}  // namespace ptx
