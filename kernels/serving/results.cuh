// The partial results of split tiles, and their merge. All blocks share that once the last piece is
// done, so that its time does not grow with the number of splits.
#pragma once
#include "attention/merge.cuh"
#include "ptx/cluster.cuh"
#include "ptx/global.cuh"
#include "serving/queue.cuh"

constexpr int kQuads = kValueDim / kQuadColumns;

// One row over one split's keys, not yet divided by its sum. It fills whole sectors of the L2.
struct ResultRow {
  float4 out[kQuads];
  float2 totals[kLanesPerRow];  // all the same

  static DEVICE ResultRow* all(const Params& params) {
    return static_cast<ResultRow*>(params.workspace);
  }

  DEVICE Partial load(int quad) const {
    const float2 both = ptx::load_from_l2(totals);
    return {ptx::load_from_l2(&out[quad]), {both.x, both.y}};
  }
};

static_assert(sizeof(ResultRow) == RESULT_ROW_BYTES, "Python's workspace figure is out of date");

// A warp's share of the merge. Each step has 16 loads in flight a lane: from one row or, where the
// splits are few, from several.
class ResultMerger {
 public:
  DEVICE ResultMerger(const Params& params, const Plan& plan) : params_(params), plan_(plan) {}

  // Finds the lane's row for a step, which needs no results yet. False past the last step.
  DEVICE bool prepare(u32 step) {
    const BatchWalk::Owner owner = walk_.find<1>(params_, plan_, step, [&](const Job& job, int) {
      const u32 rows = job.rows * params_.kv_heads, splits = plan_.splits(job);
      if (is_spread(rows, splits)) return rows * kSpreadSlices;
      const u32 steps = splits <= kFewSplits ? (rows + kMostRows - 1) / kMostRows : rows;
      return splits == 1 ? 0 : steps * kSlices;
    });
    if (owner.batch < 0) return false;
    // Rows are counted through all the sequence's KV heads. Any past the last repeat it.
    splits_ = owner.splits;
    spread_ = is_spread(owner.rows * params_.kv_heads, splits_);
    u32 row = spread_ ? owner.index / kSpreadSlices : owner.index / kSlices;
    slice_ = owner.index - row * (spread_ ? kSpreadSlices : kSlices);
    if (splits_ <= kFewSplits) row = row * kMostRows + own_lane() / (kWarpSize / kMostRows);
    row = min(row, owner.rows * params_.kv_heads - 1);
    results_ = ResultRow::all(params_) + owner.first_result + row * splits_;

    Piece piece;
    piece.batch = owner.batch, piece.sequence = Sequence::of(params_, owner.batch);
    piece.kv_head = row / owner.rows, piece.first = row % owner.rows, piece.rows = 1;
    piece.locate(params_);
    const Row place = piece.row(params_, 0);
    out_ = reinterpret_cast<uint2*>(piece.out + place.offset(params_.out));
    lse_ = piece.lse + place.lse_offset(params_);
    head_ = piece.head + place.head, value_scale_ = piece.value_scale;
    return true;
  }

  DEVICE void merge() const {
    if (spread_) return merge_spread();
    splits_ <= kFewSplits ? merge_rows<kMostRows>() : merge_rows<1>();
  }

 private:
  static constexpr int kLoads = 16, kFewSplits = 4, kMostRows = kLoads / kFewSplits;
  // A wide row is cut into slices for several warps, or one warp's loads would wait for each other.
  static constexpr int kSlices = kValueDim > 256 ? ceil_div(kQuads, kWarpSize) : 1;
  static constexpr int kSliceQuads = kSlices > 1 ? kWarpSize : kQuads;
  static constexpr int kSpreadQuads = 4, kSpreadSlices = ceil_div(kQuads, kSpreadQuads);
  static constexpr int kMostSpreadSteps = 1024;  // about one for each warp of the GPU

  // A few wide rows with many splits would leave most warps idle. Their slices are narrower, and a
  // warp's lanes share the splits.
  static DEVICE bool is_spread(u32 rows, u32 splits) {
    return kSlices > 1 && splits > kLoads && rows <= kMostSpreadSteps / kSpreadSlices;
  }

