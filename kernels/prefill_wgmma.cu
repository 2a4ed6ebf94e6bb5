// Forward attention on Hopper: persistent and warp-specialized, with TMA and wgmma.
//
// Warpgroup 0 produces. One of its warps schedules tiles and loads K, one loads V and one loads Q,
// so that no load waits behind another's slot. Each further warpgroup consumes 64 query rows.
// Key blocks run backwards, from the masked edge of a tile to its first key.
//
// The capitalized constants come from attntune/families/prefill_wgmma.py.
#include "attention/hopper_tile.cuh"
#include "attention/lse.cuh"
#include "attention/pipeline.cuh"
#include "attention/schedule.cuh"
#include "attention/softmax.cuh"

constexpr Dtype kDtype = DTYPE;
constexpr int kHeadDim = HEAD_DIM;
constexpr bool kNegativeScale = NEGATIVE_SCALE;
constexpr int kConsumers = CONSUMERS;
constexpr int kKeyTile = KEY_TILE;
constexpr int kStages = STAGES;
constexpr int kQueryStages = QUERY_STAGES;
constexpr int kQueryRegisterSteps = QUERY_REGISTER_DIMS / kFragmentColumns;
constexpr bool kPingPong = PING_PONG;
constexpr bool kLazyRescale = LAZY_RESCALE;
constexpr int kPanelColumns = PANEL_COLUMNS;
constexpr int kOutBuffers = OUT_BUFFERS;
constexpr int kBlocksPerSm = BLOCKS_PER_SM;
constexpr int kProducerRegisters = PRODUCER_REGISTERS;
constexpr int kConsumerRegisters = CONSUMER_REGISTERS;

constexpr int kGroupRows = kWarpsPerGroup * kWarpRows;
constexpr int kConsumerWarps = kConsumers * kWarpsPerGroup;
constexpr int kThreads = (1 + kConsumers) * kWarpgroupSize;
constexpr int kDimSteps = kHeadDim / kFragmentColumns;
constexpr int kKeySteps = kKeyTile / kFragmentColumns;
constexpr int kOutPanels = kHeadDim / kPanelColumns;
constexpr bool kQueryInRegisters = kQueryRegisterSteps == kDimSteps;
constexpr int kTileSlots = 8;  // enough for K to run all its stages ahead on one-block tiles

static_assert(kKeyTile % kFragmentColumns == 0 && kKeyTile <= 256, "not a wgmma or TMA shape");
static_assert(kOutPanels % kOutBuffers == 0, "every tile must start on the first output buffer");

using QueryTile = HopperTile<kGroupRows, kHeadDim, kPanelColumns>;
using KeyValueTile = HopperTile<kKeyTile, kHeadDim, kPanelColumns>;
using OutPanel = SharedTile<kWarpRows, kPanelColumns, kPanelColumns>;

struct Storage {
  QueryTile q[kConsumers][kQueryStages];
  KeyValueTile k[kStages];
  KeyValueTile v[kStages];
  OutPanel out[kConsumerWarps][kOutBuffers];
  Tile tiles[kTileSlots];
  Pipeline<kTileSlots> tile_pipe;
  Pipeline<kQueryStages> q_pipe[kConsumers];
  Pipeline<kStages> k_pipe;
  Pipeline<kStages> v_pipe;
};

static_assert(sizeof(Storage) == SMEM_BYTES, "Python's shared-memory figure is out of date");

// A reader's view of the scheduled tiles. A tile's slot stays valid until pop().
struct TileFeed {
  Storage& smem;
  Cursor<kTileSlots> at;

  DEVICE const Tile& wait() const {
    smem.tile_pipe.wait(at);
    return front();
  }
  DEVICE const Tile& front() const { return smem.tiles[at.stage]; }
  DEVICE void pop(bool speaker = true) {
    smem.tile_pipe.release(at, speaker);
    at.advance();
  }
};

// ---- Producers, one thread each ----

