// What a caller fills in. The names and rules are those of attention() and paged_attention().
#pragma once
#include <cstddef>
#include <cstdint>
#include <optional>
#include <stdexcept>

namespace attntune {

using i64 = std::int64_t;

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

enum class Dtype { kFp16, kBf16, kE4m3, kInt8 };

// On the GPU. A ragged tensor is a batch of one, and the pages of a cache count as its batch.
// Strides count elements, and that of the dim is 1. So an HND cache only has other strides.
struct Tensor {
  const void* data = nullptr;
  Dtype dtype = Dtype::kBf16;
  i64 batch = 0, rows = 0, heads = 0, dim = 0;
  i64 batch_stride = 0, row_stride = 0, head_stride = 0;

  static Tensor dense(const void* data, Dtype dtype, i64 batch, i64 rows, i64 heads, i64 dim) {
    return {data, dtype, batch, rows, heads, dim, rows * heads * dim, heads * dim, dim};
  }

  i64 element_bytes() const { return dtype == Dtype::kE4m3 || dtype == Dtype::kInt8 ? 1 : 2; }
  bool empty() const { return batch == 0 || rows == 0 || heads == 0 || dim == 0; }
};

// Of a mask or a bias: [batch, heads, q_len, kv_len], where an axis of size 1 is broadcast.
struct PairShape {
  i64 batch = 0, heads = 0, rows = 0, columns = 0;
};

// A bias, or the booleans of a mask. Strides count elements, and that of the columns is 1.
struct PairTensor {
  const void* data = nullptr;
  PairShape shape;
  i64 batch_stride = 0, head_stride = 0, row_stride = 0;

  static PairTensor dense(const void* data, PairShape shape) {
    const i64 matrix = shape.rows * shape.columns;
    return {data, shape, shape.heads * matrix, matrix, shape.columns};
  }
};

// From Dispatcher::pack_mask().
struct BlockMask {
  const void* data = nullptr;
  PairShape shape;
};

// [batch or 1, side, side]. True keeps a new token. One for all has a batch_stride of 0.
struct DraftMask {
  const bool* data = nullptr;
  i64 side = 0, batch_stride = 0, row_stride = 0, column_stride = 1;
};

// Every pointer is to GPU memory, and may be null unless it is a tensor's.
struct Call {
  Tensor q, k, v, out;   // out must not overlap the others
  float* lse = nullptr;  // [batch, heads, rows], or [heads, rows] if ragged

  bool causal = false;
  std::optional<double> scale;
  i64 window_left = -1, window_right = -1;
  double softcap = 0;
  bool fp16_accumulate = false;
  const void* sinks = nullptr;  // [heads]
  bool sinks_are_fp32 = true;   // or else of the type of out
  const float* alibi_slopes = nullptr;
  int alibi_batch_stride = 0;  // 0 for [heads]
  BlockMask mask;
  PairTensor bias;            // with a column for each key, and rows that are 16-byte aligned
  bool bias_is_fp32 = false;  // or else of the type of q

  i64 sequences = 0;  // of a ragged batch
  const int *cu_seqlens_q = nullptr, *cu_seqlens_k = nullptr;
  std::optional<i64> max_seqlen_q, max_seqlen_k;

  const int* kv_lens = nullptr;     // makes k and v a cache
  const int* page_table = nullptr;  // dense [batch, max_pages]
  i64 max_pages = 0;
  DraftMask draft_mask;
  float q_scale = 1, k_scale = 1, v_scale = 1;  // q may be e4m3 over an e4m3 cache
  const float *q_scales = nullptr, *k_scales = nullptr, *v_scales = nullptr;  // [batch, kv_heads]
};

// GPU memory, 16-byte aligned, that the caller has zeroed once. Launches leave it fit for the next,
// so one serves a whole stream. Launches that may run at the same time each need their own.
struct Workspace {
  void* data = nullptr;
  std::size_t bytes = 0;
};

}  // namespace attntune
