// The softmax backwards, for a warp's 16 rows of either side: from scores to weights by the saved
// LSE, and from the weights' gradients (dP) to those of the scores (dS).
#pragma once
#include "attention/dropout.cuh"
#include "attention/scoring.cuh"
#include "backward/workspace.cuh"

template <Pass kPass>
class SoftmaxGradient {
 public:
  using Block = Accumulator<kPass.step>;

  // Where a block lies. By keys, `stats` are those of its columns, in shared memory.
  struct Place {
    Band band;
    int row, column, lane;
    const QueryStats* stats;
    int batch, query_head;
  };

  DEVICE void begin_tile(const BackwardParams& params, const PassTile& tile, int row, int lane) {
    if constexpr (!kPass.by_keys) {
      begin_head(params, tile.batch, tile.head);
      // The sequence's last slot may end before the tile does.
      const bool inside = row < tile.sequence.queries(params).length;
      const QueryStats* stats = QuerySlot::of(params, tile, tile.head, 0).stats(params);
#pragma unroll
      for (int i = 0; i < QueryStats::kKinds * kLaneRows; ++i) {
        const int place = row_in_warp(lane, i % 2);
        own_[i / 2][i % 2] = inside ? stats[row / kWarpRows].values[i / 2][place] : 0.f;
      }
    }
  }

  DEVICE void begin_block(const Params& params, const PassTile& tile, const Walk<kPass>& walk) {
    if constexpr (kPass.by_keys && (kAlibi || kDropout)) {
      const bool new_head = kMask || kPass.fuses_dq() || walk.block == tile.first_block;
      if (new_head) begin_head(params, tile.batch, walk.head);
    }
  }

  // All that can be done while dP is on its way. Here and in finish(), adjust(scores) adds the bias
  // and applies the mask, where there are any.
  template <class Adjust>
  DEVICE void start(const Params& params, const Place& at, Block& scores, Adjust adjust) {
    if constexpr (kDropout) {
      kept_[0] = kept_[1] = 0;
      dropout_.for_each<kPass.step, kPass.by_keys>(
          params, at.row, at.column, at.lane,
          [&](int i, bool kept) { kept_[i / 32] |= static_cast<u32>(kept) << i % 32; });
    }
    Scoring::cap(params, scores);
    if constexpr (!kWeighsLate) weigh(params, at, scores, adjust);
  }

  // Leaves the weights that met V in `scores`, and dS in `gradients`. Both lack dropout's gain.
  template <class Adjust>
  DEVICE void finish(const BackwardParams& params, const Place& at, Block& scores, Block& gradients,
                     Adjust adjust) const {
    // The bias comes after the cap, so its gradient lacks the cap's derivative. That takes a copy.
    constexpr bool kUncapsLate = kSoftcap && kGivesDBias;
    Block capped;
    if constexpr (kUncapsLate) capped = scores;
    if constexpr (kPass.gives_first) {
      with_stats<QueryStats::kDelta>(at, [&](int i, float delta) {
        float& gradient = gradients.values[i];
        gradient = (keeps(i) ? gradient : 0.f) - delta;
        if constexpr (kUncapsLate) return;
        gradient *= kSoftcap ? fmaf(-scores.values[i], scores.values[i], 1.f) : scores.values[i];
      });
    }
    if constexpr (kWeighsLate) weigh(params, at, scores, adjust);
#pragma unroll
    for (int i = 0; i < Block::kCount; ++i) {
      if constexpr (kWeighsLate) gradients.values[i] *= scores.values[i];
      if (!keeps(i)) scores.values[i] = 0.f;
    }
    if constexpr (kGivesDBias) add_to_d_bias(params, at, gradients);
#pragma unroll
    for (int i = 0; kUncapsLate && i < Block::kCount; ++i) {
      gradients.values[i] *= fmaf(-capped.values[i], capped.values[i], 1.f);
    }
  }

 private:
  // The cap's derivative needs the capped scores, and there are no registers for a copy.
  static constexpr bool kWeighsLate = kSoftcap && kPass.gives_first;
  static constexpr bool kGivesDBias = kBiasGrad && kPass.by_keys && kPass.gives_first;
  static_assert(Block::kCount <= 64, "dropout's mask has two words");

  DEVICE void begin_head(const Params& params, int batch, int head) {
    scoring_.begin(params, batch, [&](int) { return head; });
    dropout_.begin(params, batch, head);
  }

  DEVICE bool keeps(int i) const { return !kDropout || kept_[i / 32] >> i % 32 & 1; }

