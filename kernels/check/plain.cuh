// Plain C++ for the kernels that judge the families. It shares nothing with them, so that one
// mistake cannot hide in both. All tensors are dense but for a packed cache, and the capitals are
// given.
#pragma once

using Half = unsigned short;  // the bits of an fp16 or a bf16
using Index = long long;

constexpr int kDim = HEAD_DIM, kValueDim = VALUE_DIM;
constexpr int kLanes = 32;
constexpr int kSampleRows = 32;  // a multiple of the rows that any kernel here takes at a time

// The host works these out, so nothing here reads cu_seqlens or kv_lens.
struct Sequence {
  Index first_query, first_key, first_lse;
  int q_len, kv_len;
};

// Something for each pair of a query and a key. It has a stride of 0 where it is broadcast.
struct PairTensor {
  void* values;  // or null
  Index batch_stride, head_stride, row_stride, key_stride;

  template <class T>
  __device__ T& at(Index b, int head, int row, int key) const {
    return static_cast<T*>(
        values)[b * batch_stride + head * head_stride + row * row_stride + key * key_stride];
  }
};

__device__ inline float widen(Half bits);
__device__ inline float max_over_lanes(float value);

struct Shape {
  const Sequence* sequences;
  const int* page_table;  // or null
  int batch, heads, kv_heads, longest_q, lse_stride, page_size, table_width;
  int left, right;  // the keys that a query sees on each side of its own
  int shared_row;   // the length of a row that holds both K and V, or else 0
  int head_step;    // a block of rows is compared in one of this many heads
  int fp32_bias;
  PairTensor mask, bias;  // the mask as booleans, so that a BlockMask's packing is judged too
  int drafts, draft_side;
  const bool* draft_mask;  // [drafts, draft_side, draft_side], or null

  // The heads rotate with the sequence and the block of rows.
  __device__ bool is_sampled(Index b, int row, int head) const {
    return (b + row / kSampleRows + head) % head_step == 0;
  }

  // The distance in values between the rows of K or V, whose own width is given.
  __device__ int kv_stride(int width) const { return shared_row ? shared_row : width; }

  // These count vectors, not values.
  __device__ Index q_row(Index b, Index row, int head) const {
    return (sequences[b].first_query + row) * heads + head;
  }
  __device__ Index kv_row(Index b, int key, int head) const {
    Index token = sequences[b].first_key + key;
    if (page_table) {
      token = static_cast<Index>(page_table[b * table_width + key / page_size]) * page_size +
              key % page_size;
    }
    return token * kv_heads + head / (heads / kv_heads);
  }
  __device__ Index lse_index(Index b, int row, Index head) const {
    return sequences[b].first_lse + head * lse_stride + row;
  }

  __device__ int position(Index b, int row) const {
    return row + sequences[b].kv_len - sequences[b].q_len;
  }
  __device__ int first_key(Index b, int row) const { return max(position(b, row) - left, 0); }
  __device__ int end_key(Index b, int row) const {
    return min(max(position(b, row) + right + 1, 0), sequences[b].kv_len);
  }

  __device__ bool has_drafts(Index b) const { return sequences[b].q_len <= draft_side; }
  // For a row and a key that exist.
  __device__ bool draft_hides(Index b, int row, int key) const {
    const int token = key - position(b, 0);
    if (!has_drafts(b) || token < 0) return false;
    return !draft_mask[(b % drafts * draft_side + row) * draft_side + token];
  }

  __device__ bool sees(Index b, int head, int row, int key) const {
    return row < sequences[b].q_len && key >= first_key(b, row) && key < end_key(b, row) &&
           (!mask.values || mask.at<bool>(b, head, row, key)) && !draft_hides(b, row, key);
  }

