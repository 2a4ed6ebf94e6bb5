// The passes of a backward kernel, and how each shares out its work.
//
// A tile of one side stays resident as the rows of the score matrix, and the other side streams
// past as its columns, `step` at a time. The pass by keys gives dK and dV. It also adds its share
// of dQ to sums in global memory, unless a pass by queries gives dQ whole.
//
// The capitalized constants come from attntune/backends/families/backward.py.
#pragma once
#include "attention/schedule.cuh"
#include "backward/params.cuh"

constexpr int kTileRows = TILE_ROWS;
constexpr int kQueryStep = QUERY_STEP;
constexpr int kValueStep = VALUE_STEP;  // of the pass for dV alone: a multiple of kQueryStep
constexpr int kStages = STAGES;
constexpr bool kSumsDq = SUMS_DQ;
constexpr bool kFusesDq =
    FUSES_DQ;  // the pass by keys also starts the sums, and turns them into dQ
constexpr bool kOrdersDq = ORDERS_DQ;        // and adds to them in the order of the keys
constexpr bool kValuesApart = VALUES_APART;  // dK and dV together would not fit in registers

struct Pass {
  bool by_keys;
  bool gives_first;  // the gradient of the first resident operand, which takes dP and dS
  bool gives_dv;
  bool sums_dq;
  int step;
  int held;  // how many of the resident operands are read from registers

  constexpr bool fuses_dq() const { return sums_dq && kFusesDq; }
};

constexpr Pass kKeyPass = {true, true, !kValuesApart, kSumsDq, kQueryStep, KEYS_HELD};
constexpr Pass kValuePass = {true, false, true, false, kValueStep, VALUES_HELD};
constexpr Pass kQueryPass = {false, true, false, false, KEY_STEP, QUERIES_HELD};

// A member that one of the passes has no use for.
struct Unused {};

// The mask as a pass sees it: row i meets the columns from i + trail to below i + reach.
struct Band {
  int rows, columns;
  int trail, reach;
  int shift;  // row i lies on the diagonal at column i + shift

  template <bool kByKeys>
  static DEVICE Band of(const Params& params, const Sequence& sequence) {
    const Mask mask = Mask::of(params, sequence);
    const int q_len = sequence.queries(params).length;
    if constexpr (kByKeys) return {mask.kv_len, q_len, 1 - mask.reach, 1 - mask.trail, -mask.shift};
    return {q_len, mask.kv_len, mask.trail, mask.reach, mask.shift};
  }

  DEVICE int begin(int row) const { return max(row + trail, 0); }
  DEVICE int end(int row) const { return row < rows ? min(row + reach, columns) : 0; }

  // For `height` rows from `row`, and `width` columns from `column`.
  DEVICE bool cuts(int row, int height, int column, int width) const {
    const int last = row + height - 1;
    return last >= rows || column < last + trail || column + width > min(row + reach, columns);
  }
  DEVICE bool hides(int row, int height, int column, int width) const {
    return row >= rows || column + width <= row + trail || column >= row + height - 1 + reach;
  }

  // Rows past the end are masked too. A key of zeros scores 0, which a very low LSE turns into an
  // infinite weight, and that times the key would be NaN in dQ.
  template <class Scores, class RowOf>
  DEVICE void apply(Scores& scores, RowOf row_of, int first_column, int lane) const {
    u32 begins[kLaneRows], widths[kLaneRows];
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      widths[r] = max(end(row_of(r)) - begin(row_of(r)), 0);
      begins[r] = begin(row_of(r)) - first_column - scores.first_column(lane);
    }
    scores.for_each([&](float& score, int r, int column) {
      if (column - begins[r] >= widths[r]) score = minus_infinity();
    });
  }
};

struct alignas(16) PassTile {
  int batch, head;  // by keys, that is a part of a KV head's group
  int first_row;
  int first_block, end_block;  // of columns; equal if the mask hides them all
  bool exists;
  Sequence sequence;
};

template <Pass kPass>
using PassMask = MaskRows<kPass.by_keys, kTileRows, kPass.step>;

