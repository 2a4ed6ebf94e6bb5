// Latent attention (MLA) and head dims up to 512, on Hopper, for any mix of lengths.
//
// A tile's output, 64 x 512 floats, takes half of an SM's registers. So a block has one tile at a
// time, and its warpgroups divide the steps and not the rows:
//
//   0     claims pieces, and loads their keys and values (serving/slot_loaders.cuh)
//   1     the Scorer holds the queries, and turns each block of keys into weights
//   2, 3  each Adder multiplies those weights with its half of the values' columns
//
// The capitalized constants come from attntune/backends/families/wide_wgmma.py.
#include "serving/packed_rows.cuh"
#include "serving/slot_loaders.cuh"

constexpr int kQueryRegisterSteps = QUERY_REGISTER_DIMS / kFragmentColumns;
constexpr bool kPingPong = PING_PONG;
constexpr int kProducerRegisters = PRODUCER_REGISTERS, kScorerRegisters = SCORER_REGISTERS;
constexpr int kAdderRegisters = ADDER_REGISTERS;

constexpr int kAdderWarps = kColumnParts * kWarpsPerGroup;
constexpr int kConsumerWarps = kWarpsPerGroup + kAdderWarps;
constexpr int kWarps = kWarpsPerGroup + kConsumerWarps;
constexpr int kPieceSlots = 4, kMessages = MESSAGES;
constexpr int kScorerBarrier = 1, kMergeBarrier = 2;
constexpr int kQueryPanels = ceil_div(kHeadDim - QUERY_REGISTER_DIMS, kPanelColumns);

static_assert(kTileRows == kKeyTile, "the queries pass through a slot");
static_assert(kOwnColumns % kPanelColumns == 0, "an Adder's values are whole panels");
static_assert(kStagedBlocks + 2 <= kPieceSlots, "the loader would wait for its own staged blocks");
static_assert(kProducerRegisters + kScorerRegisters + kColumnParts * kAdderRegisters <= 512,
              "setmaxnreg would wait for ever");

using Panel = HopperTile<kTileRows, kPanelColumns, kPanelColumns>;
// ptxas refuses a wgmma that needs more registers than a thread has at launch, which is 128.
constexpr int kProducts = kOwnColumns > 192 ? 2 : 1, kProductColumns = kOwnColumns / kProducts;
using ValuePart = HopperTile<kKeyTile, kProductColumns, kPanelColumns>;
using PieceQueue = Queue<kTma && kPageSize ? kKeyBoxRows : kCopyAlignment>;
using PieceFeed = Feed<Piece, kPieceSlots>;

// From the Scorer to the Adders: one with each block's weights, and one more that ends a piece.
struct Message {
  float factors[kTileRows];  // for the output so far
  void* rows[kTileRows];     // where the output goes, in the last message
};

struct Storage {
  Piece pieces[kPieceSlots];
  Plan plans[kCandidates];
  PieceQueue queue;
  Pipeline<kPieceSlots> piece_pipe;
  Pipeline<kStages> slot_pipe;
  Pipeline<kMessages> message_pipe;
  Message messages[2];  // of which kMessages are used
  Either<k8BitCache, Copier::Staged[kStagedBlocks], char> staged;
  Panel panels[kQueryPanels + (kLatent ? 0 : kMessages)];  // of the queries, and of the weights
  Slot slots[kStages];
};

static_assert(sizeof(Storage) == SMEM_BYTES, "Python's shared-memory figure is out of date");

using Loader = Either<kTma, TmaSlotLoader<Storage>, CopySlotLoader<Storage>>;

// Every consumer warp waits for and releases every slot, even one that it does not read. Otherwise
// it could mistake one lap of the ring for another.
class Consumer {
 protected:
  DEVICE Consumer(const Params& params, Storage& smem, int warp)
      : smem_(smem), feed_{smem.pieces, smem.piece_pipe}, rows_(params, warp % kWarpsPerGroup) {}

  DEVICE Slot& await_slot() {
    smem_.slot_pipe.wait(slot_);
    // What cp.async wrote is fenced here, as its threads do not wait for it.
    if constexpr (!kTma && !k8BitCache) ptx::fence_async_proxy();
    return smem_.slots[slot_.stage];
  }

  DEVICE void release_slot() {
    ptx::sync_warp();
    smem_.slot_pipe.release(slot_, ptx::elect_one());
    slot_.advance();
  }

  DEVICE void skip_slot() {
    smem_.slot_pipe.wait(slot_);
    release_slot();
  }

  // A latent block's weights take the place of its first columns that are not values.
  DEVICE Panel& weights_of(Slot& slot) const {
    return kLatent ? reinterpret_cast<Panel*>(&slot)[kValueDim / kPanelColumns]
                   : smem_.panels[kQueryPanels + message_.stage];
  }

  static DEVICE int warp_row() {
    return ptx::thread_anew() / kWarpSize % kWarpsPerGroup * kWarpRows;
  }
  static DEVICE int lane() { return ptx::thread_anew() % kWarpSize; }

