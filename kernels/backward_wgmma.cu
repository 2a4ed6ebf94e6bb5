// The backward pass on Hopper: persistent and warp-specialized, with TMA and wgmma.
//
// Warpgroup 0 produces: one warp schedules, one loads the resident operands, one the streamed ones,
// and one orders the shares of dQ. Each further warpgroup consumes 64 resident rows.
//
// The capitalized constants come from attntune/backends/families/backward_wgmma.py.
#include "backward/small_kernels.cuh"
#include "backward/dq_shares.cuh"
#include "backward/softmax.cuh"

constexpr bool kPingPong = PING_PONG;
constexpr int kProducerRegisters = PRODUCER_REGISTERS;
constexpr int kConsumerRegisters = CONSUMER_REGISTERS;

// One warpgroup.
template <Pass kPass>
class Consumer {
  using Softmax = SoftmaxGradient<kPass>;
  using Block = typename Softmax::Block;
  static constexpr int kSteps = Block::kFragments;

 public:
  DEVICE Consumer(const BackwardParams& params, Storage<kPass>& smem, u32 warp)
      : params_(params),
        smem_(smem),
        control_(smem.control),
        warp_(warp),
        group_(warp / kWarpsPerGroup),
        lane_(threadIdx.x % kWarpSize),
        turn_{static_cast<int>(group_)},
        feed_(feed_of(smem.control)),
        share_(group_),
        writer_(params, smem.control, smem.staging[warp]) {}

  DEVICE void run() {
    turn_.open();
    for (; ptx::uniform(feed_.wait().exists); feed_.pop(lane_ == 0)) {
      start_tile();
      if (walk_.left > 0) add_blocks();
      if constexpr (kPass.gives_first && kPass.by_keys)
        store<0>(first_, params_.dk, params_.dk_map, params_.gradient_gain);
      if constexpr (!kPass.by_keys)
        store<0>(first_, params_.dq, params_.dq_map, params_.gradient_gain);
      if constexpr (kPass.gives_dv) store<1>(dv_, params_.dv, params_.dv_map, params_.dropout_gain);
    }
    turn_.close();
    ptx::tma_wait_for_store_reads<0>();  // shared memory must outlive the stores
  }

 private:
  template <int kOperand>
  using Held = ptx::Fragment[fragments_of(kOperand)];
  template <int kOperand>
  using Gradient = Accumulator<fragments_of(kOperand) * kFragmentColumns>;

  DEVICE void start_tile() {
    // With a mask, the loader walks, and each stage says which block it holds.
    set_walk(kMask ? Walk<kPass>{0, 0, tile().end_block != tile().first_block}
                   : Walk<kPass>::of(params_, tile()));
    row_ = ptx::uniform(tile().first_row + warp_ * kWarpRows);
    sequence_ = tile().sequence.uniform();
    softmax_.begin_tile(params_, tile(), row_, lane_);
    first_.clear();
    dv_.clear();
  }

  DEVICE void set_walk(Walk<kPass> walk) {
    walk_ = {ptx::uniform(walk.head), ptx::uniform(walk.block), ptx::uniform(walk.left)};
  }

  // A block takes two turns on the tensor cores: scores and dP, and then the gradients. dQ needs
  // all consumers' dS, so it follows a block behind, and nobody waits for that.
  DEVICE void add_blocks() {
    take_resident<0>(held_first_);
    if constexpr (kPass.gives_first) take_resident<1>(held_second_);
    writer_.start_tile();
#pragma unroll 1
    do {
      control_.streamed_pipe.wait(at_);
      turn_.take();
      meet<0>(scores_, held_first_);
      if constexpr (kPass.gives_first) meet<1>(gradients_, held_second_);
      turn_.pass();
      if constexpr (kPass.sums_dq) writer_.settle();
      differentiate();
      if (kPass.sums_dq && writer_.owes() && has_share()) {
        add_gradients<kPass.sums_dq>();
      } else {
        add_gradients<false>();
      }
    } while (walk_.left > 0);
    keep_held<0>(held_first_);
    keep_held<1>(held_second_);

    if constexpr (kPass.gives_first && kPass.held < 2) release_resident(1);
    if constexpr (kPass.sums_dq) {
      if (has_share()) add_share();
      move_shares_on();
    }
    if constexpr (kPass.sums_dq || kPass.held < 1) release_resident(0);
    if constexpr (kPass.sums_dq) writer_.settle();
    resident_at_.advance();
  }

