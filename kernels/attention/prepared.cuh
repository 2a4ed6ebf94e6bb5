// What the kernels of prepare/ leave in the workspace for 8-bit attention, and how
// that kernel gets from the tensor cores' units back to true values.
//
// Each block of a sequence's keys has a slot, with its V transposed, its outlier columns and its
// scales. A ragged batch has a few slots to spare, as in attention/schedule.cuh. A head's last slot
// holds zeros.
//
// With kQuantizes, the keys lose their mean, and a score is then the sum of two products:
// - One in fp16, over 16 outlier columns. These are the channels that add most to the scores; one
//   column with the first key's whole score, as that key often has most of a row's weight; and one
//   constant column, whose product is kRawZero.
// - One in 8 bits, over the other channels. Each is scaled to the same size in Q as in K, and each
//   kMixedChannels of them go through a Hadamard transform, which evens out their sizes.
//
// On a real model, 6 outlier channels in place of 14 leave no margin under the stated error bounds.
#pragma once
#include "attention/lse.cuh"
#include "attention/schedule.cuh"
#include "attention/shared_tile.cuh"

// The columns of the output's accumulator, which are the rows of a transposed V.
constexpr int kValueColumns = round_up(kOutColumns, kFragmentColumns) * values_per_column(kOutType);
constexpr int kKeysPerStep = kFragmentColumns * values_per_column(kWeightType);

constexpr int kOutlierColumns = kFragmentColumns, kOutlierChannels = kOutlierColumns - 2;
constexpr int kOutlierRowBytes = kQuantizes ? kOutlierColumns * kElementBytes : 0;

// The workspace holds images of these, so they are copied as plain bytes.
template <int kRows>
using OutlierTile = SharedTile<kRows, kOutlierColumns, kOutlierColumns>;

// A shared tile of Q or K, and the outlier columns of its rows.
template <class Base>
struct TileAndOutliers : Base {
  OutlierTile<Base::kRows> outliers;
};

template <class Base>
using ScoreOperand = Either<kQuantizes, TileAndOutliers<Base>, Base>;

// A true value is the stored one times its scale. V's is a power of 16, so that it seldom changes
// from block to block; e4m3 has the range to make up for that.
struct alignas(8) BlockScales {
  float key, value;
};

// `shift` is the query times the mean that was taken from the keys.
struct alignas(8) RowScale {
  float scale, shift;
};

template <class T>
DEVICE T* in_workspace(const Params& params, i64 offset_bytes) {
  return reinterpret_cast<T*>(static_cast<char*>(params.workspace) + offset_bytes);
}

template <int kKeyTile>
struct KeySlot {
  static constexpr int kValueBytes = k8BitWeights ? kKeyTile * kValueColumns : 0;
  static constexpr int kOutlierBytes = kKeyTile * kOutlierRowBytes;

  int index;  // counted through all heads

  // The tile's keys must start a block.
  static DEVICE KeySlot of(const Params& params, const Tile& tile, int key) {
    const PreparedLayout& layout = params.prepared;
    const Span keys = tile.sequence.keys(params);
    const int own =
        tile.batch * layout.key_slots_per_sequence + static_cast<u32>(keys.start + key) / kKeyTile;
    return {tile.kv_head * layout.key_slots + (key < keys.length ? own : layout.key_slots - 1)};
  }

  DEVICE KeySlot uniform() const { return {ptx::uniform(index)}; }

  // The image of a shared tile with kValueColumns rows, and panels of kKeysPerStep keys.
  DEVICE char* values(const Params& params) const {
    return in_workspace<char>(params, params.prepared.slots_at) +
           static_cast<i64>(index) * (kValueBytes + kOutlierBytes);
  }

  DEVICE char* outliers(const Params& params) const { return values(params) + kValueBytes; }

  DEVICE BlockScales& scales(const Params& params) const {
    return in_workspace<BlockScales>(params, params.prepared.block_scales_at)[index];
  }

  DEVICE BlockScales load_scales(const Params& params) const {
    if constexpr (kQuantizes) return scales(params);
    return {1.f, 1.f};
  }
};

DEVICE RowScale* row_scales_of(const Params& params, int batch, int head) {
  return in_workspace<RowScale>(params, params.prepared.row_scales_at) +
         first_row_of_head(params, batch, head);
}

