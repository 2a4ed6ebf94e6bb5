// Bulk tensor copies between global and shared memory.
#pragma once
#include "ptx/mbarrier.cuh"

namespace ptx {

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// A box's corner, innermost dimension first. Only maps of rank 5 have the last.
struct BoxOrigin {
  int column, row, head, batch, far;
};

#define TMA_ORIGIN(at) "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.batch), "r"(at.far)

DEVICE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Elements outside the tensor arrive as zeros, and count towards the barrier's bytes.
template <int kRank>
DEVICE void tma_load(void* destination, const TensorMap& map, BoxOrigin at, Mbarrier& barrier) {
#define TMA_LOAD(RANK, LAST)                                                                      \
  asm volatile("cp.async.bulk.tensor." RANK                                                       \
               ".shared::cluster.global.mbarrier::complete_tx::bytes"                             \
               " [%0], [%1, {%2, %3, %4, %5" LAST "}], [%7];" ::"r"(shared_address(destination)), \
               "l"(&map), TMA_ORIGIN(at), "r"(shared_address(&barrier))                           \
               : "memory")
  if constexpr (kRank == 4) {
    TMA_LOAD("4d", "");
  } else {
    TMA_LOAD("5d", ", %6");
  }
}

// A run of bytes as it stands, in multiples of 16.
DEVICE void bulk_load(void* destination, const void* source, int bytes, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(destination)),
      "l"(source), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

template <int kRank>
DEVICE void tma_prefetch_to_l2(const TensorMap& map, BoxOrigin at) {
#define TMA_PREFETCH(RANK, LAST)                                                            \
  asm volatile("cp.async.bulk.prefetch.tensor." RANK ".L2.global [%0, {%1, %2, %3, %4" LAST \
               "}];" ::"l"(&map),                                                           \
               TMA_ORIGIN(at)                                                               \
               : "memory")
  if constexpr (kRank == 4) {
    TMA_PREFETCH("4d", "");
  } else {
    TMA_PREFETCH("5d", ", %5");
  }
}

// Elements past the tensor's end are dropped, but the origin must not be negative.
// Every lane commits a group, so that every lane can call tma_wait_for_store_reads.
template <int kRank>
DEVICE void tma_store_if(bool condition, const TensorMap& map, BoxOrigin at, const void* source) {
#define TMA_STORE(RANK, LAST)                                                                     \
  asm volatile(                                                                                   \
      "{.reg .pred p; setp.ne.u32 p, %7, 0;"                                                      \
      " @p cp.async.bulk.tensor." RANK ".global.shared::cta.bulk_group [%0, {%1, %2, %3, %4" LAST \
      "}], [%6];"                                                                                 \
      " cp.async.bulk.commit_group;}" ::"l"(&map),                                                \
      TMA_ORIGIN(at), "r"(shared_address(source)), "r"(static_cast<u32>(condition))               \
      : "memory")
  if constexpr (kRank == 4) {
    TMA_STORE("4d", "");
  } else {
    TMA_STORE("5d", ", %5");
  }
}

// Adds a run of floats to global memory, each atomically. It counts as a store, as the above does.
DEVICE void bulk_add_if(bool condition, float* target, const float* source, int bytes) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %3, 0;"
      " @p cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
      " cp.async.bulk.commit_group;}" ::"l"(target),
      "r"(shared_address(source)), "r"(bytes), "r"(static_cast<u32>(condition))
      : "memory");
}

// Returns when all but this thread's last kPending stores have read their source.
template <int kPending>
DEVICE void tma_wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Returns when all of this thread's stores have also reached global memory.
DEVICE void tma_wait_for_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Makes ordinary writes to shared memory visible to TMA and wgmma.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace ptx