  template <int kOperand>
  DEVICE void take_resident(Held<kOperand>& held) {
    control_.resident_pipe[kOperand].wait(resident_at_);
    if constexpr (kOperand < kPass.held) {
      auto& own = smem_.resident.template get<kOperand>(group_);
      const int row = warp_ % kWarpsPerGroup * kWarpRows;
#pragma unroll
      for (int step = 0; step < fragments_of(kOperand); ++step) {
        held[step] = ptx::load_matrix(own.fragment_address(row, step, lane_));
      }
      ptx::pin(held);
      if constexpr (kOperand == 1 || !kPass.sums_dq) release_resident(kOperand);
    }
  }

  // These stores never run. Without a use after the loop, the ptxas of CUDA 13.0 packs weights into
  // the held registers inside it, if all of a pass's products have one shape.
  template <int kOperand>
  DEVICE void keep_held(const Held<kOperand>& held) {
    if (kOperand >= kPass.held || walk_.left == 0) return;
#pragma unroll
    for (const ptx::Fragment& fragment : held) {
      ptx::store_matrix<false>(reinterpret_cast<char*>(smem_.staging), fragment);
    }
  }

  DEVICE void release_resident(int operand) {
    control_.resident_pipe[operand].release(resident_at_, lane_ == 0);
  }

  // Starts the resident operand times the streamed one, summed over the dims.
  template <int kOperand, int kStep = 0>
  DEVICE void meet(Block& block, const Held<kOperand>& held) {
    using Mma = ptx::Wgmma<kDtype, kPass.step>;
    constexpr ptx::WgmmaOptions kOptions{.accumulate = kStep > 0,
                                         .negate = kNegativeScale && kOperand == 0};
    if constexpr (kStep == 0) ptx::wgmma_fence();
    const auto streamed = smem_.streamed.template get<kOperand>(at_.stage).column_slice(kStep);
    if constexpr (kOperand < kPass.held) {
      Mma::template run<kOptions>(block.values, held[kStep], streamed);
    } else {
      const auto resident = smem_.resident.template get<kOperand>(group_).column_slice(kStep);
      Mma::template run<kOptions>(block.values, resident, streamed);
    }
    if constexpr (kStep + 1 < fragments_of(kOperand)) {
      meet<kOperand, kStep + 1>(block, held);
    } else {
      ptx::wgmma_commit();
    }
  }

  // Expects the scores in flight, and dP behind them.
  DEVICE void differentiate() {
    KeptScores<kPass.step> kept;
    if constexpr (kMask) {
      const auto& mask = smem_.mask[at_.stage];
      set_walk({mask.head, mask.block, mask.more});
      kept = mask.kept(warp_, lane_anew());
    }
    const bool mask_cuts = kept.drops_any();
    auto adjust = [&](Block& scores) {
      if constexpr (kBias) {
        auto& bias = smem_.bias[at_.stage];
        Scoring::add_bias(params_, scores,
                          bias.template of_warp<kPass.by_keys>(params_, warp_, lane_anew()));
      }
      if (mask_cuts) kept.apply(scores);
    };
    const typename Softmax::Place at = {Band::of<kPass.by_keys>(params_, sequence_),
                                        row_,
                                        walk_.column(),
                                        lane_anew(),
                                        smem_.stats[at_.stage],
                                        tile().batch,
                                        walk_.head};
    softmax_.begin_block(params_, tile(), walk_);
    ptx::wgmma_wait<kPass.gives_first>();
    ptx::pin(scores_.values);
    softmax_.start(params_, at, scores_, adjust);
    if constexpr (kPass.gives_first) {
      ptx::pin(scores_.values);
      // This passes at once. Without it, ptxas moves the next wait ahead of the exponentials.
      control_.streamed_pipe.wait(at_);
      ptx::wgmma_wait<0>();
      ptx::pin(gradients_.values);
    }
    softmax_.finish(params_, at, scores_, gradients_, adjust);
    if constexpr (kPass.gives_first) pack(gradients_, d_scores_);
    if constexpr (kPass.gives_dv) pack(scores_, weights_);
  }

