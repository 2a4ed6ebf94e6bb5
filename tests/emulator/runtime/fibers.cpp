// Runs a cluster's threads as fibers, and says who waits on what if none can run.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <string>

#include "state.hpp"

namespace emu {

Index thread_index, block_index, block_size, grid_size;

namespace {

constexpr int kMaxThreads = 2048,  // of a cluster
    kBarriers = 16;
constexpr size_t kStackBytes = 256 << 10;

struct Wait {
  const u32* word = nullptr;
  u32 mask = 0, value = 0;
  const char* what = "";
  int which = -1;

  bool holds() const { return word && (*word & mask) == value; }
};

struct Fiber {
  jmp_buf resume;
  bool started = false, finished = true;
  Wait wait;
  bool in_cluster_barrier;
  u32 cluster_round;  // that it last arrived in
  InFlight in_flight;
};

struct Gathering {
  u32 round = 0;
  int arrived = 0;
  const char* what = nullptr;
  void* arguments[kLanes];
};

Fiber fibers[kMaxThreads];
Gathering warps[kMaxThreads / kLanes], barriers[kMaxCluster][kBarriers], cluster_barrier;
u32 running, first_block, cluster_size;  // a fiber's number counts through the cluster
bool block_started[kMaxCluster];
std::deque<Deferred> idle_work;
jmp_buf scheduler;
sigjmp_buf failure;
std::string message;
void (*entry)(void*);
void* parameters;

Fiber& self() { return fibers[running]; }
u32 own_rank() { return block_index.x - first_block; }

void yield() {
  if (!_setjmp(self().resume)) _longjmp(scheduler, 1);
}

// A fiber outlives its thread and serves the next block, since making one takes system calls.
void fiber_main() {
  for (;;) {
    entry(parameters);
    if (in_flight().stores.any()) fail("ended while a TMA store still reads shared memory");
    if (in_flight().wgmmas.any()) fail("ended with a wgmma in flight");
    self().finished = true;
    yield();
  }
}

void resume(u32 thread) {
  static char* const stacks =
      static_cast<char*>(mmap(nullptr, kMaxThreads * kStackBytes, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  running = thread;
  thread_index.x = thread % block_size.x;
  block_index.x = first_block + thread / block_size.x;
  block_started[own_rank()] = true;
  use_shared_of(own_rank());
  if (_setjmp(scheduler)) return;
  if (self().started) _longjmp(self().resume, 1);
  self().started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks + thread * kStackBytes, 0, kStackBytes};
  makecontext(&context, fiber_main, 0);
  setcontext(&context);
}

[[noreturn]] void report_deadlock() {
  message = "deadlock in block " + std::to_string(first_block) + ":";
  const u32 threads = cluster_size * block_size.x;
  auto describe = [](u32 thread) -> std::string {
    const Wait& wait = fibers[thread].wait;
    if (fibers[thread].finished) return "";
    return wait.what + (wait.which < 0 ? "" : " " + std::to_string(wait.which));
  };
  for (u32 first = 0, last; first < threads; first = last + 1) {
    for (last = first; last + 1 < threads && describe(last + 1) == describe(first);) ++last;
    if (fibers[first].finished) continue;
    message += "\n  threads " + std::to_string(first) + "-" + std::to_string(last) + " wait on " +
               describe(first);
  }
  siglongjmp(failure, 1);
}

// Each warp runs as far ahead as it can, which is the order most likely to expose a race.
void run_cluster() {
  const u32 threads = cluster_size * block_size.x;
  for (u32 t = 0; t < threads; ++t) {
    fibers[t].finished = false;
    fibers[t].wait = {};
    fibers[t].in_cluster_barrier = false;
    fibers[t].in_flight = {};
  }
  for (auto& warp : warps) warp.arrived = 0;
  for (u32 rank = 0; rank < cluster_size; ++rank) {
    for (auto& named : barriers[rank]) named.arrived = 0;
    block_started[rank] = false;
  }
  cluster_barrier.arrived = 0;
  idle_work.clear();

  for (u32 left = threads; left > 0;) {
    bool progressed = false;
    for (u32 first = 0; first < threads; first += kLanes) {
      for (bool ran = true; ran; progressed |= ran) {
        ran = false;
        for (u32 t = first; t < first + kLanes; ++t) {
          if (fibers[t].finished || fibers[t].wait.holds()) continue;
          resume(t);
          ran = true;
          left -= fibers[t].finished;
        }
      }
    }
    if (progressed) continue;
    if (idle_work.empty()) report_deadlock();
    idle_work.front()();
    idle_work.pop_front();
  }
  if (!idle_work.empty()) fail("the block ended with a copy to its shared memory in flight");
}

void on_fault(int, siginfo_t* info, void*) { fail("out of bounds at %p", info->si_addr); }

}  // namespace

void fail(const char* format, ...) {
  char text[300];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  message = "block " + std::to_string(block_index.x) + ", thread " +
            std::to_string(thread_index.x) + ": " + text;
  siglongjmp(failure, 1);
}

InFlight& in_flight() { return self().in_flight; }

void when_idle(Deferred work) { idle_work.push_back(std::move(work)); }

void block_while(const u32* word, u32 mask, u32 value, const char* what, int which) {
  self().wait = {word, mask, value, what, which};
  if (self().wait.holds()) yield();
  self().wait = {};
}

void across_warp(const char* what, void* argument, WarpAction action) {
  Gathering& warp = warps[running / kLanes];
  if (warp.arrived > 0 && warp.what != what)
    fail("%s while other lanes are at %s", what, warp.what);
  warp.what = what;
  warp.arguments[thread_index.x % kLanes] = argument;
  if (++warp.arrived < kLanes) return block_while(&warp.round, ~0u, warp.round, what, -1);
  if (action) action(warp.arguments);
  warp.arrived = 0;
  ++warp.round;
}

void barrier(int id, int threads, bool wait) {
  if (id < 0 || id >= kBarriers) fail("there is no barrier %d", id);
  across_warp("the rest of the warp, for a barrier", nullptr, nullptr);
  Gathering& named = barriers[own_rank()][id];
  if (++named.arrived == threads) {
    named.arrived = 0;
    ++named.round;
  } else if (wait) {
    block_while(&named.round, ~0u, named.round, "barrier", id);
  }
}

void cluster_arrive() {
  across_warp("the rest of the warp, for the cluster's barrier", nullptr, nullptr);
  if (self().in_cluster_barrier) fail("arrived twice at the cluster's barrier without a wait");
  self().in_cluster_barrier = true;
  self().cluster_round = cluster_barrier.round;
  if (++cluster_barrier.arrived < cluster_size * block_size.x) return;
  cluster_barrier.arrived = 0;
  ++cluster_barrier.round;
}

void cluster_wait() {
  block_while(&cluster_barrier.round, ~0u, self().cluster_round, "the cluster's barrier", -1);
  self().in_cluster_barrier = false;
}

void* in_block(void* own, u32 rank) {
  if (rank >= cluster_size || !block_started[rank] || fibers[rank * block_size.x].finished) {
    fail("block %u of the cluster is not running", rank);
  }
  if (self().in_cluster_barrier) fail("reaches into another block before the cluster's barrier");
  return shared_of(rank) + (shared_address(own) - kSharedBase);
}

// Returns null, or what went wrong.
extern "C" const char* emu_launch(void (*kernel)(void*), void* arguments, u32 blocks, u32 threads,
                                  u32 shared_size, u32 cluster) {
  struct sigaction handler = {}, previous;
  handler.sa_sigaction = on_fault;
  handler.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &handler, &previous);
  entry = kernel;
  parameters = arguments;
  grid_size.x = blocks;
  block_size.x = threads;
  cluster_size = cluster;
  message.clear();
  if (sigsetjmp(failure, 1)) {
    for (Fiber& fiber : fibers) fiber.started = false;
  } else {
    if (blocks == 0 || blocks % cluster || threads % kLanes || cluster * threads > kMaxThreads) {
      fail("not a valid launch");
    }
    for (first_block = 0; first_block < blocks; first_block += cluster) {
      clear_shared(shared_size, cluster);
      run_cluster();
    }
    check_margins();
  }
  sigaction(SIGSEGV, &previous, nullptr);
  return message.empty() ? nullptr : message.c_str();
}

}  // namespace emu
