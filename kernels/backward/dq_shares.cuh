// How the shares of dQ that the tiles of keys work out on Hopper become dQ.
//
// Without kFusesDq, every share is added to sums that one small kernel clears and another converts.
// With it, the first tile that meets a slot of queries stores its share, and the last adds the sums
// to its own and writes dQ. A counter for each slot says how many tiles have delivered. The tiles
// in between wait for the first only or, with kOrdersDq, for all before them, so that the bits
// repeat.
//
// A tile waits only for tiles that were claimed before it, and those are in blocks that have
// started. So there is no deadlock, however few blocks the GPU runs at once.
#pragma once
#include "backward/hopper_loader.cuh"
#include "ptx/async_copy.cuh"

constexpr bool kBulkAdds = BULK_ADDS;
static_assert(!(kBulkAdds || kFusesDq) || kStagingBytes >= kSumsPerPiece * sizeof(float),
              "a warp's piece of a share must fit in its staging buffer");

// One producer thread. It waits for the other blocks, so that no consumer reads a counter.
class DeliveryGate {
 public:
  DEVICE DeliveryGate(const BackwardParams& params, Control& control)
      : params_(params), control_(control) {}

  DEVICE void run() {
    for (TileFeed feed = feed_of(control_); feed.wait().exists; feed.pop()) {
      const PassTile& tile = feed.front();
#pragma unroll 1
      for (auto walk = Walk<kKeyPass>::of(params_, tile); walk.left > 0;
           walk.advance(params_, tile)) {
        if (open_ == kScoreStages) count_oldest();
        wait_for_earlier_tiles(describe(tile, walk));
        control_.delivery_pipe.full[at_.stage].arrive_if(true);
        at_.advance();
        ++open_;
      }
    }
#pragma unroll 1
    while (open_ > 0) count_oldest();
  }

 private:
  // Fills in the next delivery, and returns how many others must come before it.
  DEVICE u32 describe(const PassTile& tile, const Walk<kKeyPass>& walk) {
    const Band band = Band::of<true>(params_, tile.sequence);
    const u32 first_key = max(walk.column() + 1 - band.reach, 0);
    const u32 earlier = static_cast<u32>(tile.first_row) / kTileRows - first_key / kTileRows;
    const int next_key = tile.first_row + kTileRows;
    const bool last = next_key >= band.rows || walk.column() + kQueryStep <= band.begin(next_key);
    const int row = tile.sequence.queries(params_).start + walk.column();
    const StridedTensor& dq = params_.dq;

    Delivery& delivery = control_.deliveries[at_.stage];
    delivery.slot = QuerySlot::of(params_, tile, walk.head, walk.block);
    delivery.rows = band.columns - walk.column();
    delivery.place = (earlier == 0 ? Delivery::kFirst : 0) | (last ? Delivery::kLast : 0);
    delivery.dq =
        dq.values + tile.batch * dq.batch_stride + walk.head * dq.head_stride + row * dq.row_stride;
    return kOrdersDq || last ? earlier : min(earlier, 1u);
  }

  // Those tiles may in turn be waiting for this block's open deliveries.
  DEVICE void wait_for_earlier_tiles(u32 count) {
    const u32* delivered = control_.deliveries[at_.stage].slot.delivered(params_);
#pragma unroll 1
    while (count > 0 && ptx::load_acquire(delivered) < count) {
      if (open_ == 0) {
        ptx::pause_for_other_blocks();
      } else if (control_.delivery_pipe.empty[oldest().stage].has_passed(oldest().lap)) {
        count_oldest();
      }
    }
  }

  DEVICE void count_oldest() {
    control_.delivery_pipe.empty[oldest().stage].wait(oldest().lap);
    const Delivery& delivery = control_.deliveries[oldest().stage];
    if (!(delivery.place & Delivery::kLast)) ptx::count_release(delivery.slot.delivered(params_));
    --open_;
  }

  DEVICE Cursor<kScoreStages> oldest() const {
    static_assert(kScoreStages == 2, "at most two deliveries are open");
    return open_ == 1 ? at_.previous() : at_.previous().previous();
  }

  const BackwardParams& params_;
  Control& control_;
  Cursor<kScoreStages> at_;
  int open_ = 0;  // deliveries that the consumers have been given, and the counters do not show yet
};

// One consumer warp. Its piece of a share is 16 dims by a slot's queries.
class ShareWriter {
  using Share = Accumulator<kQueryStep>;
  using At = Cursor<kScoreStages>;
  static constexpr u32 kNothingOwed = ~0u;

 public:
  DEVICE ShareWriter(const BackwardParams& params, Control& control, Staging& staging)
      : params_(params), control_(control), staging_(staging) {}

  // A block's share is written while the next block is worked on, and is owed until then.
  DEVICE void start_tile() { slot_ = {kNothingOwed}; }
  DEVICE bool owes() const { return slot_.index != kNothingOwed; }
  template <Pass kPass>
  DEVICE void owe(const PassTile& tile, const Walk<kPass>& walk) {
    slot_ = kFusesDq ? QuerySlot{} : QuerySlot::of(params_, tile, walk.head, walk.block);
  }

