// Blocks that work together: within a cluster, through global memory, or from one launch to the
// next.
#pragma once
#include "ptx/base.cuh"

namespace ptx {

// Clusters need Hopper. Every thread of the cluster arrives and then waits, in turn.
template <bool kPublishWrites>
DEVICE void cluster_arrive() {
  if constexpr (kPublishWrites) {
    asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
  } else {
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  }
}

DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// The same place in the shared memory of another block, which must have started and not ended.
template <class T>
DEVICE T* in_block(T* own, int rank) {
  T* other;
  asm("mapa.u64 %0, %1, %2;" : "=l"(other) : "l"(own), "r"(rank));
  return other;
}

// Counts to `total`, and then starts again at zero. True for the last to arrive, which sees what
// the others' blocks wrote before a __syncthreads that preceded their arrival.
DEVICE bool arrive_last(u32* counter, u32 total) {
  u32 before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(total - 1)
               : "memory");
  return before == total - 1;
}

// Programmatic dependent launch, from Hopper on: lets the stream's next kernel start, and waits for
// the previous one's writes. Nothing may be read before this, lengths and scales included.
DEVICE void overlap_launches() {
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
}

}  // namespace ptx
