// Decides how finely a launch splits its keys, from the real lengths. Every block comes to the same
// plan.
//
// A sequence's query rows go through the heads of a group first, and then through its tokens. A
// tile is kTileRows of them on one KV head, and a piece is a tile with a share of its keys. Splits
// fill the GPU, but each costs a partial result. So each warp estimates the launch's time for
// another length of piece, and the best estimate wins. That takes some microseconds, so lookup
// gives even prefills and small decodes to other families.
//
// All lanes of a warp must call in here together.
#pragma once
#include "attention/mask.cuh"
#include "ptx/global.cuh"

constexpr int kTileRows = QUERY_TILE;
constexpr int kKeyTile = KEY_TILE;

// Work is counted in whole ticks, so that every caller agrees on the splits to the last bit. A
// block of keys takes kBlockTicks of a thread block, and fewer for a tile of up to kLightRows.
constexpr u32 kBlockTicks = 16, kLightBlockTicks = LIGHT_BLOCK_TICKS, kLightRows = LIGHT_ROWS;
constexpr float kTicksPerNs = static_cast<float>(kBlockTicks) / BLOCK_NS;
constexpr float kReadingTicks = READING_NS * kTicksPerNs;  // a block, while all SMs are reading
constexpr float kPieceTicks = PIECE_NS * kTicksPerNs;
constexpr float kResultRowTicks = RESULT_ROW_NS * kTicksPerNs;
constexpr float kMergeTicks = MERGE_NS * kTicksPerNs;
constexpr float kMergeTicksPerSplit = MERGE_NS_PER_SPLIT * kTicksPerNs;

DEVICE int own_lane() { return threadIdx.x % kWarpSize; }

// What one sequence asks for. Past the batch it is empty.
struct Job {
  u32 rows = 0, tiles = 0;        // on each KV head
  u32 longest = 1, shortest = 1;  // of its tiles, in ticks
  u32 blocks = 0;                 // of keys, that any tile sees

  static DEVICE Job of(const Params& params, int batch) {
    if (batch >= params.batch) return {};
    const Sequence sequence = Sequence::of(params, batch);
    const Mask mask = Mask::of(params, sequence);
    auto blocks_for = [&](int first_token, int last_token) {
      const int keys = mask.end(last_token) - max(mask.begin(first_token), 0);
      return static_cast<u32>(max(keys, 1) + kKeyTile - 1) / kKeyTile;
    };
    const int last = sequence.own_queries.length - 1;
    const int span = min(static_cast<int>(params.group.quotient(kTileRows - 1)), last);
    const u32 early = blocks_for(0, span), late = blocks_for(last - span, last);
    const u32 rows = (last + 1) * params.group.value;
    const u32 ticks = rows <= kLightRows ? kLightBlockTicks : kBlockTicks;
    return {rows, (rows + kTileRows - 1) / kTileRows, max(early, late) * ticks,
            min(early, late) * ticks, rows > 0 ? blocks_for(0, last) : 0};
  }

  // A lone tile shares its keys with no other, so it waits for the memory.
  DEVICE bool streams() const { return tiles == 1; }
};

struct alignas(16) Plan {
  u32 quota = 0;      // the ticks of the longest piece
  u32 per_quota = 0;  // 2^32 / quota, or 0 if nothing is split
  u32 pieces = 0, streaming_pieces = 0, split_pieces = 0;
  float estimate = 0.f;  // of the launch, in ticks

  DEVICE u32 splits(const Job& job) const {
    return 1 + static_cast<u32>(static_cast<u64>(job.longest - 1) * per_quota >> 32);
  }
  DEVICE u32 pieces_of(const Params& params, const Job& job) const {
    return job.tiles * params.kv_heads * splits(job);
  }
  DEVICE u32 result_rows_of(const Params& params, const Job& job) const {
    return splits(job) > 1 ? job.rows * params.kv_heads * splits(job) : 0;
  }
};

// The whole batch under a plan's quota.
struct Survey {
  using Warp = LaneSet<1, kWarpSize / 2>;

  u32 longest = 0;  // tile
  float work = 0.f, reading = 0.f, result_rows = 0.f;
  float long_pieces = 0.f, long_work = 0.f;  // those that are too long to fill gaps with

