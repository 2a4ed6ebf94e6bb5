// Which keys a query sees.
#pragma once
#include "attention/accumulator.cuh"
#include "attention/sequence.cuh"

struct Mask {
  // A row number that sees no key at all, for warps that lie outside the sequence.
  static constexpr int kNoRow = -(1 << 30);

  int kv_len;
  int reach;  // query i sees the keys below i + reach
  int trail;  // and, in a window, from i + trail on
  int shift;  // it sits at key i + shift, so that the diagonal ends in the bottom right corner

  static DEVICE Mask of(const Params& params, const Sequence& sequence) {
    const int kv_len = sequence.keys(params).length;
    const int shift = kv_len - sequence.queries(params).length;
    const int reach = kWindow         ? min(shift + params.window_right + 1, kv_len)
                      : params.causal ? shift + 1
                                      : kv_len;
    return {kv_len, reach, shift - params.window_left, shift};
  }

  // One past the last key that the row sees; zero or less if it sees none.
  DEVICE int end(int row) const { return min(kv_len, row + reach); }

  // The first key that it sees, or less than zero.
  DEVICE int begin(int row) const { return kWindow ? max(row, 0) + trail : 0; }

  // What the mask does to `keys` keys from `key` on, for the rows from `first` to `last`.
  DEVICE bool cuts_end(int first, int key, int keys) const { return key + keys > end(first); }
  DEVICE bool cuts_begin(int last, int key) const { return kWindow && key < begin(last); }
  DEVICE bool hides(int first, int last, int key, int keys) const {
    return key >= end(last) || (kWindow && key + keys <= begin(first));
  }

  // row_of(r) is the query of the lane's row r.
  template <class Scores, class RowOf>
  DEVICE void apply_end(Scores& scores, RowOf row_of, int first_key, int lane) const {
    int ends[kLaneRows];
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      ends[r] = end(row_of(r)) - first_key - scores.first_column(lane);
    }
    scores.for_each([&](float& score, int r, int column) {
      if (column >= ends[r]) score = minus_infinity();
    });
  }

  template <class Scores, class RowOf>
  DEVICE void apply_begin(Scores& scores, RowOf row_of, int first_key, int lane) const {
    scores.for_each([&](float& score, int r, int column) {
      if (column < begin(row_of(r)) - first_key - scores.first_column(lane)) {
        score = minus_infinity();
      }
    });
  }
};