  DEVICE void merge_spread() const {
    constexpr int kGroups = kWarpSize / kSpreadQuads;
    const int group = own_lane() / kSpreadQuads;
    const int quad = min(slice_ * kSpreadQuads + own_lane() % kSpreadQuads, kQuads - 1);
    Partial own =
        Partial::merged<kLoads>((splits_ - group + kGroups - 1) / kGroups, params_.scale_log2,
                                [&](int i) { return results_[group + i * kGroups].load(quad); });
#pragma unroll
    for (int mask = kSpreadQuads; mask < kWarpSize; mask *= 2) {
      const Partial other = own.of_lane_xor(mask);
      own = Partial::merged<2>(2, params_.scale_log2, [&](int i) { return i ? other : own; });
    }
    float normalizer, lse;
    finish_row(params_, head_, own.total, normalizer, lse);
    if (group > 0) return;
    out_[quad] = own.packed<kDtype>(normalizer * value_scale_);
    if (params_.lse && quad == 0) *lse_ = lse;
  }

  template <int kRows>
  DEVICE void merge_rows() const {
    constexpr int kLanes = kWarpSize / kRows, kSteps = ceil_div(kSliceQuads, kLanes);
    constexpr int kAtOnce = kLoads / kRows, kStepsAtOnce = kSteps < kRows ? kSteps : kRows;
    const int begin = kSlices > 1 ? slice_ * kSliceQuads : 0;
#pragma unroll 1
    for (int first = begin + own_lane() % kLanes; first < begin + kSliceQuads;
         first += kStepsAtOnce * kLanes) {
      Partial merged[kStepsAtOnce];
#pragma unroll
      for (int i = 0; i < kStepsAtOnce; ++i) {
        const int quad = min(first + i * kLanes, kQuads - 1);
        merged[i] = Partial::merged<kAtOnce>(
            kRows > 1 ? kAtOnce : splits_, params_.scale_log2,
            [&](int split) { return split < splits_ ? results_[split].load(quad) : Partial{}; });
      }
      float normalizer, lse;
      finish_row(params_, head_, merged[0].total, normalizer, lse);
#pragma unroll
      for (int i = 0; i < kStepsAtOnce; ++i) {
        const int quad = first + i * kLanes;
        if (quad < kQuads)
          out_[quad] = merged[i].template packed<kDtype>(normalizer * value_scale_);
      }
      if (params_.lse && first == 0) *lse_ = lse;
    }
  }

  const Params& params_;
  const Plan& plan_;
  BatchWalk walk_;
  int splits_, head_, slice_;
  bool spread_;
  const ResultRow* results_;
  uint2* out_;
  float* lse_;
  float value_scale_;
};

// For the kWarps warps that wrote the block's `own_pieces` partial results, once the queue is
// empty. The counter holds the finished pieces, and then also the blocks that have seen them all.
template <int kWarps>
DEVICE void merge_results(const Params& params, const Plan& plan, u32 own_pieces, int warp,
                          int barrier) {
  if (plan.split_pieces == 0) return;
  u32* counter = params.counter + 1;
  const bool speaker =
      warp == kWarps - 1 && own_lane() == 0;  // of the warp with the least to merge
  ptx::named_barrier_sync<kWarps * kWarpSize>(barrier);
  if (speaker) {
    if (own_pieces > 0) ptx::add_and_release(counter, own_pieces);
    ptx::wait_until_at_least(counter, plan.split_pieces);
    atomicInc(counter, plan.split_pieces + gridDim.x - 1);
  }
  ptx::sync_warp();
  const bool is_early = warp < kWarps - 1;  // and so prepares its first step during that wait
  if (!is_early) ptx::named_barrier_sync<kWarps * kWarpSize>(barrier);
  ResultMerger merger(params, plan);
  const u32 first_step = warp * gridDim.x + blockIdx.x;
#pragma unroll 1
  for (u32 step = first_step;; step += kWarps * gridDim.x) {
    const bool exists = merger.prepare(step);
    if (is_early && step == first_step) ptx::named_barrier_sync<kWarps * kWarpSize>(barrier);
    if (!exists) return;
    merger.merge();
    ptx::sync_warp();
  }
}
