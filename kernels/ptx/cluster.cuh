// Blocks that work together: within a cluster, through global memory, or from one launch to the
// next.
#pragma once
#include "ptx/mbarrier.cuh"

namespace ptx {

// Clusters need Hopper. Every thread of the cluster arrives and then waits, in turn. This orders no
// writes: a barrier that did would wait for a fence across the whole GPU.
DEVICE void cluster_arrive() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// Lets the other blocks use this thread's fresh mbarriers after the next cluster barrier.
DEVICE void publish_mbarriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

DEVICE u32 address_in_block(int rank, const void* own) {
  u32 other;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(other) : "r"(shared_address(own)), "r"(rank));
  return other;
}

// Writes to the same place in another block's shared memory, and counts the bytes on that block's
// barrier. The block must have started, and must wait for them.
DEVICE void send_to_block(int rank, float4* place, float4 value, Mbarrier& barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      " [%0], {%2, %3, %4, %5}, [%1];" ::"r"(address_in_block(rank, place)),
      "r"(address_in_block(rank, &barrier)), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
      : "memory");
}

DEVICE void send_to_block_if(bool condition, int rank, float2* place, float2 value,
                             Mbarrier& barrier) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %4, 0;"
      " @p st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32"
      " [%0], {%2, %3}, [%1];}" ::"r"(address_in_block(rank, place)),
      "r"(address_in_block(rank, &barrier)), "f"(value.x), "f"(value.y),
      "r"(static_cast<u32>(condition))
      : "memory");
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

// Whoever sees the sum also sees what this block wrote before a barrier that preceded this.
DEVICE void add_and_release(u32* counter, u32 count) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(count) : "memory");
}

// Only for counts that running blocks will bring about: a block that has not started may be waiting
// for this one's SM.
DEVICE void wait_until_at_least(const u32* counter, u32 least) {
  u32 count;
  do {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  } while (count < least);
}

// Programmatic dependent launch, from Hopper on: lets the stream's next kernel start, and waits for
// the previous one's writes. Nothing may be read before this, lengths and scales included.
DEVICE void overlap_launches() {
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
}

}  // namespace ptx
