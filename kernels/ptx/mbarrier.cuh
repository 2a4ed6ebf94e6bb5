// Shared-memory barriers that count arrivals and bytes.
#pragma once
#include "ptx/base.cuh"

namespace ptx {

struct Mbarrier {
  u64 state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }

  // Predicated inside the asm, so that the warp never branches while a wgmma is in flight.
  DEVICE void arrive_if(bool condition) {
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(
            shared_address(this)),
        "r"(static_cast<u32>(condition))
        : "memory");
  }

  DEVICE void arrive_expecting(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  // Arrives when all of this thread's earlier cp.async copies have.
  DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }

  // Passes once the phase with this parity has completed; a fresh barrier passes parity 1.
  // There is no timeout: a trap in this loop makes ptxas serialize the caller's wgmmas.
  DEVICE void wait(u32 parity) {
    asm volatile(
        "{.reg .pred p; RETRY: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
        " @!p bra RETRY;}" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }

  // Whether wait() would pass now.
  DEVICE bool has_passed(u32 parity) {
    u32 passed;
    asm volatile(
        "{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
        " selp.u32 %0, 1, 0, p;}"
        : "=r"(passed)
        : "r"(shared_address(this)), "r"(parity)
        : "memory");
    return passed;
  }
};

}  // namespace ptx
