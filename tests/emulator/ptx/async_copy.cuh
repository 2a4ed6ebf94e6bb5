#pragma once
#include "ptx/base.cuh"

namespace ptx {

inline void copy_async(void* destination, const void* source, bool read) {
  emu::copy_issue(destination, source, read);
}

inline void commit_copies() { emu::copy_commit(); }

template <int kPending>
void wait_for_copies() {
  emu::copy_wait(kPending);
}

}  // namespace ptx
