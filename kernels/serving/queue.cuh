// Hands the pieces of a launch to its thread blocks, the longest first. Pieces that wait for the
// memory and pieces that keep the tensor cores busy take turns, so that each hides the other.
//
// All lanes of a warp must call in here together.
#pragma once
#include "attention/cache_type.cuh"
#include "attention/lse.cuh"
#include "attention/schedule.cuh"
#include "serving/plan.cuh"

constexpr int kQueriesPerColumn = kFp8Queries ? 2 : 1;  // values in 16 bits

// A query row's place in its sequence and its group of heads.
struct Row {
  int token, head;

  DEVICE i64 offset(const StridedTensor& tensor) const {
    const u32 row_stride = tensor.row_stride;  // a view with wider rows is copied
    return static_cast<u64>(static_cast<u32>(token)) * row_stride +
           static_cast<u32>(head) * tensor.head_stride;
  }
  DEVICE i64 lse_offset(const Params& params) const {
    return static_cast<i64>(head) * params.q_len + token;
  }
};

// A tile, whose `first` is its first row, with a share of its blocks of keys.
struct Piece : Tile {
  int rows;
  int splits;
  u32 first_result;              // row r's is this plus r * splits
  float key_scale, value_scale;  // that of FP8 queries is part of the first
  float sum_factor;              // 1, or NaN for a sequence that its cache cannot hold

  // Those of the sequence's first token and the group's first head.
  const u16* queries;
  u16* out;
  float* lse;
  const char *keys, *values;  // of its KV head, in the cache's first page or sequence

  // Fills in what follows from its sequence and KV head.
  DEVICE void locate(const Params& params) {
    const int index = batch * params.kv_heads + kv_head;
    key_scale = !k8BitCache ? 1.f : params.k_scales ? params.k_scales[index] : params.k_scale;
    if constexpr (kFp8Queries)
      key_scale *= params.q_scales ? params.q_scales[index] : params.q_scale;
    value_scale = !k8BitCache ? 1.f : params.v_scales ? params.v_scales[index] : params.v_scale;
    sum_factor = checked_sum(params, batch, 1.f);
    head = kv_head * params.group.value;
    const int start = sequence.own_queries.start;
    auto first_of = [&](const StridedTensor& tensor) {
      return batch * tensor.batch_stride + Row{start, head}.offset(tensor);
    };
    queries = params.q.values + first_of(params.q) / kQueriesPerColumn;
    out = params.out.values + first_of(params.out);
    lse = lse_of_head(params, batch, head) + start;
    auto head_of = [&](const StridedTensor& cache) {
      return reinterpret_cast<const char*>(cache.values) +
             kv_head * cache.head_stride * kCacheBytes;
    };
    keys = head_of(params.k), values = head_of(params.v);
  }

  // Rows past the last repeat it, which keeps them off the softmax's slow path.
  DEVICE Row row(const Params& params, int index) const {
    const u32 flat = first + min(index, rows - 1);
    return {static_cast<int>(params.group.quotient(flat)),
            static_cast<int>(params.group.remainder(flat))};
  }
};

// Finds the owners of rising indices, where count_of(job, lap) of them belong to each sequence on
// each lap of the batch. It looks at 32 sequences at a time, and carries on where it stopped.
struct BatchWalk {
  int first = 0, lap = 0;
  u32 passed = 0, result_rows = 0;  // before `first`

  struct Owner {
    int batch;
    u32 rows, splits;
    u32 index;  // among the sequence's own
    u32 first_result;
  };

  // Its batch is negative if the index lies beyond the last lap.
  template <int kLaps, class CountOf>
  DEVICE Owner find(const Params& params, const Plan& plan, u32 index, CountOf count_of) {
#pragma unroll 1
    while (lap < kLaps) {
      const Job job = Job::of(params, first + own_lane());
      const u32 count = count_of(job, lap), results = plan.result_rows_of(params, job);
      const u32 total = ptx::sum_of_lanes(count), wanted = index - passed;
      if (wanted < total) {
        const bool earlier = running_sum(count) <= wanted;
        const int lane = ptx::sum_of_lanes(earlier);
        return {first + lane, ptx::shuffle(job.rows, lane), ptx::shuffle(plan.splits(job), lane),
                wanted - ptx::sum_of_lanes(earlier ? count : 0),
                result_rows + ptx::sum_of_lanes(earlier ? results : 0)};
      }
      passed += total, result_rows += ptx::sum_of_lanes(results), first += kWarpSize;
      if (first >= params.batch) first = 0, result_rows = 0, ++lap;
    }
    return {-1};
  }
};

// It lives in shared memory, and one warp uses it. A window may begin at any multiple of
// kKeyAlignment.
template <int kKeyAlignment>
class Queue {
 public:
  Plan plan;
  u32 split_pieces;  // that this block has taken

