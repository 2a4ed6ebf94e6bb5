// Writes queries that each point at one key, so that this key alone decides the row.
//
// On Gaussian inputs a long row barely changes if a few keys are dropped or let in. The keys
// chosen here are where that happens: the ends, both sides of the mask, and the edges of tiles.
#include "check/plain.cuh"

struct PeakedParams {
  Half* q;
  const Half* k;
  Shape shape;
  float gain;
};

constexpr int kTileMultiple = 16;

__device__ int chosen_key(const Shape& shape, int row, unsigned long long random) {
  const int visible = shape.visible_keys(row);
  const int edge = (random >> 8) % (visible + 1) / kTileMultiple * kTileMultiple;
  const int keys[] = {0, shape.kv_len - 1, visible - 1, visible, edge, edge, edge - 1, edge - 1};
  return min(max(keys[random % 8], 0), shape.kv_len - 1);
}

extern "C" __global__ void peaked(const PeakedParams params) {
  const Shape shape = params.shape;
  for (Index i = thread_index(); i < shape.q_row(shape.batch, 0, 0) * kDim; i += thread_count()) {
    const Index vector = i / kDim, token = vector / shape.heads;
    const int key = chosen_key(shape, token % shape.q_len, scramble(vector + 1));
    const Index source = shape.kv_row(token / shape.q_len, key, vector % shape.heads);
    params.q[i] = narrow(params.gain * widen(params.k[source * kDim + i % kDim]));
  }
}
