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

  DEVICE Cursor previous() const {
    return {stage == 0 ? kStages - 1 : stage - 1, lap ^ (stage == 0)};
  }
};

// The barriers of a ring that one thread, or several warps, fill and several warps read.
template <int kStages>
struct Pipeline {
  ptx::Mbarrier full[kStages];
  ptx::Mbarrier empty[kStages];

  DEVICE void init(int readers, int fillers = 1) {
#pragma unroll
    for (int i = 0; i < kStages; ++i) {
      full[i].init(fillers);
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

// A reader's view of a ring of small items. An item stays valid until pop().
template <class Item, int kSlots>
struct Feed {
  Item (&items)[kSlots];
  Pipeline<kSlots>& pipe;
  Cursor<kSlots> at;

  DEVICE const Item& wait() const {
    pipe.wait(at);
    return front();
  }
  DEVICE const Item& wait_for_next() const { return Feed{items, pipe, at.next()}.wait(); }
  DEVICE const Item& front() const { return items[at.stage]; }
  DEVICE void pop(bool speaker = true) {
    pipe.release(at, speaker);
    at.advance();
  }
};

// A token that warpgroups pass round, so that one's softmax runs during another's MMAs.
template <int kWarpgroups, bool kEnabled>
struct Turn {
  int warpgroup;

  DEVICE void open() const {
    if (warpgroup == kWarpgroups - 1) pass();
  }

  DEVICE void take(bool wanted = true) const {
    if (kEnabled && wanted) ptx::named_barrier_sync<2 * kWarpgroupSize>(kFirstId + warpgroup);
  }

  DEVICE void pass(bool wanted = true) const {
    const int next = warpgroup == kWarpgroups - 1 ? 0 : warpgroup + 1;
    if (kEnabled && wanted) ptx::named_barrier_arrive<2 * kWarpgroupSize>(kFirstId + next);
  }

  // Absorbs the last pass, so that the block does not exit with a barrier half arrived.
  DEVICE void close() const {
    if (warpgroup == 0) take();
  }

  static constexpr int kFirstId = 1;  // barrier 0 is __syncthreads
};
