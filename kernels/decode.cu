// Attention for a few queries over many keys, at the speed of the memory. From Ampere on.
//
// The queries of a KV head's group are the N side of mma.sync, in octets of eight rows, and each
// warp streams its own keys through registers. Their results merge in this launch: across the
// block's warps, then across its cluster, then in whichever block finishes last.
//
// The capitalized constants come from attntune/backends/families/decode.py.
#include "attention/decode_team.cuh"
#include "attention/scoring.cuh"
#include "ptx/mma.cuh"

constexpr int kKeyTile = KEY_TILE;
constexpr bool kQueryInRegisters = QUERY_IN_REGISTERS;
constexpr bool kKeysFirst = KEYS_FIRST;
constexpr bool kDependentLaunch = DEPENDENT_LAUNCH;

constexpr int kSlices = kKeyTile / kSliceKeys;
constexpr int kRoundKeys = kCluster * kWarps * kKeyTile;

// The page table's entries for one step of a warp.
struct Entries {
  u32 of_slice[kSlices];

  static DEVICE Entries load(const Params& params, int batch, u32 position) {
    const int own_key = kSmallPages ? threadIdx.x % kSliceKeys : 0;
    Entries entries = {};
#pragma unroll
    for (int s = 0; s < kSlices && kPageSize > 0; ++s) {
      entries.of_slice[s] = page_entry(params, batch, position + s * kSliceKeys + own_key);
    }
    return entries;
  }
};

DEVICE int own_warp() { return ptx::uniform(threadIdx.x / kWarpSize); }

// Neighbouring steps go to different blocks, so that a short sequence still spreads over the SMs.
DEVICE int first_key_of_warp(int round) {
  return round * kRoundKeys + (own_warp() * kCluster + blockIdx.x % kCluster) * kKeyTile;
}

// A team's first step, should the batch prove even. Its data travels to the L2 while the task is
// worked out in earnest, which takes about as long. Returns the step's entries.
DEVICE Entries prefetch_first_step(const Params& params, u32 team) {
  const Share share = even_share(params, team);
  const int first_key = first_key_of_warp(share.first_round), lane = threadIdx.x % kWarpSize;
  const Entries entries = Entries::load(params, share.batch, first_key);
  int length = params.kv_len;
  if (params.kv_lens) length = params.kv_lens[share.batch];

  const u32 kv_head = params.by_kv_heads.remainder(share.part);
  const u32 head = kv_head * params.group.value + min(threadIdx.x, params.group.value - 1);
  if (threadIdx.x < kRows) {
    prefetch_row<kHeadDim * sizeof(u16)>(params.q.values + share.batch * params.q.batch_stride +
                                         head * params.q.head_stride);
  }

  // Half the lanes take a key each, and half a value.
  const CacheHead cache(lane < kSliceKeys ? params.k : params.v, share.batch, kv_head, 0);
#pragma unroll
  for (int s = 0; s < kSlices; ++s) {
    const int key = first_key + s * kSliceKeys;
    const char* row = cache.row(params, {entries.of_slice[s], key, kSliceKeys}, lane % kSliceKeys);
    if (key + lane % kSliceKeys < min(length, params.kv_len)) {
      prefetch_row<(kHeadDim < kValueDim ? kHeadDim : kValueDim) * kCacheBytes>(row);
    }
  }
  return entries;
}

// Eight query rows in one warp, as the B operand and as the softmax's state.
class Octet {
 public:
  DEVICE void clear(float sum) {
    softmax_.reset(sum);
    out_.clear();
  }

  DEVICE void load_queries(const Params& params, const Task& task, int first_row, int lane) {
    const u16* row = task.address(params.q, first_row + lane / 4);
#pragma unroll
    for (int i = 0; i < kQueryChunks; ++i) {
      const int column = KeySlice::column(8 * i, lane % 4);
      const bool inside = 4 * KeySlice::kColumns == kHeadDim || column < kHeadDim;
      queries_[i] = inside ? *reinterpret_cast<const uint4*>(row + column) : uint4{};
    }
  }

