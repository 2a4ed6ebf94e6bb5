// Splits the keys of a decode among teams (blocks, or clusters of them), by the real lengths.
//
// A task is one tile of query rows of one KV head of one sequence; each sequence has params.parts
// of them. Work is measured in rounds, the keys that a team takes at a time.
//
// - In an even batch every task is allotted params.splits teams, which take its rounds in turn, at
//   least params.split_rounds each. A team's task then follows from its number alone, so it can
//   fetch page ids while the lengths are still on their way.
// - In an uneven batch the sequences' rounds are laid end to end, and each part has
//   params.split_budget teams that take equal stretches of that line. So a team may serve several
//   short sequences, or a little of a long one, and all finish together.
//
// All of a warp must call in here together; every warp comes to the same answers.
#pragma once
#include "attention/accumulator.cuh"
#include "attention/sequence.cuh"

struct Share {
  static constexpr u32 kNoEnd = 1 << 30;

  int batch, part;
  int split, splits;
  int slot;  // that of a later split sequence is at least splits - 1 higher
  u32 first_round, round_step, end_key = kNoEnd;

  // These hold only if splits > 1. A slot has room for two results a part.
  DEVICE int counter(const Params& params) const { return slot * params.parts.value + part; }
  DEVICE int first_result(const Params& params) const {
    return 2 * slot * params.parts.value + part * splits;
  }

  DEVICE void take_whole(int other_part) {
    part = other_part, split = 0, splits = 1, first_round = 0, round_step = 1, end_key = kNoEnd;
  }
};

// An item's share if the batch proves even, but for its number of splits.
DEVICE Share even_share(const Params& params, u32 item) {
  const u32 task = params.tasks.remainder(item);
  Share share;
  share.batch = params.parts.quotient(task);
  share.part = params.parts.remainder(task);
  share.first_round = share.split = params.tasks.quotient(item);
  share.slot = share.batch * (params.splits - 1);
  return share;
}

// How far a team has got.
struct alignas(16) Progress {
  u32 item;   // in an uneven batch, the sequence
  u32 quota;  // the rounds of a stretch, or 0 in an even batch
  u32 start;  // of the sequence's rounds on the line
};

// Goes through a team's shares.
template <int kRoundKeys, int kTeamBlocks>
class Splitter {
 public:
  Progress at = {team(), 0, 0};

  DEVICE explicit Splitter(const Params& params) : params_(params) {
    if (!params.kv_lens || params.batch > kLargestBalancedBatch) return;
    if (params.batch == 1 || params.split_budget == 1) return;
    u32 total = 0, longest = 0;
    for_each_sequence([&](u32 rounds) {
      total += rounds;
      longest = max(longest, rounds);
    });
    total = ptx::sum_of_lanes(total);
    longest = ptx::max_of_lanes(longest);
    if (__builtin_expect(longest * params.batch <= total + total / 4, true)) return;

    // What an even plan would lose, as its longest tasks end alone, must pay for the merges and for
    // starting the teams that have nothing to do.
    const int quota = (total + kStartRounds * params.batch - 1) / params.split_budget + 1;
    const int alone = longest / params.splits, waves = params.batch / params.split_budget;
    const int loss = max(3 * alone / 4 + kStartRounds - quota, waves > 0 ? alone / 3 : 0);
    if (loss <= 1 + waves / 2) return;
    at.quota = quota;
    find_first_sequence();
  }

  DEVICE bool even() const { return __builtin_expect(at.quota == 0, true); }

  DEVICE bool done() const {
    if (even()) return at.item >= params_.splits * params_.tasks.value;
    return at.item >= params_.batch || at.start >= stretch() + at.quota;
  }

  DEVICE void advance() {
    if (even()) {
      at.item += gridDim.x / kTeamBlocks;
    } else {
      at.start += rounds_for(params_.kv_lens[at.item++]) + kStartRounds;
    }
  }

  // If its split is not below its splits, it has nothing to do.
  DEVICE Share share() const {
    if (even()) {
      Share share = even_share(params_, at.item);
      const u32 rounds = rounds_for(Sequence::keys_of(params_, share.batch).length);
      share.splits = min(1 + params_.split_rounds.quotient(rounds - 1), params_.splits);
      share.round_step = share.splits;
      return share;
    }
    const u32 end = at.start + rounds_for(params_.kv_lens[at.item]), own_end = stretch() + at.quota;
    Share share;
    share.batch = at.item, share.part = params_.parts.remainder(team());
    share.slot = at.start / at.quota;
    share.split = params_.parts.quotient(team()) - share.slot;
    share.splits = (end - 1) / at.quota + 1 - share.slot;
    share.first_round = max(stretch(), at.start) - at.start, share.round_step = 1;
    if (own_end < end) share.end_key = (own_end - at.start) * kRoundKeys;
    return share;
  }

 private:
  // Between them these keep sums within 32 bits. A larger batch fills the GPU without splits.
  static constexpr int kLargestBalancedBatch = 1 << 12;
  static constexpr u32 kMostRounds = 1 << 19;
  static constexpr int kStartRounds = 1;  // what each sequence costs besides its keys

  static DEVICE u32 team() { return blockIdx.x / kTeamBlocks; }

  // At least 1. A sequence's last split takes whatever lies beyond them.
  DEVICE u32 rounds_for(int length) const {
    u32 keys = min(max(length, 1), max(params_.kv_len, 1));
    if constexpr (kWindow) keys = min(keys, params_.window_left + params_.max_q_len);
    return min((keys + kRoundKeys - 1) / kRoundKeys, kMostRounds);
  }

  // Where the team's stretch of the line begins.
  DEVICE u32 stretch() const { return params_.parts.quotient(team()) * at.quota; }

  // The lanes share the sequences. Some also visit one without rounds.
  template <class Visit>
  DEVICE void for_each_sequence(Visit visit) const {
    constexpr int kAtOnce = 4;
#pragma unroll 1
    for (int passed = 0; passed < params_.batch; passed += kAtOnce * kWarpSize) {
      const int first = passed + threadIdx.x % kWarpSize;
      int lengths[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        lengths[i] = params_.kv_lens[min(first + i * kWarpSize, params_.batch - 1)];
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        visit(first + i * kWarpSize < params_.batch ? rounds_for(lengths[i]) : 0);
      }
    }
  }

  // The first that ends after the stretch begins.
  DEVICE void find_first_sequence() {
    at.item = params_.batch;
    if (params_.parts.quotient(team()) >= params_.split_budget) return;
    u32 passed = 0;
#pragma unroll 1
    for (at.item = 0; at.item < params_.batch;) {
      const int batch = min(at.item + threadIdx.x % kWarpSize, params_.batch - 1);
      const u32 rounds = rounds_for(params_.kv_lens[batch]) + kStartRounds;
      const bool earlier = passed + running_sum(rounds) <= stretch();
      const u32 count = ptx::sum_of_lanes(earlier);
      at.item += count, passed += ptx::sum_of_lanes(earlier ? rounds : 0);
      if (count < kWarpSize) break;
    }
    at.start = passed + kStartRounds;
  }

  const Params& params_;
};