DEVICE void schedule_and_load_keys(const Params& params, Storage& smem) {
  Scheduler<kConsumers * kGroupRows, kKeyTile, 2 * kHeadDim * kElementBytes> scheduler(params);
  Cursor<kTileSlots> tile_at;
  Cursor<kStages> at;
  for (;; scheduler.advance()) {
    const Tile tile = scheduler.current();
    ptx::Mbarrier& published = smem.tile_pipe.acquire(tile_at);
    smem.tiles[tile_at.stage] = tile;
    published.arrive_if(true);
    tile_at.advance();
    if (!tile.exists()) return;

#pragma unroll 1
    for (int block = tile.end_block - 1; block >= tile.first_block; --block, at.advance()) {
      smem.k[at.stage].load(params.k.map, block * kKeyTile, tile.kv_head, tile.batch,
                            smem.k_pipe.acquire(at));
    }
  }
}

DEVICE void load_values(const Params& params, Storage& smem) {
  Cursor<kStages> at;
  for (TileFeed feed{smem}; feed.wait().exists(); feed.pop()) {
    const Tile tile = feed.front();
#pragma unroll 1
    for (int block = tile.end_block - 1; block >= tile.first_block; --block, at.advance()) {
      smem.v[at.stage].load(params.v.map, block * kKeyTile, tile.kv_head, tile.batch,
                            smem.v_pipe.acquire(at));
    }
  }
}

DEVICE void load_queries(const Params& params, Storage& smem) {
  Cursor<kQueryStages> at;
  for (TileFeed feed{smem}; feed.wait().exists(); feed.pop(), at.advance()) {
    const Tile tile = feed.front();
    // A single buffer that wgmma reads frees up only just before it is needed again.
    if constexpr (kQueryStages == 1 && !kQueryInRegisters) {
#pragma unroll 1
      for (int c = 0; c < kConsumers; ++c) {
        QueryTile::prefetch(params.q.map, tile.row + c * kGroupRows, tile.head, tile.batch);
      }
    }
#pragma unroll 1
    for (int c = 0; c < kConsumers; ++c) {
      smem.q[c][at.stage].load(params.q.map, tile.row + c * kGroupRows, tile.head, tile.batch,
                               smem.q_pipe[c].acquire(at));
    }
  }
}

// ---- Consumers, one warpgroup each ----

class Consumer {
 public:
  DEVICE Consumer(const Params& params, Storage& smem, int warp)
      : params_(params),
        smem_(smem),
        warp_(warp),
        group_(warp / kWarpsPerGroup),
        lane_(threadIdx.x % kWarpSize),
        turn_{group_},
        feed_{smem} {}

  // Each turn on the tensor cores multiplies one block's scores and the previous block's values,
  // across the borders of tiles too, so the pipeline drains only at the very end.
  DEVICE void run() {
    turn_.open();
    out_.clear();
    feed_.wait();  // the grid is never larger than the tile count
    take_queries();
    smem_.k_pipe.wait(k_at_);
    turn_.take();
    issue_scores();
    turn_.pass();
    start_tile();

    for (;;) {
#pragma unroll 1
      while (blocks_left_ > 0) next_block();
      TileFeed ahead = feed_;
      ahead.at.advance();
      if (!ptx::uniform(ahead.wait().exists())) break;
      next_tile();
    }

    turn_.take();
    issue_values();
    turn_.pass();
    ptx::wgmma_wait<0>();
    release_values();
    store_tile();
    turn_.close();
    ptx::tma_wait_for_store_reads<0>();  // shared memory must outlive the stores
  }

 private:
  DEVICE void next_block() {
    smem_.k_pipe.wait(k_at_);
    turn_.take();
    issue_scores();
    issue_values();
    turn_.pass();

    ptx::wgmma_wait<1>();
    release_keys();
    weigh_scores<false>();

    ptx::wgmma_wait<0>();
    release_values();
    pack_weights();
    if (softmax_.must_rescale) out_.scale_rows(softmax_.rescale);
  }

