// Keys and values from global memory straight into mma.sync fragments, 16 keys (a slice) at a time,
// with the keys on the M side. A cache of 8-bit values becomes fp16 on the way.
//
// Below, g is lane / 4 and t is lane % 4. A lane loads whole 16-byte pieces, so its columns are not
// the ones that the instruction's layout names. For K that is harmless once Q is dealt out alike,
// and for V it only permutes the output's columns.
#pragma once
#include "attention/accumulator.cuh"
#include "attention/cache_type.cuh"
#include "attention/sequence.cuh"

constexpr int kSliceKeys = 16;
// Whether the keys of a slice may lie in several pages.
constexpr bool kSmallPages = kPageSize > 0 && kPageSize < kSliceKeys;

// Where a slice is in the cache. Keys past `last` repeat it, so nothing beyond a sequence is ever
// read, and what stands in for it is as finite as the sequence itself.
struct SlicePlace {
  u32 entry;  // the page table's; with small pages, lane l holds that of key l % 16
  int position, last;
};

// One head of one sequence in K or V, from a lane's first column on.
class CacheHead {
 public:
  DEVICE CacheHead(const StridedTensor& tensor, int batch, int kv_head, int column)
      : tensor_(tensor),
        first_(reinterpret_cast<const char*>(tensor.values) +
               ((kPageSize ? 0 : batch * tensor.batch_stride) + kv_head * tensor.head_stride +
                column) *
                   kCacheBytes) {}

  DEVICE const char* row(const Params& params, const SlicePlace& slice, int key) const {
    key = min(key, slice.last);
    const u32 entry = kSmallPages ? ptx::shuffle(slice.entry, key) : slice.entry;
    const KeyPlace place = KeyPlace::of(params, 0, entry, slice.position + (kSmallPages ? key : 0));
    const u32 row = place.row + (kSmallPages ? 0 : key);
    const u32 row_bytes = tensor_.row_stride * kCacheBytes;  // a view with wider rows is copied
    const u64 page_bytes = tensor_.batch_stride * kCacheBytes;
    return first_ + static_cast<u32>(place.slice) * page_bytes + static_cast<u64>(row) * row_bytes;
  }

 private:
  const StridedTensor& tensor_;
  const char* first_;
};

// kRows rows, each shared by kLanes lanes in pieces. A piece past the row's end repeats the last.
template <int kRows, int kDim, int kLanes, int kPieceBytes>
struct LanePieces {
  static constexpr int kPieceColumns = kPieceBytes / kCacheBytes;
  static constexpr int kPieces = ceil_div(kDim, kLanes* kPieceColumns);
  static constexpr int kColumns = kPieces * kPieceColumns;
  static_assert(kDim % kPieceColumns == 0, "a row must be whole pieces");

  u32 words[kRows][kPieces * kPieceBytes / 4];

  // Where the lane's column `index` is in the row.
  static DEVICE int column(int index, int lane) {
    return (index / kPieceColumns * kLanes + lane) * kPieceColumns + index % kPieceColumns;
  }

  static DEVICE int piece_column(int piece, int lane) {
    const int own = column(piece * kPieceColumns, lane);
    return (piece + 1) * kLanes * kPieceColumns <= kDim ? own : min(own, kDim - kPieceColumns);
  }

  // `row` points at the lane's first piece.
  DEVICE void load_row(int r, const char* row, int lane) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      ptx::load_once<kPieceBytes / 4>(
          words[r] + i * kPieceBytes / 4,
          row + (piece_column(i, lane) - piece_column(0, lane)) * kCacheBytes);
    }
  }
};

// Keys g and g + 8, shared by the four t.
struct KeySlice : LanePieces<2, kHeadDim, 4, 16> {
  static constexpr int kSteps = kColumns / 4;

  DEVICE void load(const Params& params, const CacheHead& head, const SlicePlace& place, int lane) {
#pragma unroll
    for (int r = 0; r < 2; ++r) load_row(r, head.row(params, place, lane / 4 + 8 * r), lane % 4);
  }

  // The lane's columns 4 * step onwards.
  DEVICE ptx::Fragment fragment(int step) const {
    auto pair = [&](int r, int half) {
      if constexpr (k8BitCache)
        return widen_bytes(words[r][step], half);
      else
        return words[r][2 * step + half];
    };
    return {pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)};
  }
};

// Keys 2t, 2t + 1, 2t + 8 and 2t + 9, shared by the eight g.
struct ValueSlice : LanePieces<4, kValueDim, 8, (kValueDim * kCacheBytes > 64 ? 16 : 8)> {
  static constexpr int kSteps = kColumns / 2;

  DEVICE void load(const Params& params, const CacheHead& head, const SlicePlace& place, int lane) {
#pragma unroll
    for (int r = 0; r < 4; ++r)
      load_row(r, head.row(params, place, lane % 4 * 2 + r % 2 + r / 2 * 8), lane / 4);
  }

  // The transpose, with the lane's columns 2 * step and 2 * step + 1 as rows g and g + 8.
  DEVICE ptx::Fragment fragment(int step) const {
    auto pair = [&](int r, int half) {
      if constexpr (k8BitCache) {
        const u32 selector = step % 2 ? 0x7362 : 0x5140;
        return widen_bytes(__byte_perm(words[r][step / 2], words[r + 1][step / 2], selector), half);
      } else {
        return __byte_perm(words[r][step], words[r + 1][step], half ? 0x7632 : 0x5410);
      }
    };
    return {pair(0, 0), pair(0, 1), pair(2, 0), pair(2, 1)};
  }
};