  // While the share's product runs, and after settle(). The last tile starts to fetch the sums.
  DEVICE void begin(At at, int piece, int lane) {
    if constexpr (kFusesDq) {
      control_.delivery_pipe.wait(at);
      const Delivery& delivery = control_.deliveries[at.stage];
      slot_ = {static_cast<u32>(ptx::uniform(delivery.slot.index))};
      place_ = ptx::uniform(delivery.place);
      if (place_ != Delivery::kLast || !exists(piece)) return;
      const float* sums = slot_.sums(params_, piece);
      claim_staging();
#pragma unroll
      for (int i = 0; i < Share::kCount; i += 4) {
        ptx::copy_async(place_in_piece(staging_.sums, i, lane), place_in_piece(sums, i, lane),
                        true);
      }
      ptx::commit_copies();
    }
  }

  DEVICE void write(Share& share, At at, int piece, int lane) {
    if (exists(piece)) {
      if (!kFusesDq || place_ == Delivery::kBetween) {
        add(share, slot_.sums(params_, piece), lane);
        if constexpr (kFusesDq && kBulkAdds) return void(unsettled_ = at.stage);
      } else if (place_ == Delivery::kFirst) {
        copy(share, slot_.sums(params_, piece), lane);
      } else {
        if (place_ == Delivery::kLast) add_fetched(share, lane);
        write_dq(share, control_.deliveries[at.stage], piece, lane);
      }
    }
    if constexpr (kFusesDq) {
      ptx::sync_warp();
      control_.delivery_pipe.release(at, lane == 0);
    }
  }

  // A bulk add counts as delivered only when it is complete. Call this a while after write().
  DEVICE void settle() {
    if constexpr (kFusesDq && kBulkAdds) {
      if (unsettled_ == kScoreStages) return;
      ptx::tma_wait_for_stores();
      control_.delivery_pipe.release({unsettled_}, threadIdx.x % kWarpSize == 0);
      unsettled_ = kScoreStages;
    }
  }

 private:
  static DEVICE bool exists(int piece) {
    return kPiecesPerSlot % kWarpsPerGroup == 0 || piece < kPiecesPerSlot;
  }

  static DEVICE void claim_staging() {
    ptx::tma_wait_for_store_reads<0>();
    ptx::sync_warp();
  }

  static DEVICE void copy(const Share& share, float* piece, int lane) {
#pragma unroll
    for (int i = 0; i < Share::kCount; i += 4) {
      const float* v = share.values + i;
      *reinterpret_cast<float4*>(place_in_piece(piece, i, lane)) = {v[0], v[1], v[2], v[3]};
    }
  }

  DEVICE void add(const Share& share, float* sums, int lane) {
    if constexpr (kBulkAdds) {
      claim_staging();
      copy(share, staging_.sums, lane);
      ptx::fence_async_proxy();
      ptx::sync_warp();
      ptx::bulk_add_if(lane == 0, sums, staging_.sums, kSumsPerPiece * sizeof(float));
    } else {
      add_to_sums(sums, share, lane);
    }
  }

  // Each lane reads what it fetched itself.
  DEVICE void add_fetched(Share& share, int lane) {
    ptx::wait_for_copies<0>();
#pragma unroll
    for (int i = 0; i < Share::kCount; i += 4) {
      const float4 sums = *reinterpret_cast<float4*>(place_in_piece(staging_.sums, i, lane));
      float* v = share.values + i;
      v[0] += sums.x, v[1] += sums.y, v[2] += sums.z, v[3] += sums.w;
    }
  }

  // The share is transposed, so it goes through shared memory. Two lanes then store each row.
  DEVICE void write_dq(Share& share, const Delivery& delivery, int piece, int lane) {
    auto& rows = reinterpret_cast<SharedTile<kQueryStep, kWarpRows, kWarpRows>&>(staging_);
    share.scale_rows({params_.gradient_gain, params_.gradient_gain});
    claim_staging();
#pragma unroll
    for (int i = 0; i < Share::kFragments; ++i) {
      ptx::store_matrix<true>(rows.operand_address(i * kFragmentColumns, 0, lane),
                              share.fragment<kDtype>(i));
    }
    ptx::sync_warp();
    const int column = piece * kWarpRows + lane % 2 * kChunkColumns;
    const int count = column < kHeadDim ? delivery.rows - lane / 2 : 0;
    u16* target = delivery.dq + lane / 2 * params_.dq.row_stride + column;
#pragma unroll
    for (int row = 0; row < kQueryStep; row += kWarpSize / 2) {
      const uint4 chunk = *reinterpret_cast<uint4*>(rows.chunk_address(0, row, lane / 2, lane % 2));
      if (row < count) *reinterpret_cast<uint4*>(target + row * params_.dq.row_stride) = chunk;
    }
  }

  const BackwardParams& params_;
  Control& control_;
  Staging& staging_;
  QuerySlot slot_;
  u32 place_;
  u32 unsettled_ = kScoreStages;  // or the stage of a delivery whose bulk add may be in flight
};
