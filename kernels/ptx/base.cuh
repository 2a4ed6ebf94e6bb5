// Types and spellings shared by the PTX wrappers. Kernels include no CUDA headers.
#pragma once

#define DEVICE __device__ __forceinline__

using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

enum class Dtype { kFp16, kBf16, kE4m3, kInt8 };

// The instructions to use, such as 75 for Turing. It is not __CUDA_ARCH__, so that an older GPU's
// code can be tested on a newer one.
constexpr int kArch = ARCH;

constexpr int kWarpSize = 32;
constexpr int kWarpsPerGroup = 4;
constexpr int kWarpgroupSize = kWarpsPerGroup * kWarpSize;

namespace ptx {

DEVICE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

// The block's dynamic shared memory. Swizzle patterns repeat every 1024 bytes of address.
template <class Storage>
DEVICE Storage& dynamic_shared() {
  extern __shared__ __align__(1024) char bytes[];
  return *reinterpret_cast<Storage*>(bytes);
}

}  // namespace ptx