  static DEVICE void pack(Block& block, ptx::Fragment (&packed)[kSteps]) {
#pragma unroll
    for (int i = 0; i < kSteps; ++i) packed[i] = block.template fragment<kDtype>(i);
    ptx::pin(packed);
  }

  // The share of dQ goes first, and leaves while the others run.
  template <bool kWithShare>
  DEVICE void add_gradients() {
    Block share;
    if constexpr (kWithShare) control_.score_pipe.wait(score_at_.previous());
    turn_.take();
    if constexpr (kWithShare) issue_share(share);
    ptx::wgmma_fence();
    if constexpr (kPass.gives_first) accumulate<0>(first_, d_scores_);
    if constexpr (kPass.gives_dv) accumulate<1>(dv_, weights_);
    ptx::wgmma_commit();
    turn_.pass();

    // From here to its next turn, a consumer has time to spare. Before this one it had none.
    if constexpr (kPass.sums_dq) publish_d_scores();
    if constexpr (kWithShare) {
      if constexpr (kShares > kConsumers) writer_.settle();
      writer_.begin(score_at_.previous(), piece(), lane_anew());
      ptx::wgmma_wait<1>();
      send_share(share);
    }
    if constexpr (kPass.sums_dq) {
      if (writer_.owes()) move_shares_on();
      score_at_.advance();
      writer_.owe(tile(), walk_);
    }
    if constexpr (!kMask) walk_.advance(params_, tile());

    ptx::wgmma_wait<0>();
    if constexpr (kPass.gives_first) ptx::pin(first_.values), ptx::pin(d_scores_);
    if constexpr (kPass.gives_dv) ptx::pin(dv_.values), ptx::pin(weights_);
    control_.streamed_pipe.release(at_, lane_ == 0);
    at_.advance();
  }

