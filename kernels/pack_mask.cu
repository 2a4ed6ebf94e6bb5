// Builds a BlockMask: pack_mask turns booleans into cells and their bits, and index_mask then
// writes the index from the cells. attention/mask_layout.cuh describes all three.
#include "attention/accumulator.cuh"
#include "attention/mask_layout.cuh"

constexpr int kWarps = THREADS / kWarpSize;
constexpr int kBlocksPerSm = 4;  // at least; left to itself, ptxas spills to fit more

struct PackParams {
  const unsigned char* keep;  // [batch, heads, rows, columns]; each is 0 or 1
  i64 strides[4];
  int* cells;
  u32* index;
  CellBits* bits;  // with room for every cell
  int batch, heads, rows, columns;
  MaskShape shape;
};

// A bit for each of 32 columns from `column` on.
DEVICE u32 read_bits(const PackParams& params, const unsigned char* row, int column) {
  constexpr int kVectorBytes = sizeof(uint4);
  u32 bits = 0;
  if (params.strides[3] == 1 && column + 32 <= params.columns &&
      reinterpret_cast<u64>(row) % kVectorBytes == 0) {
#pragma unroll
    for (int first = 0; first < 32; first += kVectorBytes) {
      const uint4 bytes = *reinterpret_cast<const uint4*>(row + column + first);
      const u32 words[] = {bytes.x, bytes.y, bytes.z, bytes.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        // The product moves the low bits of four bytes next to one another, from bit 24 on.
        bits |= (words[i] & 0x01010101u) * 0x01020408u >> 24 << (first + 4 * i);
      }
    }
  } else {
#pragma unroll 8
    for (int i = 0; i < 32; ++i) {
      bits |= (row[min(column + i, params.columns - 1) * params.strides[3]] & 1u) << i;
    }
  }
  return bits;
}

// A warp takes a cell at a time.
extern "C" __global__ void __launch_bounds__(THREADS, kBlocksPerSm)
    pack_mask(const __grid_constant__ PackParams params) {
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  auto& by_row = ptx::dynamic_shared<u32[kWarps][kCellSize][2]>()[warp];
  const u32 down = params.shape.bands[0], across = params.shape.bands[1];
  const u32 count = params.batch * params.heads * down * across;
  for (u32 cell = blockIdx.x * kWarps + warp; cell < count; cell += gridDim.x * kWarps) {
    const int left = cell % across * kCellSize, top = cell / across % down * kCellSize;
    const u32 slice = cell / across / down;
    const unsigned char* matrix = params.keep + slice / params.heads * params.strides[0] +
                                  slice % params.heads * params.strides[1];
    u32 any = 0, all = ~0u;
#pragma unroll
    for (int first = 0; first < kCellSize; first += kWarpSize / 2) {
      const int row = first + lane / 2, half = lane % 2;
      const u32 bits = read_bits(
          params, matrix + min(top + row, params.rows - 1) * params.strides[2], left + 32 * half);
      by_row[row][half] = bits;
      any |= bits, all &= bits;
    }
    const bool keeps = ptx::any_lane(any != 0), drops = ptx::any_lane(all != ~0u);
    if (lane == 0)
      params.cells[cell] = !keeps ? kEmptyCell : !drops ? kFullCell : kFirstPartial + cell;
    if (!keeps || !drops) continue;

    ptx::sync_warp();
#pragma unroll 1
    for (int slab = 0; slab < kWarpsPerGroup; ++slab) {
      u32 by_queries = 0, by_keys = 0;
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const u32 row = slab * kWarpRows + row_in_warp(lane, RowLanes::row_of(i));
        const u32 column = RowLanes::column_of(i) + RowLanes::first_column(lane);
        by_queries |= (by_row[row][column / 32] >> column % 32 & 1) << i;
        by_keys |= (by_row[column][row / 32] >> row % 32 & 1) << i;
      }
      params.bits[cell].sides[0][slab * kWarpSize + lane] = by_queries;
      params.bits[cell].sides[1][slab * kWarpSize + lane] = by_keys;
    }
    ptx::sync_warp();
  }
}

// A thread block takes one side of one slice.
extern "C" __global__ void __launch_bounds__(THREADS, kBlocksPerSm)
    index_mask(const __grid_constant__ PackParams params) {
  const MaskShape shape = params.shape;
  const int slice = blockIdx.x / 2, side = blockIdx.x % 2, words = shape.words(side);
  const int bands = side ? shape.bands[1] : shape.bands[0];
  const int columns = side ? shape.bands[0] : shape.bands[1];
  auto header = [&](int band) {
    return reinterpret_cast<BandHeader*>(params.index + shape.band_at(slice, side, band));
  };
  auto bitmap = [&](int band) { return reinterpret_cast<u32*>(header(band) + 1); };

  for (int item = threadIdx.x; item < bands * words; item += THREADS) {
    const int band = item % bands, word = item / bands;
    u32 kept = 0;
#pragma unroll
    for (int i = 0; i < kCellsPerWord; ++i) {
      const int column = min(word * kCellsPerWord + i, columns - 1);
      kept |= static_cast<u32>(params.cells[shape.cell_at(slice, side, band, column)] != kEmptyCell)
              << i;
    }
    bitmap(band)[word] = kept;
  }
  __syncthreads();

  for (int band = threadIdx.x; band < bands; band += THREADS) {
    int first = kMostCells, end = 0, count = 0;
    for (int word = 0; word < words; ++word) {
      const int start = word * kCellsPerWord;
      const u32 kept = bitmap(band)[word] & ~0u >> max(start + kCellsPerWord - columns, 0);
      if (kept == 0) continue;
      first = min(first, start + __ffs(kept) - 1);
      end = start + kCellsPerWord - __clz(kept);
      count += __popc(kept);
    }
    *header(band) = {first, end > 0 && end == columns ? kMostCells : end, count};
  }
  __syncthreads();

  // A tile's rank is the number of tiles that come before it.
  for (int item = threadIdx.x; item < kMostTileBands * bands; item += THREADS) {
    const int height = item / bands + 1, tile = item % bands;
    const int tiles = (bands + height - 1) / height;
    if (tile >= tiles) continue;
    auto length = [&](int of) {
      int longest = 0;
#pragma unroll
      for (int i = 0; i < kMostTileBands; ++i) {
        if (i < height) longest = max(longest, header(min(of * height + i, bands - 1))->count);
      }
      return side ? -longest : longest;
    };
    const int own = length(tile);
    int rank = 0;
#pragma unroll 4
    for (int other = 0; other < tiles; ++other) rank += length(other) < own + (other < tile);
    header(rank)->tiles[height - 1] = tile;
  }
}
