// Forward attention on any GPU from Volta on, with mma.sync, ldmatrix and cp.async.
//
// A thread block takes one tile. Its warps share the loads, and each owns some 16-row slabs of the
// queries. Key blocks run backwards, from the masked edge of the tile to its first key. With 8-bit
// operands this file is compiled as part of prefill_mma8.cu.
//
// The capitalized constants come from attntune/backends/families/prefill_mma.py.
#include "attention/bias.cuh"
#include "attention/dropout.cuh"
#include "attention/prepared.cuh"
#include "attention/scoring.cuh"
#include "attention/tile_copy.cuh"
#include "attention/warp_product.cuh"

constexpr bool kAligned = ALIGNED;
constexpr int kWarps = WARPS;
constexpr int kQueryTile = QUERY_TILE;
constexpr int kKeyTile = KEY_TILE;
constexpr int kStages = STAGES;
constexpr bool kQueryInRegisters = QUERY_IN_REGISTERS;
constexpr bool kLazyRescale = LAZY_RESCALE;
constexpr bool kFp16Accumulate = FP16_ACCUMULATE;
constexpr bool kPackHeads = PACK_HEADS;
constexpr int kBlocksPerSm = BLOCKS_PER_SM;

constexpr int kThreads = kWarps * kWarpSize;
constexpr int kRowsPerWarp = kQueryTile / kWarps;
constexpr int kSlabs = kRowsPerWarp / kWarpRows;
constexpr int kDimSteps = ceil_div(kHeadColumns, kFragmentColumns);
constexpr int kKeySteps = kKeyTile / kKeysPerStep;
constexpr TileShape kShape = {kWarps, kRowsPerWarp, kKeyTile, kPackHeads,
                              k8BitScores ? kKeyTile : Dropout::kAlignment};

static_assert(kRowsPerWarp % kWarpRows == 0, "a warp must own whole slabs");
static_assert(!(kFp16Accumulate && kLazyRescale), "weights above 1 would overflow fp16 sums");

using ValueTile = Either<k8BitWeights, SharedTile<kValueColumns, kKeyTile / 2, kKeysPerStep / 2>,
                         PaddedTile<kKeyTile, kValueDim>>;

struct Storage {
  // At the end, this holds the output.
  PaddedTile<kQueryTile, (kHeadColumns > kOutColumns ? kHeadColumns : kOutColumns)> q;
  ScoreOperand<PaddedTile<kKeyTile, kHeadColumns>> k[kStages];
  ValueTile v[kStages];
};

static_assert(sizeof(Storage) == SMEM_BYTES, "Python's shared-memory figure is out of date");

// sums += scale * a * b, with accumulators that last for this one product. Tensor cores cut a sum
// short at each step: with e4m3 to few bits, and else by a bias that shows over 100k keys.
template <int kSteps, int kColumns, class A, class B>
DEVICE void multiply_in_two_levels(Accumulator<kColumns> (&sums)[kSlabs], float scale, A a, B b) {
#pragma unroll
  for (int n = 0; n < Accumulator<kColumns>::kFragments; ++n) {
    if (kColumns > 128 && n > 0 && n % 4 == 0) ptx::end_scheduling_block();
    Accumulator<kFragmentColumns> partial[kSlabs] = {};
    multiply<kWeightType, kSteps>(partial, a, [&](int step, int) { return b(step, n); });
#pragma unroll
    for (int i = 0; i < 8 * kSlabs; ++i) {
      float& sum = sums[i / 8].values[8 * n + i % 8];
      sum = fmaf(partial[i / 8].values[i % 8], scale, sum);
    }
  }
}

