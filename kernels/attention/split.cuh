// Splits the keys of a decode among teams (blocks, or clusters of them), by the real lengths.
//
// A task is one tile of query rows of one KV head of one sequence; each sequence has params.parts
// of them. Work is measured in rounds, the keys that a team takes at a time. A split has at least
// params.split_rounds of them.
//
// - In an even batch every task is allotted params.splits teams. A team's task then follows from
//   its number alone, so it can fetch page ids while the lengths are still on their way.
// - In an uneven batch the rounds are shared out among params.split_budget teams a part. The extra
//   splits of the long sequences go first, and then each task's first split.
//
// Either way there are fewer extra splits than params.split_budget, which bounds the workspace.
// All of a warp must call in here together; every warp comes to the same answers.
#pragma once
#include "attention/sequence.cuh"

struct Share {
  int batch, part;
  int split, splits;
  int extras_before;  // allotted to earlier sequences

  // These hold only if splits > 1. A sequence with n extra splits has room for 2n results a part.
  DEVICE int counter(const Params& params) const {
    return extras_before * params.parts.value + part;
  }
  DEVICE int first_result(const Params& params) const {
    return 2 * extras_before * params.parts.value + part * splits;
  }
};

// An item's share if the batch proves even, but for its number of splits.
DEVICE Share even_share(const Params& params, u32 item) {
  const u32 task = params.tasks.remainder(item);
  Share share;
  share.batch = params.parts.quotient(task);
  share.part = params.parts.remainder(task);
  share.split = params.tasks.quotient(item);
  share.extras_before = share.batch * (params.splits - 1);
  return share;
}

template <int kRoundKeys>
class Splitter {
 public:
  DEVICE explicit Splitter(const Params& params) : params_(params) {
    if (!params.kv_lens || params.batch > kLargestBalancedBatch) return;
    if (params.batch == 1 || params.split_budget == 1) return;
    u32 total = 0, longest = 0;
    for_each_sequence(params.batch, [&](u32 rounds) {
      total += rounds;
      longest = max(longest, rounds);
    });
    total = ptx::sum_of_lanes(total);
    longest = ptx::max_of_lanes(longest);
    // Idle teams cost little while the rest can still keep the memory busy.
    if (__builtin_expect(longest * params.batch <= total + total / 2, true)) return;
    const u32 quota =
        max((total + params.split_budget - 1) / params.split_budget, params.split_rounds.value);
    if ((longest - 1) / quota < params.splits) return;
    quota_ = quota;
    extras_ = extras_before(params.batch);
  }

  DEVICE bool even() const { return __builtin_expect(quota_ == 0, true); }

  DEVICE u32 items() const {
    return (even() ? params_.batch * params_.splits : params_.batch + extras_) *
           params_.parts.value;
  }

  // If its split is not below its splits, the item has nothing to do.
  DEVICE Share share(u32 item) const {
    if (even()) {
      Share share = even_share(params_, item);
      const u32 rounds = rounds_for(Sequence::keys_of(params_, share.batch).length);
      share.splits = min(1 + params_.split_rounds.quotient(max(rounds, 1) - 1), params_.splits);
      return share;
    }
    const u32 index = params_.parts.quotient(item);
    Share share;
    share.part = params_.parts.remainder(item);
    share.batch = index < extras_ ? owner_of_extra(index) : index - extras_;
    share.splits = 1 + extras_for(rounds_for(params_.kv_lens[share.batch]));
    share.extras_before = share.splits > 1 ? extras_before(share.batch) : 0;
    share.split = index < extras_ ? 1 + index - share.extras_before : 0;
    return share;
  }

 private:
  // Between them these keep sums within 32 bits. A larger batch fills the GPU without splits.
  static constexpr int kLargestBalancedBatch = 1 << 12;
  static constexpr u32 kMostRounds = 1 << 19;

  DEVICE u32 rounds_for(int length) const {
    u32 keys = min(max(length, 0), params_.kv_len);
    if constexpr (kWindow) keys = min(keys, params_.window_left + params_.max_q_len);
    return min((keys + kRoundKeys - 1) / kRoundKeys, kMostRounds);
  }

  DEVICE u32 extras_for(u32 rounds) const { return (max(rounds, 1) - 1) / quota_; }

  // The lanes share the sequences below `end`. Some also visit an empty one.
  template <class Visit>
  DEVICE void for_each_sequence(int end, Visit visit) const {
    constexpr int kAtOnce = 4;
#pragma unroll 1
    for (int first = 0; first < end; first += kAtOnce * kWarpSize) {
      int lengths[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int batch = first + i * kWarpSize + threadIdx.x % kWarpSize;
        lengths[i] = batch < end ? params_.kv_lens[batch] : 0;
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) visit(rounds_for(lengths[i]));
    }
  }

  DEVICE u32 extras_before(int batch) const {
    u32 extras = 0;
    for_each_sequence(batch, [&](u32 rounds) { extras += extras_for(rounds); });
    return ptx::sum_of_lanes(extras);
  }

  DEVICE int owner_of_extra(u32 index) const {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll 1
    for (int first = 0; first < params_.batch; first += kWarpSize) {
      const int length = first + lane < params_.batch ? params_.kv_lens[first + lane] : 0;
      u32 through = extras_for(rounds_for(length));
#pragma unroll
      for (int step = 1; step < kWarpSize; step *= 2) {
        const u32 earlier = ptx::shuffle(through, max(lane - step, 0));
        if (lane >= step) through += earlier;
      }
      const int passed = ptx::sum_of_lanes(through <= index);
      if (passed < kWarpSize) return first + passed;
      index -= ptx::shuffle(through, kWarpSize - 1);
    }
    return 0;
  }

  const Params& params_;
  u32 quota_ = 0;  // the rounds of a split in an uneven batch
  u32 extras_ = 0;
};
