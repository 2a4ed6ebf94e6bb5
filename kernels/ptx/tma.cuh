// Bulk tensor copies between global and shared memory.
#pragma once
#include "ptx/mbarrier.cuh"

namespace ptx {

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// A box's corner, innermost dimension first.
struct BoxOrigin {
  int column, row, head, batch;
};

DEVICE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Elements outside the tensor arrive as zeros, and count towards the barrier's bytes.
DEVICE void tma_load(void* destination, const TensorMap& map, BoxOrigin at, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(shared_address(destination)),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.batch),
      "r"(shared_address(&barrier))
      : "memory");
}

DEVICE void tma_prefetch_to_l2(const TensorMap& map, BoxOrigin at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.batch)
               : "memory");
}

// Elements past the tensor's end are dropped, but the origin must not be negative.
// Every lane commits a group, so that every lane can call tma_wait_for_store_reads.
DEVICE void tma_store_if(bool condition, const TensorMap& map, BoxOrigin at, const void* source) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %6, 0;"
      " @p cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
      " cp.async.bulk.commit_group;}" ::"l"(&map),
      "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.batch), "r"(shared_address(source)),
      "r"(static_cast<u32>(condition))
      : "memory");
}

// Returns when all but this thread's last kPending stores have read their source.
template <int kPending>
DEVICE void tma_wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Makes ordinary writes to shared memory visible to TMA and wgmma.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace ptx
