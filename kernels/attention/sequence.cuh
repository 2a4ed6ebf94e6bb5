// Where one sequence's queries and keys lie. Whatever comes from GPU memory is clamped here, so a
// bad length or page id cannot lead out of bounds.
#pragma once
#include "attention/params.cuh"
#include "ptx/warp.cuh"

// Some rows of a tensor or, with pages, some positions of a page table's row.
struct Span {
  int start, length;

  static DEVICE Span between(const int* offsets, int index, int rows) {
    const int start = min(max(offsets[index], 0), rows);
    return {start, min(max(offsets[index + 1], start), rows) - start};
  }
};

struct VariableSequence {
  Span own_queries, own_keys;

  static DEVICE Span keys_of(const Params& params, int batch) {
    if (params.cu_seqlens_k) return Span::between(params.cu_seqlens_k, batch, params.kv_len);
    return {0, params.kv_lens ? min(max(params.kv_lens[batch], 0), params.kv_len) : params.kv_len};
  }

  static DEVICE VariableSequence of(const Params& params, int batch) {
    Span queries = {0, params.q_len};  // NVRTC 13.0 crashes on a ?: of spans inside the braces
    if (params.cu_seqlens_q) queries = Span::between(params.cu_seqlens_q, batch, params.q_len);
    return {queries, keys_of(params, batch)};
  }

  DEVICE Span queries(const Params&) const { return own_queries; }
  DEVICE Span keys(const Params&) const { return own_keys; }

  // Positions count from the last key, so the rest of a kernel need not know of this. It never
  // reads the dropped keys either, whose pages a server may have given away.
  template <int kAlignment>
  DEVICE void drop_keys_before(int key) {
    const int count = max(key, 0) / kAlignment * kAlignment;
    own_keys = {own_keys.start + count, own_keys.length - count};
  }

  // For ptxas to keep the lengths in uniform registers.
  DEVICE VariableSequence uniform() const {
    return {{own_queries.start, ptx::uniform(own_queries.length)},
            {own_keys.start, ptx::uniform(own_keys.length)}};
  }
};

// Takes no registers: all is read from the parameters.
struct FixedSequence {
  static DEVICE FixedSequence of(const Params&, int) { return {}; }
  DEVICE Span queries(const Params& params) const { return {0, params.q_len}; }
  DEVICE Span keys(const Params& params) const { return {0, params.kv_len}; }
  DEVICE FixedSequence uniform() const { return {}; }

  template <int kAlignment>
  DEVICE void drop_keys_before(int) {}
};

#if VARIABLE_LENGTHS
using Sequence = VariableSequence;
#else
using Sequence = FixedSequence;
#endif

constexpr u32 kPageKeys = kPageSize > 0 ? kPageSize : 1;  // safe to divide by

DEVICE const int* page_entries(const Params& params, int batch) {
  return params.page_table + batch * params.page_table_stride;
}

// The table's entry for a position, as it stands. Using it apart from this load lets it arrive in
// the background.
DEVICE u32 page_entry(const Params& params, int batch, u32 position) {
  return position < params.kv_len ? page_entries(params, batch)[position / kPageKeys] : 0;
}

// Where the key at a position is, or its value: the tensor's first index, and the row in that.
struct KeyPlace {
  int slice, row;

  static DEVICE KeyPlace of(const Params& params, int batch, u32 entry, u32 position) {
    if constexpr (kPageSize == 0) return {batch, static_cast<int>(position)};
    return {static_cast<int>(min(entry, params.pages - 1u)),
            static_cast<int>(position % kPageKeys)};
  }
};
