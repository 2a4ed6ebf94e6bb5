// The backward pass on any GPU from Ampere on, with mma.sync, ldmatrix and cp.async.
//
// A thread block takes one tile of a pass. Its warps share the loads, and each owns some 16-row
// slabs of the resident side.
//
// The capitalized constants come from attntune/backends/families/backward_mma.py.
#include "attention/bias.cuh"
#include "attention/warp_product.cuh"
#include "backward/small_kernels.cuh"
#include "backward/softmax.cuh"

constexpr int kWarps = WARPS;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kRowsPerWarp = kTileRows / kWarps;
constexpr int kSlabs = kRowsPerWarp / kWarpRows;

static_assert(kRowsPerWarp % kWarpRows == 0, "a warp must own whole slabs");

template <int kRows>
struct Operands {
  PaddedTile<kRows, kHeadDim> first;
  PaddedTile<kRows, kValueDim> second;

  template <int kOperand>
  DEVICE auto& get() {
    if constexpr (kOperand == 0) {
      return first;
    } else {
      return second;
    }
  }
};

template <Pass kPass>
struct Storage {
  Operands<kTileRows> resident;  // at the end, this holds the gradients
  Operands<kPass.step> streamed[kStages];
  [[no_unique_address]] Either<kPass.sums_dq, PaddedTile<kTileRows, kPass.step>, Unused> d_scores;
  QueryStats stats[kStages][kStatsPerSlot];
};

template <Pass kPass, bool kResident, int kOperand>
DEVICE auto rows_of(const BackwardParams& params, const PassTile& tile, int head) {
  using Own = Side<kPass.by_keys == kResident>;
  return HeadRows<dim_of(kOperand), kAligned>(params, Own::tensor(params, kOperand), tile.batch,
                                              head, Own::span(params, tile.sequence));
}

// Keeps the streamed side flowing through its ring. A block is one group of copies, even past the
// last block, so that a fixed count of groups is always in flight.
template <Pass kPass>
class Loader {
 public:
  DEVICE Loader(const BackwardParams& params, Storage<kPass>& smem, const PassTile& tile)
      : params_(params), smem_(smem), tile_(tile), ahead_(Walk<kPass>::of(params, tile)) {
    if (ahead_.left == 0) return;
    const int head = Side<kPass.by_keys>::source_of(params, tile.head);
    load<true, 0>(smem.resident, head, tile.first_row);
    if constexpr (kPass.gives_first) load<true, 1>(smem.resident, head, tile.first_row);
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) load_block(stage);
  }

  // Once everybody has this block, everybody is also done with the one before.
  DEVICE void await(int stage) {
    if constexpr (kStages == 1) {
      __syncthreads();
      load_block(0);
    }
    ptx::wait_for_copies<(kStages > 1 ? kStages - 2 : 0)>();
    __syncthreads();
    if constexpr (kStages > 1) load_block(stage == 0 ? kStages - 1 : stage - 1);
  }

 private:
  template <bool kResident, int kOperand, int kRows>
  DEVICE void load(Operands<kRows>& operands, int head, int first_row) const {
    rows_of<kPass, kResident, kOperand>(params_, tile_, head)
        .template load<kThreads, kRows>(operands.template get<kOperand>(), 0, first_row);
  }

  DEVICE void load_block(int stage) {
    if (ahead_.left > 0) {
      load<false, 0>(smem_.streamed[stage], ahead_.head, ahead_.column());
      load<false, 1>(smem_.streamed[stage], ahead_.head, ahead_.column());
      if constexpr (kPass.by_keys) {
        const QuerySlot slot = QuerySlot::of(params_, tile_, ahead_.head, ahead_.block);
        copy_bytes<kThreads, kStatsPerSlot * sizeof(QueryStats)>(
            reinterpret_cast<char*>(smem_.stats[stage]),
            reinterpret_cast<const char*>(slot.stats(params_)));
      }
      ahead_.advance(params_, tile_);
    }
    ptx::commit_copies();
  }

  const BackwardParams& params_;
  Storage<kPass>& smem_;
  const PassTile& tile_;
  Walk<kPass> ahead_;
};

