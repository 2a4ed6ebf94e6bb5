// How the warps of a block hand work to one another.
#pragma once
#include "ptx/mbarrier.cuh"
#include "ptx/warp.cuh"

// One side's place in a ring of stages. It carries on from tile to tile.
template <int kStages>
struct Cursor {
  u32 stage = 0;
  u32 lap = 0;  // only its parity

  DEVICE void advance() {
    if (++stage == kStages) {
      stage = 0;
      lap ^= 1;
    }
  }

  DEVICE Cursor next() const {
    Cursor ahead = *this;
    ahead.advance();
    return ahead;
  }
};

// The barriers of a ring that one thread fills and several warps read.
template <int kStages>
struct Pipeline {
  ptx::Mbarrier full[kStages];
  ptx::Mbarrier empty[kStages];

  DEVICE void init(int readers) {
#pragma unroll
    for (int i = 0; i < kStages; ++i) {
      full[i].init(1);
      empty[i].init(readers);
    }
  }

  // Returns the barrier that the filler must complete. The first lap does not wait.
  DEVICE ptx::Mbarrier& acquire(Cursor<kStages> at) {
    empty[at.stage].wait(at.lap ^ 1);
    return full[at.stage];
  }

  DEVICE void wait(Cursor<kStages> at) { full[at.stage].wait(at.lap); }

  // One lane speaks for its warp.
  DEVICE void release(Cursor<kStages> at, bool speaker) { empty[at.stage].arrive_if(speaker); }
};

// A token that warpgroups pass round, so that one's softmax runs during another's MMAs.
template <int kWarpgroups, bool kEnabled>
struct Turn {
  int warpgroup;

  DEVICE void open() const {
    if (warpgroup == kWarpgroups - 1) pass();
  }

  DEVICE void take() const {
    if constexpr (kEnabled) ptx::named_barrier_sync<2 * kWarpgroupSize>(kFirstId + warpgroup);
  }

  DEVICE void pass() const {
    const int next = warpgroup == kWarpgroups - 1 ? 0 : warpgroup + 1;
    if constexpr (kEnabled) ptx::named_barrier_arrive<2 * kWarpgroupSize>(kFirstId + next);
  }

  // Absorbs the last pass, so that the block does not exit with a barrier half arrived.
  DEVICE void close() const {
    if (warpgroup == 0) take();
  }

  static constexpr int kFirstId = 1;  // barrier 0 is __syncthreads
};