// Keeps K and V flowing through their rings. Loads go out in the order K, V, K, V, each as one
// group, even past the last block, so that a fixed count of groups is always in flight.
class Loader {
 public:
  DEVICE Loader(const Params& params, Storage& smem, const Tile& tile)
      : params_(params),
        smem_(smem),
        tile_(tile),
        k_(params, params.k, tile.batch, tile.kv_head, tile.sequence.keys(params)),
        v_(params, params.v, tile.batch, tile.kv_head, tile.sequence.keys(params)),
        first_block_(tile.first_block),
        block_(tile.end_block - 1) {
    // With packed heads, each warp loads its own.
    const int warp = kPackHeads ? threadIdx.x / kWarpSize : 0;
    const Slab slab = tile.slab<kShape>(params, warp);
    HeadRows<kHeadColumns, kAligned>(params, params.q, tile.batch, slab.head,
                                     tile.sequence.queries(params))
        .load<kPackHeads ? kWarpSize : kThreads, kPackHeads ? kRowsPerWarp : kQueryTile>(
            smem.q, warp * kRowsPerWarp, slab.row);
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      load_keys(smem.k[stage], ahead(stage));
      if (stage < kStages - 1) load_values(stage, ahead(stage));
      if constexpr (kMask) later_[stage] = tile.block_after<kShape>(params, ahead(stage));
    }
  }

  // Once everybody has the oldest group, everybody is also done with the buffer used before it.
  // Warps meet here from different loops, which a named barrier allows and __syncthreads does not.
  static DEVICE void await() {
    ptx::wait_for_copies<2 * kStages - 2>();
    ptx::named_barrier_sync<kThreads>(0);
  }

  DEVICE bool done() const { return block_ < first_block_; }
  DEVICE int key() const { return block_ * kKeyTile; }

  // Lends out the current block's K and then its V, by stage, and moves on.
  template <class UseKeys, class UseValues>
  DEVICE void step(UseKeys use_keys, UseValues use_values) {
    load_values(stage_ == 0 ? kStages - 1 : stage_ - 1, ahead(kStages - 1));
    use_keys(stage_);
    await();
    load_keys(smem_.k[stage_], ahead(kStages));
    use_values(stage_);
    await();
    block_ = ahead(1);
#pragma unroll
    for (int i = 0; kMask && i < kStages; ++i) {
      later_[i] = i + 1 < kStages ? later_[i + 1] : tile_.block_after<kShape>(params_, later_[i]);
    }
    stage_ = kStages == 1 || stage_ == kStages - 1 ? 0 : stage_ + 1;
  }

 private:
  // The block that comes this many after the current one.
  DEVICE int ahead(int count) const {
    return kMask && count > 0 ? later_[count - 1] : block_ - count;
  }

  template <class Rows, class Buffer>
  DEVICE void load(const Rows& rows, Buffer& buffer, int block) {
    if (block >= first_block_) rows.template load<kThreads, kKeyTile>(buffer, 0, block * kKeyTile);
    ptx::commit_copies();
  }

  template <class Buffer>
  DEVICE void load_keys(Buffer& buffer, int block) {
    if constexpr (kQuantizes) {
      using Slot = KeySlot<kKeyTile>;
      if (block >= first_block_) {
        const char* image = Slot::of(params_, tile_, block * kKeyTile).outliers(params_);
        copy_bytes<kThreads, Slot::kOutlierBytes>(buffer.outliers.panels[0], image);
      }
    }
    load(k_, buffer, block);
  }

  DEVICE void load_values(int stage, int block) {
    if constexpr (k8BitWeights) {
      using Slot = KeySlot<kKeyTile>;
      if (block >= first_block_) {
        const char* image = Slot::of(params_, tile_, block * kKeyTile).values(params_);
        copy_bytes<kThreads, Slot::kValueBytes>(smem_.v[stage].panels[0], image);
      }
      ptx::commit_copies();
    } else {
      load(v_, smem_.v[stage], block);
    }
  }

  const Params& params_;
  Storage& smem_;
  const Tile& tile_;
  const HeadRows<kHeadColumns, kAligned, (kPageSize > 0)> k_;
  const HeadRows<kValueDim, kAligned, (kPageSize > 0)> v_;
  const int first_block_;  // reading it from the tile makes NVRTC 13.5 spill at head dim 128
  int block_, stage_ = 0;
  int later_[kStages];
};

class WarpRows {
 public:
  DEVICE WarpRows(const Params& params, Storage& smem, const Tile& tile, int warp)
      : params_(params),
        smem_(smem),
        tile_(tile),
        mask_(Mask::of(params, tile.sequence)),
        queries_span_(tile.sequence.queries(params)),
        lane_(threadIdx.x % kWarpSize),
        offset_(warp * kRowsPerWarp),
        slab_(tile.slab<kShape>(params, warp)),
        dropped_keys_(kDropout ? tile.dropped_keys(params) : 0) {
    dropout_.begin(params, tile.batch, slab_.head);
    scoring_.begin(params, tile.batch, [&](int) { return slab_.head; });
#pragma unroll
    for (int s = 0; s < kSlabs; ++s) {
      out_[s].clear();
      softmax_[s].reset();
      units_[s].begin(params, tile, slab_.head, slab_.row + s * kWarpRows, lane_);
      if constexpr (kQuantizes) query_outliers_[s] = load_query_outliers(s);
    }
  }

