// How a BlockMask lies in memory. attntune/runtime/block_mask.py allocates its three tensors.
//
// The matrix of queries by keys is cut into cells of 64 x 64, and a row of cells is a band. Each
// batch and head that the mask tells apart is a slice. Positions past the matrix's edge repeat its
// last row or column, and readers clamp their indices, so an axis of size 1 is broadcast for free.
//
// A mask has two sides: its rows are queries for the forward pass, and keys for the backward one.
#pragma once
#include "ptx/base.cuh"

constexpr int kCellSize = 64;
constexpr int kCellsPerWord = 32;
constexpr int kMostCells = 1 << 23;  // in a band
constexpr int kMostTileBands = 4;

// `cells` is [slices, query bands, key bands]. A partial cell's bits are at `cell - kFirstPartial`.
constexpr int kEmptyCell = 0, kFullCell = 1, kFirstPartial = 2;

// A word for each thread of a warpgroup. Its bit i is for value i of that thread's accumulator.
using CellWords = u32[kWarpgroupSize];

struct alignas(16) CellBits {
  CellWords sides[2];
};

// In the index, each band of each side has this, and then a bit for each cell that is not empty.
struct BandHeader {
  int first, end;  // of those cells; `end` is kMostCells if the last cell is among them
  int count;
  // Band r's entry h is the r-th tile of h + 1 bands: by queries from the shortest tile up, and by
  // keys from the longest down. Equal tiles keep their order.
  int tiles[kMostTileBands];
};

// Sides count as in `bands`: 0 for queries, and 1 for keys.
struct MaskShape {
  int bands[2];

  DEVICE int words(int side) const {
    return static_cast<u32>(bands[1 - side] + kCellsPerWord - 1) / kCellsPerWord;
  }

  DEVICE u32 band_words(int side) const { return sizeof(BandHeader) / sizeof(u32) + words(side); }

  // Where a band starts in the index, in words.
  DEVICE u32 band_at(u32 slice, int side, int band) const {
    const u32 of_queries = bands[0] * band_words(0), of_keys = bands[1] * band_words(1);
    return slice * (of_queries + of_keys) + side * of_queries + band * band_words(side);
  }

  DEVICE u32 cell_at(u32 slice, int side, int band, int column) const {
    return (slice * bands[0] + (side ? column : band)) * bands[1] + (side ? band : column);
  }
};