  DEVICE void begin(const Params& params, const Task& task, int first_row, int lane,
                    uint4 (&stash)[kQueryChunks][kWarpSize]) {
    const int own_row = first_row + lane % 4 * 2;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) tokens_[r] = task.token(own_row + r);
    scoring_.begin(params, task.batch, [&](int r) { return task.head(own_row + r); });

    if constexpr (kNegativeScale) for_each_pair([](u32& pair) { pair ^= 0x80008000u; });
    if constexpr (k8BitCache) {
      const float unit = kDtype == Dtype::kBf16 ? convert_queries() : 1.f;
#pragma unroll
      for (int r = 0; r < kLaneRows; ++r) {
        score_units_[r] = task.scale(params.k_scales, params.k_scale) *
                          __int_as_float(ptx::shuffle(__float_as_int(unit), lane % 4 * 8 + 4 * r));
      }
    }
#pragma unroll
    for (int i = 0; i < kQueryChunks && !kQueryInRegisters; ++i) stash[i][lane] = queries_[i];
  }

  DEVICE void score(const KeySlice (&keys)[kSlices], int lane,
                    const uint4 (&stash)[kQueryChunks][kWarpSize]) {
    scores_.clear();
#pragma unroll
    for (int i = 0; i < kQueryChunks; ++i) {
      const uint4 q = kQueryInRegisters ? queries_[i] : ptx::load_shared(&stash[i][lane]);
#pragma unroll
      for (int s = 0; s < kSlices; ++s) {
        ptx::mma_octet<kMathType>(scores_.values + 4 * s, keys[s].fragment(2 * i), q.x, q.y);
        ptx::mma_octet<kMathType>(scores_.values + 4 * s, keys[s].fragment(2 * i + 1), q.z, q.w);
      }
    }
  }

  DEVICE void weigh(const Params& params, const Mask& mask, int key, int lane, bool cuts_begin,
                    bool cuts_end) {
    if constexpr (k8BitCache) scores_.scale_rows(score_units_);
    scoring_.apply(
        params, mask, scores_, [&](int r) { return tokens_[r]; }, key, lane, cuts_begin, cuts_end);
    softmax_.absorb<false>(scores_, params.scale_log2);
    if (softmax_.must_rescale) out_.scale_rows(softmax_.rescale);
  }

  DEVICE void add_values(const ValueSlice (&values)[kSlices]) {
#pragma unroll
    for (int s = 0; s < kSlices; ++s) {
      const float* p = scores_.values + 4 * s;
      const u32 early = ptx::transpose_matrix(ptx::pack<kMathType>(p[0], p[1]));
      const u32 late = ptx::transpose_matrix(ptx::pack<kMathType>(p[2], p[3]));
#pragma unroll
      for (int step = 0; step < ValueSlice::kSteps; ++step) {
        ptx::mma_octet<kMathType>(out_.values + 4 * step, values[s].fragment(step), early, late);
      }
    }
  }

  DEVICE void publish(PartialRow* rows, int lane) const {
    PartialRow* own = rows + lane % 4 * 2;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
#pragma unroll
      for (int index = 0; index < ValueSlice::kColumns; index += kQuadColumns) {
        const float* v = out_.values + 2 * index + r;
        const int quad = ValueSlice::column(index, lane / 4) / kQuadColumns;
        const bool inside = 8 * ValueSlice::kColumns == kValueDim || quad < kQuads;
        if (inside) own[r].out[swizzled(quad)] = {v[0], v[2], v[4], v[6]};
      }
    }
    const RowTotal totals[kLaneRows] = {softmax_.total(0), softmax_.total(1)};
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      own[r].total = {totals[r].reference, totals[r].sum};
    }
  }

 private:
  template <class Visit>
  DEVICE void for_each_pair(Visit visit) {
#pragma unroll
    for (int i = 0; i < kQueryChunks; ++i) {
      visit(queries_[i].x), visit(queries_[i].y), visit(queries_[i].z), visit(queries_[i].w);
    }
  }

  // From bf16 to fp16. Returns the unit of the lane's row.
  DEVICE float convert_queries() {
    float largest = 0.f;
    for_each_pair([&](u32& pair) {
      largest = fmaxf(
          largest, fmaxf(fabsf(ptx::unpack<kDtype>(pair, 0)), fabsf(ptx::unpack<kDtype>(pair, 1))));
    });
    const float gain = fp16_gain(RowLanes::max(largest));
    for_each_pair([&](u32& pair) {
      pair = ptx::pack<Dtype::kFp16>(ptx::unpack<kDtype>(pair, 0) * gain,
                                     ptx::unpack<kDtype>(pair, 1) * gain);
    });
    return inverse_of_power(gain);
  }

  uint4 queries_[kQueryChunks];
  int tokens_[kLaneRows];
  float score_units_[kLaneRows];
  Scoring scoring_;
  OctetAccumulator<kKeyTile> scores_;
  OctetAccumulator<8 * ValueSlice::kColumns> out_;
  OnlineSoftmax<kMathType, true, OctetLanes> softmax_;
};

