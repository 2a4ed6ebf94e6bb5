// The producer warpgroup of a Hopper serving kernel. It claims pieces, publishes them in a ring,
// and takes a loader backwards through each one's blocks of keys.
#pragma once
#include "attention/pipeline.cuh"
#include "serving/queue.cuh"

struct Position {
  int block;
  bool is_top, is_last;  // whether it is the first of its piece to be loaded, and the last
};

template <class Storage, int kSlots>
DEVICE void publish_piece(const Params& params, Storage& smem, u32 ticket, Cursor<kSlots> at) {
  ptx::Mbarrier& published = smem.piece_pipe.acquire(at);
  smem.queue.redeem(params, ticket, smem.pieces[at.stage]);
  published.arrive_if(own_lane() == 0);
}

// Warp 0 also claims the pieces, each with two blocks of the previous one left to load. Any
// earlier, and it might wait behind a long one while other SMs are idle.
template <class Loader, int kSlots, class Storage>
DEVICE void produce(const Params& params, Storage& smem, int warp, u32 ticket) {
  if (Loader::kWarps < kWarpsPerGroup && warp >= Loader::kWarps) return;
  Loader loader(params, smem, warp);
  Feed<Piece, kSlots> feed = {smem.pieces, smem.piece_pipe};
  Position at = {.is_last = true};
  bool has_ticket = true, started = false;
#pragma unroll 1
  for (;; started = true, --at.block) {
    if (warp == 0 && has_ticket) {
      publish_piece(params, smem, ticket, started ? feed.at.next() : feed.at);
    }
    at.is_top = at.is_last;
    if (at.is_top) {
      if (started) feed.pop(ptx::elect_one());
      at.block = ptx::in_uniform_register(feed.wait().end_block) - 1;
      if (at.block < 0) break;
      loader.begin(feed.front());
    }
    const int left = at.block - ptx::in_uniform_register(feed.front().first_block);
    at.is_last = left == 0, has_ticket = left == 1 || (at.is_top && at.is_last);
    if (warp == 0 && has_ticket) ticket = decltype(smem.queue)::claim(params);
    loader.load(feed.front(), at);
    ptx::sync_warp();
  }
  loader.finish();
}