  // Eight lanes add to neighbouring keys, which is one sector. Adds to one address take turns in
  // the L2, so eight queries past the end are skipped, and a bias that all queries share gets
  // their sum. The few others past the end have gradients of 0, and add those to the last query,
  // since ptxas would make a branch of each predicate.
  static DEVICE void add_to_d_bias(const BackwardParams& params, const Place& at,
                                   Block& gradients) {
    const StridedTensor& d_bias = params.d_bias;
    const u32 first_query = at.column + Block::first_column(at.lane), stride = d_bias.row_stride;
    float* matrix = reinterpret_cast<float*>(d_bias.values) + at.batch * d_bias.batch_stride +
                    at.query_head * d_bias.head_stride;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const int key = at.row + row_in_warp(at.lane, r);
      if (key >= params.kv_len) continue;
      char* first = reinterpret_cast<char*>(matrix + key * params.d_bias_key_stride);
      auto add = [&](u64 query, float gradient) {
        if constexpr (kDropout) gradient *= params.dropout_gain;
        ptx::add_to_global<1>(reinterpret_cast<float*>(first + query * (4 * stride)), &gradient);
      };
      if (stride == 0) {
        float sum = 0.f;
        gradients.for_each(
            [&](float gradient, int own_r, int) { sum += own_r == r ? gradient : 0; });
        add(0, sum);
        continue;
      }
#pragma unroll
      for (int i = 0; i < Block::kCount; ++i) {
        const int column = RowLanes::column_of(i);
        if (i % 4 == 0 && at.column + column >= params.q_len) break;
        if (RowLanes::row_of(i) != r) continue;
        add(min(first_query + column, params.q_len - 1u), gradients.values[i]);
      }
    }
  }

  template <class Adjust>
  DEVICE void weigh(const Params& params, const Place& at, Block& scores, Adjust adjust) const {
    if constexpr (kMaskOrBias) adjust(scores);
    auto row_of = [&](int r) { return at.row + row_in_warp(at.lane, r); };
    scoring_.slope(scores, row_of, at.band.shift, at.column, at.lane);
    if (at.band.cuts(at.row, kWarpRows, at.column, kPass.step)) {
      at.band.apply(scores, row_of, at.column, at.lane);
    }
    if constexpr (kBias) shift_huge_rows(at, scores);
    with_stats<QueryStats::kLse>(at, [&](int i, float lse) {
      scores.values[i] = ptx::exp2(fmaf(scores.values[i], params.scale_log2, -lse));
    });
  }

  // Ordinary blocks pay only for the vote. No score is above its LSE, unless this pass rounds it
  // another way than the forward one did, and that must not overflow.
  DEVICE void shift_huge_rows(const Place& at, Block& scores) const {
    constexpr auto kShift = QueryStats::kShift;
    bool any = !kPass.by_keys && (own_[kShift][0] != 0.f) | (own_[kShift][1] != 0.f);
#pragma unroll
    for (int first = 0; kPass.by_keys && first < kPass.step; first += kWarpSize) {
      const u32 query = first + static_cast<u32>(at.lane) % min(kPass.step - first, kWarpSize);
      any |= at.stats[query / kFragmentColumns].values[kShift][query % kFragmentColumns] != 0.f;
    }
    if (!ptx::any_lane(any)) return;
    with_stats<kShift>(at, [&](int i, float shift) {
      if (shift != 0.f) scores.values[i] = fminf(scores.values[i] - shift, 0.f);
    });
  }

  // Calls visit(index into a block's values, the stat of that value's query).
  template <QueryStats::Kind kKind, class Visit>
  DEVICE void with_stats(const Place& at, Visit visit) const {
#pragma unroll
    for (int first = 0; first < Block::kCount; first += 4) {
      const int column = RowLanes::column_of(first);
      const float* of_columns = at.stats[column / kFragmentColumns].values[kKind] +
                                column % kFragmentColumns + RowLanes::first_column(at.lane);
      const float2 pair = kPass.by_keys ? *reinterpret_cast<const float2*>(of_columns) : float2{};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        visit(first + i,
              kPass.by_keys ? (i % 2 ? pair.y : pair.x) : own_[kKind][RowLanes::row_of(i)]);
      }
    }
  }

  Scoring scoring_;
  Dropout dropout_;
  u32 kept_[2];
  float own_[QueryStats::kKinds][kLaneRows];  // by queries: each kind of stat, for the lane's rows
};
