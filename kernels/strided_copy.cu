// Copies a 4-D tensor between any two layouts, for views that the kernels cannot use in place.

using Element = ELEMENT;

struct CopyParams {
  const Element* source;
  Element* destination;
  long long shape[4], source_strides[4], destination_strides[4];
};

extern "C" __global__ void strided_copy(const CopyParams params) {
  const long long count = params.shape[0] * params.shape[1] * params.shape[2] * params.shape[3];
  const long long threads = static_cast<long long>(gridDim.x) * blockDim.x;
  for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += threads) {
    long long rest = i, from = 0, to = 0;
#pragma unroll
    for (int axis = 3; axis >= 0; --axis) {
      const long long index = rest % params.shape[axis];
      rest /= params.shape[axis];
      from += index * params.source_strides[axis];
      to += index * params.destination_strides[axis];
    }
    params.destination[to] = params.source[from];
  }
}
