// Only reads, as fast as the memory allows. Its speed is the bandwidth that a run records, and its
// time on a problem's bytes is that problem's memory floor.
#include "ptx/global.cuh"

struct ReadParams {
  const uint4* words;
  i64 count;
  u32* sink;
};

constexpr int kInFlight = IN_FLIGHT;

// Each block reads one stretch, so that the GPU's own scheduler evens out the SMs.
extern "C" __global__ void read_memory(const ReadParams params) {
  const i64 first = static_cast<i64>(blockIdx.x) * blockDim.x * kInFlight + threadIdx.x;
  u32 words[kInFlight][4];
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    ptx::load_once<4>(words[i], params.words + min(first + i * blockDim.x, params.count - 1));
  }
  u32 mixed = 0;
#pragma unroll
  for (const auto& word : words) mixed ^= word[0] ^ word[1] ^ word[2] ^ word[3];
  if (mixed == 1) *params.sink = mixed;  // never, but the compiler cannot know and keeps the loads
}