  DEVICE void take_queries() {
    if constexpr (kQueryInRegisters) {
#pragma unroll
      for (int i = 0; i < kSlabs * kDimSteps; ++i)
        queries_[i] = load_query(i / kDimSteps, i % kDimSteps);
    }
  }

  DEVICE bool sees(int key) const {
    return last_row() >= 0 && slab_.row < queries_span_.length &&
           !mask_.hides(slab_.row, last_row(), key, kKeyTile);
  }

  // Starts to load the warp's bits of a block that it sees. False if the mask leaves it nothing.
  DEVICE bool load_mask(int key) {
    bool any = !kMask;
#pragma unroll
    for (int s = 0; kMask && s < kSlabs; ++s) {
      any |= kept_[s].load<false>(params_, tile_.batch, slab_.head, slab_.row + s * kWarpRows,
                                  key / kKeyTile, lane_);
    }
    return any;
  }

  DEVICE void score(int key, int stage) {
#pragma unroll
    for (int s = 0; kBias && s < kSlabs; ++s) {
      bias_[s].load<false, kAligned>(params_, tile_.batch, slab_.head, slab_.row + s * kWarpRows,
                                     key, lane_);
    }
    block_ = KeySlot<kKeyTile>::of(params_, tile_, key).load_scales(params_);
#pragma unroll
    for (int s = 0; s < kSlabs; ++s) scores_[s].clear();
    multiply_outliers(smem_.k[stage]);
    multiply<kScoreType, kDimSteps, kFp16Accumulate>(
        scores_,
        [&](int s, int step) {
          if constexpr (kQueryInRegisters)
            return queries_[s * kDimSteps + step];
          else
            return load_query(s, step);
        },
        [&](int step, int n) {
          return ptx::load_matrix(
              smem_.k[stage].operand_address(n * kFragmentColumns, step, lane_));
        });
  }

  DEVICE void add_values(int key, int stage) {
    const bool cuts_end = mask_.cuts_end(slab_.row, key, kKeyTile);
    const bool cuts_begin = mask_.cuts_begin(last_row(), key);
    ptx::Fragment weights[kSlabs][kKeySteps];
#pragma unroll
    for (int s = 0; s < kSlabs; ++s) {
      auto row_of = [&](int r) { return slab_.row + s * kWarpRows + row_in_warp(lane_, r); };
      if (!cuts_begin && !cuts_end && units_[s].may_stay_raw()) {
        const RawUnits raw = units_[s].raw(params_, block_);
        if (const RawTops tops(scores_[s]); softmax_[s].covers(tops, raw)) {
          softmax_[s].absorb_covered<false>(scores_[s], raw);
        } else {
          softmax_[s].absorb_rising<false>(scores_[s], tops, raw);
        }
      } else {
        units_[s].make_true(scores_[s], block_);
        if constexpr (kBias) {
          scoring_.cap(params_, scores_[s]);
          scoring_.add_bias(params_, scores_[s], bias_[s]);
        }
        scoring_.apply(params_, mask_, scores_[s], row_of, key, lane_, cuts_begin, cuts_end);
        if (kept_[s].drops_any()) kept_[s].apply(scores_[s]);
        softmax_[s].absorb<false>(scores_[s], params_.scale_log2);
        dropout_.apply(params_, scores_[s], slab_.row + s * kWarpRows, dropped_keys_ + key, lane_);
      }
#pragma unroll
      for (int step = 0; step < kKeySteps; ++step)
        weights[s][step] = softmax_[s].weights(scores_[s], step);
      ptx::pin(weights[s]);  // or this slab's softmax sinks below the next one's, and spills
      if (softmax_[s].must_rescale) out_[s].scale_rows(softmax_[s].rescale);
    }
    auto weights_of = [&](int s, int step) { return weights[s][step]; };
    ValueTile& v = smem_.v[stage];
    auto values_of = [&](int step, int n) {
      if constexpr (k8BitWeights) {
        return ptx::load_matrix(v.operand_address(n * kFragmentColumns, step, lane_));
      } else {
        return ptx::load_matrix<true>(v.fragment_address(step * kFragmentColumns, n, lane_));
      }
    };
    if constexpr (k8BitScores) {
      multiply_in_two_levels<kKeySteps>(out_, k8BitWeights ? block_.value : 1.f, weights_of,
                                        values_of);
    } else {
      multiply<kWeightType, kKeySteps, kFp16Accumulate>(out_, weights_of, values_of);
    }
  }

