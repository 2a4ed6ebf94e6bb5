// What a backward pass keeps in Hopper's shared memory, and the producers that fill it by TMA.
#pragma once
#include "attention/hopper_mask.cuh"
#include "attention/hopper_tile.cuh"
#include "attention/pipeline.cuh"
#include "backward/workspace.cuh"

constexpr int kStagingBytes = STAGING_BYTES;

constexpr int kGroupRows = kWarpsPerGroup * kWarpRows;
constexpr int kConsumers = kTileRows / kGroupRows;
constexpr int kConsumerWarps = kConsumers * kWarpsPerGroup;
constexpr int kThreads = (1 + kConsumers) * kWarpgroupSize;
constexpr int kPanelColumns = 64;
constexpr int kTileSlots = 4;
constexpr int kScoreStages = 2;
// One wgmma gives dQ for a panel of dims. The consumers take these shares in turn.
constexpr int kShares = ceil_div(kHeadDim, kPanelColumns);

// TMA fills the columns past a head dim with zeros.
template <int kRows, int kOperand>
using OperandTile = HopperTile<kRows, round_up(dim_of(kOperand), kPanelColumns), kPanelColumns>;

// A type of its own, since NVRTC 13.0 pads a nested struct twice if its last member takes no room.
template <int kRows, int kCount>
struct FirstOperand {
  OperandTile<kRows, 0> first[kCount];

  template <int kOperand>
  DEVICE auto& get(int index) {
    static_assert(kOperand == 0, "there is no second");
    return first[index];
  }
};

template <int kRows, int kCount>
struct Operands {
  OperandTile<kRows, 0> first[kCount];
  OperandTile<kRows, 1> second[kCount];

  template <int kOperand>
  DEVICE auto& get(int index) {
    if constexpr (kOperand == 0) {
      return first[index];
    } else {
      return second[index];
    }
  }
};

// A warp's own buffer for what leaves by TMA.
union Staging {
  using Panel = SharedTile<kWarpRows, kPanelColumns, kPanelColumns>;

  Panel panels[kStagingBytes / sizeof(Panel)];
  float sums[kStagingBytes / sizeof(float)];
};

// What a tile does with its shares of one slot of dQ. See backward/dq_shares.cuh.
struct Delivery {
  // Among the tiles that meet the slot. The only one is both the first and the last.
  enum Place : u32 { kBetween = 0, kFirst = 1, kLast = 2 };

  u16* dq;  // the slot's first row
  QuerySlot slot;
  u32 place;
  int rows;  // from the slot's first to the sequence's end
};

struct alignas(512) Control {
  PassTile tiles[kTileSlots];
  Pipeline<kTileSlots> tile_pipe;
  Pipeline<1> resident_pipe[2];
  Pipeline<kStages> streamed_pipe;
  Pipeline<kScoreStages> score_pipe;
  ptx::Mbarrier tile_wanted;
  Delivery deliveries[kScoreStages];
  Pipeline<kScoreStages> delivery_pipe;
};

template <Pass kPass>
struct Storage {
  using ScoreTile = HopperTile<kPass.step, kTileRows, kPanelColumns>;  // dS, queries by keys
  using BlockBias =
      Either<kPass.by_keys, BiasTile<kPass.step, kTileRows>, BiasTile<kTileRows, kPass.step>>;
  static constexpr int kSlotsPerBlock = kPass.by_keys ? kPass.step / kQueryStep : 1;
  using BlockMask = StagedMask<kPass.by_keys, kTileRows, kPass.step>;

  Either<kPass.gives_first, Operands<kGroupRows, kConsumers>, FirstOperand<kGroupRows, kConsumers>>
      resident;
  Operands<kPass.step, kStages> streamed;
  Staging staging[kConsumerWarps];
  [[no_unique_address]] Either<kPass.sums_dq, ScoreTile[kScoreStages], Unused> d_scores;
  [[no_unique_address]] ArrayIf<kBias, BlockBias, kStages> bias;
  Control control;
  QueryStats stats[kStages][kSlotsPerBlock * kStatsPerSlot];
  [[no_unique_address]] ArrayIf<kMask, BlockMask, kStages> mask;
};

template <Pass kPass>
DEVICE void init_barriers(Control& control) {
  control.tile_pipe.init(kConsumerWarps + 2 + kPass.fuses_dq());  // the producers read tiles too
  for (auto& pipe : control.resident_pipe) pipe.init(kConsumerWarps);
  control.streamed_pipe.init(kConsumerWarps);
  control.score_pipe.init(kShares * kWarpsPerGroup, kConsumerWarps);
  control.delivery_pipe.init(kShares * kWarpsPerGroup);
  control.tile_wanted.init(1);
  ptx::fence_async_proxy();
}

using TileFeed = Feed<PassTile, kTileSlots>;

DEVICE TileFeed feed_of(Control& control) { return {control.tiles, control.tile_pipe}; }

template <Pass kPass>
DEVICE const PassMaps& maps_of(const BackwardParams& params) {
  return kPass.by_keys ? params.by_keys : params.by_queries;
}

template <bool kKeys>
DEVICE ptx::BoxOrigin origin_in(const Params& params, const StridedTensor& tensor,
                                const PassTile& tile, int head, int row) {
  const Span span = Side<kKeys>::span(params, tile.sequence);
  return box_at(tensor, span, row, head, tile.batch);
}

// ---- Producers, one thread each ----

