// Any mix of prompts, drafts and decodes in one launch, on Hopper: persistent and warp-specialized.
//
// All warps first agree on how to split the keys (serving/plan.cuh). Warpgroup 0 then claims pieces
// and loads their keys and values. Each further warpgroup consumes 64 rows of a piece, or sits it
// out if the piece has too few. At the end the consumers merge what was split.
//
// The capitalized constants come from attntune/backends/families/serving_wgmma.py.
#include "attention/hopper_loader.cuh"
#include "serving/packed_rows.cuh"
#include "serving/producer.cuh"

constexpr int kStages = STAGES;
constexpr int kStagedBlocks = STAGED_BLOCKS;  // of an 8-bit cache, on their way or waiting
constexpr int kKeyBoxRows = KEY_BOX_ROWS;     // 0 without TMA
constexpr int kQueryRegisterSteps = QUERY_REGISTER_DIMS / kFragmentColumns;
constexpr int kProducerRegisters = PRODUCER_REGISTERS;
constexpr int kConsumerRegisters = CONSUMER_REGISTERS;

constexpr int kGroupRows = kWarpsPerGroup * kWarpRows;
constexpr int kConsumers = kTileRows / kGroupRows;
constexpr int kConsumerWarps = kConsumers * kWarpsPerGroup;
constexpr int kWarps = kWarpsPerGroup + kConsumerWarps;
constexpr int kPieceSlots = 8;  // enough for the loads to run all their stages ahead
constexpr bool kQueryInRegisters = kQueryRegisterSteps == kDimSteps;
constexpr bool kTma = kKeyBoxRows > 0;
// Named barriers, after those of the turns.
constexpr int kQueryBarriers = Turn<kConsumers, true>::kFirstId + kConsumers;
constexpr int kMergeBarrier = kQueryBarriers + kConsumers;

using QueryTile = HopperTile<kGroupRows, padded_columns(kHeadDim), kPanelColumns>;
using KeyTile = HopperTile<kKeyTile, padded_columns(kHeadDim), kPanelColumns>;
using ValueTile = HopperTile<kKeyTile, padded_columns(kValueDim), kPanelColumns>;
using Copier = CacheCopier<kWarpsPerGroup>;
using PieceQueue = Queue<kTma && kPageSize ? kKeyBoxRows : kCopyAlignment>;

struct Storage {
  Piece pieces[kPieceSlots];
  Plan plans[kCandidates];
  PieceQueue queue;
  Pipeline<kPieceSlots> piece_pipe;
  Pipeline<kStages> k_pipe, v_pipe;
  Either<k8BitCache, Copier::Staged[2 * kStagedBlocks], char> staged;
  QueryTile q[kConsumers];
  KeyTile k[kStages];
  ValueTile v[kStages];
};

static_assert(sizeof(Storage) == SMEM_BYTES, "Python's shared-memory figure is out of date");

using PieceFeed = Feed<Piece, kPieceSlots>;

// ---- The producer. Each loader goes through a piece's blocks backwards. ----

// One warp for K and one for V.
class TmaLoader {
 public:
  static constexpr int kWarps = 2, kArrivals = 1;

  DEVICE TmaLoader(const Params& params, Storage& smem, int warp)
      : keys_(params, params.k, params.maps.k, smem.k, smem.k_pipe),
        values_(params, params.v, params.maps.v, smem.v, smem.v_pipe),
        warp_(warp) {}

  DEVICE void begin(const Piece&) {}

  DEVICE void load(const Piece& piece, Position at) {
    Tile one = piece;
    one.first_block = at.block, one.end_block = at.block + 1;
    if (warp_ == 0 && ptx::elect_one()) keys_.load(one, [] {});
    if (warp_ == 1 && ptx::elect_one()) values_.load(one, [] {});
  }

  DEVICE void finish() {}

 private:
  RingLoader<KeyTile, kStages, kTma ? kKeyBoxRows : kKeyTile> keys_;
  RingLoader<ValueTile, kStages, kTma ? kKeyBoxRows : kKeyTile> values_;
  const int warp_;
};