  // Even a block's first piece is claimed, so that all pieces are with running blocks by the time
  // that anyone waits for their results. Only lane 0 gets the ticket, which arrives in the
  // background until redeem() uses it.
  static DEVICE u32 claim(const Params& params) {
    // With no limit this would become an addition, whose result the compiler waits for at once.
    return own_lane() == 0 ? atomicInc(params.counter, 0x7fffffffu) : 0;
  }

  DEVICE void open(const Plan& chosen) {
    if (own_lane() == 0) plan = chosen, split_pieces = 0, walks_[0] = walks_[1] = {};
    ptx::sync_warp();
  }

  // Fills in the ticket's piece or, once all are taken, one that does not exist.
  DEVICE void redeem(const Params& params, u32 ticket, Piece& slot) {
    u32 index = ptx::shuffle(ticket, 0);
    if (index >= plan.pieces) {
      // Each block ends on one such ticket, so nobody claims after the last of them.
      if (index == plan.pieces + gridDim.x - 1 && own_lane() == 0) *params.counter = 0;
      slot.rows = slot.first_block = slot.end_block = 0;
      return ptx::sync_warp();
    }
    bool streaming = plan.streaming_pieces > 0;
    if (streaming && plan.streaming_pieces < plan.pieces) {
      const u64 product = static_cast<u64>(index) * plan.streaming_pieces;
      const u32 streamed = product / plan.pieces;
      streaming =
          static_cast<u32>(product) - streamed * plan.pieces >= plan.pieces - plan.streaming_pieces;
      index = streaming ? streamed : index - streamed;
    }
    BatchWalk walk = walks_[streaming];
    const BatchWalk::Owner owner =
        walk.find<kClasses>(params, plan, index, [&](const Job& job, int lap) {
          const bool wanted = job.streams() == streaming && length_class(plan, job) == lap;
          return wanted ? plan.pieces_of(params, job) : 0;
        });
    if (own_lane() == 0) walks_[streaming] = walk, split_pieces += owner.splits > 1;
    cut(params, owner, slot);
    ptx::sync_warp();
  }

 private:
  static constexpr int kClasses = 4;

  // From 0, for pieces near the quota, to 3.
  static DEVICE int length_class(const Plan& plan, const Job& job) {
    const u32 room = plan.quota * plan.splits(job), ticks = job.longest;
    return (4 * ticks <= 3 * room) + (2 * ticks <= room) + (5 * ticks <= room);
  }

  // Tiles that read the same keys run side by side, in groups whose keys fit in the L2.
  // All lanes write the same to the slot.
  DEVICE void cut(const Params& params, const BatchWalk::Owner& owner, Piece& slot) const {
    Piece piece;
    piece.batch = owner.batch, piece.splits = owner.splits;
    piece.sequence = Sequence::of(params, owner.batch);
    const u32 tiles = (owner.rows + kTileRows - 1) / kTileRows;
    SlotPlace place = {owner.index, 0};
    if (tiles > 1) {
      constexpr int kBytesPerKey = (kHeadDim + kValueDim) * kCacheBytes;
      // Streams flush the L2, so among them the tiles of a head must follow each other closely.
      const u32 room = 4 * plan.streaming_pieces > plan.pieces ? 0 : params.l2_group_bytes;
      const u32 shares = params.kv_heads * owner.splits;
      const float fitting = static_cast<float>(room / kBytesPerKey) * owner.splits *
                            ptx::reciprocal(piece.sequence.own_keys.length + 1);
      const u32 group = fmaxf(fminf(fitting, shares), 1.f);
      place = SlotPlace::of(shares * tiles - 1 - owner.index, shares, tiles, min(group, shares));
    }
    const u32 split = params.by_kv_heads.quotient(place.flat_head);
    piece.kv_head = params.by_kv_heads.remainder(place.flat_head);
    piece.first = place.slot * kTileRows;
    piece.rows = min(owner.rows - piece.first, kTileRows);
    piece.first_result =
        owner.first_result + (piece.kv_head * owner.rows + piece.first) * owner.splits + split;
    find_blocks(params, piece, split);
    piece.locate(params);
    slot = piece;
  }

  static DEVICE void find_blocks(const Params& params, Piece& piece, u32 split) {
    if constexpr (kWindow) {
      piece.sequence.drop_keys_before<kKeyAlignment>(
          Mask::of(params, piece.sequence).begin(piece.row(params, 0).token));
    }
    const Mask mask = Mask::of(params, piece.sequence);
    const u32 keys = max(mask.end(piece.row(params, kTileRows - 1).token), 0);
    const u32 blocks = (keys + kKeyTile - 1) / kKeyTile, splits = piece.splits;
    piece.first_block = 0, piece.end_block = blocks;
    if (splits > 1) {
      piece.first_block = blocks * split / splits, piece.end_block = blocks * (split + 1) / splits;
    }
    // A piece without keys gets one block past the sequence's end, which loads as zeros.
    if (piece.first_block == piece.end_block) {
      piece.first_block = mask.kv_len / kKeyTile + 1, piece.end_block = piece.first_block + 1;
    }
  }

  BatchWalk walks_[2];  // for pieces that share their keys, and for those that stream them
};
