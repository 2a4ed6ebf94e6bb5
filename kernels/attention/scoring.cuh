// What happens to a lane's scores between q.k and the softmax: softcap, bias, ALiBi, and then the
// mask. Scores leave in the unit that params.scale_log2 turns into exponents.
#pragma once
#include "attention/mask.cuh"

class Scoring {
 public:
  // head_of(r) is the query head of the lane's row r.
  template <class HeadOf>
  DEVICE void begin(const Params& params, int batch, HeadOf head_of) {
    if constexpr (kAlibi) {
      const float* slopes = params.alibi_slopes + batch * params.alibi_batch_stride;
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) {
        slopes_[r] = slopes[head_of(r)] * (kLog2e * ptx::reciprocal(params.scale_log2));
      }
    }
  }

  // Both cuts are the same in all lanes, and are false for most blocks of keys. With a bias, call
  // cap() and add_bias() first.
  template <class Scores, class RowOf>
  DEVICE void apply(const Params& params, const Mask& mask, Scores& scores, RowOf row_of, int key,
                    int lane, bool cuts_begin, bool cuts_end) const {
    if constexpr (!kBias) cap(params, scores);
    slope(scores, row_of, mask.shift, key, lane);
    if (cuts_end) mask.apply_end(scores, row_of, key, lane);
    if (cuts_begin) mask.apply_begin(scores, row_of, key, lane);
  }

  template <class Scores>
  static DEVICE void cap(const Params& params, Scores& scores) {
    if constexpr (kSoftcap) {
      scores.for_each(
          [&](float& score, int, int) { score = ptx::tanh(score * params.softcap_gain); });
    }
  }

  // For capped scores. They are scaled to the bias's unit, since the bias, scaled to theirs, would
  // overflow where it is its type's lowest number.
  template <class Scores, class Bias>
  static DEVICE void add_bias(const Params& params, Scores& scores, const Bias& bias) {
    bias.for_each([&](int i, float value) {
      scores.values[i] = fmaf(scores.values[i], params.score_gain, value);
    });
  }

  // Row i lies on the diagonal at column i + shift.
  template <class Scores, class RowOf>
  DEVICE void slope(Scores& scores, RowOf row_of, int shift, int first_column, int lane) const {
    if constexpr (kAlibi) {
      scores.for_each([&](float& score, int r, int column) {
        const float ahead = row_of(r) + shift - first_column - scores.first_column(lane);
        score = fmaf(-slopes_[r], fabsf(ahead - column), score);
      });
    }
  }

 private:
  float slopes_[kLaneRows];
};
