// Forward attention on Hopper: persistent and warp-specialized, with TMA and wgmma.
//
// Warpgroup 0 produces. K, V and Q each have a warp to load them, so that no load waits behind
// another's slot; K's also schedules the tiles. Each further warpgroup consumes 64 query rows.
// Key blocks run backwards, from the masked edge of a tile to its first key. With 8-bit operands
// this file is compiled as part of prefill_wgmma8.cu.
#include "prefill/hopper_producers.cuh"

// One warpgroup.
class Consumer {
 public:
  DEVICE Consumer(const Params& params, Storage& smem, int warp)
      : params_(params),
        smem_(smem),
        warp_(warp),
        group_(warp / kWarpsPerGroup),
        lane_(threadIdx.x % kWarpSize),
        turn_{group_},
        feed_(feed_of(smem)) {}

  // Each turn on the tensor cores multiplies one block's scores and the previous block's values,
  // across the borders of tiles too, so the pipeline drains only at the very end.
  DEVICE void run() {
    // Otherwise the grid is never larger than the tile count.
    if (kVariableLengths && !ptx::uniform(feed_.wait().exists())) return;
    turn_.open();
    out_.clear();
    feed_.wait();
    take_queries();
    smem_.k_pipe.wait(k_at_);
    turn_.take();
    issue_scores();
    turn_.pass();
    start_tile();

    for (;;) {
#pragma unroll 1
      while (blocks_left_ > 0) next_blocks();
      if (!ptx::uniform(feed_.wait_for_next().exists())) break;
      next_tile();
    }

    turn_.take();
    issue_values();
    turn_.pass();
    ptx::wgmma_wait<0>();
    release_values();
    store_tile();
    decltype(turn_){warp_anew() / kWarpsPerGroup}.close();
    ptx::tma_wait_for_store_reads<0>();  // shared memory must outlive the stores
  }

 private:
  // One block, or a run of those that no mask cuts for any row of the warpgroup. What is left
  // between a run's multiplications is little more than the softmax itself.
  DEVICE void next_blocks() {
    if (const int count = plain_blocks(); count > 0) {
      smem_.v_pipe.wait(v_at_);
      const Tile& tile = feed_.front();
      if (k8BitWeights &&
          ptx::uniform((tile.end_block - tile.first_block - 1) * kKeyTile <= kMostFp16Keys)) {
#pragma unroll 1
        for (int left = count; left > 0; --left) next_block<true, true>();
      } else {
#pragma unroll 1
        for (int left = count; left > 0; --left) next_block<true>();
      }
      pass_blocks(count);
    } else {
      next_block<false>();
    }
    if constexpr (k8BitWeights)
      flush_.run_if_due(params_, blocks_left_, softmax_, block_.value, out_);
  }

  DEVICE int plain_blocks() const {
    if (!kPlainRuns || key_ > plain_.end) return 0;
    const int count = kWindow ? (key_ - plain_.begin) / kKeyTile : blocks_left_;
    return min(count, k8BitWeights ? flush_.blocks_before_next(blocks_left_) : blocks_left_);
  }

  template <bool kPlain, bool kFewKeys = false>
  DEVICE void next_block() {
    const float earlier_value_scale = block_.value;
    --slot_.index;
    block_ = slot_.load_scales(params_);
    smem_.k_pipe.wait(k_at_);
    turn_.take();
    issue_scores();
    issue_values<kPlain>();
    turn_.pass();

    read_mask();
    ptx::wgmma_wait<1>();
    release_keys();
    if constexpr (kPlain && k8BitScores) {
      const RawUnits raw = units_.raw(params_, block_);
      const RawTops tops(scores_);
      if (softmax_.covers(tops, raw, block_.value != earlier_value_scale)) {
        softmax_.absorb_covered<kFewKeys>(scores_, raw);
        return take_weights<kPlain>();
      }
      softmax_.absorb_rising<kFewKeys>(scores_, tops, raw);
    } else if constexpr (kPlain) {
      softmax_.absorb<false>(scores_, params_.scale_log2);
    } else {
      pass_blocks(1);
      weigh_scores<false>();
    }
    take_weights<kPlain>();
    if constexpr (kQuantizes) softmax_.change_unit(earlier_value_scale, block_.value);
    if (softmax_.must_rescale) out_.scale_rows(softmax_.rescale);
  }