template <Pass kPass>
class WarpRows {
  using Softmax = SoftmaxGradient<kPass>;
  using Block = typename Softmax::Block;
  static constexpr int kSteps = Block::kFragments;

 public:
  DEVICE WarpRows(const BackwardParams& params, Storage<kPass>& smem, const PassTile& tile,
                  int warp)
      : params_(params),
        smem_(smem),
        tile_(tile),
        band_(Band::of<kPass.by_keys>(params, tile.sequence)),
        lane_(threadIdx.x % kWarpSize),
        offset_(warp * kRowsPerWarp) {
#pragma unroll
    for (int s = 0; s < kSlabs; ++s) {
      first_[s].clear();
      dv_[s].clear();
      softmax_[s].begin_tile(params, tile, row_of(s), lane_);
    }
  }

  DEVICE void take_resident() {
    hold<0>(held_first_);
    hold<1>(held_second_);
  }

  DEVICE void add_block(const Walk<kPass>& walk, int stage) {
    ptx::Fragment weights[kSlabs][kSteps], d_scores[kSlabs][kSteps];
#pragma unroll
    for (auto& softmax : softmax_) softmax.begin_block(params_, tile_, walk);
    const int head = walk.query_head(tile_);
    KeptScores<kPass.step> kept[kSlabs];
    bool keeps_any = !kMask;
#pragma unroll
    for (int s = 0; kMask && s < kSlabs; ++s) {
      keeps_any |= kept[s].template load<kPass.by_keys>(params_, tile_.batch, head, row_of(s),
                                                        walk.block, lane_);
    }
    if (band_.hides(row_of(0), kRowsPerWarp, walk.column(), kPass.step) || !keeps_any) {
      return share([](int, int) { return ptx::Fragment{}; });
    }

    HeldBias<kPass.step> bias[kSlabs];
#pragma unroll
    for (int s = 0; kBias && s < kSlabs; ++s) {
      bias[s].template load<kPass.by_keys, kAligned>(params_, tile_.batch, head, row_of(s),
                                                     walk.column(), lane_);
    }
    Block scores[kSlabs], gradients[kSlabs];
    auto& streamed = smem_.streamed[stage];
    meet<0>(scores, held_first_, streamed.first);
    if constexpr (kPass.gives_first) meet<1>(gradients, held_second_, streamed.second);
#pragma unroll
    for (int s = 0; s < kSlabs; ++s) {
      const typename Softmax::Place at = {
          band_, row_of(s), walk.column(), lane_, smem_.stats[stage], tile_.batch, head};
      auto adjust = [&](Block& own) {
        if constexpr (kBias) Scoring::add_bias(params_, own, bias[s]);
        if constexpr (kMask) {
          if (kept[s].drops_any()) kept[s].apply(own);
        }
      };
      softmax_[s].start(params_, at, scores[s], adjust);
      softmax_[s].finish(params_, at, scores[s], gradients[s], adjust);
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        if constexpr (kPass.gives_dv) weights[s][i] = scores[s].template fragment<kDtype>(i);
        if constexpr (kPass.gives_first) d_scores[s][i] = gradients[s].template fragment<kDtype>(i);
      }
    }
    if constexpr (kPass.sums_dq) share([&](int s, int i) { return d_scores[s][i]; });
    if constexpr (kPass.gives_dv) accumulate(dv_, weights, streamed.second);
    if constexpr (kPass.gives_first) accumulate(first_, d_scores, streamed.first);
  }

  DEVICE void store() {
    const StridedTensor& first = kPass.by_keys ? params_.dk : params_.dq;
    if constexpr (kPass.gives_first) store<0>(first_, first, params_.gradient_gain);
    if constexpr (kPass.gives_dv) store<1>(dv_, params_.dv, params_.dropout_gain);
  }

 private:
  template <int kOperand>
  using Held = ptx::Fragment[kSlabs][fragments_of(kOperand)];
  template <int kOperand>
  using Gradient = Accumulator<fragments_of(kOperand) * kFragmentColumns>;

  DEVICE int row_of(int slab) const { return tile_.first_row + offset_ + slab * kWarpRows; }

  template <int kOperand>
  DEVICE char* own_fragment(int slab, int step) const {
    return smem_.resident.template get<kOperand>().fragment_address(offset_ + slab * kWarpRows,
                                                                    step, lane_);
  }

  template <int kOperand>
  DEVICE ptx::Fragment load_resident(int slab, int step) const {
    ptx::Fragment fragment = ptx::load_matrix(own_fragment<kOperand>(slab, step));
#pragma unroll
    for (u32& pair : fragment.pairs) pair ^= kNegativeScale && kOperand == 0 ? 0x80008000u : 0;
    return fragment;
  }

  template <int kOperand>
  DEVICE void hold(Held<kOperand>& held) const {
#pragma unroll
    for (int i = 0; kOperand < kPass.held && i < kSlabs * fragments_of(kOperand); ++i) {
      held[i % kSlabs][i / kSlabs] = load_resident<kOperand>(i % kSlabs, i / kSlabs);
    }
  }

  // The resident operand times the streamed one, summed over the dims.
  template <int kOperand, class Streamed>
  DEVICE void meet(Block (&block)[kSlabs], const Held<kOperand>& held, Streamed& streamed) const {
#pragma unroll
    for (int s = 0; s < kSlabs; ++s) block[s].clear();
    multiply<kDtype, fragments_of(kOperand)>(
        block,
        [&](int s, int step) {
          return kOperand < kPass.held ? held[s][step] : load_resident<kOperand>(s, step);
        },
        [&](int step, int n) {
          return ptx::load_matrix(streamed.operand_address(n * kFragmentColumns, step, lane_));
        });
  }

  // The block times the streamed operand, summed over the columns.
  template <class Sums, class Streamed>
  DEVICE void accumulate(Sums& sums, const ptx::Fragment (&block)[kSlabs][kSteps],
                         Streamed& streamed) const {
    multiply<kDtype, kSteps>(
        sums, [&](int s, int step) { return block[s][step]; },
        [&](int step, int n) {
          return ptx::load_matrix<true>(
              streamed.fragment_address(step * kFragmentColumns, n, lane_));
        });
  }

  template <class FragmentOf>
  DEVICE void share(FragmentOf d_scores) const {
    if constexpr (kPass.sums_dq) {
#pragma unroll
      for (int i = 0; i < kSlabs * kSteps; ++i) {
        const int s = i / kSteps, step = i % kSteps;
        ptx::store_matrix(smem_.d_scores.fragment_address(offset_ + s * kWarpRows, step, lane_),
                          d_scores(s, step));
      }
    }
  }

  // Staged through the warp's own resident rows, so that global writes are whole 16-byte chunks.
  template <int kOperand>
  DEVICE void store(Gradient<kOperand> (&sums)[kSlabs], const StridedTensor& tensor, float gain) {
#pragma unroll
    for (int s = 0; s < kSlabs; ++s) {
      sums[s].scale_rows({gain, gain});
#pragma unroll
      for (int n = 0; n < fragments_of(kOperand); ++n) {
        ptx::store_matrix(own_fragment<kOperand>(s, n), sums[s].template fragment<kDtype>(n));
      }
    }
    ptx::sync_warp();
    HeadRows<dim_of(kOperand), kAligned>(params_, tensor, tile_.batch, tile_.head,
                                         Side<kPass.by_keys>::span(params_, tile_.sequence))
        .template store<kRowsPerWarp>(smem_.resident.template get<kOperand>(), offset_, row_of(0),
                                      lane_);
  }

  const BackwardParams& params_;
  Storage<kPass>& smem_;
  const PassTile& tile_;
  const Band band_;
  const int lane_;
  const int offset_;  // of the warp's rows in the tile

  Softmax softmax_[kSlabs];
  Held<0> held_first_;
  Held<1> held_second_;
  Gradient<0> first_[kSlabs];
  Gradient<1> dv_[kSlabs];
};

