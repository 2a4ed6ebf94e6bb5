// Warpgroup matrix multiplication: 64 x N x 16, 16-bit operands, fp32 accumulators.
#pragma once
#include "ptx/descriptor.cuh"
#include "ptx/matrix.cuh"

namespace ptx {

// run<options>(d, a, b) starts d = a * b (+ d); `a` is a Fragment or a MatrixDescriptor.
template <Dtype kDtype, int kN>
struct Wgmma;

#define WGMMA_OPCODE(TYPE, N) "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE " "
#define WGMMA_FLAGS(o) \
  "n"(static_cast<int>(o.accumulate)), "n"(o.negate ? -1 : 1), "n"(static_cast<int>(o.transpose_b))

// Without `accumulate`, d is declared write-only so that its old values are not kept alive.
#define WGMMA_ISSUE(TEXT, OUTPUTS, ...)               \
  if constexpr (kOptions.accumulate) {                \
    asm volatile(TEXT : OUTPUTS("+f") : __VA_ARGS__); \
  } else {                                            \
    asm volatile(TEXT : OUTPUTS("=f") : __VA_ARGS__); \
  }

// D names the accumulators in the text, OUTPUTS binds them, and I0 to I7 name the inputs.
// clang-format off
#define DEFINE_WGMMA(DTYPE, TYPE, N, D, OUTPUTS, I0, I1, I2, I3, I4, I5, I6, I7)                   \
  template <>                                                                                      \
  struct Wgmma<DTYPE, N> {                                                                         \
    template <WgmmaOptions kOptions>                                                               \
    static DEVICE void run(float (&d)[N / 2], MatrixDescriptor a, MatrixDescriptor b) {            \
      WGMMA_ISSUE(WGMMA_OPCODE(TYPE, N) D "," I0 "," I1 "," I2 "," I3 ",1,0," I4 ";",              \
                  OUTPUTS, "l"(a.bits()), "l"(b.bits()), WGMMA_FLAGS(kOptions))                    \
    }                                                                                              \
    template <WgmmaOptions kOptions>                                                               \
    static DEVICE void run(float (&d)[N / 2], const Fragment& a, MatrixDescriptor b) {             \
      WGMMA_ISSUE(WGMMA_OPCODE(TYPE, N) D ",{" I0 "," I1 "," I2 "," I3 "}," I4 "," I5 "," I6       \
                  ",1," I7 ";",                                                                    \
                  OUTPUTS, "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]),     \
                  "l"(b.bits()), WGMMA_FLAGS(kOptions))                                            \
    }                                                                                              \
  };
// clang-format on

// One DEFINE_WGMMA for each shape that the kernel being compiled uses.
#include "generated/wgmma_shapes.cuh"

// Orders earlier register accesses before the wgmmas that follow.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

}  // namespace ptx