  // Values go first here: the finished tile is stored while the new one's scores are computed,
  // and the new queries have longer to arrive.
  DEVICE void next_tile() {
    if constexpr (kQueryRegisterSteps > 0) take_queries();  // ldmatrix needs no turn
    turn_.take();
    issue_values();
    if constexpr (kQueryRegisterSteps == 0) take_queries();
    smem_.k_pipe.wait(k_at_);
    issue_scores();
    turn_.pass();

    ptx::wgmma_wait<1>();
    release_values();
    store_tile();
    out_.clear();
    feed_.pop(lane_ == 0);
    start_tile();
  }

  // Expects the tile's first scores in flight.
  DEVICE void start_tile() {
    const Tile& tile = feed_.front();
    row_ = ptx::uniform(warp_row(tile));
    key_ = ptx::uniform(tile.end_block * kKeyTile);
    blocks_left_ = ptx::uniform(tile.end_block - tile.first_block);
    softmax_.reset();

    ptx::wgmma_wait<0>();
    if constexpr (kQueryInRegisters) release_queries_if(true);
    release_keys();
    weigh_scores<true>();
    pack_weights();
  }

  DEVICE int warp_row(const Tile& tile) const {
    const int row = tile.row + warp_ * kWarpRows;
    return row >= 0 && row < params_.q_len ? row : Mask::kNoRow;
  }

  DEVICE void take_queries() {
    smem_.q_pipe[group_].wait(q_at_);
    if constexpr (kQueryRegisterSteps > 0) {
      QueryTile& q = smem_.q[group_][q_at_.stage];
      const int row = warp_ % kWarpsPerGroup * kWarpRows;
#pragma unroll
      for (int step = 0; step < kQueryRegisterSteps; ++step) {
        queries_[step] = ptx::load_matrix(q.fragment_address(row, step, lane_));
      }
      ptx::pin(queries_);
    }
  }

  template <int kStep = 0>
  DEVICE void multiply_keys(const QueryTile& q, const KeyValueTile& k) {
    using Mma = ptx::Wgmma<kDtype, kKeyTile>;
    constexpr ptx::WgmmaOptions kOptions{.accumulate = kStep > 0, .negate = kNegativeScale};
    if constexpr (kStep < kQueryRegisterSteps) {
      Mma::run<kOptions>(scores_.values, queries_[kStep], k.column_slice(kStep));
    } else {
      Mma::run<kOptions>(scores_.values, q.column_slice(kStep), k.column_slice(kStep));
    }
    if constexpr (kStep + 1 < kDimSteps) multiply_keys<kStep + 1>(q, k);
  }

  DEVICE void issue_scores() {
    ptx::wgmma_fence();
    multiply_keys(smem_.q[group_][q_at_.stage], smem_.k[k_at_.stage]);
    ptx::wgmma_commit();
  }

