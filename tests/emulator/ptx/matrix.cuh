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

inline void store_matrix(void* row, const Fragment& f) { emu::store_matrix(row, f.pairs); }

template <class Registers>
void pin(Registers&) {}

}  // namespace ptx