// All four warps copy. In 16 bits V follows K a block behind, as the consumers need them. An 8-bit
// block is widened kStagedBlocks later, across the borders of pieces.
class CopyLoader {
 public:
  static constexpr int kWarps = kWarpsPerGroup;
  static constexpr int kArrivals = k8BitCache ? kWarpsPerGroup : kWarpgroupSize;

  DEVICE CopyLoader(const Params& params, Storage& smem, int) : params_(params), smem_(smem) {}

  DEVICE void begin(const Piece& piece) { next_ = copier().find(piece, piece.end_block - 1); }

  DEVICE void load(const Piece& piece, Position at) {
    const Copier copier = this->copier();
    const Copier::Rows rows = next_;
    const char *keys = piece.keys, *values = piece.values;
    if (!at.is_last) next_ = copier.find(piece, at.block - 1);
    if constexpr (k8BitCache) {
      const bool is_full = staged_ == kStagedBlocks;
      if (is_full) widen<kHeadDim>(copier, smem_.k, smem_.k_pipe, 0);
      copier.stage<kHeadDim>(staged(0), keys, params_.k, rows);
      ptx::commit_copies();
      if (is_full) widen<kValueDim>(copier, smem_.v, smem_.v_pipe, 1);
      copier.stage<kValueDim>(staged(1), values, params_.v, rows);
      ptx::commit_copies();
      is_full ? at_.advance() : void(++staged_);
      slot_.advance();
    } else {
      auto copy_values = [&](Cursor<kStages> stage, Copier::Rows own) {
        ptx::Mbarrier& full = smem_.v_pipe.acquire(stage);
        copier.copy<kValueDim>(&smem_.v[stage.stage], values, params_.v, own);
        full.arrive_after_copies();
      };
      ptx::Mbarrier& full = smem_.k_pipe.acquire(at_);
      copier.copy<kHeadDim>(&smem_.k[at_.stage], keys, params_.k, rows);
      full.arrive_after_copies();
      if (!at.is_top) copy_values(at_.previous(), earlier_);
      if (at.is_last) copy_values(at_, rows);
      earlier_ = rows;
      at_.advance();
    }
  }

  DEVICE void finish() {
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
    if constexpr (k8BitCache) {
      if (staged_ < kStagedBlocks) slot_ = {};
#pragma unroll 1
      for (; staged_ > 0; --staged_, at_.advance(), slot_.advance()) {
        widen<kHeadDim>(copier(), smem_.k, smem_.k_pipe, 0);
        widen<kValueDim>(copier(), smem_.v, smem_.v_pipe, 1);
      }
    }
  }

 private:
  // Made anew for each block, or its addresses would hold registers all the time.
  DEVICE Copier copier() const { return {params_, ptx::thread_anew()}; }

  DEVICE Copier::Staged& staged(int side) {
    return reinterpret_cast<Copier::Staged*>(&smem_.staged)[2 * slot_.stage + side];
  }

  template <int kDim, class Buffer>
  DEVICE void widen(const Copier& copier, Buffer (&buffers)[kStages], Pipeline<kStages>& pipe,
                    int side) {
    ptx::wait_for_copies<2 * kStagedBlocks - 1>();
    ptx::Mbarrier& full = pipe.acquire(at_);
    copier.widen<kDim>(&buffers[at_.stage], staged(side));
    ptx::fence_async_proxy();
    full.arrive_if(ptx::elect_one());
  }

  const Params& params_;
  Storage& smem_;
  Cursor<kStages> at_;
  Copier::Rows earlier_ = {}, next_;
  Cursor<kStagedBlocks> slot_;
  int staged_ = 0;
};

using Loader = Either<kTma, TmaLoader, CopyLoader>;

// ---- Consumers, one warpgroup each ----

class Consumer {
 public:
  DEVICE Consumer(const Params& params, Storage& smem, int warp)
      : smem_(smem),
        warp_(warp),
        turn_{warp / kWarpsPerGroup},
        feed_{smem.pieces, smem.piece_pipe},
        rows_(params, warp) {}

