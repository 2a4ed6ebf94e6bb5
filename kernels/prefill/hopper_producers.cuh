// The constants of prefill_wgmma.cu, what it keeps in shared memory, and the producers that fill
// it.
//
// The capitalized constants come from attntune/backends/families/prefill_wgmma.py.
#pragma once
#include "attention/output_flush.cuh"
#include "attention/dropout.cuh"
#include "attention/hopper_loader.cuh"
#include "attention/hopper_mask.cuh"
#include "attention/scoring.cuh"

constexpr int kConsumers = CONSUMERS;
constexpr int kKeyTile = KEY_TILE;
constexpr int kStages = STAGES;
constexpr int kQueryStages = QUERY_STAGES;
constexpr int kQueryRegisterSteps = QUERY_REGISTER_DIMS / kFragmentColumns;
constexpr bool kPingPong = PING_PONG;
constexpr bool kLazyRescale = LAZY_RESCALE;
constexpr bool kPackHeads = PACK_HEADS;
constexpr int kQueryBoxRows = QUERY_BOX_ROWS;
constexpr int kKeyBoxRows = KEY_BOX_ROWS;
constexpr int kPanelColumns = PANEL_COLUMNS;
constexpr int kOutPanelColumns = OUT_PANEL_COLUMNS;
constexpr int kOutBuffers = OUT_BUFFERS;
constexpr int kFlushBlocks = FLUSH_BLOCKS;
constexpr E4m3Recipe kE4m3Recipe = {CONVERT_WEIGHTS, ROUGH_EIGHTHS};
constexpr int kBlocksPerSm = BLOCKS_PER_SM;
constexpr int kProducerRegisters = PRODUCER_REGISTERS;
constexpr int kConsumerRegisters = CONSUMER_REGISTERS;

constexpr int kGroupRows = kWarpsPerGroup * kWarpRows;
constexpr int kConsumerWarps = kConsumers * kWarpsPerGroup;
constexpr int kThreads = (1 + kConsumers) * kWarpgroupSize;
constexpr int kDimSteps = ceil_div(kHeadColumns, kFragmentColumns);
constexpr int kKeySteps = kKeyTile / kKeysPerStep;
constexpr int kOutPanels = ceil_div(kOutColumns, kOutPanelColumns);
// Outlier columns always stay in shared memory.
constexpr bool kQueryInRegisters = kQueryRegisterSteps == kDimSteps && !kQuantizes;
// Blocks that no mask cuts get a loop of their own. In 16 bits, only one layout gains by that.
constexpr bool kPlainRuns = !kSoftcap && !kAlibi && !kDropout && !kMaskOrBias &&
                            (k8BitScores || (kConsumers == 3 && !kPingPong));
// Where lengths vary, or with a mask, finding a tile takes a search and more registers than a
// loader has to spare. So the scheduler then runs in a warp of its own, a little ahead of the keys.
constexpr bool kSchedulesAhead = kVariableLengths || kMaskOrBias;
constexpr int kTileSlots = 8;  // enough for K to run all its stages ahead on one-block tiles
constexpr TileShape kShape = {kConsumerWarps, kWarpRows, kKeyTile, kPackHeads,
                              kPageSize > 0 || k8BitScores ? kKeyBoxRows : Dropout::kAlignment};

static_assert(kKeyTile % kKeysPerStep == 0 && kKeyTile <= 256, "not a wgmma or TMA shape");
static_assert(kOutPanels % kOutBuffers == 0, "every tile must start on the first output buffer");

// TMA fills the columns past a head dim with zeros.
template <int kRows>
using HeadTile = HopperTile<kRows, round_up(kHeadColumns, kPanelColumns), kPanelColumns>;
using QueryTile = ScoreOperand<HeadTile<kGroupRows>>;
using KeyTile = ScoreOperand<HeadTile<kKeyTile>>;
using ValueTile = Either<k8BitWeights, HopperTile<kValueColumns, kKeyTile / 2, kKeysPerStep / 2>,
                         HopperTile<kKeyTile, round_up(kValueDim, kPanelColumns), kPanelColumns>>;
using OutPanel = SharedTile<kWarpRows, kOutPanelColumns, kOutPanelColumns>;
using BlockMask = StagedMask<false, kShape.rows(), kKeyTile>;
using BlockBias = BiasTile<kShape.rows(), kKeyTile>;

struct Storage {
  uint4 unused[8];  // the shipped configs were timed with the barriers at these offsets
  Tile tiles[kTileSlots];
  Pipeline<kTileSlots> tile_pipe;
  Pipeline<kQueryStages> q_pipe[kConsumers];
  Pipeline<kStages> k_pipe;
  Pipeline<kStages> v_pipe;
  ptx::Mbarrier tile_wanted;
  QueryTile q[kConsumers][kQueryStages];
  KeyTile k[kStages];
  ValueTile v[kStages];
  OutPanel out[kConsumerWarps][kOutBuffers];
  // These two belong to K's stages.
  [[no_unique_address]] ArrayIf<kBias, BlockBias, kStages> bias;
  [[no_unique_address]] ArrayIf<kMask, BlockMask, kStages> mask;
};

static_assert(sizeof(Storage) == SMEM_BYTES, "Python's shared-memory figure is out of date");

