#pragma once
#include "ptx/mbarrier.cuh"

namespace ptx {

struct alignas(64) TensorMap {
  u64 opaque[16];
};

struct BoxOrigin {
  int column, row, head, batch, far;
};

inline void prefetch_tensor_map(const TensorMap&) {}
inline void fence_async_proxy() {}

template <int kRank>
void tma_prefetch_to_l2(const TensorMap&, BoxOrigin) {}

template <int kRank>
void tma_load(void* destination, const TensorMap& map, BoxOrigin at, Mbarrier& barrier) {
  const int origin[] = {at.column, at.row, at.head, at.batch, at.far};
  emu::tma_load(destination, &map, origin, kRank, &barrier);
}

inline void bulk_load(void* destination, const void* source, int bytes, Mbarrier& barrier) {
  emu::bulk_load(destination, source, bytes, &barrier);
}

template <int kRank>
void tma_store_if(bool condition, const TensorMap& map, BoxOrigin at, const void* source) {
  const int origin[] = {at.column, at.row, at.head, at.batch, at.far};
  if (condition) emu::tma_store(&map, origin, kRank, source);
  emu::tma_commit();
}

inline void bulk_add_if(bool condition, float* target, const float* source, int bytes) {
  if (condition) emu::bulk_add(target, source, bytes);
  emu::tma_commit();
}

template <int kPending>
void tma_wait_for_store_reads() {
  emu::tma_wait(kPending);
}

inline void tma_wait_for_stores() { emu::tma_wait(0); }

}  // namespace ptx
