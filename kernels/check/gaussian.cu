// Fills memory with standard normal values.
#include "check/plain.cuh"

struct GaussianParams {
  void* values;
  Index count, seed;
  int in_cache;
};

extern "C" __global__ void gaussian(const GaussianParams params) {
  for (Index i = thread_index(); i < params.count; i += thread_count()) {
    const unsigned long long bits = scramble((params.seed << 48) + i + 1);
    const float radius = ((bits >> 40) + 1) * 0x1p-24f, angle = (bits & 0xffffff) * 0x1p-23f;
    const float value = sqrtf(-2.f * logf(radius)) * cospif(angle);
    if (params.in_cache) {
      static_cast<Stored*>(params.values)[i] = store(value);
    } else {
      static_cast<Half*>(params.values)[i] = narrow(value);
    }
  }
}
