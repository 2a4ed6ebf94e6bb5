// Measures how far a float32 tensor is from its reference.
#include "check/plain.cuh"

struct DistanceParams {
  const float *values, *expected;
  Index count;
  unsigned long long* findings;  // the bits of the largest error, and of the largest expected value
};

extern "C" __global__ void distance(const DistanceParams params) {
  float error = 0.f, magnitude = 0.f;
  for (Index i = thread_index(); i < params.count; i += thread_count()) {
    const float difference = fabsf(params.values[i] - params.expected[i]);
    error = fmaxf(error, difference == difference ? difference : infinity());
    magnitude = fmaxf(magnitude, fabsf(params.expected[i]));
  }
  error = max_over_lanes(error), magnitude = max_over_lanes(magnitude);
  if (threadIdx.x % kLanes > 0) return;
  atomicMax(params.findings, static_cast<unsigned long long>(__float_as_uint(error)));
  atomicMax(params.findings + 1, static_cast<unsigned long long>(__float_as_uint(magnitude)));
}
