#pragma once

#define DEVICE inline

using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;
using Dtype = emu::Dtype;

constexpr int kArch = ARCH;
constexpr int kWarpSize = 32;
constexpr int kWarpsPerGroup = 4;
constexpr int kWarpgroupSize = kWarpsPerGroup * kWarpSize;

namespace ptx {

using emu::shared_address;

template <class Storage>
Storage& dynamic_shared() {
  return *reinterpret_cast<Storage*>(emu::shared_bytes(emu::kSharedBase, sizeof(Storage)));
}

}  // namespace ptx
