// The one argument of all kernels of a backward pass, mirrored in
// attntune/backends/families/params.py.
#pragma once
#include "attention/accumulator.cuh"
#include "attention/sequence.cuh"

struct PassMaps {
  ptx::TensorMap resident[2], streamed[2];
};

struct QueryStats;

struct BackwardParams : Params {
  PassMaps by_keys, by_queries;
  ptx::TensorMap dq_map, dk_map, dv_map;
  StridedTensor d_out, dq, dk, dv;
  const float* d_lse;  // as lse, or null
  float* d_sinks;      // [heads]

  // See backward/workspace.cuh.
  QueryStats* stats;
  float* dq_sums;
  u32* dq_delivered;
  u32 slots_per_head, padding;

  // With too few tiles of keys to fill the GPU, each group of heads is cut into parts. dk and dv
  // are then in the workspace, with a head for each part, and these two get their sums.
  StridedTensor whole_dk, whole_dv;
  Divisor group_parts;
  int heads_per_part;

  float gradient_gain;  // of dQ and dK: the scale with its sign, times dropout's gain

  // As Params::bias, but dense and float32. An axis that it lacks has a stride of 0.
  StridedTensor d_bias;
  i64 d_bias_size;
  int d_bias_key_stride;
  ptx::TensorMap queries_bias_map;  // Params::bias_map has the box of the passes by keys
};

static_assert(sizeof(BackwardParams) == BACKWARD_PARAMS_BYTES, "it differs from its Python mirror");

// Attention has two sides, each with an operand that makes scores and one that is as wide as the
// values: K and V, or Q and dO.
constexpr int dim_of(int operand) { return operand == 0 ? kHeadDim : kValueDim; }
constexpr int fragments_of(int operand) { return ceil_div(dim_of(operand), kFragmentColumns); }

template <bool kKeys>
struct Side {
  static DEVICE const StridedTensor& tensor(const BackwardParams& params, int operand) {
    if constexpr (kKeys) return operand == 0 ? params.k : params.v;
    return operand == 0 ? params.q : params.d_out;
  }

  static DEVICE int rows(const Params& params) { return kKeys ? params.kv_len : params.q_len; }

  // Of the side's tiles and gradients, and which head of its operands one of those reads.
  static DEVICE int heads(const BackwardParams& params) {
    return kKeys ? params.kv_heads * params.group_parts.value : params.heads;
  }
  static DEVICE int source_of(const BackwardParams& params, int head) {
    return kKeys ? params.group_parts.quotient(head) : head;
  }

  // Null unless the batch is ragged.
  static DEVICE const int* offsets(const Params& params) {
    return !kVariableLengths ? nullptr : kKeys ? params.cu_seqlens_k : params.cu_seqlens_q;
  }

  static DEVICE Span span(const Params& params, const Sequence& sequence) {
    if constexpr (kKeys) return sequence.keys(params);
    return sequence.queries(params);
  }
};
