// The one argument of an attention kernel. attntune/backends/families/params.py mirrors this
// layout.
#pragma once
#include "attention/mask_layout.cuh"
#include "attention/variant.cuh"
#include "ptx/tma.cuh"

enum class TileOrder : int { kStatic, kDynamic };

// Strides count elements. That of the last dimension is 1. A ragged tensor has a batch stride of 0,
// and in a paged one the batch stride leads from page to page.
struct StridedTensor {
  u16* values;
  i64 batch_stride, row_stride, head_stride;
};

// For the families that use TMA, which then read only the strides of a StridedTensor.
struct TensorMaps {
  ptx::TensorMap q, k, v, out;
};

// Divides numbers below 2^31 in two instructions. A real division takes over a hundred cycles, and
// several of them in a row would stand between the start of a kernel and its first load.
struct Divisor {
  u32 value, multiplier, shift;

  DEVICE u32 quotient(u32 number) const { return static_cast<u64>(number) * multiplier >> shift; }
  DEVICE u32 remainder(u32 number) const { return number - quotient(number) * value; }
};

// See attention/prepared.cuh.
struct PreparedLayout {
  StridedTensor source_q, source_k;  // with kQuantizes; q and k are then in the workspace
  i64 q_at, k_at, slots_at, block_scales_at, row_scales_at, profiles_at, flushed_at;  // in bytes
  int key_slots, key_slots_per_sequence, query_slots, query_slots_per_sequence;
};

struct Params {
  StridedTensor q, k, v, out;
  float* lse;    // [batch, heads, q_len], or [heads, q_len] if ragged; or null
  u32* counter;  // as many as the plan asks for, all zero before and after every launch
  int batch, heads, kv_heads;
  int q_len, kv_len;  // the rows that the tensors, or the page table, have room for
  int causal;
  float scale_log2;  // from a score to an exponent of 2, above zero
  TileOrder tile_order;
  int l2_group_bytes;

  Divisor group;  // heads / kv_heads
  int window_left, window_right;
  const int *cu_seqlens_q, *cu_seqlens_k, *kv_lens, *page_table;  // each may be null
  const void* sinks;                                              // [heads]
  const float* alibi_slopes;                                      // [heads] or [batch, heads]
  const float *k_scales, *v_scales;                               // [batch, kv_heads], or null
  void* workspace;
  i64 page_table_stride;
  int pages;
  int max_q_len, max_kv_len;  // the caller's hints
  int alibi_batch_stride;
  int sinks_are_fp32;
  float softcap_gain;      // |scale| / softcap
  float k_scale, v_scale;  // for all heads

  // See attention/split.cuh.
  Divisor by_kv_heads, parts, tasks, split_rounds;
  int splits, split_budget;

  const float* q_scales;  // as k_scales
  float q_scale;

  // See attention/draft_mask.cuh.
  int draft_side;
  const unsigned char* draft_mask;
  i64 draft_batch_stride, draft_row_stride, draft_column_stride;

  TensorMaps maps;
  PreparedLayout prepared;

  // See attention/dropout.cuh.
  const u64* seed;  // or null, and then the next is it
  u64 seed_number;
  u32 least_kept;  // of 16 random bits
  float dropout_gain;

  // See attention/mask_layout.cuh.
  const int* mask_cells;
  const u32* mask_index;
  const CellBits* mask_bits;
  MaskShape mask_shape;
  int mask_batch_stride, mask_head_stride;  // in slices

  // Its rows are queries. Strides count its own elements, and are 0 where it is broadcast.
  StridedTensor bias;
  float score_gain;     // from a score to the bias's unit, which scale_log2 then starts from
  float* lse_residual;  // as lse, or null; see attention/lse.cuh
  ptx::TensorMap bias_map;
};

static_assert(sizeof(Params) == PARAMS_BYTES, "Params differs from its Python mirror");
