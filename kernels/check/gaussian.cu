// Fills memory with normal values of variance 1.
#include "check/plain.cuh"

struct GaussianParams {
  void* values;
  Index count, seed;
  int in_cache;  // whether they are keys or values
  int channels;
  float offset;  // the size of each channel's mean, whose sign is random
};

extern "C" __global__ void gaussian(const GaussianParams params) {
  for (Index i = thread_index(); i < params.count; i += thread_count()) {
    const unsigned long long bits = scramble((params.seed << 48) + i + 1);
    const float radius = ((bits >> 40) + 1) * 0x1p-24f, angle = (bits & 0xffffff) * 0x1p-23f;
    float value = sqrtf(-2.f * logf(radius)) * cospif(angle);
    if (params.offset)
      value += scramble(i % params.channels + 1) >> 63 ? params.offset : -params.offset;
    if (params.in_cache) {
      static_cast<Stored*>(params.values)[i].set(value);
    } else {
      static_cast<Query*>(params.values)[i].set(value);
    }
  }
}