// The queries are cut into as many parts as keep the warps busy.
constexpr int parts_of_a_piece() {
  int parts = kStatsPerSlot;
  while (parts > 1 && (kStatsPerSlot % parts || kPiecesPerSlot * parts > kWarps)) --parts;
  return parts;
}

// The tile's share of dQ, transposed: K^T times the dS^T that all warps have left.
template <Pass kPass>
DEVICE void add_dq(const BackwardParams& params, Storage<kPass>& smem, QuerySlot slot, int warp) {
  constexpr int kParts = parts_of_a_piece(), kQueries = kQueryStep / kParts;
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll 1
  for (int task = warp; task < kPiecesPerSlot * kParts; task += kWarps) {
    const int piece = task / kParts, first_query = task % kParts * kQueries;
    Accumulator<kQueries> share[1] = {};
    multiply<kDtype, kTileRows / kFragmentColumns>(
        share,
        [&](int, int step) {
          return ptx::load_matrix<true>(
              smem.resident.first.operand_address(step * kFragmentColumns, piece, lane));
        },
        [&](int step, int n) {
          return ptx::load_matrix<true>(smem.d_scores.fragment_address(
              step * kFragmentColumns, first_query / kFragmentColumns + n, lane));
        });
    add_to_sums(slot.sums(params, piece) + first_query * kWarpRows, share[0], lane);
  }
}

