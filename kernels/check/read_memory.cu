// Only reads, as fast as the memory allows. Its speed is the bandwidth that a run records, and its
// time on a problem's bytes is that problem's memory floor.

struct ReadParams {
  const uint4* words;
  long long count;
  unsigned* sink;
};

constexpr int kInFlight = IN_FLIGHT;

extern "C" __global__ void read_memory(const ReadParams params) {
  const long long threads = static_cast<long long>(gridDim.x) * blockDim.x;
  unsigned mixed = 0;
  for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < params.count;
       i += kInFlight * threads) {
    uint4 words[kInFlight];
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      words[j] = i + j * threads < params.count ? params.words[i + j * threads] : uint4{};
    }
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) mixed ^= words[j].x ^ words[j].y ^ words[j].z ^ words[j].w;
  }
  if (mixed == 1) *params.sink = mixed;  // never, but the compiler cannot know and keeps the loads
}
