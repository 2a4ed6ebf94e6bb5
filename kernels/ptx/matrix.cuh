// Moves a 16 x 16 block of 16-bit values between shared memory and an MMA's A fragment.
// Lane l passes the address of row l % 16, columns 8 * (l / 16) onwards.
#pragma once
#include "ptx/base.cuh"

namespace ptx {

struct Fragment {
  u32 pairs[4];
};

DEVICE Fragment load_matrix(const void* row) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f.pairs[0]), "=r"(f.pairs[1]), "=r"(f.pairs[2]), "=r"(f.pairs[3])
               : "r"(shared_address(row))
               : "memory");
  return f;
}

DEVICE void store_matrix(void* row, const Fragment& f) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(f.pairs[0]), "r"(f.pairs[1]), "r"(f.pairs[2]), "r"(f.pairs[3])
      : "memory");
}

}  // namespace ptx
