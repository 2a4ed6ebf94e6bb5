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
  };

  DEVICE void begin_tile(const BackwardParams& params, const PassTile& tile, int row, int lane) {
    if constexpr (!kPass.by_keys) {
      begin_head(params, tile.batch, tile.head);
      // The sequence's last slot may end before the tile does.
      const bool inside = row < tile.sequence.queries(params).length;
      const QueryStats* stats = QuerySlot::of(params, tile, tile.head, 0).stats(params);
#pragma unroll
      for (int i = 0; i < 2 * kLaneRows; ++i) {
        const int place = row_in_warp(lane, i % 2);
        own_[i / 2][i % 2] = inside ? stats[row / kWarpRows].values[i / 2][place] : 0.f;
      }
    }
  }

  DEVICE void begin_block(const Params& params, const PassTile& tile, const Walk<kPass>& walk) {
    if constexpr (kPass.by_keys && (kAlibi || kDropout)) {
      if (walk.block == tile.first_block) begin_head(params, tile.batch, walk.head);
    }
  }

  // All that can be done while dP is on its way.
  DEVICE void start(const Params& params, const Place& at, Block& scores) {
    if constexpr (kDropout) {
      kept_[0] = kept_[1] = 0;
      dropout_.for_each<kPass.step, kPass.by_keys>(
          params, at.row, at.column, at.lane,
          [&](int i, bool kept) { kept_[i / 32] |= static_cast<u32>(kept) << i % 32; });
    }
    Scoring::cap(params, scores);
    if constexpr (!kWeighsLate) weigh(params, at, scores);
  }

  // Leaves the weights that met V in `scores`, and dS in `gradients`. Both lack dropout's gain.
  DEVICE void finish(const Params& params, const Place& at, Block& scores, Block& gradients) const {
    if constexpr (kPass.gives_first) {
      with_stats<QueryStats::kDelta>(at, [&](int i, float delta) {
        float& gradient = gradients.values[i];
        gradient = (keeps(i) ? gradient : 0.f) - delta;
        gradient *= kSoftcap ? fmaf(-scores.values[i], scores.values[i], 1.f) : scores.values[i];
      });
    }
    if constexpr (kWeighsLate) weigh(params, at, scores);
#pragma unroll
    for (int i = 0; i < Block::kCount; ++i) {
      if constexpr (kWeighsLate) gradients.values[i] *= scores.values[i];
      if (!keeps(i)) scores.values[i] = 0.f;
    }
  }

 private:
  // The cap's derivative needs the capped scores, and there are no registers for a copy.
  static constexpr bool kWeighsLate = kSoftcap && kPass.gives_first;
  static_assert(Block::kCount <= 64, "dropout's mask has two words");

  DEVICE void begin_head(const Params& params, int batch, int head) {
    scoring_.begin(params, batch, [&](int) { return head; });
    dropout_.begin(params, batch, head);
  }

  DEVICE bool keeps(int i) const { return !kDropout || kept_[i / 32] >> i % 32 & 1; }

  DEVICE void weigh(const Params& params, const Place& at, Block& scores) const {
    auto row_of = [&](int r) { return at.row + row_in_warp(at.lane, r); };
    scoring_.slope(scores, row_of, at.band.shift, at.column, at.lane);
    if (at.band.cuts(at.row, kWarpRows, at.column, kPass.step)) {
      at.band.apply(scores, row_of, at.column, at.lane);
    }
    with_stats<QueryStats::kLse>(at, [&](int i, float lse) {
      scores.values[i] = ptx::exp2(fmaf(scores.values[i], params.scale_log2, -lse));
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
  float own_[2][kLaneRows];  // by queries: each kind of stat, for the lane's rows
};
