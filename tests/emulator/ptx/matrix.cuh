#pragma once
#include "ptx/base.cuh"

namespace ptx {

struct Fragment {
  u32 pairs[4];
};

template <bool kTranspose = false>
Fragment load_matrix(const void* row) {
  Fragment fragment;
  emu::load_matrix(fragment.pairs, row, kTranspose);
  return fragment;
}

template <bool kTranspose = false>
void store_matrix(void* row, const Fragment& f) {
  emu::store_matrix(row, f.pairs, kTranspose);
}

inline u32 transpose_matrix(u32 pair) { return emu::transpose_matrix(pair); }
inline uint4 load_shared(const uint4* source) { return *source; }

template <class Registers>
void pin(Registers&) {}

}  // namespace ptx