  Storage& smem_;
  PieceFeed feed_;
  Cursor<kStages> slot_;
  Cursor<kMessages> message_;
  PackedRows rows_;  // the Scorer uses all but its output, and an Adder only that
};

class Scorer : Consumer {
 public:
  DEVICE Scorer(const Params& params, Storage& smem, int warp) : Consumer(params, smem, warp) {}

  DEVICE void run() {
#pragma unroll 1
    while (ptx::in_uniform_register(feed_.wait().exists())) {
      const Piece& piece = feed_.front();
      rows_.begin(piece, take_queries(piece));
      weigh_blocks(piece);
      send_destination(rows_.finish(piece));
      feed_.pop(ptx::elect_one());
    }
  }

 private:
  DEVICE Panel& query_panel(int step) const {
    return smem_.panels[(step - kQueryRegisterSteps) / kPanelSteps];
  }

  DEVICE Gains take_queries(const Piece& piece) {
    Slot& slot = await_slot();
    const int first_row = warp_row(), own = lane();
    rows_.request_queries(piece, slot, first_row);
    ptx::wait_for_copies<0>();
    const Gains gains =
        rows_.take_queries<kDimSteps>(slot, first_row, [&](int step, const ptx::Fragment& query) {
          if (k8BitCache && step % kPanelSteps == 0) ptx::end_scheduling_block();
          if (step < kQueryRegisterSteps) {
            queries_[step] = query;
          } else {
            ptx::store_matrix(
                query_panel(step).fragment_address(first_row, step % kPanelSteps, own), query);
          }
        });
    ptx::pin(queries_);
    ptx::fence_async_proxy();  // for wgmma, and for TMA, which overwrites the slot
    release_slot();
    ptx::named_barrier_sync<kWarpgroupSize>(kScorerBarrier);
    return gains;
  }

  // With kPingPong, the Adders get a block's weights only once the next block's scores have been
  // issued. Their products then run during that block's softmax, and not beside its scores.
  DEVICE void weigh_blocks(const Piece& piece) {
    const int first_key = ptx::in_uniform_register(piece.first_block * kKeyTile);
    const int top_key = ptx::in_uniform_register((piece.end_block - 1) * kKeyTile);
#pragma unroll 1
    for (int key = top_key; key >= first_key; key -= kKeyTile) {
      // Or ptxas may move each of its descriptors to the uniform registers between two wgmmas.
      ptx::MatrixDescriptor first = smem_.slots[slot_.stage].descriptor();
      first.low = ptx::in_uniform_register(first.low);
      Slot& keys = await_slot();
      ptx::wgmma_fence();
      multiply_keys(first);
      ptx::wgmma_commit();
      if (kPingPong) send(key != top_key);
      ptx::wgmma_wait<0>();
      ptx::pin(rows_.scores.values);
      release_slot();  // the Adders hold a latent one until they have used its weights
      rows_.weigh<false>(key);
      write_weights(keys);
      if (!kPingPong) send(true);
      if (!kLatent && key != top_key) skip_slot();
    }
    if (kPingPong) send(true);
    if (!kLatent) skip_slot();
  }

  template <int kStep = 0>
  DEVICE void multiply_keys(ptx::MatrixDescriptor first) {
    const ptx::MatrixDescriptor keys = first.advanced(Slot::column_offset(kStep));
    using Mma = ptx::Wgmma<kMathType, kKeyTile>;
    constexpr ptx::WgmmaOptions kOptions{.accumulate = kStep > 0};
    if constexpr (kStep < kQueryRegisterSteps) {
      Mma::run<kOptions>(rows_.scores.values, queries_[kStep], keys);
    } else {
      Mma::run<kOptions>(rows_.scores.values, query_panel(kStep).column_slice(kStep % kPanelSteps),
                         keys);
    }
    if constexpr (kStep + 1 < kDimSteps) multiply_keys<kStep + 1>(first);
  }

  DEVICE void write_weights(Slot& keys) {
    smem_.message_pipe.acquire(message_);
    // Another warp's product may still be reading the keys that this warp is about to overwrite.
    if constexpr (kLatent) ptx::named_barrier_sync<kWarpgroupSize>(kScorerBarrier);
    const int first_row = warp_row(), own = lane();
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      ptx::store_matrix(weights_of(keys).fragment_address(first_row, step, own),
                        rows_.weights(step));
    }
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      smem_.messages[message_.stage].factors[first_row + row_in_warp(own, r)] =
          rows_.rescale_factor(r);
    }
    ptx::fence_async_proxy();
    ptx::sync_warp();
    message_.advance();
  }

  DEVICE void send_destination(const Destination& to) {
    smem_.message_pipe.acquire(message_);
    Message& message = smem_.messages[message_.stage];
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const int row = warp_row() + row_in_warp(lane(), r);
      if (lane() % kLanesPerRow == 0) {
        message.factors[row] = to.factors[r], message.rows[row] = to.rows[r];
      }
    }
    ptx::sync_warp();
    message_.advance();
    send(true);
  }

  // The message that was written last.
  DEVICE void send(bool wanted) {
    smem_.message_pipe.full[message_.previous().stage].arrive_if(ptx::elect_one() & wanted);
  }

  static constexpr int kPanelSteps = Panel::kFragmentsPerPanel;

  ptx::Fragment queries_[kQueryRegisterSteps];
};

