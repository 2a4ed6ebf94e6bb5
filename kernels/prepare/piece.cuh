// What the preparation kernels share: their work items, and reductions over a thread block.
#pragma once
#include "attention/prepared.cuh"
#include "ptx/global.cuh"

namespace preparing {

constexpr int kThreads = PREPARE_THREADS, kRows = KEY_TILE;
// A thread with up to 64 of a piece's values needs 80 registers, so an SM holds 768 of those.
constexpr int kPieceValues = kRows * (kHeadDim > kValueDim ? kHeadDim : kValueDim);
constexpr int kBlocksPerSm = kPieceValues <= 64 * kThreads ? 768 / kThreads : 2;
constexpr float kLargestE4m3 = 448.f;
constexpr int kChunkValues = 8;  // of Q or K, in one load

// The size of a block's shared memory. Each use of it has a layout of its own.
constexpr int kSmemBytes = PREPARE_SMEM_BYTES;

DEVICE const u16* row_address(const StridedTensor& tensor, int batch, int head, int row) {
  return tensor.values + batch * tensor.batch_stride + head * tensor.head_stride +
         row * tensor.row_stride;
}

// A thread block's work: the rows of one slot of one head. A spare slot has none.
struct Piece {
  int batch, head, slot;
  Span rows;
  bool starts_sequence;

  static DEVICE Piece of(const Params& params, u32 index, u32 heads, const int* offsets, int rows,
                         u32 slots_per_sequence) {
    const int head = index % heads, slot = index / heads;
    int batch = min(slot / slots_per_sequence, params.batch - 1u);
    Span sequence = {0, rows};
    if (kVariableLengths && offsets) {
      batch = last_at_most(params.batch, slot, [&](int b) { return offsets[b] / kRows + b; });
      sequence = Span::between(offsets, batch, rows);
    }
    const i64 first =
        (slot - batch * static_cast<i64>(slots_per_sequence) - sequence.start / kRows) * kRows;
    if (first < 0 || first >= sequence.length) return {batch, head, slot, {0, 0}, false};
    const int passed = first;
    return {batch,
            head,
            slot,
            {sequence.start + passed, min(sequence.length - passed, kRows)},
            passed == 0};
  }

  DEVICE KeySlot<kRows> key_slot(const Params& params) const {
    return {head * params.prepared.key_slots + slot};
  }
};

using WarpLanes = LaneSet<1, kWarpSize / 2>;

// Every warp gets each warp's value in one of its lanes, and zeros in the others.
DEVICE float exchange_between_warps(float value) {
  struct Exchange {
    float of_warps[kThreads / kWarpSize];
  };
  Exchange& smem = ptx::dynamic_shared<Exchange>();
  const int lane = threadIdx.x % kWarpSize;
  __syncthreads();  // the memory may still be in use
  if (lane == 0) smem.of_warps[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return lane < kThreads / kWarpSize ? smem.of_warps[lane] : 0.f;
}

DEVICE float block_sum(float value) {
  return WarpLanes::sum(exchange_between_warps(WarpLanes::sum(value)));
}

// The largest magnitude so far. NaN counts as infinite, so that it spoils the scale and shows.
struct Largest {
  u32 bits = 0;

  DEVICE void add(float value) { bits = max(bits, __float_as_uint(fabsf(value))); }
  DEVICE float of_thread() const { return __uint_as_float(min(bits, 0x7f800000u)); }

  DEVICE float of_block() const {
    return WarpLanes::max(exchange_between_warps(WarpLanes::max(of_thread())));
  }
};

// Eight neighbouring values of a row of Q or K.
struct Chunk {
  uint4 words = {};

  DEVICE void load(const u16* row, int column) {
    if (column < kHeadDim) words = *reinterpret_cast<const uint4*>(row + column);
  }

  DEVICE float operator[](int i) const {
    return ptx::unpack<kDtype>(i < 2   ? words.x
                               : i < 4 ? words.y
                               : i < 6 ? words.z
                                       : words.w,
                               i % 2);
  }
};

}  // namespace preparing