  // The previous block's weights are in use until its values are added. In a run, waiting here for
  // the next values also keeps ptxas from moving that other wait ahead of the softmax.
  template <bool kPlain>
  DEVICE void take_weights() {
    ptx::pin(scores_.values);
    if constexpr (kPlain) smem_.v_pipe.wait(v_at_.next());
    ptx::wgmma_wait<0>();
    release_values();
    pack_weights();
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
    const Slab slab = tile.slab<kShape>(params_, warp_);
    const bool inside = slab.row >= 0 && slab.row < tile.sequence.queries(params_).length;
    row_ = ptx::uniform(inside ? slab.row : Mask::kNoRow);
    sequence_ = tile.sequence.uniform();
    scoring_.begin(params_, tile.batch, [&](int) { return slab.head; });
    dropout_.begin(params_, tile.batch, slab.head);
    if constexpr (kDropout) dropped_keys_ = tile.dropped_keys(params_);
    key_ = ptx::uniform(tile.end_block * kKeyTile);
    blocks_left_ = ptx::uniform(tile.end_block - tile.first_block);
    softmax_.reset();
    units_.begin(params_, tile, slab.head, row_, lane_);
    if constexpr (kPlainRuns) {
      plain_ = tile.plain_keys<kShape>(params_, group_);
      if (k8BitScores && !ptx::uniform(units_.may_stay_raw())) plain_.end = 0;
    }
    if constexpr (kQuantizes) slot_ = slot_.of(params_, tile, key_ - kKeyTile).uniform();
    block_ = slot_.load_scales(params_);
    read_mask();

    ptx::wgmma_wait<0>();
    if constexpr (kQueryInRegisters) release_queries_if(true);
    release_keys();
    pass_blocks(1);
    weigh_scores<true>();
    pack_weights();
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

  // The 8-bit product is summed on top of this one.
  template <class Queries, class Keys>
  DEVICE void multiply_outliers(const Queries& q, const Keys& k) {
    if constexpr (kQuantizes) {
      using Mma = ptx::Wgmma<Dtype::kFp16, Keys::kRows, kScoreType>;
      Mma::template run<ptx::WgmmaOptions{.accumulate = false}>(
          scores_.values, descriptor_of(&q.outliers), descriptor_of(&k.outliers));
      ptx::wgmma_fence();  // only products of one shape are ordered without it
    }
  }

  template <int kStep = 0>
  DEVICE void multiply_keys(const QueryTile& q, const KeyTile& k) {
    using Mma = ptx::Wgmma<kScoreType, kKeyTile>;
    constexpr ptx::WgmmaOptions kOptions{.accumulate = kStep > 0 || kQuantizes,
                                         .negate = kNegativeScale && !k8BitScores};
    if constexpr (kStep == 0) multiply_outliers(q, k);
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

  template <bool kAwaited = false>
  DEVICE void issue_values() {
    if constexpr (!kAwaited) smem_.v_pipe.wait(v_at_);
    ptx::pin(out_.values);
    ptx::pin(weights_);
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      const ValueTile& v = smem_.v[v_at_.stage];
      ptx::Wgmma<kWeightType, kValueColumns>::run<ptx::WgmmaOptions{.transpose_b = !k8BitWeights}>(
          out_.values, weights_[step], k8BitWeights ? v.column_slice(step) : v.row_slice(step));
    }
    ptx::wgmma_commit();
  }

  DEVICE void release_queries_if(bool done) {
    smem_.q_pipe[group_].release(q_at_, done && lane_ == 0);
    if (done) q_at_.advance();
  }

  // While the block's scores are in flight. The vote comes before the stage's release, so every
  // lane has read it by then.
  DEVICE void read_mask() {
    if constexpr (kMask) {
      const BlockMask& mask = smem_.mask[k_at_.stage];
      key_ = ptx::uniform(mask.block * kKeyTile);
      blocks_left_ = ptx::uniform(mask.more);
      kept_ = mask.kept(warp_, lane_);
      mask_cuts_ = kept_.drops_any();
    }
  }

  // The bias leaves with the keys, so it is added first.
  DEVICE void release_keys() {
    ptx::pin(scores_.values);
    if constexpr (kBias) {
      scoring_.cap(params_, scores_);
      BlockBias& bias = smem_.bias[k_at_.stage];
      scoring_.add_bias(params_, scores_, bias.of_warp<false>(params_, warp_, lane_));
      ptx::sync_warp();
    }
    smem_.k_pipe.release(k_at_, lane_ == 0);
    k_at_.advance();
  }

  // For blocks whose scores have arrived.
  DEVICE void pass_blocks(int count) {
    if constexpr (!kMask) {
      key_ -= count * kKeyTile;
      blocks_left_ -= count;
    }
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
    const Mask mask = Mask::of(params_, sequence_);
    const int last_row = row_ + kWarpRows - 1;
    const bool cuts_end = mask.cuts_end(row_, key_, kKeyTile);
    const bool cuts_begin = mask.cuts_begin(last_row, key_);
    auto row_of = [&](int r) { return row_ + row_in_warp(lane_, r); };
    if (!cuts_end && !cuts_begin && !(kMask && mask_cuts_)) {
      units_.make_true(scores_, block_);
      scoring_.apply(params_, mask, scores_, row_of, key_, lane_, false, false);
    } else if (!mask.hides(row_, last_row, key_, kKeyTile) && kept_.keeps_any()) {
      units_.make_true(scores_, block_);
      scoring_.apply(params_, mask, scores_, row_of, key_, lane_, cuts_begin, cuts_end);
      if (kMask && mask_cuts_) kept_.apply(scores_);
    } else {
      scores_.clear();
      ptx::pin(scores_.values);  // or the zeros are hoisted into a second set of registers
      softmax_.must_rescale = false;
      return;
    }
    softmax_.absorb<kFirst>(scores_, params_.scale_log2);
    dropout_.apply(params_, scores_, row_, dropped_keys_ + key_, lane_);
    ptx::pin(scores_.values);
  }

  DEVICE void pack_weights() {
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) weights_[step] = softmax_.weights(scores_, step);
  }