class Adder : Consumer {
 public:
  DEVICE Adder(const Params& params, Storage& smem, int warp)
      : Consumer(params, smem, warp), part_(warp / kWarpsPerGroup) {}

  DEVICE void run() {
#pragma unroll 1
    while (ptx::in_uniform_register(feed_.wait().exists())) {
      const Piece& piece = feed_.front();
      rows_.out.clear();
      skip_slot();  // of the queries
      if (!kLatent) skip_slot();
#pragma unroll 1
      for (int left = ptx::in_uniform_register(piece.end_block - piece.first_block); left > 0;
           --left) {
        if (!kLatent && left > 1) skip_slot();
        add_block();
      }
      store(ptx::in_uniform_register(piece.splits > 1));
    }
  }

 private:
  DEVICE const Message& await_message(float (&factors)[kLaneRows]) {
    smem_.message_pipe.wait(message_);
    const Message& message = smem_.messages[message_.stage];
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      factors[r] = message.factors[warp_row() + row_in_warp(lane(), r)];
    }
    return message;
  }

  DEVICE void release_message() {
    ptx::sync_warp();
    smem_.message_pipe.release(message_, ptx::elect_one());
    message_.advance();
  }

  DEVICE void add_block() {
    Slot& slot = await_slot();
    float factors[kLaneRows];
    await_message(factors);
    if (ptx::any_lane((factors[0] != 1.f) | (factors[1] != 1.f))) rows_.out.scale_rows(factors);
    const ValuePart* values =
        reinterpret_cast<ValuePart*>(&slot) + ptx::in_uniform_register(part_) * kProducts;
    auto& sums = reinterpret_cast<float (&)[kProducts][kProductColumns / 2]>(rows_.out.values);
    ptx::pin(rows_.out.values);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
#pragma unroll
      for (int i = 0; i < kProducts; ++i) {
        ptx::Wgmma<kMathType, kProductColumns>::run<ptx::WgmmaOptions{.transpose_b = true}>(
            sums[i], weights_of(slot).column_slice(step), values[i].row_slice(step));
      }
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(rows_.out.values);
    release_slot();
    release_message();
  }

  DEVICE void store(bool split) {
    Destination to = {.split = split};
    const Message& message = await_message(to.factors);
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r)
      to.rows[r] = message.rows[warp_row() + row_in_warp(lane(), r)];
    release_message();
    feed_.pop(ptx::elect_one());
    const int lane_column = lane() % kLanesPerRow * (split ? 2 : kChunkColumns);
    rows_.store(to.moved(part_ * kOwnColumns + lane_column));
  }

  const int part_;  // of the columns
};

extern "C" __global__ void __launch_bounds__(kWarps* kWarpSize, 1)
    wide_wgmma(const __grid_constant__ Params params) {
  Storage& smem = ptx::dynamic_shared<Storage>();
  const int warp = ptx::uniform(threadIdx.x / kWarpSize);
  const u32 ticket = warp == 0 ? PieceQueue::claim(params) : 0;
  if (warp == kWarps - 1 && ptx::elect_one()) {
    if constexpr (kTma) ptx::prefetch_tensor_map(params.maps.k);
    if constexpr (kTma && !kLatent) ptx::prefetch_tensor_map(params.maps.v);
    smem.piece_pipe.init(kConsumerWarps + Loader::kWarps);
    smem.slot_pipe.init(kConsumerWarps, Loader::kArrivals);
    smem.message_pipe.init(kAdderWarps, kWarpsPerGroup);
    ptx::fence_async_proxy();
  }
  ptx::sync_warp();
  const Plan& plan = choose_plan<kWarps>(params, smem.plans);
  if (warp == 0) smem.queue.open(plan);

  // ptxas honours setmaxnreg only if each role is one arm of a single branch.
  if (warp < kWarpsPerGroup) {
    ptx::shrink_registers<kProducerRegisters>();
    produce<Loader, kPieceSlots>(params, smem, warp, ticket);
  } else if (warp < 2 * kWarpsPerGroup) {
    ptx::grow_registers<kScorerRegisters>();
    Scorer(params, smem, warp - kWarpsPerGroup).run();
  } else {
    ptx::grow_registers<kAdderRegisters>();
    Adder(params, smem, warp - 2 * kWarpsPerGroup).run();
    merge_results<kAdderWarps>(params, smem.queue.plan, smem.queue.split_pieces,
                               ptx::thread_anew() / kWarpSize - 2 * kWarpsPerGroup, kMergeBarrier);
  }
}
