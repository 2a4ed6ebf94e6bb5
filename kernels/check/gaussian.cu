// Fills memory with standard normal values.
#include "check/plain.cuh"

struct GaussianParams {
  Half* values;
  Index count;
};

extern "C" __global__ void gaussian(const GaussianParams params) {
  for (Index i = thread_index(); i < params.count; i += thread_count()) {
    const unsigned long long bits = scramble(i + 1);
    const float radius = ((bits >> 40) + 1) * 0x1p-24f, angle = (bits & 0xffffff) * 0x1p-23f;
    params.values[i] = narrow(sqrtf(-2.f * logf(radius)) * cospif(angle));
  }
}