// One warp's walk through its keys. K is loaded again as soon as it is scored, and V as soon as it
// is added. With kKeysFirst, V waits for its K to arrive, and then travels during the softmax. That
// suits a walk of a single step.
class Stream {
 public:
  DEVICE Stream(const Params& params, const Task& task, const Share& share, WarpStorage& smem)
      : params_(params),
        task_(task),
        smem_(smem),
        mask_(Mask::of(params, task.sequence)),
        lane_(threadIdx.x % kWarpSize),
        k_(params.k, task.batch, task.kv_head, KeySlice::piece_column(0, lane_ % 4)),
        v_(params.v, task.batch, task.kv_head, ValueSlice::piece_column(0, lane_ / 4)),
        stride_(share.round_step * kRoundKeys),
        end_(min(mask_.end(task.token(kRows - 1)), static_cast<int>(share.end_key))),
        key_(first_key_of_warp(share.first_round)) {}

  DEVICE Entries entries_at(int key) const {
    return Entries::load(params_, task_.batch, task_.sequence.own_keys.start + key);
  }
  DEVICE Entries first_entries() const { return entries_at(key_); }

  DEVICE void run(Entries entries) {
    const float sum = checked_sum(params_, task_.batch, 0.f);
    for_each_octet([&](Octet& octet, int) { octet.clear(sum); });
    if (key_ < end_) walk(entries);
    ptx::sync_warp();  // the results take the place of the queries
    for_each_octet([&](Octet& octet, int o) { octet.publish(smem_.rows + o * kOctetRows, lane_); });
  }

 private:
  // A warp can only wait for all its loads at once, so the queries and the next entries go out
  // with the first keys, and nothing is used in between.
  DEVICE void walk(Entries entries) {
    load(keys_, k_, entries, key_);
    if constexpr (!kKeysFirst) load(values_, v_, entries, key_);
    for_each_octet(
        [&](Octet& octet, int o) { octet.load_queries(params_, task_, o * kOctetRows, lane_); });
    Entries of_values = entries;
    entries = entries_at(key_ + stride_);
    for_each_octet([&](Octet& octet, int o) {
      octet.begin(params_, task_, o * kOctetRows, lane_, smem_.queries[o]);
    });
    const int first_token = task_.token(0), last_token = task_.token(kRows - 1);

#pragma unroll 1
    for (;; key_ += stride_) {
      const int next = key_ + stride_;
      if constexpr (kKeysFirst) load(values_, v_, of_values, key_);
      for_each_octet([&](Octet& octet, int o) { octet.score(keys_, lane_, smem_.queries[o]); });
      if (next < end_) load(keys_, k_, entries, next);
      for_each_octet([&](Octet& octet, int) {
        octet.weigh(params_, mask_, key_, lane_, mask_.cuts_begin(last_token, key_),
                    mask_.cuts_end(first_token, key_, kKeyTile));
      });
      for_each_octet([&](Octet& octet, int) { octet.add_values(values_); });
      if (next >= end_) return;
      of_values = entries;
      if constexpr (!kKeysFirst) load(values_, v_, of_values, next);
      entries = entries_at(next + stride_);
    }
  }

