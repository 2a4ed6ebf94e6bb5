// Makes the rows before a ragged batch's first sequence, and after its last, rows without keys. The
// attention kernels leave them unwritten, and a NaN there would reach the next layer's gradients.
#include "ptx/base.cuh"

// All are dense.
struct ClearParams {
  u16* out;    // [rows, row_size]
  float* lse;  // [heads, rows]
  const int* cu_seqlens;
  i64 row_size;
  int rows, heads, batch;
};

DEVICE void clear(const ClearParams& params, i64 begin, i64 end) {
  const int thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  for (i64 i = begin * params.row_size + thread; i < end * params.row_size; i += threads)
    params.out[i] = 0;
  const i64 count = end - begin;
  for (i64 i = thread; i < count * params.heads; i += threads)
    params.lse[i / count * params.rows + begin + i % count] = __int_as_float(0xff800000);
}

extern "C" __global__ void clear_margins(const __grid_constant__ ClearParams params) {
  const int first = min(max(params.cu_seqlens[0], 0), params.rows);
  clear(params, 0, first);
  clear(params, min(max(params.cu_seqlens[params.batch], first), params.rows), params.rows);
}
