// The driver calls that the test programs need.
#pragma once
#include <cstdio>

#include "attntune/attntune.hpp"

using namespace attntune;
using driver::Function;

inline void* allocate(std::size_t bytes) {
  void* address = nullptr;
  Function<void**, std::size_t>("cuMemAlloc_v2")(&address, bytes);
  return address;
}

inline void* upload(const std::string& bytes) {
  void* address = allocate(bytes.size());
  Function<void*, const void*, std::size_t>("cuMemcpyHtoD_v2")(address, bytes.data(), bytes.size());
  return address;
}

inline void* upload_file(const char* path) {
  std::ifstream file(path, std::ios::binary);
  return upload(std::string(std::istreambuf_iterator<char>(file), {}));
}

inline void open_gpu() {
  void* context = nullptr;
  Function<unsigned>("cuInit")(0);
  Function<void**, int>("cuDevicePrimaryCtxRetain")(&context, 0);
  Function<void*>("cuCtxSetCurrent")(context);
}

inline void print_checksum(const Call& call) {
  std::string out(2 * call.out.batch * call.out.batch_stride, '\0');
  Function<>("cuCtxSynchronize")();
  Function<void*, const void*, std::size_t>("cuMemcpyDtoH_v2")(out.data(), call.out.data,
                                                               out.size());
  std::printf("%08x\n", crc32_of(out));
}
