// Which weights dropout keeps. That depends on the seed and on a weight's batch, head, query and
// key alone, so every kernel and every tile config agrees.
//
// One run of Philox2x32-10 gives 16 bits each to a cell of four weights: queries q and q + 8, by
// keys k and k + 8. A lane of an accumulator holds whole cells, be its rows queries or keys.
#pragma once
#include "attention/accumulator.cuh"
#include "attention/params.cuh"

class Dropout {
 public:
  // Tiles must start at multiples of this.
  static constexpr int kAlignment = kDropout ? 16 : 1;

  // Each head has a Philox key of its own, from SplitMix64, whose other half goes into the counter.
  DEVICE void begin(const Params& params, int batch, int head) {
    if constexpr (kDropout) {
      const u64 seed = scramble(params.seed ? *params.seed : params.seed_number);
      const u64 bits = scramble(seed + (static_cast<u64>(batch) << 32 | head));
      key_ = bits, salt_ = bits >> 32;
    }
  }

  // Calls visit(index into the values, whether it is kept) for 16 rows from `first_row`.
  template <int kColumns, bool kRowsAreKeys, class Visit>
  DEVICE void for_each(const Params& params, int first_row, int first_column, int lane,
                       Visit visit) const {
    const u32 row = first_row + row_in_warp(lane, 0);
#pragma unroll
    for (int i = 0; i < Accumulator<kColumns>::kCount; i += i % 2 ? 7 : 1) {
      const u32 column = first_column + RowLanes::first_column(lane) + RowLanes::column_of(i);
      const Cell cell = kRowsAreKeys ? cell_at(column, row) : cell_at(row, column);
#pragma unroll
      for (int corner = 0; corner < 4; ++corner) {
        const int lower = corner % 2, later = corner / 2;
        const bool kept =
            kRowsAreKeys ? cell.keeps(params, later, lower) : cell.keeps(params, lower, later);
        visit(i + 2 * corner, kept);
      }
    }
  }

  // For weights that their row's sum has counted already.
  template <int kKeys>
  DEVICE void apply(const Params& params, Accumulator<kKeys>& weights, int first_row, int first_key,
                    int lane) const {
    if constexpr (kDropout) {
      for_each<kKeys, false>(params, first_row, first_key, lane, [&](int i, bool kept) {
        if (!kept) weights.values[i] = 0.f;
      });
    }
  }

 private:
  struct Cell {
    u32 words[2];

    DEVICE bool keeps(const Params& params, int second_query, int second_key) const {
      const u32 word = second_query ? words[1] : words[0];
      return (second_key ? word >> 16 : word & 0xffff) >= params.least_kept;
    }
  };

  static DEVICE u64 scramble(u64 x) {
    x += 0x9e3779b97f4a7c15ull;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ x >> 27) * 0x94d049bb133111ebull;
    return x ^ x >> 31;
  }

  DEVICE Cell cell_at(u32 query, u32 key) const {
    constexpr u32 kMultiplier = 0xd256d193u, kKeyStep = 0x9e3779b9u;
    u32 left = query ^ salt_, right = key;
#pragma unroll
    for (int round = 0; round < 10; ++round) {
      const u64 product = static_cast<u64>(left) * kMultiplier;
      left = static_cast<u32>(product >> 32) ^ (key_ + round * kKeyStep) ^ right;
      right = product;
    }
    return {{left, right}};
  }

  u32 key_, salt_;
};
