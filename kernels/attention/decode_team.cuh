// A team of decode.cu, which is a block or a cluster of them: its task, its shared memory, and how
// the results of its warps become the output.
#pragma once
#include "attention/cache.cuh"
#include "attention/lse.cuh"
#include "attention/mask.cuh"
#include "attention/merge.cuh"
#include "attention/split.cuh"
#include "ptx/cluster.cuh"

constexpr int kWarps = WARPS;
constexpr int kCluster = CLUSTER;
constexpr int kRows = QUERY_ROWS;
constexpr int kBlocksPerSm = BLOCKS_PER_SM;

constexpr int kThreads = kWarps * kWarpSize;
constexpr int kOctets = kRows / kOctetRows;
constexpr int kQuads = kValueDim / kQuadColumns;
constexpr int kQueryChunks = KeySlice::kColumns / 8;  // a lane's, of 16 bytes each
constexpr bool kShortOfRegisters = kOctets > 1 || kValueDim > 128;

static_assert(kRows % kCluster == 0, "the blocks of a cluster share the rows out evenly");

// A task's rows go through the group's heads first, and then through the tokens.
class Task {
 public:
  DEVICE Task(const Params& params, const Share& share)
      : batch(share.batch),
        kv_head(params.by_kv_heads.remainder(share.part)),
        sequence(Sequence::of(params, share.batch)),
        params_(params),
        first_row_(params.by_kv_heads.quotient(share.part) * kRows) {
    const i64 all_rows = static_cast<i64>(sequence.own_queries.length) * params.group.value;
    rows = min(all_rows - first_row_, static_cast<i64>(kRows));
    if (kWindow && rows > 0) {
      constexpr int kAlignment = kPageSize >= kSliceKeys ? kSliceKeys : 1;
      sequence.drop_keys_before<kAlignment>(Mask::of(params, sequence).begin(token(0)));
    }
  }

  // Rows past the last repeat it, which keeps them off the softmax's slow path.
  DEVICE int token(int row) const { return params_.group.quotient(flat(row)); }
  DEVICE int head(int row) const {
    return kv_head * params_.group.value + params_.group.remainder(flat(row));
  }

  DEVICE u16* address(const StridedTensor& tensor, int row) const {
    return tensor.values + batch * tensor.batch_stride + head(row) * tensor.head_stride +
           (sequence.own_queries.start + token(row)) * tensor.row_stride;
  }

  DEVICE float scale(const float* per_head, float shared) const {
    return per_head ? per_head[batch * params_.kv_heads + kv_head] : shared;
  }

  const int batch, kv_head;
  Sequence sequence;
  int rows;

 private:
  DEVICE u32 flat(int row) const { return first_row_ + min(row, rows - 1); }

  const Params& params_;
  const u32 first_row_;
};

struct alignas(16) PartialRow {
  float4 out[kQuads];
  float2 total;

  DEVICE Partial get(int quad) const { return {out[quad], {total.x, total.y}}; }

  DEVICE Partial get_from_l2(int quad) const {
    const float2 both = ptx::load_from_l2(&total);
    return {ptx::load_from_l2(&out[quad]), {both.x, both.y}};
  }

  DEVICE void put(int quad, const Partial& partial) {
    out[quad] = partial.out;
    if (quad == 0) total = {partial.total.reference, partial.total.sum};
  }

  // put(), to this row in another block. Its barrier counts kSentBytes for a whole row.
  static constexpr int kSentBytes = sizeof(out) + sizeof(total);
  DEVICE void send(int rank, int quad, const Partial& partial, ptx::Mbarrier& barrier) {
    ptx::send_to_block(rank, &out[quad], partial.out, barrier);
    const float2 both = {partial.total.reference, partial.total.sum};
    ptx::send_to_block_if(quad == 0, rank, &total, both, barrier);
  }
};

// Where a warp publishes a quad. Neighbouring lanes hold every second or fourth one, which would
// otherwise share their banks with the next row's.
DEVICE int swizzled(int quad) {
  return quad ^ (quad >> (k8BitCache && kValueDim > 64 ? 2 : 1) & 1);
}

union WarpStorage {
  uint4 queries[kOctets][kQueryChunks][kWarpSize];  // each lane reads back only what it wrote
  PartialRow rows[kRows];
};

struct Storage {
  WarpStorage warps[kWarps];
  PartialRow inbox[kCluster > 1 ? kRows : 1];  // row r of block b comes to block r % kCluster
  // With kShortOfRegisters these two are kept here during a task, which costs it about 0.1 us.
  Progress progress;
  Share share;
  ptx::Mbarrier inbox_full;
  bool arrived_last;
};

static_assert(sizeof(Storage) == SMEM_BYTES, "Python's shared-memory figure is out of date");

// From the warps' results to the output. A thread takes four columns of a row at a time.
struct Merger {
  const Params& params;
  const Task& task;
  const Share& share;
  Storage& smem;
  const u32 inbox_parity;
  const int rank = blockIdx.x % kCluster;