DEVICE void init_barriers(Storage& smem) {
  smem.tile_pipe.init(kConsumerWarps + 2 + kSchedulesAhead);  // the loaders read tiles too
  if constexpr (kSchedulesAhead) smem.tile_wanted.init(1);
  for (auto& pipe : smem.q_pipe) pipe.init(kWarpsPerGroup);
  smem.k_pipe.init(kConsumerWarps);
  smem.v_pipe.init(kConsumerWarps);
  ptx::fence_async_proxy();
}

using TileFeed = Feed<Tile, kTileSlots>;

DEVICE TileFeed feed_of(Storage& smem) { return {smem.tiles, smem.tile_pipe}; }

// ---- Producers, one thread each ----

using KeyLoader = RingLoader<KeyTile, kStages, kKeyBoxRows>;

DEVICE void schedule(const Params& params, Storage& smem) {
  Scheduler<kShape> scheduler(params);
  Cursor<kTileSlots> tile_at;
  KeyLoader keys(params, params.k, params.maps.k, smem.k, smem.k_pipe);
  for (u32 parity = 0;; scheduler.advance(), parity ^= 1) {
    const Tile tile = scheduler.current_skipping_spares();
    ptx::Mbarrier& published = smem.tile_pipe.acquire(tile_at);
    smem.tiles[tile_at.stage] = tile;
    published.arrive_if(true);
    tile_at.advance();
    if (!tile.exists()) return;
    if constexpr (kSchedulesAhead) {
      smem.tile_wanted.wait(parity);
    } else {
      keys.load(tile, [] {});
    }
  }
}

DEVICE void load_keys(const Params& params, Storage& smem) {
  KeyLoader keys(params, params.k, params.maps.k, smem.k, smem.k_pipe);
  for (TileFeed feed = feed_of(smem); feed.wait().exists(); feed.pop()) {
    if constexpr (kMaskOrBias) {
      keys.load_with<kShape>(feed.front(), smem.mask, smem.bias, smem.tile_wanted);
    } else {
      keys.load(feed.front(), [&] { smem.tile_wanted.arrive_if(true); });
    }
  }
}

DEVICE void load_values(const Params& params, Storage& smem) {
  RingLoader<ValueTile, kStages, kKeyBoxRows> values(params, params.v, params.maps.v, smem.v,
                                                     smem.v_pipe);
  for (TileFeed feed = feed_of(smem); feed.wait().exists(); feed.pop()) {
    if constexpr (k8BitWeights) {
      values.load_prepared<kKeyTile>(feed.front());
    } else if constexpr (kMask) {
      values.load_kept<kShape>(feed.front());
    } else {
      values.load(feed.front(), [] {});
    }
  }
}

// Calls visit(row in the buffer, slab, origin) for each box of a consumer's queries.
template <class Visit>
DEVICE void for_each_query_box(const Params& params, const Tile& tile, int consumer, Visit visit) {
  const Span queries = tile.sequence.queries(params);
#pragma unroll
  for (int row = 0; row < kGroupRows; row += kQueryBoxRows) {
    Slab slab = tile.slab<kShape>(params, consumer * kWarpsPerGroup + row / kWarpRows);
    if (kVariableLengths && slab.row < 0) slab.row = queries.length;
    visit(row, slab, box_at(params.q, queries, slab.row, slab.head, tile.batch));
  }
}

template <class Buffer>
DEVICE void load_outliers(const Params& params, const Tile& tile, Slab slab, Buffer& buffer,
                          int row, ptx::Mbarrier& full) {
  if constexpr (kQuantizes) {
    ptx::bulk_load(buffer.outliers.panels[0] + row * kOutlierRowBytes,
                   query_outliers<kKeyTile>(params, tile, slab), kQueryBoxRows * kOutlierRowBytes,
                   full);
  }
}

DEVICE void load_queries(const Params& params, Storage& smem) {
  static_assert(kQueryBoxRows == kWarpRows || !(kPackHeads || kVariableLengths),
                "each slab has a head or an overhang of its own");
  Cursor<kQueryStages> at;
  for (TileFeed feed = feed_of(smem); feed.wait().exists(); feed.pop(), at.advance()) {
    const Tile tile = feed.front();
    // A single buffer that wgmma reads frees up only just before it is needed again.
    if constexpr (kQueryStages == 1 && !kQueryInRegisters) {
#pragma unroll 1
      for (int c = 0; c < kConsumers; ++c) {
        for_each_query_box(params, tile, c, [&](int, Slab, ptx::BoxOrigin origin) {
          QueryTile::prefetch(params.maps.q, origin);
        });
      }
    }
#pragma unroll 1
    for (int c = 0; c < kConsumers; ++c) {
      QueryTile& buffer = smem.q[c][at.stage];
      ptx::Mbarrier& full = smem.q_pipe[c].acquire(at);
      full.arrive_expecting(kLoadedBytes<QueryTile>);
      for_each_query_box(params, tile, c, [&](int row, Slab slab, ptx::BoxOrigin origin) {
        buffer.load(row, params.maps.q, origin, full);
        load_outliers(params, tile, slab, buffer, row, full);
      });
    }
  }
}
