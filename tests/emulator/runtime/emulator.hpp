// What a kernel built for the CPU may ask of the emulator. A cluster's threads are fibers, and one
// runs at a time. This header includes nothing, so that kernels compile quickly.
#pragma once

namespace emu {

using u32 = unsigned int;
using u64 = unsigned long long;

struct Index {
  u32 x;
};
extern Index thread_index, block_index, block_size, grid_size;

// Ends the launch, and reports which thread did what.
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

// Sleeps while (*word & mask) == value. `what` and `which` name the wait in a deadlock's report.
void block_while(const u32* word, u32 mask, u32 value, const char* what, int which);

// Gathers a warp. The last lane to arrive calls `action` once with every lane's `argument`.
using WarpAction = void (*)(void* const* arguments);
void across_warp(const char* what, void* argument, WarpAction action);

void barrier(int id, int threads, bool wait);
void cluster_arrive();
void cluster_wait();
void* in_block(void* own, u32 rank);

// Shared memory starts at this address, as on a GPU, so that swizzles see the same bits.
constexpr u32 kSharedBase = 1024;
u32 shared_address(const void* pointer);
char* shared_bytes(u32 address, u32 count);
char* global_bytes(u64 address, u64 count);

// ---- Asynchronous work happens as late as the program allows, and its target is garbage until
// then. So a missing wait and an early release both give wrong results. ----

enum class Dtype { kFp16, kBf16, kE4m3, kInt8 };

struct Wgmma {
  Dtype dtype;
  int n;
  bool accumulate, negate, transpose_a, transpose_b;
  float* d;
  const u32* a_registers;  // or null, and then a_descriptor
  u64 a_descriptor, b_descriptor;
};
void wgmma_issue(const Wgmma& operation);
void wgmma_commit();
void wgmma_wait(int pending);

void mbarrier_init(void* barrier, int arrivals);
void mbarrier_arrive(void* barrier, int expected_bytes);
void mbarrier_wait(void* barrier, u32 parity);
void send(void* place, const void* value, int bytes, void* barrier);  // both of another block

void tma_load(void* destination, const void* map, const int* origin, int rank, void* barrier);
void bulk_load(void* destination, const void* source, int bytes, void* barrier);
void tma_store(const void* map, const int* origin, int rank, const void* source);
void bulk_add(float* target, const float* source, int bytes);
void tma_commit();
void tma_wait(int pending);

void copy_issue(void* destination, const void* source, bool read);
void copy_commit();
void copy_wait(int pending);
void copy_arrive(void* barrier);

// ---- Warp-wide matrix instructions. Each takes a lane's own registers. ----

void load_matrix(u32* registers, const void* row, bool transpose);
void store_matrix(void* row, const u32* registers, bool transpose);
u32 transpose_matrix(u32 pair);
// 16 x 16 x 32 bytes. Exactly one of d and packed_d is given.
void mma(Dtype dtype, float* d, u32* packed_d, const u32* a, const u32* b);

float widen(Dtype dtype, u32 bits);
u32 narrow(Dtype dtype, float value);
u32 shuffle(u32 value, int source_lane);
u32 reduce(u32 value, u32 (*combine)(u32, u32));
bool vote_any(bool condition);

}  // namespace emu