  // A piece's last values are added while the next one's queries are taken, and it is stored during
  // that one's first scores.
  DEVICE void run() {
    turn_.open();
    request_queries(feed_.wait());
#pragma unroll 1
    for (int pending = 0;;) {
      Destination destination = {};
      if (pending) destination = rows_.finish(feed_.front()), feed_.pop(ptx::elect_one());
      const Piece& piece = feed_.front();
      const bool active = has_rows(piece);
      Gains gains;
      if (active) gains = take_queries();
      ptx::wgmma_wait<0>();
      if (pending) release_values();
      if (active) {
        takes_turns_ = ptx::uniform(piece.rows > kTileRows - kGroupRows);
        await_keys_and_turn();
        issue_scores();
        turn_.pass(takes_turns_);
        rows_.store(destination);
        compute(piece, gains);
      } else {
        rows_.store(destination);
        if (!ptx::uniform(piece.exists())) break;
        sit_out(piece);
      }
      pending = ptx::uniform(active);
    }
    turn_.close();
  }

 private:
  DEVICE int group() const { return turn_.warpgroup; }
  DEVICE int buffer_row() const { return warp_ % kWarpsPerGroup * kWarpRows; }
  DEVICE bool has_rows(const Piece& piece) const {
    return ptx::uniform(piece.rows > group() * kGroupRows);
  }

  // Each turn on the tensor cores multiplies one block's scores and the previous block's values.
  // It starts with the first scores in flight, and leaves the last values so.
  DEVICE void compute(const Piece& piece, Gains gains) {
    const int first_key = ptx::in_uniform_register(piece.first_block * kKeyTile);
    int key = ptx::in_uniform_register((piece.end_block - 1) * kKeyTile);
    rows_.begin(piece, gains);
    if (kQueryInRegisters) request_next_queries_if(key == first_key);
    ptx::wgmma_wait<0>();
    release_keys(key == first_key);
    rows_.weigh<true>(key);
    pack_weights();
    at_.advance();

#pragma unroll 1
    while (key > first_key) {
      key -= kKeyTile;
      if (kQueryInRegisters) request_next_queries_if(key == first_key);
      await_keys_and_turn();
      issue_scores();
      issue_values();
      turn_.pass(takes_turns_);
      ptx::wgmma_wait<1>();
      release_keys(key == first_key);
      rows_.weigh<false>(key);
      ptx::wgmma_wait<0>();
      release_values();
      pack_weights();
      rows_.rescale();
      at_.advance();
    }
    issue_values();
  }

  // A stage is released only once it is full, or this warp could get a lap ahead of the others.
  DEVICE void sit_out(const Piece& piece) {
#pragma unroll 1
    for (int left = ptx::uniform(piece.end_block - piece.first_block); left > 0; --left) {
      smem_.k_pipe.wait(at_);
      smem_.k_pipe.release(at_, ptx::elect_one());
      smem_.v_pipe.wait(at_);
      smem_.v_pipe.release(at_, ptx::elect_one());
      at_.advance();
    }
    request_queries(feed_.wait_for_next());
    ptx::sync_warp();
    feed_.pop(ptx::elect_one());
  }

  DEVICE void request_queries(const Piece& piece) {
    if (has_rows(piece)) {
      rows_.request_queries(piece, smem_.q[group()], buffer_row());
    }
  }

  DEVICE void request_next_queries_if(bool wanted) {
    if (__builtin_expect(wanted, false)) request_queries(feed_.wait_for_next());
  }

  DEVICE Gains take_queries() {
    ptx::wait_for_copies<0>();
    const Gains gains = rows_.take_queries<kQueryRegisterSteps>(
        smem_.q[group()], buffer_row(),
        [&](int step, const ptx::Fragment& query) { queries_[step] = query; });
    if constexpr (kQueryRegisterSteps > 0) ptx::pin(queries_);
    if constexpr (!kQueryInRegisters) {
      ptx::fence_async_proxy();
      ptx::named_barrier_sync<kWarpgroupSize>(kQueryBarriers + group());
    }
    return gains;
  }

  // What cp.async wrote is fenced here, as its threads do not wait for it.
  static DEVICE void await(Pipeline<kStages>& pipe, Cursor<kStages> at) {
    pipe.wait(at);
    if constexpr (!kTma && !k8BitCache) ptx::fence_async_proxy();
  }