// A tile's blocks in turn. By keys, each query head of the part brings them all again.
//
// With kMask it goes backwards, past the empty blocks, and `left` says only whether there are any.
//
// A pass that fuses dQ goes backwards too, with all heads of a block together. Each tile then meets
// the slots in the same order as the tile before it, which it has to wait for.
template <Pass kPass>
struct Walk {
  int head, block, left;

  static DEVICE Walk of(const BackwardParams& params, const PassTile& tile) {
    const int heads = params.heads_per_part, blocks = tile.end_block - tile.first_block;
    Walk walk = {tile.head * heads, tile.first_block, blocks * heads};
    if constexpr (!kPass.by_keys) walk.head = params.group.quotient(tile.head), walk.left = blocks;
    if constexpr (kPass.fuses_dq()) walk.block = tile.end_block - 1;
    if constexpr (kMask) return Walk{walk.head, tile.end_block}.next(params, tile);
    return walk;
  }

  DEVICE int column() const { return block * kPass.step; }
  DEVICE int query_head(const PassTile& tile) const { return kPass.by_keys ? head : tile.head; }

  DEVICE PassMask<kPass> mask_rows(const Params& params, const PassTile& tile) const {
    return PassMask<kPass>(params, tile.batch, query_head(tile), tile.first_row);
  }

  DEVICE void advance(const BackwardParams& params, const PassTile& tile) {
    if constexpr (kMask) {
#pragma unroll 1
      for (;; block = tile.end_block) {
        block = mask_rows(params, tile).last_kept(tile.first_block, block);
        left = block >= tile.first_block;
        if (left || !kPass.by_keys || ++head == (tile.head + 1) * params.heads_per_part) return;
      }
    } else if constexpr (kPass.fuses_dq()) {
      --left;
      if (++head == (tile.head + 1) * params.heads_per_part) head -= params.heads_per_part, --block;
    } else {
      --left;
      if (++block == tile.end_block) block = tile.first_block, ++head;
    }
  }

  DEVICE Walk next(const BackwardParams& params, const PassTile& tile) const {
    Walk ahead = *this;
    ahead.advance(params, tile);
    return ahead;
  }
};

// The order is that of the forward Scheduler, and attntune/backends/families/passes.py counts the
// same slots.
template <Pass kPass>
class PassScheduler {
  using Rows = Side<kPass.by_keys>;
  static constexpr int kBands = 4;

 public:
  DEVICE explicit PassScheduler(const BackwardParams& params, u32 resident_blocks = 0)
      : params_(params), index_(blockIdx.x) {
    constexpr int kBytesPerColumn =
        (kHeadDim + kValueDim) * sizeof(u16) + kPass.sums_dq * kHeadDim * sizeof(float);
    const u32 columns = kPass.by_keys ? params.max_q_len : params.max_kv_len;
    u32 fitting = params.l2_group_bytes / kBytesPerColumn / max(columns, 1u);
    if constexpr (kPass.by_keys) fitting = params.group.quotient(fitting);
    group_heads_ = min(max(fitting, 1u), sequences() * params.kv_heads);
    group_heads_ *= kPass.by_keys ? params.group_parts.value : params.group.value;
    // Causal tiles are half as long as the longest on average, so this many heads keep all blocks
    // busy for that long. In a launch of only a few such groups, that counts for more than the L2.
    const u32 filling = params.causal ? 2 * resident_blocks / max(slots_per_head(), 1u) + 1 : 0;
    if (all_heads() <= 4 * filling) group_heads_ = max(group_heads_, filling);
    if constexpr (kPass.fuses_dq() && kOrdersDq) group_heads_ = max(group_heads_, 2 * filling);
  }

  DEVICE bool done() const { return index_ >= slot_count(); }

