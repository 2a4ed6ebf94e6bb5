// 16-byte copies from global to shared memory. Before Ampere they are plain loads and stores.
#pragma once
#include "ptx/base.cuh"

namespace ptx {

// Without `read`, writes zeros and does not touch the source.
DEVICE void copy_async(void* destination, const void* source, bool read) {
  if constexpr (kArch >= 80) {
    asm volatile(
        "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(destination)),
        "l"(source), "r"(read ? 16 : 0)
        : "memory");
  } else {
    *static_cast<uint4*>(destination) = read ? *static_cast<const uint4*>(source) : uint4{};
  }
}

DEVICE void commit_copies() {
  if constexpr (kArch >= 80) asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all but this thread's last kPending groups. Other threads' copies need a barrier too.
template <int kPending>
DEVICE void wait_for_copies() {
  if constexpr (kArch >= 80) asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace ptx
