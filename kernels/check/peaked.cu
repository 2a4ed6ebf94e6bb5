// Writes queries that each point at one key, so that this key alone decides the row.
//
// On Gaussian inputs a long row barely changes if a few keys are dropped or let in. The keys
// chosen here are where that happens: the ends, both sides of the mask, and the edges of tiles.
//
// A key that has all of a row's weight leaves its scores no gradient, and leaves the row nothing if
// dropout takes it. So for training it gets about half.
#include "check/plain.cuh"

struct PeakedParams {
  Query* q;
  const Stored* k;
  Shape shape;
  float gain;   // that gives a logit of 1
  float logit;  // or 0, for about half of each row's weight
};

constexpr int kTileMultiple = 16;

// A key on either side of an edge of the mask tensor, if one lies between the diagonal and `key`.
__device__ int key_at_edge(const Shape& shape, int b, int head, int row, int key, bool beyond) {
  int near = min(max(shape.position(b, row), 0), shape.sequences[b].kv_len - 1), far = key;
  const bool kept = shape.sees(b, head, row, near);
  if (shape.sees(b, head, row, far) == kept) return key;
  while (near - far > 1 || far - near > 1) {
    const int middle = (near + far) / 2;
    (shape.sees(b, head, row, middle) == kept ? near : far) = middle;
  }
  return beyond ? far : near;
}

__device__ int chosen_key(const Shape& shape, int b, int row, unsigned long long random) {
  const int first = shape.first_key(b, row), end = shape.end_key(b, row);
  const int last = shape.sequences[b].kv_len - 1;
  if (shape.has_drafts(b) && random >> 63) {  // any new token, which the draft mask may hide
    return max(last - static_cast<int>(random % shape.sequences[b].q_len), min(last, 0));
  }
  const int edge = (first + (random >> 8) % (end - first + 1)) / kTileMultiple * kTileMultiple;
  const int keys[] = {first, first - 1, last, end - 1, end, edge, edge, edge - 1, edge - 1};
  return min(max(keys[random % 9], 0), last);
}

// A warp takes a token at a time.
extern "C" __global__ void peaked(const PeakedParams params) {
  const Shape shape = params.shape;
  const int stride = shape.kv_stride(kDim);
  const Index tokens = static_cast<Index>(shape.batch) * shape.longest_q;
  for (Index token = thread_index() / kLanes; token < tokens; token += thread_count() / kLanes) {
    const int b = token / shape.longest_q, row = token % shape.longest_q;
    if (row >= shape.sequences[b].q_len) continue;
    const int seen = max(shape.end_key(b, row) - shape.first_key(b, row), 1);
    const float gain = params.gain * (params.logit ? params.logit : logf(seen) + 1.f);
    for (int head = 0; head < shape.heads; ++head) {
      const Index vector = shape.q_row(b, row, head);
      const unsigned long long random = scramble(vector + 1);
      int key = chosen_key(shape, b, row, random);
      if (shape.mask.values && key >= 0) key = key_at_edge(shape, b, head, row, key, random >> 63);
      for (int dim = threadIdx.x % kLanes; dim < kDim; dim += kLanes) {
        const float k = key < 0 ? 0.f : params.k[shape.kv_row(b, key, head) * stride + dim].get();
        params.q[vector * kDim + dim].set(gain * k);
      }
    }
  }
}