  // The tile does not exist for a spare slot, or past the end. It is filled in where it lies, since
  // a producer has no registers for a copy.
  DEVICE void find(PassTile& tile) const {
    tile.exists = false;
    if (done()) return;
    auto [flat_head, slot] = place_of(slot_count() - 1 - index_);
    if constexpr (kPass.by_keys)
      slot = slots_per_head() - 1 - slot;  // the first keys meet the most

    flat_head = batch_first(params_, flat_head, Rows::heads(params_),
                            kPass.by_keys ? params_.group_parts.value : params_.group.value);

    tile.batch = flat_head / Rows::heads(params_);
    tile.head = flat_head % Rows::heads(params_);
    if constexpr (kMask) {
      slot = PassMask<kPass>::tile_at(params_, tile.batch, tile.head * query_heads(), slot);
    }
    if (Rows::offsets(params_)) {
      tile.batch = batch_of(slot);
      slot -= first_slot(tile.batch);
      // Offsets out of order can hide a sequence's first tiles, which the rest would wait for.
      if (kPass.fuses_dq() && batch_of(first_slot(tile.batch)) != tile.batch) return;
    }
    tile.sequence = Sequence::of(params_, tile.batch);
    const Band band = Band::of<kPass.by_keys>(params_, tile.sequence);
    tile.exists = slot < tiles_for(band.rows);
    tile.first_row = tile.exists ? slot * kTileRows : 0;
    const int begin = band.begin(tile.first_row);
    const int end = band.end(min(tile.first_row + kTileRows, band.rows) - 1);
    tile.first_block = begin / kPass.step;
    tile.end_block = end > begin ? (end + kPass.step - 1) / kPass.step : tile.first_block;
    if constexpr (kMask) narrow_to_mask(tile);
  }

  // For persistent kernels. The launch's last claim wraps the counter to 0. Where tiles wait for
  // one another, a block claims its first tile too, or one that has not started would hold a tile.
  DEVICE void claim() {
    const u32 unclaimed = kPass.fuses_dq() ? 0 : gridDim.x;
    index_ = unclaimed + atomicInc(params_.counter, slot_count() + gridDim.x - unclaimed - 1);
  }

 private:
  static DEVICE u32 tiles_for(u32 rows) { return (rows + kTileRows - 1) / kTileRows; }

  // Both the index and the slot count from the end of the launch, which has the shortest tiles.
  //
  // Where tiles wait for one another, a head's next tile must start some microseconds after its
  // last. So causal tiles run in bands, each half as long as the one before and with twice the
  // heads in a group. Those take no more of the L2, as the tiles meet half the queries.
  DEVICE SlotPlace place_of(u32 index) const {
    u32 band = 0, first_slot = 0;
    if (kPass.fuses_dq() && params_.causal && !Rows::offsets(params_)) {
#pragma unroll 1
      for (band = kBands - 1; index >= (slots_per_head() >> band) * all_heads(); --band) {
        first_slot = slots_per_head() >> band;
      }
    }
    const SlotPlace place =
        SlotPlace::of(index - first_slot * all_heads(), all_heads(),
                      (slots_per_head() >> band) - first_slot, group_heads_ << band);
    return {place.flat_head, first_slot + place.slot};
  }

  // Of one tile.
  DEVICE int query_heads() const { return kPass.by_keys ? params_.heads_per_part : 1; }

  DEVICE void narrow_to_mask(PassTile& tile) const {
    int first = tile.end_block, end = 0;
#pragma unroll 1
    for (int i = 0; i < (params_.mask_head_stride ? query_heads() : 1); ++i) {
      const int head = tile.head * query_heads() + i;
      const BlockRange own = PassMask<kPass>(params_, tile.batch, head, tile.first_row).extent();
      first = min(first, own.first), end = max(end, own.end);
    }
    tile.first_block = max(tile.first_block, first), tile.end_block = min(tile.end_block, end);
    if (Walk<kPass>::of(params_, tile).left == 0) tile.end_block = tile.first_block;
  }

  DEVICE u32 sequences() const { return Rows::offsets(params_) ? 1 : params_.batch; }
  DEVICE u32 all_heads() const { return sequences() * Rows::heads(params_); }
  DEVICE u32 first_slot(int batch) const {
    return static_cast<u32>(Rows::offsets(params_)[batch]) / kTileRows + batch;
  }
  DEVICE int batch_of(u32 slot) const {
    return last_at_most(params_.batch, slot, [&](int b) { return first_slot(b); });
  }
  DEVICE u32 slots_per_head() const {
    const u32 rows = Rows::rows(params_);
    return Rows::offsets(params_) ? rows / kTileRows + params_.batch : tiles_for(rows);
  }
  DEVICE u32 slot_count() const { return all_heads() * slots_per_head(); }

  const BackwardParams& params_;
  u32 index_;
  u32 group_heads_;
};
