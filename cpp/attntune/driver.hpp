// The few calls into the CUDA driver, found at run time, so that no toolkit is needed to build.
#pragma once
#include <dlfcn.h>

#include <string>

#include "call.hpp"

namespace attntune::driver {

// The driver's own numbers.
constexpr int kSmCount = 16, kMajor = 75, kMinor = 76, kMaxDynamicSmem = 8, kOverlapLaunches = 6;
constexpr int kUint16 = 1, kSwizzle64 = 2, kSwizzle128 = 3, kPromote128 = 2;

struct LaunchAttribute {
  int id, padding;
  alignas(8) int value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], smem_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

inline void* symbol(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) throw Error("libcuda.so.1 does not load. Install the NVIDIA driver.");
  void* found = dlsym(library, name);
  if (!found) throw Error(std::string("The NVIDIA driver has no ") + name + ". Upgrade it.");
  return found;
}

// A function of the driver. Calling it throws if it fails.
template <class... Arguments>
class Function {
 public:
  explicit Function(const char* name)
      : name_(name), function_(reinterpret_cast<int (*)(Arguments...)>(symbol(name))) {}

  int status_of(Arguments... arguments) const { return function_(arguments...); }

  void operator()(Arguments... arguments) const {
    if (const int status = function_(arguments...)) {
      const char* text = nullptr;
      Function<int, const char**>("cuGetErrorString").status_of(status, &text);
      throw Error(std::string(name_) + " failed: " + (text ? text : "unknown error") + " (error " +
                  std::to_string(status) + ").");
    }
  }

 private:
  const char* name_;
  int (*function_)(Arguments...);
};

struct Api {
  using Sizes = const std::uint64_t*;
  using Sides = const std::uint32_t*;

  Function<int*> current_device{"cuCtxGetDevice"};
  Function<char*, int, int> device_name{"cuDeviceGetName"};
  Function<int*, int, int> device_attribute{"cuDeviceGetAttribute"};
  Function<void**, const void*> load_module{"cuModuleLoadData"};
  Function<void*> unload_module{"cuModuleUnload"};
  Function<void**, void*, const char*> get_function{"cuModuleGetFunction"};
  Function<void*, int, int> set_attribute{"cuFuncSetAttribute"};
  Function<const LaunchConfig*, void*, void**, void**> launch{"cuLaunchKernelEx"};
  Function<void*, int, std::uint32_t, const void*, Sizes, Sizes, Sides, Sides, int, int, int, int>
      encode_tensor_map{"cuTensorMapEncodeTiled"};
};

inline const Api& api() {
  static const Api found;
  return found;
}

}  // namespace attntune::driver