  // Also fills in the plan's counts.
  DEVICE Survey(const Params& params, Plan& plan) {
    u32 pieces = 0, streaming_pieces = 0, split_pieces = 0;
#pragma unroll 1
    for (int first = 0; first < params.batch; first += kWarpSize) {
      const Job job = Job::of(params, first + own_lane());
      const u32 own_pieces = plan.pieces_of(params, job), splits = plan.splits(job);
      pieces += own_pieces;
      streaming_pieces += job.streams() ? own_pieces : 0;
      split_pieces += splits > 1 ? own_pieces : 0;
      longest = max(longest, own_pieces > 0 ? job.longest : 1);

      const float heads = params.kv_heads, rows = splits > 1 ? heads * job.rows * splits : 0.f;
      const float own_work = 0.5f * heads * job.tiles * (job.longest + job.shortest) +
                             kPieceTicks * own_pieces + kResultRowTicks * rows;
      work += own_work, result_rows += rows,
          reading += kReadingTicks * heads * job.blocks + kResultRowTicks * rows;
      if (job.shortest > 0.55f * plan.quota * splits)
        long_pieces += own_pieces, long_work += own_work;
    }
    plan.pieces = ptx::sum_of_lanes(pieces);
    plan.streaming_pieces = ptx::sum_of_lanes(streaming_pieces);
    plan.split_pieces = ptx::sum_of_lanes(split_pieces);
    longest = ptx::max_of_lanes(longest);
    work = Warp::sum(work), reading = Warp::sum(reading), result_rows = Warp::sum(result_rows);
    long_pieces = Warp::sum(long_pieces), long_work = Warp::sum(long_work);
  }

  // Long pieces run in waves, and the last wave may leave blocks idle. That costs nothing as long
  // as the busy ones can still take all that the memory gives.
  DEVICE float estimate(const Plan& plan) const {
    const float per_block = ptx::reciprocal(gridDim.x), load = work * per_block;
    const float waves = long_pieces * per_block, whole_waves = static_cast<u32>(waves + 0.999f);
    const float piece = long_work * ptx::reciprocal(fmaxf(long_pieces, 1.f));
    const float busiest = fmaxf(whole_waves * piece, plan.quota + kPieceTicks);
    const float pressure = fmaxf(reading * ptx::reciprocal(work), 1.f);
    const float busy_share = waves > 0.f ? fminf(waves + 1.f - whole_waves, 0.99f) : 0.f;
    const float exposed =
        fmaxf(1.f - pressure * busy_share, 0.f) * ptx::reciprocal(1.f - busy_share);
    const float merging = kMergeTicks + kMergeTicksPerSplit * longest * ptx::reciprocal(plan.quota);
    // SMs get unequal shares of a busy memory, so the last pieces end apart.
    const float unevenness = reading > work ? plan.quota * (1.f / 16) : 0.f;
    return pressure * load + fmaxf(busiest - load, 0.f) * exposed + unevenness +
           (plan.split_pieces > 0 ? merging : 0.f);
  }
};

// Candidate i aims at this many waves of pieces. The first splits nothing.
constexpr int kCandidates = 12;
DEVICE float waves_of_candidate(int i) { return i <= 4 ? 0.25f * i : i == 5 ? 1.5f : i - 4.f; }

// The whole block calls this. `candidates` is in shared memory, and the result is one of them.
template <int kWarps>
DEVICE const Plan& choose_plan(const Params& params, Plan (&candidates)[kCandidates]) {
  constexpr float kNever = 1e30f;
  Plan whole;
  const Survey unsplit(params, whole);
  whole.quota = unsplit.longest;
  const float share = unsplit.longest * ptx::reciprocal(fmaxf(unsplit.work, 1.f)) * gridDim.x;
  const bool may_pay =
      params.splits > 1 && share > 0.1f && unsplit.longest > kMergeTicks + kBlockTicks;
  const int count = may_pay ? kCandidates : 1;

#pragma unroll 1
  for (int i = ptx::uniform(threadIdx.x / kWarpSize); i < count; i += kWarps) {
    Plan plan = whole;
    if (may_pay) {
      // The overheads are left out of the work here, or whole waves would come out a split short.
      const float walks = fmaxf(unsplit.work - kPieceTicks * whole.pieces, 1.f);
      const float wanted = waves_of_candidate(i) * share * unsplit.work * ptx::reciprocal(walks);
      const u32 most = min(static_cast<u32>(params.splits), unsplit.longest / kBlockTicks);
      if (const u32 splits = fminf(wanted + 0.01f, most); splits > 1) {
        plan.quota = (unsplit.longest + splits - 1) / splits;
        plan.per_quota = 0xffffffffu / plan.quota;
      }
      const Survey survey(params, plan);
      // The margin is for the rounding of that sum.
      const bool fits = survey.result_rows <= 0.999f * params.split_budget;
      plan.estimate = fits ? survey.estimate(plan) : kNever;
    }
    candidates[i] = plan;  // the same in all lanes
  }
  __syncthreads();
  // Positive floats order as their bits do, and the lowest bits make room for the index.
  const int own = min(own_lane(), count - 1);
  const u32 rank = (__float_as_uint(candidates[own].estimate) & ~0xfu) | own;
  return candidates[~ptx::max_of_lanes(~rank) & 0xf];
}
