// Copies between a head's rows and a shared tile by the threads themselves, for GPUs without TMA.
#pragma once
#include "attention/sequence.cuh"
#include "attention/shared_tile.cuh"
#include "ptx/async_copy.cuh"

template <int kRows, int kDim>
using PaddedTile = SharedTile<kRows, round_up(kDim, 32), round_up(kDim, 32) % 64 == 0 ? 64 : 32>;

// One head of one sequence, kDim values a row. Rows that are not 16-byte aligned (kAligned is
// false) move a value at a time.
template <int kDim, bool kAligned, bool kPaged = false>
class HeadRows {
 public:
  DEVICE HeadRows(const Params& params, const StridedTensor& tensor, int batch, int head, Span span)
      : params_(params),
        first_(tensor.values + (kPaged ? 0 : batch * tensor.batch_stride) +
               head * tensor.head_stride + (kPaged ? 0 : span.start * tensor.row_stride)),
        stride_(tensor.row_stride),
        page_stride_(tensor.batch_stride),
        batch_(batch),
        start_(span.start),
        length_(span.length) {}

  // A warp or the whole block loads kRows rows. Rows outside the sequence, and columns up to the
  // next multiple of 16, become zeros: garbage there would reach the output as 0 * NaN.
  template <int kThreads, int kRows, class Tile>
  DEVICE void load(Tile& tile, int tile_row, int first_row) const {
    for_each_chunk<kThreads, kRows>(
        tile, kThreads == kWarpSize ? threadIdx.x % kWarpSize : threadIdx.x, tile_row, first_row,
        [](char* shared, u16* global, bool inside, int columns) {
          if constexpr (kAligned) {
            ptx::copy_async(shared, global, inside && columns > 0);
          } else {
#pragma unroll
            for (int i = 0; i < kChunkColumns; ++i) {
              reinterpret_cast<u16*>(shared)[i] = inside && i < columns ? global[i] : 0;
            }
          }
        });
  }

  // A warp stores kRows rows, from `tile_row` of the tile to `first_row` of the sequence.
  template <int kRows, class Tile>
  DEVICE void store(Tile& tile, int tile_row, int first_row, int lane) const {
    for_each_chunk<kWarpSize, kRows>(
        tile, lane, tile_row, first_row, [](char* shared, u16* global, bool inside, int columns) {
          if constexpr (kAligned) {
            if (inside && columns > 0)
              *reinterpret_cast<uint4*>(global) = *reinterpret_cast<uint4*>(shared);
          } else {
#pragma unroll
            for (int i = 0; i < kChunkColumns; ++i) {
              if (inside && i < columns) global[i] = reinterpret_cast<u16*>(shared)[i];
            }
          }
        });
  }

 private:
  // Calls visit(shared, global, whether the row exists, how many of the chunk's columns do).
  template <int kThreads, int kRows, class Tile, class Visit>
  DEVICE void for_each_chunk(Tile& tile, u32 thread, int tile_row, int first_row,
                             Visit visit) const {
    constexpr int kRowsPerPass = kThreads / Tile::kRowChunks;
    constexpr int kPaddedDim = round_up(kDim, kFragmentColumns);
    const int own_row = thread / Tile::kRowChunks, chunk = thread % Tile::kRowChunks;
    u16* global = first_ + (first_row + own_row) * stride_ + chunk * kChunkColumns;
    // All are read before the first copy, so that their latencies overlap.
    u32 entries[ceil_div(kRows, kRowsPerPass)];
#pragma unroll
    for (int i = 0; kPaged && i * kRowsPerPass < kRows; ++i) {
      entries[i] = page_entry(params_, batch_, start_ + first_row + i * kRowsPerPass + own_row);
    }
#pragma unroll
    for (int pass = 0; pass < kRows; pass += kRowsPerPass, global += kRowsPerPass * stride_) {
      if (pass + kRowsPerPass > kRows && pass + own_row >= kRows) break;
      const bool inside = static_cast<u32>(first_row + pass + own_row) < length_;
      if constexpr (kPaged) {
        const KeyPlace place = KeyPlace::of(params_, batch_, entries[pass / kRowsPerPass],
                                            start_ + first_row + pass + own_row);
        global = first_ + place.slice * page_stride_ + place.row * stride_ + chunk * kChunkColumns;
      }
#pragma unroll
      for (int panel = 0; panel * Tile::kPanelColumns < kDim; ++panel) {
        const int start = panel * Tile::kPanelColumns, column = start + chunk * kChunkColumns;
        const bool whole = start + Tile::kPanelColumns <= kDim;
        if (!whole && column >= kPaddedDim) continue;
        visit(tile.chunk_address(panel, tile_row + pass / 8 * 8, own_row + pass % 8, chunk),
              global + start, inside, whole ? kChunkColumns : kDim - column);
      }
    }
  }

  const Params& params_;
  u16* first_;
  i64 stride_, page_stride_;
  int batch_, start_;
  u32 length_;
};

// The whole block copies what is laid out for shared memory already.
template <int kThreads, int kBytes>
DEVICE void copy_bytes(char* shared, const char* global) {
#pragma unroll
  for (int pass = 0; pass < kBytes; pass += kThreads * kChunkBytes) {
    const int offset = pass + threadIdx.x * kChunkBytes;
    if (pass + kThreads * kChunkBytes <= kBytes || offset < kBytes) {
      ptx::copy_async(shared + offset, global + offset, true);
    }
  }
}