  // Each warp stores its own rows, so no warp waits for another.
  DEVICE void store_tile() {
    if (row_ == Mask::kNoRow) return;
    const int lane = k8BitScores ? ptx::thread_anew() % kWarpSize : lane_;
    const Tile& tile = feed_.front();
    const int warp = warp_anew(), head = tile.slab<kShape>(params_, warp).head, batch = tile.batch;
    const Span queries = tile.sequence.queries(params_);
    const ptx::BoxOrigin origin = box_at(params_.out, queries, row_, head, batch);
    float normalizer[kLaneRows], lse[kLaneRows];
    units_.finish(params_, tile, head, row_, lane, softmax_, block_.value, normalizer, lse);
    out_.scale_rows(normalizer);

    store_by_panels<kOutPanels>(out_, smem_.out[warp], params_.maps.out, origin, lane);
    store_lse(params_, batch, head, queries, row_, lane, lse);
  }

  // 8-bit kernels have no register to keep it in.
  DEVICE int warp_anew() const {
    return k8BitScores ? ptx::uniform(ptx::thread_anew() / kWarpSize) - kWarpsPerGroup : warp_;
  }

  const Params& params_;
  Storage& smem_;
  const int warp_, group_, lane_;
  const Turn<kConsumers, kPingPong> turn_;

  TileFeed feed_;
  Cursor<kQueryStages> q_at_;
  Cursor<kStages> k_at_, v_at_;
  int row_;          // the warp's first row, or Mask::kNoRow
  int key_;          // the first key of the block in scores_
  int blocks_left_;  // with kMask, only whether there are any
  KeptScores<kKeyTile> kept_;
  bool mask_cuts_;
  KeyRange plain_;
  Sequence sequence_;
  Scoring scoring_;
  Dropout dropout_;
  int dropped_keys_ = 0;
  RowUnits units_;
  KeySlot<kKeyTile> slot_ = {};
  BlockScales block_;
  OutputFlush<kConsumerWarps * kWarpSize, kFlushBlocks> flush_;

  ptx::Fragment queries_[kQueryRegisterSteps > 0 ? kQueryRegisterSteps : 1];
  Accumulator<kKeyTile> scores_;
  ptx::Fragment weights_[kKeySteps];
  Accumulator<kValueColumns> out_;
  OnlineSoftmax<kWeightType, kLazyRescale && !k8BitScores, RowLanes, kE4m3Recipe> softmax_;
};

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    prefill_wgmma(const __grid_constant__ Params params) {
  Storage& smem = ptx::dynamic_shared<Storage>();
  const int warp = ptx::uniform(threadIdx.x / kWarpSize);
  if (warp == 0 && ptx::elect_one()) init_barriers(smem);
  if (warp == 1 && ptx::elect_one()) {
    ptx::prefetch_tensor_map(params.maps.q);
    ptx::prefetch_tensor_map(params.maps.k);
    if constexpr (!k8BitWeights) ptx::prefetch_tensor_map(params.maps.v);
    ptx::prefetch_tensor_map(params.maps.out);
    if (kBias && params.kv_len > 0) ptx::prefetch_tensor_map(params.bias_map);
  }
  __syncthreads();

  // ptxas honours setmaxnreg only if each role is one arm of a single branch.
  if (warp < kWarpsPerGroup) {
    ptx::shrink_registers<kProducerRegisters>();
    // Keeping `warp` for both arms makes ragged quantizing kernels spill at head dim 256.
    const int role = kQuantizes ? ptx::uniform(ptx::thread_anew() / kWarpSize) : warp;
    if (ptx::elect_one()) {
      if (role == 0) schedule(params, smem);
      if (role == 1) load_values(params, smem);
      if (role == 2) load_queries(params, smem);
      if (role == 3 && kSchedulesAhead) load_keys(params, smem);
    }
  } else {
    ptx::grow_registers<kConsumerRegisters>();
    Consumer(params, smem, warp - kWarpsPerGroup).run();
  }
}