// The queries' outlier columns start the workspace, in slots like those of the keys. A tile may
// overhang its sequence, so there is a margin on each side. Only warps with no row of their own
// read from the margins or from another sequence's slots.
template <int kSlotRows>
DEVICE char* query_outliers(const Params& params, int head, int slot, int row) {
  constexpr int kMarginRows = 256;
  const i64 slots_before = head * params.prepared.query_slots + slot;
  return in_workspace<char>(params,
                            (slots_before * kSlotRows + (kMarginRows + row)) * kOutlierRowBytes);
}

template <int kSlotRows>
DEVICE char* query_outliers(const Params& params, const Tile& tile, Slab slab) {
  const u32 start = tile.sequence.queries(params).start;
  const int slot = tile.batch * params.prepared.query_slots_per_sequence + start / kSlotRows;
  return query_outliers<kSlotRows>(params, slab.head, slot, slab.row);
}

// A shift moves a whole row alike, so the weights alone do not depend on it.
DEVICE bool needs_shift(const Params& params) { return kSoftcap || kSinks || params.lse; }

// A lane's two rows. With 16-bit operands it does nothing.
class RowUnits {
 public:
  // `first_row` is the warp's, and may lie outside the sequence.
  DEVICE void begin(const Params& params, const Tile& tile, int head, int first_row, int lane) {
#pragma unroll
    for (int r = 0; r < kLaneRows && k8BitScores; ++r) {
      if constexpr (kQuantizes) {
        const RowScale own = load(params, tile, head, first_row + row_in_warp(lane, r));
        scales_[r] = kSign * kCountsPerRaw * own.scale, shifts_[r] = kSign * own.shift;
      } else if (r > 0) {
        scales_[r] = scales_[0];
      } else {
        scales_[r] = kSign * of_head(params, tile, params.q_scales, params.q_scale) *
                     of_head(params, tile, params.k_scales, params.k_scale);
      }
    }
  }

  // Whether the blocks that no mask cuts can take the softmax's lazy way, without make_true().
  DEVICE bool may_stay_raw() const {
    return k8BitScores && !kSoftcap && !kAlibi &&
           (kQuantizes ? !kNegativeScale : scales_[0] >= 0.f);
  }

  DEVICE RawUnits raw(const Params& params, BlockScales block) const {
    return {{scales_[0] * block.key, scales_[1] * block.key}, params.scale_log2};
  }

  // Only a softcap needs the shift before the end.
  template <class Scores>
  DEVICE void make_true(Scores& scores, BlockScales block) const {
    if constexpr (k8BitScores) {
      scores.for_each([&](float& score, int r, int) {
        score = counts_of(score) * (scales_[r] * block.key);
        if constexpr (kQuantizes && kSoftcap) score += shifts_[r];
      });
    }
  }

  // finish_row() for both rows, whose output is in units of `value_scale`.
  template <class Softmax>
  DEVICE void finish(const Params& params, const Tile& tile, int head, int first_row, int lane,
                     const Softmax& softmax, float value_scale, float (&normalizers)[kLaneRows],
                     float (&lses)[kLaneRows]) const {
    if constexpr (k8BitScores && !kQuantizes) {
      value_scale = of_head(params, tile, params.v_scales, params.v_scale);
    }
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      RowTotal total = softmax.total(r);
      if (kQuantizes && !kSoftcap && needs_shift(params)) {  // loaded again, to spare registers
        total.reference += kSign * load(params, tile, head, first_row + row_in_warp(lane, r)).shift;
      }
      total.sum = checked_sum(params, tile.batch, total.sum);
      finish_row(params, head, total, normalizers[r], lses[r]);
      if constexpr (kBias) {
        store_lse_residual(params, tile.batch, head, first_row + row_in_warp(lane, r), lane,
                           total.reference, normalizers[r], lses[r]);
      }
      if constexpr (k8BitWeights) normalizers[r] *= value_scale * Softmax::kWeightUnit;
      if constexpr (kDropout) normalizers[r] *= params.dropout_gain;
    }
  }

 private:
  static constexpr float kSign = kNegativeScale ? -1.f : 1.f;

  static DEVICE float of_head(const Params& params, const Tile& tile, const float* each,
                              float all) {
    return each ? each[tile.batch * params.kv_heads + tile.kv_head] : all;
  }

  static DEVICE RowScale load(const Params& params, const Tile& tile, int head, int row) {
    const Span queries = tile.sequence.queries(params);
    if (row < 0 || row >= queries.length) return {0.f, 0.f};
    return row_scales_of(params, tile.batch, head)[queries.start + row];
  }

  float scales_[kLaneRows], shifts_[kLaneRows];
};