  // For a whole warp: false if the mask leaves nothing of some rows by some keys, up to 32.
  __device__ bool may_see(Index b, int head, int row, int rows, int key, int keys) const {
    if (!mask.values) return true;
    const int lane = threadIdx.x % kLanes;
    const int own_key = min(key + min(lane, keys - 1), sequences[b].kv_len - 1);
    bool any = false;
    for (int i = row; i < min(row + rows, sequences[b].q_len); ++i) {
      any |= mask.at<bool>(b, head, i, own_key);
    }
    return max_over_lanes(any) > 0.f;
  }

  // Of a pair that is seen.
  __device__ float bias_of(Index b, int head, int row, int key) const {
    if (!bias.values) return 0.f;
    return fp32_bias ? bias.at<float>(b, head, row, key) : widen(bias.at<Half>(b, head, row, key));
  }
};

__device__ inline float infinity() { return __uint_as_float(0x7f800000u); }

__device__ inline float widen(Half bits) {
  if (BF16) return __uint_as_float(static_cast<unsigned>(bits) << 16);
  const unsigned sign = (bits & 0x8000u) << 16, magnitude = (bits & 0x7fffu) << 13;
  if ((bits & 0x7c00u) == 0x7c00u) return __uint_as_float(sign | magnitude | 0x7f800000u);
  return __uint_as_float(sign | magnitude) * 0x1p112f;  // rebiases normals and subnormals alike
}

// Rounds to nearest, ties to even.
__device__ inline Half narrow(float value) {
  if (value != value) return 0x7fff;
  const unsigned bits = __float_as_uint(value);
  if (BF16) return (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
  const unsigned sign = bits >> 16 & 0x8000u;
  if (fabsf(value) < 0x1p-14f) return sign | static_cast<unsigned>(rintf(fabsf(value) * 0x1p24f));
  const unsigned rebiased = (bits & 0x7fffffffu) - (112u << 23);
  return sign | min((rebiased + 0xfffu + (rebiased >> 13 & 1)) >> 13, 0x7c00u);
}

// How a tensor is stored. kType is 0 for Half, 1 for e4m3 and 2 for int8, and a true value is the
// stored one over kGain.
template <int kType, int kGain>
struct Element {
  unsigned char bits;

  __device__ float get() const {
    if (kType == 2) return static_cast<signed char>(bits) * (1.f / kGain);
    if ((bits & 0x7fu) == 0x7fu) return __uint_as_float(0x7fffffffu);
    return __uint_as_float((bits & 0x80u) << 24 | (bits & 0x7fu) << 20) * (0x1p120f / kGain);
  }

  // To the nearest value of the type.
  __device__ void set(float value) {
    value *= kGain;
    const unsigned size = __float_as_uint(fabsf(value) * 0x1p-120f);
    bits = kType == 2 ? min(max(static_cast<int>(rintf(value)), -127), 127)
                      : (value < 0.f) << 7 | min((size + 0x80000u) >> 20, 0x7eu);
  }
};

template <>
struct Element<0, 1> {
  Half bits;

  __device__ float get() const { return widen(bits); }
  __device__ void set(float value) { bits = narrow(value); }
};

using Query = Element<QUERY_TYPE, 1>;
using Stored = Element<KV_TYPE, KV_GAIN>;
using Output = Element<OUT_TYPE, OUT_GAIN>;

__device__ inline float sum_over_lanes(float value) {
  for (int step = 1; step < kLanes; step *= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
}

__device__ inline float max_over_lanes(float value) {
  for (int step = 1; step < kLanes; step *= 2) {
    value = fmaxf(value, __shfl_xor_sync(~0u, value, step));
  }
  return value;
}

// The step of SplitMix64, and its output function.
constexpr unsigned long long kGolden = 0x9e3779b97f4a7c15ull;
__device__ inline unsigned long long mix(unsigned long long x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ x >> 27) * 0x94d049bb133111ebull;
  return x ^ x >> 31;
}

__device__ inline unsigned long long scramble(unsigned long long x) { return mix(x * kGolden); }

__device__ inline Index thread_index() {
  return static_cast<Index>(blockIdx.x) * blockDim.x + threadIdx.x;
}
__device__ inline Index thread_count() { return static_cast<Index>(gridDim.x) * blockDim.x; }