  template <class Visit>
  DEVICE void for_each_octet(Visit visit) {
#pragma unroll
    for (int o = 0; o < kOctets; ++o) visit(octets_[o], o);
  }

  // A slice past the end repeats the first.
  template <class Slice>
  DEVICE void load(Slice (&slices)[kSlices], const CacheHead& head, const Entries& entries,
                   int first_key) const {
#pragma unroll
    for (int s = 0; s < kSlices; ++s) {
      const bool exists = s == 0 || first_key + s * kSliceKeys < end_;
      const int key = exists ? first_key + s * kSliceKeys : first_key;
      const SlicePlace place = {exists ? entries.of_slice[s] : entries.of_slice[0],
                                task_.sequence.own_keys.start + key, end_ - 1 - key};
      slices[s].load(params_, head, place, lane_);
    }
  }

  const Params& params_;
  const Task& task_;
  WarpStorage& smem_;
  const Mask mask_;
  const int lane_;
  const CacheHead k_, v_;
  const int stride_, end_;
  int key_;

  KeySlice keys_[kSlices];
  ValueSlice values_[kSlices];
  Octet octets_[kOctets];
};

#if CLUSTER > 1  // GPUs before Hopper refuse even a cluster of one
#define CLUSTER_DIMS __cluster_dims__(kCluster, 1, 1)
#else
#define CLUSTER_DIMS
#endif

extern "C" __global__ void CLUSTER_DIMS __launch_bounds__(kThreads, kBlocksPerSm)
    decode(const __grid_constant__ Params params) {
  Storage& smem = ptx::dynamic_shared<Storage>();
  if constexpr (kDependentLaunch) ptx::overlap_launches();

  Entries entries = {};
  if constexpr (!kWindow) entries = prefetch_first_step(params, blockIdx.x / kCluster);
  if constexpr (kCluster > 1) open_inbox(smem);
  Splitter<kRoundKeys, kCluster> splitter(params);
  u32 inbox_parity = 0;

  // A ragged sequence may have more queries than max_seqlen_q, and so more tasks than params.parts.
  // The team of a task's first split goes on to those, and takes all their keys.
  u32 part_beyond_hint = 0;

#pragma unroll 1
  for (bool is_first = true; !splitter.done();
       is_first = false, part_beyond_hint ? void() : splitter.advance()) {
    Share share = splitter.share();
    if (part_beyond_hint) share.take_whole(part_beyond_hint);
    part_beyond_hint = 0;
    const Task task(params, share);
    if (share.split >= share.splits || task.rows <= 0) continue;
    if (!is_first) __syncthreads();  // the previous task's results have been read
    if constexpr (kCluster > 1) ptx::cluster_arrive();
    if (kShortOfRegisters && threadIdx.x == 0) smem.progress = splitter.at, smem.share = share;
    const Share& kept = kShortOfRegisters ? smem.share : share;

    Stream stream(params, task, share, smem.warps[own_warp()]);
    if (kWindow || !is_first || !splitter.even()) entries = stream.first_entries();
    stream.run(entries);
    entries = {};  // or they would stay alive in registers
    Merger{params, task, kept, smem, inbox_parity}.run();
    inbox_parity ^= 1;
    if constexpr (kShortOfRegisters) splitter.at = smem.progress;
    if (params.cu_seqlens_q && task.rows == kRows && kept.split == 0) {
      part_beyond_hint = kept.part + params.parts.value;
    }
  }
}
