// The one argument of an attention kernel. attntune/families/params.py mirrors this layout.
#pragma once
#include "ptx/tma.cuh"

enum class TileOrder : int { kStatic, kDynamic };

// Strides count elements. That of the last dimension is 1.
struct StridedTensor {
  u16* values;
  i64 batch_stride, row_stride, head_stride;
};

// A family reads one of these. Both begin with the tensor's address.
union Operand {
  ptx::TensorMap map;
  StridedTensor strided;
};

struct Params {
  Operand q, k, v, out;
  float* lse;    // [batch, heads, q_len], or null
  u32* counter;  // zero before and after every launch; only TileOrder::kDynamic uses it
  int batch, heads, kv_heads, q_len, kv_len;
  int causal;
  float scale_log2;  // |scale| * log2(e), above zero; a negative scale is a compile-time matter
  TileOrder tile_order;
  int l2_group_bytes;
};

static_assert(sizeof(Params) == PARAMS_BYTES, "Params differs from its Python mirror");