template <Pass kPass, int kSmemBytes>
DEVICE void run_pass(const BackwardParams& params) {
  static_assert(sizeof(Storage<kPass>) == kSmemBytes,
                "Python's shared-memory figure is out of date");
  auto& smem = ptx::dynamic_shared<Storage<kPass>>();
  PassTile tile;
  PassScheduler<kPass>(params).find(tile);
  if (!tile.exists) return;
  const int warp = ptx::uniform(threadIdx.x / kWarpSize);
  Loader<kPass> loader(params, smem, tile);
  WarpRows<kPass> rows(params, smem, tile, warp);

  Walk<kPass> walk = Walk<kPass>::of(params, tile);
  if (walk.left > 0) {
    loader.await(0);
    rows.take_resident();
  }
#pragma unroll 1
  for (int stage = 0; walk.left > 0;) {
    rows.add_block(walk, stage);
    if constexpr (kPass.sums_dq) {
      __syncthreads();
      add_dq(params, smem, QuerySlot::of(params, tile, walk.head, walk.block), warp);
    }
    walk.advance(params, tile);
    stage = stage == kStages - 1 ? 0 : stage + 1;
    loader.await(stage);  // after the last block too, for the others to be done with K
  }
  rows.store();
}

extern "C" __global__ void __launch_bounds__(kThreads, QUERY_BLOCKS_PER_SM)
    query_pass(const __grid_constant__ BackwardParams params) {
  if constexpr (!kSumsDq) run_pass<kQueryPass, QUERY_SMEM_BYTES>(params);
}

extern "C" __global__ void __launch_bounds__(kThreads, VALUE_BLOCKS_PER_SM)
    value_pass(const __grid_constant__ BackwardParams params) {
  if constexpr (kValuesApart) run_pass<kValuePass, VALUE_SMEM_BYTES>(params);
}

extern "C" __global__ void __launch_bounds__(kThreads, KEY_BLOCKS_PER_SM)
    backward_mma(const __grid_constant__ BackwardParams params) {
  run_pass<kKeyPass, SMEM_BYTES>(params);
}