// A tile is claimed as late as possible: otherwise it may wait here while other blocks are idle.
template <Pass kPass>
DEVICE void schedule(const BackwardParams& params, Control& control) {
  PassScheduler<kPass> scheduler(params, gridDim.x);
  Cursor<kTileSlots> at;
  if constexpr (kPass.fuses_dq()) scheduler.claim();
  for (u32 parity = 0;; scheduler.claim()) {
    ptx::Mbarrier& published = control.tile_pipe.acquire(at);
    PassTile& tile = control.tiles[at.stage];
    scheduler.find(tile);
    if (!tile.exists && !scheduler.done()) continue;
    published.arrive_if(true);
    if (!tile.exists) return;
    at.advance();
    control.tile_wanted.wait(parity);
    parity ^= 1;
  }
}

template <Pass kPass>
DEVICE void stream(const BackwardParams& params, Storage<kPass>& smem) {
  constexpr int kSlots = Storage<kPass>::kSlotsPerBlock;
  constexpr int kStatsBytes = kPass.by_keys * sizeof(smem.stats[0]);
  Cursor<kStages> at;
  for (TileFeed feed = feed_of(smem.control); feed.wait().exists; feed.pop()) {
    const PassTile& tile = feed.front();
    Walk<kPass> walk = Walk<kPass>::of(params, tile);
    smem.control.tile_wanted.arrive_if(walk.left == 0);
#pragma unroll 1
    for (; walk.left > 0; walk.advance(params, tile), at.advance()) {
      typename Storage<kPass>::BlockMask::Cells cells;
      if constexpr (kMask) cells = cells.of(walk.mask_rows(params, tile), walk.block);
      const bool more = kMask ? walk.next(params, tile).left : walk.left != 1;
      smem.control.tile_wanted.arrive_if(!more);
      ptx::Mbarrier& full = smem.control.streamed_pipe.acquire(at);
      auto load = [&](auto& buffer, int operand) {
        const StridedTensor& tensor = Side<!kPass.by_keys>::tensor(params, operand);
        auto origin = origin_in<!kPass.by_keys>(params, tensor, tile, walk.head, walk.column());
#pragma unroll
        for (int i = 0; i < kSlots; ++i, origin.row += kQueryStep) {  // a box is one slot's queries
          buffer.load(i * kQueryStep, maps_of<kPass>(params).streamed[operand], origin, full);
        }
      };
      int bytes = sizeof(smem.streamed) / kStages + kStatsBytes;
      if constexpr (kBias) bytes += Storage<kPass>::BlockBias::bytes(params);
      if constexpr (kMask) {
        auto& mask = smem.mask[at.stage];
        mask.block = walk.block, mask.head = walk.head, mask.more = more;
        bytes += mask.announce(cells);
      }
      full.arrive_expecting(bytes);
      if constexpr (kMask) smem.mask[at.stage].load(params, cells, full);
      if constexpr (kBias && kPass.by_keys) {
        smem.bias[at.stage].load(params.bias_map, tile.batch, walk.head, walk.column(),
                                 tile.first_row, full);
      } else if constexpr (kBias) {
        smem.bias[at.stage].load(params.queries_bias_map, tile.batch, tile.head, tile.first_row,
                                 walk.column(), full);
      }
      load(smem.streamed.first[at.stage], 0);
      load(smem.streamed.second[at.stage], 1);
      if constexpr (kPass.by_keys) {
        const QuerySlot slot = QuerySlot::of(params, tile, walk.head, walk.block * kSlots);
        ptx::bulk_load(smem.stats[at.stage], slot.stats(params), kStatsBytes, full);
      }
    }
  }
}

// Without `full`, it goes only as far as the L2.
template <Pass kPass, int kOperand>
DEVICE void fetch_resident(const BackwardParams& params, Storage<kPass>& smem, const PassTile& tile,
                           ptx::Mbarrier* full) {
  using Buffer = OperandTile<kGroupRows, kOperand>;
  const ptx::TensorMap& map = maps_of<kPass>(params).resident[kOperand];
  const StridedTensor& tensor = Side<kPass.by_keys>::tensor(params, kOperand);
  const int head = Side<kPass.by_keys>::source_of(params, tile.head);
  ptx::BoxOrigin origin = origin_in<kPass.by_keys>(params, tensor, tile, head, tile.first_row);
  if (full) full->arrive_expecting(kConsumers * Buffer::kBytes);
#pragma unroll 1
  for (int c = 0; c < kConsumers; ++c, origin.row += kGroupRows) {
    if (full) smem.resident.template get<kOperand>(c).load(0, map, origin, *full);
    if (!full) Buffer::prefetch(map, origin);
  }
}

// The buffers free up only just before they are needed again, the second one first.
template <Pass kPass>
DEVICE void load_resident(const BackwardParams& params, Storage<kPass>& smem) {
  Cursor<1> at;
  for (TileFeed feed = feed_of(smem.control); feed.wait().exists; feed.pop()) {
    const PassTile& tile = feed.front();
    if (tile.first_block == tile.end_block) continue;
    fetch_resident<kPass, 0>(params, smem, tile, nullptr);
    if constexpr (kPass.gives_first) {
      fetch_resident<kPass, 1>(params, smem, tile, nullptr);
      fetch_resident<kPass, 1>(params, smem, tile, &smem.control.resident_pipe[1].acquire(at));
    }
    fetch_resident<kPass, 0>(params, smem, tile, &smem.control.resident_pipe[0].acquire(at));
    at.advance();
  }
}
