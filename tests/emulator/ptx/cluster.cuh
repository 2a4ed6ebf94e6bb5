#pragma once
#include "ptx/base.cuh"

namespace ptx {

template <bool kPublishWrites>
void cluster_arrive() {
  emu::cluster_arrive();
}

inline void cluster_wait() { emu::cluster_wait(); }

template <class T>
T* in_block(T* own, int rank) {
  return static_cast<T*>(emu::in_block(own, rank));
}

inline bool arrive_last(u32* counter, u32 total) {
  return atomicInc(counter, total - 1) == total - 1;
}
inline void overlap_launches() {}

}  // namespace ptx