  // Starts the block times the streamed operand, summed over the columns.
  template <int kOperand>
  DEVICE void accumulate(Gradient<kOperand>& sums, const ptx::Fragment (&block)[kSteps]) {
    using Mma = ptx::Wgmma<kDtype, fragments_of(kOperand) * kFragmentColumns>;
    const auto& streamed = smem_.streamed.template get<kOperand>(at_.stage);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Mma::template run<ptx::WgmmaOptions{.transpose_b = true}>(sums.values, block[step],
                                                                streamed.row_slice(step));
    }
  }

  // ---- dQ, for the block whose dS was published last ----

  DEVICE void publish_d_scores() {
    if constexpr (kPass.sums_dq) {
      const int lane = lane_anew();
      ptx::Mbarrier& full = control_.score_pipe.acquire(score_at_);
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        ptx::store_matrix<true>(
            smem_.d_scores[score_at_.stage].operand_address(i * kFragmentColumns, warp_, lane),
            d_scores_[i]);
      }
      ptx::fence_async_proxy();
      ptx::sync_warp();
      full.arrive_if(lane_ == 0);
    }
  }

  // Whether this consumer has a share. If it has several, all but one are done here.
  DEVICE bool has_share() {
    if constexpr (kPass.sums_dq && kShares > kConsumers) {
#pragma unroll 1
      for (; share_ + kConsumers < kShares; share_ += kConsumers) add_share();
    }
    return kShares >= kConsumers || share_ < kShares;
  }

  DEVICE void move_shares_on() {
    if constexpr (kShares != kConsumers) share_ += (share_ < kShares ? kConsumers : 0) - kShares;
  }

  DEVICE void add_share() {
    Block share;
    control_.score_pipe.wait(score_at_.previous());
    issue_share(share);
    writer_.settle();
    writer_.begin(score_at_.previous(), piece(), lane_anew());
    ptx::wgmma_wait<0>();
    send_share(share);
  }

  DEVICE int piece() const { return share_ * kWarpsPerGroup + warp_ % kWarpsPerGroup; }

  // A panel of K, transposed, times dS transposed.
  template <int kStep = 0>
  DEVICE void issue_share(Block& share) {
    constexpr int kStepsPerGroup = kGroupRows / kFragmentColumns;
    const Cursor<kScoreStages> owed = score_at_.previous();
    if constexpr (kStep == 0) ptx::wgmma_fence();
    const auto& keys = smem_.resident.first[kStep / kStepsPerGroup];
    ptx::Wgmma<kDtype, kPass.step>::template run<ptx::WgmmaOptions{.accumulate = (kStep > 0),
                                                                   .transpose_a = true}>(
        share.values, keys.row_slice(kStep % kStepsPerGroup).advanced(share_ * keys.kPanelBytes),
        smem_.d_scores[owed.stage].column_slice(kStep));
    if constexpr (kStep + 1 < kConsumers * kStepsPerGroup) {
      issue_share<kStep + 1>(share);
    } else {
      ptx::wgmma_commit();
    }
  }

  DEVICE void send_share(Block& share) {
    ptx::pin(share.values);
    control_.score_pipe.release(score_at_.previous(), lane_ == 0);
    writer_.write(share, score_at_.previous(), piece(), lane_anew());
  }

  // Each warp stores its own rows, so no warp waits for another.
  template <int kOperand>
  DEVICE void store(Gradient<kOperand>& sums, const StridedTensor& tensor,
                    const ptx::TensorMap& map, float gain) {
    sums.scale_rows({gain, gain});
    ptx::tma_wait_for_store_reads<0>();
    store_by_panels<ceil_div(dim_of(kOperand), kPanelColumns), dim_of(kOperand)>(
        sums, smem_.staging[warp_].panels, map,
        origin_in<kPass.by_keys>(params_, tensor, tile(), tile().head, row_), lane_anew());
  }

  // Addresses made from this hold no registers from one block to the next.
  static DEVICE int lane_anew() { return ptx::thread_anew() % kWarpSize; }
  DEVICE const PassTile& tile() const { return feed_.front(); }

  const BackwardParams& params_;
  Storage<kPass>& smem_;
  Control& control_;
  const u32 warp_, group_;
  const int lane_;
  const Turn<kConsumers, kPingPong> turn_;

  TileFeed feed_;
  Cursor<1> resident_at_;
  Cursor<kStages> at_;
  Cursor<kScoreStages> score_at_;
  Walk<kPass> walk_;
  int row_;  // the warp's first
  Sequence sequence_;
  int share_;  // this consumer's next, counted from the first of the block whose dQ is still owed
  ShareWriter writer_;
  Softmax softmax_;

  Held<0> held_first_;
  Held<1> held_second_;
  Block scores_, gradients_;
  ptx::Fragment weights_[kSteps], d_scores_[kSteps];
  Gradient<0> first_;
  Gradient<1> dv_;
};

template <Pass kPass, int kSmemBytes>
DEVICE void run_pass(const BackwardParams& params) {
  static_assert(sizeof(Storage<kPass>) == kSmemBytes,
                "Python's shared-memory figure is out of date");
  auto& smem = ptx::dynamic_shared<Storage<kPass>>();
  const int warp = ptx::uniform(threadIdx.x / kWarpSize);
  if (warp == 0 && ptx::elect_one()) init_barriers<kPass>(smem.control);
  __syncthreads();

  // ptxas honours setmaxnreg only if each role is one arm of a single branch.
  if (warp < kWarpsPerGroup) {
    ptx::shrink_registers<kProducerRegisters>();
    if (ptx::elect_one()) {
      if (warp == 0) schedule<kPass>(params, smem.control);
      if (warp == 1) stream(params, smem);
      if (warp == 2) load_resident(params, smem);
      if (kPass.fuses_dq() && warp == 3) DeliveryGate(params, smem.control).run();
    }
  } else {
    ptx::grow_registers<kConsumerRegisters>();
    Consumer<kPass>(params, smem, warp - kWarpsPerGroup).run();
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    query_pass(const __grid_constant__ BackwardParams params) {
  if constexpr (!kSumsDq) run_pass<kQueryPass, QUERY_SMEM_BYTES>(params);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    value_pass(const __grid_constant__ BackwardParams params) {
  if constexpr (kValuesApart) run_pass<kValuePass, VALUE_SMEM_BYTES>(params);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    backward_wgmma(const __grid_constant__ BackwardParams params) {
  run_pass<kKeyPass, SMEM_BYTES>(params);
}
