// Says whether two tensors differ in any bit.
#include "check/plain.cuh"

struct DifferParams {
  const Half *first, *second;
  Index count;
  int* differs;
};

extern "C" __global__ void differ(const DifferParams params) {
  for (Index i = thread_index(); i < params.count; i += thread_count()) {
    if (params.first[i] != params.second[i]) *params.differs = 1;
  }
}
