#pragma once
#include "ptx/base.cuh"

namespace ptx {

struct Mbarrier {
  u64 state;

  void init(int arrivals) { emu::mbarrier_init(this, arrivals); }
  void arrive_if(bool condition) {
    if (condition) emu::mbarrier_arrive(this, 0);
  }
  void arrive_expecting(int bytes) { emu::mbarrier_arrive(this, bytes); }
  void arrive_after_copies() { emu::copy_arrive(this); }
  void wait(u32 parity) { emu::mbarrier_wait(this, parity); }
  bool has_passed(u32 parity) { return wait(parity), true; }  // as for a thread that is slow
};

}  // namespace ptx
