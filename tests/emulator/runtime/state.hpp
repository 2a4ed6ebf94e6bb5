// What the emulator's own files share.
#pragma once
#include <deque>
#include <functional>
#include <vector>

#include "emulator.hpp"

namespace emu {

constexpr int kLanes = 32, kMaxCluster = 8;

// Operations that a thread has started, in the groups that it has committed.
template <class Operation>
struct Groups {
  std::vector<Operation> open;
  std::deque<std::vector<Operation>> committed;

  void commit() {
    committed.push_back(std::move(open));
    open.clear();
  }

  // Removes and returns all but the newest `pending` groups.
  std::vector<Operation> take(int pending) {
    std::vector<Operation> due;
    for (; static_cast<int>(committed.size()) > pending; committed.pop_front()) {
      due.insert(due.end(), committed.front().begin(), committed.front().end());
    }
    return due;
  }

  bool any() const {
    for (const auto& group : committed) {
      if (!group.empty()) return true;
    }
    return !open.empty();
  }
};

using Deferred = std::function<void()>;

struct InFlight {
  Groups<Wgmma> wgmmas;
  Groups<Deferred> stores, copies;
};

InFlight& in_flight();  // of the running thread

// Runs when every thread is blocked, oldest first.
void when_idle(Deferred work);

void clear_shared(u32 size, u32 blocks);
void use_shared_of(u32 rank);
char* shared_of(u32 rank);
void check_margins();  // of global memory, after a launch

}  // namespace emu