  DEVICE void issue_values() {
    smem_.v_pipe.wait(v_at_);
    ptx::pin(out_.values);
    ptx::pin(weights_);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      ptx::Wgmma<kDtype, kHeadDim>::run<ptx::WgmmaOptions{.transpose_b = true}>(
          out_.values, weights_[step], smem_.v[v_at_.stage].row_slice(step));
    }
    ptx::wgmma_commit();
  }

  DEVICE void release_queries_if(bool done) {
    smem_.q_pipe[group_].release(q_at_, done && lane_ == 0);
    if (done) q_at_.advance();
  }

  // Moves on to the block whose scores have just arrived.
  DEVICE void release_keys() {
    ptx::pin(scores_.values);
    smem_.k_pipe.release(k_at_, lane_ == 0);
    k_at_.advance();
    key_ -= kKeyTile;
    --blocks_left_;
    if constexpr (!kQueryInRegisters) release_queries_if(blocks_left_ == 0);
  }

  DEVICE void release_values() {
    ptx::pin(out_.values);
    ptx::pin(weights_);
    smem_.v_pipe.release(v_at_, lane_ == 0);
    v_at_.advance();
  }

  // A warp that sees none of the block skips the softmax, which is what limits small head dims.
  template <bool kFirst>
  DEVICE void weigh_scores() {
    const Mask mask = Mask::of(params_);
    const bool masked = key_ + kKeyTile > mask.end(row_);
    if (masked && key_ >= mask.end(row_ + kWarpRows - 1)) {
      scores_.clear();
      ptx::pin(scores_.values);  // or the zeros are hoisted into a second set of registers
      softmax_.must_rescale = false;
    } else {
      if (masked) mask.apply(scores_, row_, key_, lane_);
      softmax_.absorb<kFirst>(scores_, params_.scale_log2);
    }
    ptx::pin(scores_.values);
  }

  DEVICE void pack_weights() {
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) weights_[step] = scores_.fragment<kDtype>(step);
  }

  // Each warp stores its own rows, so no warp waits for another.
  DEVICE void store_tile() {
    if (row_ == Mask::kNoRow) return;
    const int head = feed_.front().head, batch = feed_.front().batch;
    float normalizer[kLaneRows], lse[kLaneRows];
    softmax_.finish(params_.scale_log2, normalizer, lse);
    out_.scale_rows(normalizer);

#pragma unroll
    for (int panel = 0; panel < kOutPanels; ++panel) {
      OutPanel& buffer = smem_.out[warp_][panel % kOutBuffers];
      ptx::tma_wait_for_store_reads<kOutBuffers - 1>();
      ptx::sync_warp();
#pragma unroll
      for (int i = 0; i < OutPanel::kFragmentsPerPanel; ++i) {
        ptx::store_matrix(buffer.fragment_address(0, i, lane_),
                          out_.fragment<kDtype>(panel * OutPanel::kFragmentsPerPanel + i));
      }
      ptx::fence_async_proxy();
      ptx::sync_warp();
      ptx::tma_store_if(lane_ == 0, params_.out.map, {panel * kPanelColumns, row_, head, batch},
                        &buffer);
    }

    store_lse(params_, batch, head, row_, lane_, lse);
  }

  const Params& params_;
  Storage& smem_;
  const int warp_, group_, lane_;
  const Turn<kConsumers, kPingPong> turn_;

  TileFeed feed_;
  Cursor<kQueryStages> q_at_;
  Cursor<kStages> k_at_, v_at_;
  int row_;  // the warp's first row, or Mask::kNoRow
  int key_;  // the first key of the block in scores_
  int blocks_left_;

  ptx::Fragment queries_[kQueryRegisterSteps > 0 ? kQueryRegisterSteps : 1];
  Accumulator<kKeyTile> scores_;
  ptx::Fragment weights_[kKeySteps];
  Accumulator<kHeadDim> out_;
  OnlineSoftmax<kDtype, kLazyRescale> softmax_;
};

DEVICE void init_barriers(Storage& smem) {
  smem.tile_pipe.init(kConsumerWarps + 2);  // the V and Q loaders read tiles too
  for (auto& pipe : smem.q_pipe) pipe.init(kWarpsPerGroup);
  smem.k_pipe.init(kConsumerWarps);
  smem.v_pipe.init(kConsumerWarps);
  ptx::fence_async_proxy();
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    prefill_wgmma(const __grid_constant__ Params params) {
  Storage& smem = ptx::dynamic_shared<Storage>();
  const int warp = ptx::uniform(threadIdx.x / kWarpSize);
  if (warp == 0 && ptx::elect_one()) init_barriers(smem);
  if (warp == 1 && ptx::elect_one()) {
    ptx::prefetch_tensor_map(params.q.map);
    ptx::prefetch_tensor_map(params.k.map);
    ptx::prefetch_tensor_map(params.v.map);
    ptx::prefetch_tensor_map(params.out.map);
  }
  __syncthreads();

  // ptxas honours setmaxnreg only if each role is one arm of a single branch.
  if (warp < kWarpsPerGroup) {
    ptx::shrink_registers<kProducerRegisters>();
    if (ptx::elect_one()) {
      if (warp == 0) schedule_and_load_keys(params, smem);
      if (warp == 1) load_values(params, smem);
      if (warp == 2) load_queries(params, smem);
    }
  } else {
    ptx::grow_registers<kConsumerRegisters>();
    Consumer(params, smem, warp - kWarpsPerGroup).run();
  }
}