  // Staged through the warp's own rows of Q, so that global writes are whole 16-byte chunks.
  DEVICE void store(int batch) {
#pragma unroll
    for (int s = 0; s < kSlabs; ++s) {
      float normalizer[kLaneRows], lse[kLaneRows];
      const int row = slab_.row + s * kWarpRows;
      units_[s].finish(params_, tile_, slab_.head, row, lane_, softmax_[s], 1.f, normalizer, lse);
      store_lse(params_, batch, slab_.head, queries_span_, row, lane_, lse);
      out_[s].scale_rows(normalizer);
#pragma unroll
      for (int n = 0; n * kFragmentColumns < kOutColumns; ++n) {
        ptx::store_matrix(smem_.q.fragment_address(offset_ + s * kWarpRows, n, lane_),
                          out_[s].fragment<kOutType>(n));
      }
    }
    ptx::sync_warp();
    HeadRows<kOutColumns, kAligned>(params_, params_.out, batch, slab_.head, queries_span_)
        .store<kRowsPerWarp>(smem_.q, offset_, slab_.row, lane_);
  }

 private:
  DEVICE int last_row() const { return slab_.row + kRowsPerWarp - 1; }

  // As an A operand, straight from the workspace.
  DEVICE ptx::Fragment load_query_outliers(int slab) const {
    const char* image =
        query_outliers<kKeyTile>(params_, tile_, {slab_.head, slab_.row + slab * kWarpRows});
    auto pair = [&](int r, int chunk) {
      const int offset = OutlierTile<kWarpRows>::chunk_offset(row_in_warp(lane_, r), chunk);
      return reinterpret_cast<const u32*>(image + offset)[lane_ % kLanesPerRow];
    };
    return {pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)};
  }

  // The 8-bit product is summed on top of this one.
  template <class Keys>
  DEVICE void multiply_outliers(Keys& keys) {
    if constexpr (kQuantizes) {
      multiply<Dtype::kFp16, 1>(
          scores_, [&](int s, int) { return query_outliers_[s]; },
          [&](int, int n) {
            return ptx::load_matrix(keys.outliers.operand_address(n * kFragmentColumns, 0, lane_));
          });
    }
  }

  DEVICE ptx::Fragment load_query(int slab, int step) const {
    constexpr u32 kSignBits = kNegativeScale && !k8BitScores ? 0x80008000u : 0;
    ptx::Fragment query =
        ptx::load_matrix(smem_.q.fragment_address(offset_ + slab * kWarpRows, step, lane_));
#pragma unroll
    for (int i = 0; i < 4; ++i) query.pairs[i] ^= kSignBits;
    return query;
  }

  const Params& params_;
  Storage& smem_;
  const Tile& tile_;
  const Mask mask_;
  const Span queries_span_;
  const int lane_;
  const int offset_;  // of the warp's rows in the tile
  const Slab slab_;
  const int dropped_keys_;
  Scoring scoring_;
  Dropout dropout_;
  RowUnits units_[kSlabs];
  BlockScales block_;
  KeptScores<kKeyTile> kept_[kSlabs];
  HeldBias<kKeyTile> bias_[kSlabs];

  ptx::Fragment queries_[kQueryInRegisters ? kSlabs * kDimSteps : 1];
  ptx::Fragment query_outliers_[kSlabs];
  Accumulator<kKeyTile> scores_[kSlabs];
  Accumulator<kValueColumns> out_[kSlabs];
  OnlineSoftmax<kWeightType, kLazyRescale && !k8BitScores> softmax_[kSlabs];
};

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    prefill_mma(const __grid_constant__ Params params) {
  Storage& smem = ptx::dynamic_shared<Storage>();
  const Tile tile = Scheduler<kShape>(params).current();
  if (kVariableLengths && !tile.exists()) return;
  Loader loader(params, smem, tile);
  WarpRows rows(params, smem, tile, ptx::uniform(threadIdx.x / kWarpSize));

  loader.await();
  rows.take_queries();
  // The blocks that a warp cannot see come first and, in a window, last. It only helps to load
  // those.
#pragma unroll 1
  while (!loader.done() && !rows.sees(loader.key())) loader.step([](int) {}, [](int) {});
#pragma unroll 1
  while (!loader.done() && (!kWindow || rows.sees(loader.key()))) {
    if (!rows.load_mask(loader.key())) {
      loader.step([](int) {}, [](int) {});
      continue;
    }
    loader.step([&](int stage) { rows.score(loader.key(), stage); },
                [&](int stage) { rows.add_values(loader.key(), stage); });
  }
#pragma unroll 1
  while (kWindow && !loader.done()) loader.step([](int) {}, [](int) {});
  rows.store(tile.batch);
}
