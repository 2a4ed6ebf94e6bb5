// The caller's mask among a sequence's new tokens, which are its queries and its last keys. A
// sequence with more queries than the mask's side is not narrowed.
#pragma once
#include "attention/mask.cuh"

// Whether it may hide any of `keys` keys from `key` on.
DEVICE bool drafts_cut(const Params& params, const Mask& mask, int key, int keys) {
  return kDraftMask && key + keys > mask.shift && mask.kv_len - mask.shift <= params.draft_side;
}

// For a warp's 16 rows of kKeys scores. row_of(r) is the query of the lane's row r, and must exist.
//
// A row's loop visits only the new tokens, and leaves a bit for each score. Unrolled over the
// block, the loads would need more registers than the main loop has to spare.
template <int kKeys, class RowOf>
DEVICE void apply_draft_mask(const Params& params, const Mask& mask, int batch,
                             Accumulator<kKeys>& scores, RowOf row_of, int key) {
  constexpr int kGroupKeys = 8, kOwnKeys = 2;  // a lane has two neighbours of every eight keys
  static_assert(kKeys / kGroupKeys * kOwnKeys <= 32, "a row's bits must fit in one word");
  const u32 queries = mask.kv_len - mask.shift;
  const int end_group = min(ceil_div(mask.kv_len - key, kGroupKeys), kKeys / kGroupKeys);
#pragma unroll
  for (int r = 0; r < kLaneRows; ++r) {
    // The shuffle keeps the row's address from being hoisted out of the main loop.
    const int lane = ptx::thread_anew() % kWarpSize, row = ptx::shuffle(row_of(r), lane);
    const unsigned char* keeps =
        params.draft_mask + batch * params.draft_batch_stride + row * params.draft_row_stride;
    u32 hidden = 0;
#pragma unroll 1
    for (int group = max(mask.shift - key, 0) / kGroupKeys; group < end_group; ++group) {
#pragma unroll
      for (int i = 0; i < kOwnKeys; ++i) {
        // That of an older key wraps round to a large number.
        const u32 token = key + group * kGroupKeys + scores.first_column(lane) + i - mask.shift;
        const u32 hides = token < queries && !keeps[token * params.draft_column_stride];
        hidden |= hides << (group * kOwnKeys + i);
      }
    }
    scores.for_each([&](float& score, int own_row, int column) {
      const int bit = column / kGroupKeys * kOwnKeys + column % kGroupKeys;
      if (own_row == r && (hidden >> bit & 1)) score = minus_infinity();
    });
  }
}
