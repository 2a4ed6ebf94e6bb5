// The emulator as a libcuda.so.1, for the C++ launcher. It answers as driver.py does.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

using u32 = unsigned;
using u64 = unsigned long long;

struct Function {
  void* entry;
  u32 cluster;
};

extern "C" {

u64 emu_allocate(size_t size);
const char* emu_launch(void* kernel, void* arguments, u32 blocks, u32 threads, u32 smem,
                       u32 cluster);

int cuInit(u32) { return 0; }
int cuDevicePrimaryCtxRetain(void**, int) { return 0; }
int cuCtxSetCurrent(void*) { return 0; }
int cuCtxSynchronize() { return 0; }
int cuModuleUnload(void*) { return 0; }
int cuFuncSetAttribute(void*, int, int) { return 0; }
int cuCtxGetDevice(int* device) { return *device = 0; }
int cuGetErrorString(int, const char** text) { return *text = "invalid value", 0; }
int cuDeviceGetName(char* name, int, int) { return strcpy(name, "CPU emulator"), 0; }
int cuMemAlloc_v2(u64* address, size_t size) { return *address = emu_allocate(size), 0; }
int cuMemcpyHtoD_v2(void* to, const void* from, size_t size) { return memcpy(to, from, size), 0; }
int cuMemcpyDtoH_v2(void* to, const void* from, size_t size) { return memcpy(to, from, size), 0; }
int cuModuleGetFunction(Function** function, void* module, const char* name) {
  char symbol[64];
  snprintf(symbol, sizeof symbol, "emu_%s", name);
  const u32 cluster = reinterpret_cast<u32 (*)()>(dlsym(module, "emu_cluster"))();
  return *function = new Function{dlsym(module, symbol), cluster}, 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int) {
  *value = attribute == 16 ? 3 : attribute == 75 ? 9 : 0;
  return 0;
}

int cuModuleLoadData(void** module, const char* path) {
  return !(*module = dlopen(path, RTLD_NOW));
}

int cuLaunchKernelEx(const u32* config, const Function* function, void** arguments, void**) {
  const char* failure =
      emu_launch(function->entry, *arguments, config[0], config[3], config[6], function->cluster);
  if (failure) puts(failure);
  return failure != nullptr;
}

int cuTensorMapEncodeTiled(u64* map, int, u32 rank, u64 address, const u64* sizes,
                           const u64* strides, const u32* box, const u32*, int, int swizzle, int,
                           int) {
  const u64 words[] = {address,
                       rank,
                       sizes[0],
                       sizes[1],
                       sizes[2],
                       sizes[3],
                       rank > 4 ? sizes[4] : 1,
                       strides[0],
                       strides[1],
                       strides[2],
                       rank > 4 ? strides[3] : 0,
                       box[0],
                       box[1]};
  memcpy(map, words, sizeof words);
  return 2 * box[0] != 16u << swizzle;
}
}