  DEVICE void await_keys_and_turn() {
    // Or ptxas works out all descriptors and barrier numbers once, and runs out of registers.
    turn_.warpgroup = ptx::in_uniform_register(turn_.warpgroup);
    await(smem_.k_pipe, at_);
    turn_.take(takes_turns_);
  }

  template <int kStep = 0>
  DEVICE void multiply_keys(const QueryTile& q, const KeyTile& k) {
    using Mma = ptx::Wgmma<kMathType, kKeyTile>;
    constexpr ptx::WgmmaOptions kOptions{.accumulate = kStep > 0};
    if constexpr (kStep < kQueryRegisterSteps) {
      Mma::run<kOptions>(rows_.scores.values, queries_[kStep], k.column_slice(kStep));
    } else {
      Mma::run<kOptions>(rows_.scores.values, q.column_slice(kStep), k.column_slice(kStep));
    }
    if constexpr (kStep + 1 < kDimSteps) multiply_keys<kStep + 1>(q, k);
  }

  DEVICE void issue_scores() {
    ptx::wgmma_fence();
    multiply_keys(smem_.q[group()], smem_.k[at_.stage]);
    ptx::wgmma_commit();
  }

  DEVICE void issue_values() {
    await(smem_.v_pipe, at_.previous());
    ptx::pin(rows_.out.values);
    ptx::pin(weights_);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      ptx::Wgmma<kMathType, kOutWidth>::run<ptx::WgmmaOptions{.transpose_b = true}>(
          rows_.out.values, weights_[step], smem_.v[at_.previous().stage].row_slice(step));
    }
    ptx::wgmma_commit();
  }

  // After a piece's last keys, its queries' buffer is free too.
  DEVICE void release_keys(bool last) {
    ptx::pin(rows_.scores.values);
    smem_.k_pipe.release(at_, ptx::elect_one());
    if (!kQueryInRegisters) request_next_queries_if(last);
  }

  DEVICE void release_values() {
    ptx::pin(rows_.out.values);
    ptx::pin(weights_);
    smem_.v_pipe.release(at_.previous(), ptx::elect_one());
  }

  DEVICE void pack_weights() {
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) weights_[step] = rows_.weights(step);
  }

  Storage& smem_;
  const int warp_;
  Turn<kConsumers, true> turn_;
  bool takes_turns_;  // only where all consumers have rows

  PieceFeed feed_;
  Cursor<kStages> at_;  // of the next keys; the values are a block behind
  PackedRows rows_;
  ptx::Fragment queries_[kQueryRegisterSteps > 0 ? kQueryRegisterSteps : 1];
  ptx::Fragment weights_[kKeySteps];
};

extern "C" __global__ void __launch_bounds__(kWarps* kWarpSize, 1)
    serving_wgmma(const __grid_constant__ Params params) {
  Storage& smem = ptx::dynamic_shared<Storage>();
  const int warp = ptx::uniform(threadIdx.x / kWarpSize);
  const u32 ticket = warp == 0 ? PieceQueue::claim(params) : 0;
  if (warp == kWarps - 1 && ptx::elect_one()) {
    if constexpr (kTma)
      ptx::prefetch_tensor_map(params.maps.k), ptx::prefetch_tensor_map(params.maps.v);
    smem.piece_pipe.init(kConsumerWarps + Loader::kWarps);
    smem.k_pipe.init(kConsumerWarps, Loader::kArrivals);
    smem.v_pipe.init(kConsumerWarps, Loader::kArrivals);
    ptx::fence_async_proxy();
  }
  ptx::sync_warp();
  const Plan& plan = choose_plan<kWarps>(params, smem.plans);
  if (warp == 0) smem.queue.open(plan);

  // ptxas honours setmaxnreg only if each role is one arm of a single branch.
  if (warp < kWarpsPerGroup) {
    ptx::shrink_registers<kProducerRegisters>();
    produce<Loader, kPieceSlots>(params, smem, warp, ticket);
  } else {
    ptx::grow_registers<kConsumerRegisters>();
    Consumer(params, smem, warp - kWarpsPerGroup).run();
    merge_results<kConsumerWarps>(params, smem.queue.plan, smem.queue.split_pieces,
                                  warp - kWarpsPerGroup, kMergeBarrier);
  }
}
