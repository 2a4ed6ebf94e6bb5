// Brings blocks of K or V into shared memory by cp.async, from a tensor or from pages of any size.
// An 8-bit cache lands in a staging buffer, and the thread that fetched a chunk widens it to fp16.
//
// On Hopper these warps share their schedulers with the softmax, so each instruction here slows a
// block of keys: by about 7% in all beside TMA, and by about 20% with an 8-bit cache.
#pragma once
#include "attention/shared_tile.cuh"
#include "ptx/async_copy.cuh"
#include "serving/queue.cuh"

constexpr int kPanelColumns = 64;
constexpr int padded_columns(int dim) { return round_up(dim, kPanelColumns); }

// Pages of this many keys or more hold whole octets of a block's rows.
constexpr bool kWholeOctets = kPageSize == 0 || kPageSize >= kOctetRows;
constexpr int kCopyAlignment = kPageSize >= kOctetRows ? kOctetRows : 1;  // of a window's first key

// kWarps warps share a block, and each thread has a few rows of one octet. So it needs only
// one page and one address, as a warp's instructions are what limits an 8-bit cache. There a row of
// a panel takes four lanes, and eight neighbouring lanes store to different banks.
template <int kWarps>
class CacheCopier {
  using Panel = SharedTile<kKeyTile, kPanelColumns, kPanelColumns>;
  static constexpr int kOctets = kKeyTile / kOctetRows;
  static constexpr int kChunkValues = kChunkBytes / kCacheBytes;
  static constexpr int kRowLanes = kPanelColumns / kChunkValues;
  static constexpr int kOctetLanes = kOctets <= kWarps ? 32 : kOctets <= 2 * kWarps ? 16 : 8;
  static constexpr int kRowStep = kOctetLanes / kRowLanes, kPasses = kOctetRows / kRowStep;
  static constexpr int kMostPanels =
      ceil_div(kHeadDim > kValueDim ? kHeadDim : kValueDim, kPanelColumns);
  static constexpr int kThreads = kOctets * kOctetLanes;  // that have rows
  static_assert(kOctets <= 4 * kWarps, "the key tile is too large for so few warps");

 public:
  struct Staged {
    uint4 chunks[kPasses][kMostPanels][kThreads];
  };

  // Where the thread's rows of a block are. With small pages, that is known for one row a lane.
  struct Rows {
    u32 entry, position;
    int left;  // of the sequence, from the thread's first row on
  };

  DEVICE CacheCopier(const Params& params, u32 thread) : params_(params), thread_(thread) {}

  // The page table's entry arrives in the background, so ask a block ahead.
  DEVICE Rows find(const Piece& piece, int block) const {
    const Span keys = piece.sequence.own_keys;
    const u32 octet = thread_ / kOctetLanes * kOctetRows;
    const u32 own_row = kWholeOctets ? first_row() : octet + thread_ % kOctetRows;
    const u32 position = keys.start + block * kKeyTile + own_row;
    return {kPageSize > 0 ? page_entry(params_, piece.batch, position) : piece.batch, position,
            keys.length - block * kKeyTile - first_row()};
  }

  template <int kDim>
  DEVICE void copy(void* tile, const char* head, const StridedTensor& tensor, Rows rows) const {
    fetch<kDim>(head, tensor, rows, [&](int pass, int panel) {
      return place_in(tile, pass, panel, thread_ % kRowLanes);
    });
  }

  template <int kDim>
  DEVICE void stage(Staged& staged, const char* head, const StridedTensor& tensor,
                    Rows rows) const {
    fetch<kDim>(head, tensor, rows,
                [&](int pass, int panel) { return &staged.chunks[pass][panel][thread_]; });
  }

  // The thread's own copies must have arrived. Loads are slow while wgmma reads shared memory, so
  // they run a few chunks ahead.
  template <int kDim>
  DEVICE void widen(void* tile, const Staged& staged) const {
    constexpr int kPanels = ceil_div(kDim, kPanelColumns), kChunks = kPasses * kPanels;
    constexpr int kAhead = kPanels > 2 ? 2 : 4;  // wide rows need more registers for addresses
    if (!has_rows()) return;
    uint4 bytes[kChunks];
#pragma unroll
    for (int i = -kAhead; i < kChunks; ++i) {
      const int pass = i / kPanels, panel = i % kPanels, later = i + kAhead;
      if (i >= 0 && is_before(panel, kDim)) {
        auto put = [&](int half, u32 low, u32 high) {
          *reinterpret_cast<uint4*>(place_in(tile, pass, panel, thread_ % kRowLanes * 2 + half)) =
              widen_chunk(low, high);
        };
        put(0, bytes[i].x, bytes[i].y);
        put(1, bytes[i].z, bytes[i].w);
      }
      if (later < kChunks) bytes[later] = staged.chunks[later / kPanels][later % kPanels][thread_];
    }
  }

 private:
  DEVICE bool has_rows() const { return kThreads == kWarps * kWarpSize || thread_ < kThreads; }
  DEVICE u32 row_in_octet() const { return thread_ % kOctetLanes / kRowLanes; }
  DEVICE int first_row() const { return thread_ / kOctetLanes * kOctetRows + row_in_octet(); }

  // Whether the lane's chunk of a panel starts before this column.
  DEVICE bool is_before(int panel, int end) const {
    const int left = end - panel * kPanelColumns;
    return left >= kPanelColumns || static_cast<int>(thread_ % kRowLanes * kChunkValues) < left;
  }

  // The swizzle, spelled so that each address is one exclusive or away from the first.
  DEVICE char* place_in(void* tile, int pass, int panel, u32 chunk) const {
    const u32 first = first_row() * Panel::kRowBytes + (chunk ^ row_in_octet()) * kChunkBytes;
    const int step = pass * kRowStep;
    return static_cast<Panel*>(tile)[panel].panels[0] + step * Panel::kRowBytes +
           (first ^ step * kChunkBytes);
  }

  // Rows past the sequence, and columns past the head dim, become zeros: garbage there would reach
  // the output as 0 * NaN.
  template <int kDim, class Target>
  DEVICE void fetch(const char* head, const StridedTensor& tensor, Rows rows, Target target) const {
    constexpr int kPaddedDim = round_up(kDim, kFragmentColumns);
    const KeyPlace place = KeyPlace::of(params_, rows.entry, rows.entry, rows.position);
    const u32 row_bytes = tensor.row_stride * kCacheBytes;  // a view with wider rows is copied
    const u64 own =
        static_cast<u32>(place.slice) * static_cast<u64>(tensor.batch_stride) * kCacheBytes +
        static_cast<u64>(static_cast<u32>(place.row)) * row_bytes;
    u64 offsets[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int lane =
          thread_ % kWarpSize / kOctetLanes * kOctetLanes + row_in_octet() + pass * kRowStep;
      offsets[pass] = kWholeOctets ? own + static_cast<u64>(row_bytes) * (pass * kRowStep)
                                   : static_cast<u64>(ptx::shuffle(own >> 32, lane)) << 32 |
                                         ptx::shuffle(own, lane);
    }
    if (!has_rows()) return;
    const char* first = head + thread_ % kRowLanes * kChunkBytes;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
      for (int panel = 0; panel * kPanelColumns < kDim; ++panel) {
        if (!is_before(panel, kPaddedDim)) continue;
        ptx::copy_async(target(pass, panel),
                        first + offsets[pass] + panel * kPanelColumns * kCacheBytes,
                        pass * kRowStep < rows.left && is_before(panel, kDim));
      }
    }
  }

  const Params& params_;
  const u32 thread_;
};