  DEVICE void run() const {
    if constexpr (kCluster > 1) ptx::cluster_wait();  // every block has emptied its inbox
    __syncthreads();
    if constexpr (kCluster > 1) deliver_to_cluster();
    // The deliveries take a while, which is time to work out where the results go.
    const Destination first = destination(rank + threadIdx.x / kQuads * kCluster);
    if constexpr (kCluster > 1) smem.inbox_full.wait(inbox_parity);
    if (share.splits == 1) {
      finish_rows(first, [&](int row, int quad) { return of_team(row, quad); });
    } else if (rank < task.rows) {
      merge_splits(first);
    }
  }

 private:
  struct Destination {
    ptx::GlobalPointer<uint2> out;
    ptx::GlobalPointer<float> lse;
  };

  DEVICE Destination destination(int row) const {
    float* lse = lse_of_head(params, task.batch, task.head(row));
    return {ptx::GlobalPointer(reinterpret_cast<uint2*>(task.address(params.out, row))),
            ptx::GlobalPointer(lse + task.sequence.own_queries.start + task.token(row))};
  }

  template <int kRowStep, class Visit>
  DEVICE void for_each_quad(int first_row, Visit visit) const {
    constexpr int kPasses = ceil_div(kRows / kRowStep * kQuads, kThreads);
#pragma unroll(kPasses <= 2 ? 2 : 1)
    for (u32 pass = 0; pass < kPasses; ++pass) {
      const u32 i = pass * kThreads + threadIdx.x;
      const int row = first_row + i / kQuads * kRowStep;
      if (row >= task.rows) break;
      visit(row, i % kQuads);
    }
  }

  template <class Visit>
  DEVICE void for_each_own_quad(Visit visit) const {
    for_each_quad<kCluster>(rank, visit);
  }

  DEVICE Partial of_block(int row, int quad) const {
    return Partial::merged<kWarps>(kWarps, params.scale_log2, [&](int warp) {
      return smem.warps[warp].rows[row].get(swizzled(quad));
    });
  }

  DEVICE Partial of_team(int row, int quad) const {
    if constexpr (kCluster == 1) return of_block(row, quad);
    return Partial::merged<kCluster>(kCluster, params.scale_log2, [&](int block) {
      return smem.inbox[row - rank + block].get(quad);
    });
  }

  DEVICE void deliver_to_cluster() const {
    for_each_quad<1>(0, [&](int row, int quad) {
      smem.inbox[row / kCluster * kCluster + rank].send(row % kCluster, quad, of_block(row, quad),
                                                        smem.inbox_full);
    });
    const u32 own_rows = (task.rows + kCluster - 1 - rank) / static_cast<u32>(kCluster);
    if (threadIdx.x == 0)
      smem.inbox_full.arrive_expecting(own_rows * kCluster * PartialRow::kSentBytes);
    ptx::sync_warp();
  }

  DEVICE void merge_splits(Destination first) const {
    PartialRow* results =
        static_cast<PartialRow*>(params.workspace) + share.first_result(params) * kRows;
    for_each_own_quad([&](int row, int quad) {
      results[share.split * kRows + row].put(quad, of_team(row, quad));
    });
    __syncthreads();
    if (threadIdx.x == 0) {
      u32* counter = params.counter + share.counter(params) * kCluster + rank;
      smem.arrived_last = ptx::arrive_last(counter, share.splits);
    }
    __syncthreads();
    if (!smem.arrived_last) return;
    // A wide merge has all its loads in flight at once, but runs its whole length for two splits.
    constexpr int kNarrow = 4, kWide = kBlocksPerSm * kWarps > 12 ? 12 : 16;  // as registers allow
    if (share.splits <= kNarrow) {
      finish_splits<kNarrow>(first, results);
    } else {
      finish_splits<kWide>(first, results);
    }
  }

  template <int kAtOnce>
  DEVICE void finish_splits(Destination first, const PartialRow* results) const {
    finish_rows(first, [&](int row, int quad) {
      return Partial::merged<kAtOnce>(share.splits, params.scale_log2, [&](int split) {
        return (results + row)[static_cast<i64>(split) * kRows].get_from_l2(quad);
      });
    });
  }

  // `target` is that of the thread's first row.
  template <class Merged>
  DEVICE void finish_rows(Destination target, Merged merged) const {
    bool later = false;
    for_each_own_quad([&](int row, int quad) {
      if (later) target = destination(row);
      later = true;
      const Partial partial = merged(row, quad);
      float normalizer, lse;
      finish_row(params, task.head(row), partial.total, normalizer, lse);
      if constexpr (k8BitCache) normalizer *= task.scale(params.v_scales, params.v_scale);
      target.out.store(quad, partial.packed<kDtype>(normalizer));
      if (params.lse && quad == 0) target.lse.store(0, lse);
    });
  }
};

DEVICE void open_inbox(Storage& smem) {
  if (threadIdx.x == 0) smem.inbox_full.init(1);
  ptx::publish_mbarriers();
}
