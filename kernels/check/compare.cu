// Measures how far an output is from the reference, and whether its guard zones are untouched.
#include "check/plain.cuh"

// Each holds a float's bits above the index of the block of rows where that value was found, so
// that one atomic maximum keeps both.
struct Findings {
  unsigned long long error, relative_error, lse_error, magnitude, guard_touched;
};

struct CompareParams {
  const Output* out;
  const float *lse, *reference_out, *reference_lse;  // lse may be null
  const float* term_squares;  // of each row of a gradient, as gradients.cu gives them; or null
  const unsigned* guards[3];
  Findings* findings;
  Shape shape;
  int guard_words;
};

constexpr int kBlockRows = BLOCK_ROWS;
constexpr unsigned kGuardWord = 0xffffffffu;
constexpr float kSmallestRms = 1e-4f;  // the floor under the relative error's denominator
// A gradient's terms can cancel, as in a row with one key, and their rounding errors do not. So its
// floor is also this share of the size that they would have.
constexpr float kSmallestShare = 0.5f;

// NaN would slip through every maximum, so it counts as infinitely wrong.
__device__ float distance(float value, float expected) {
  if (value == expected) return 0.f;
  const float difference = fabsf(value - expected);
  return difference == difference ? difference : infinity();
}

__device__ void report(unsigned long long& finding, float value, Index block) {
  const auto packed = static_cast<unsigned long long>(__float_as_uint(value)) << 32 | block;
  if (packed > finding) atomicMax(&finding, packed);
}

__device__ void compare_block(const CompareParams& params, Index block, int blocks_per_head) {
  const Shape& shape = params.shape;
  const Index flat_head = block / blocks_per_head;
  const int lane = threadIdx.x % kLanes, first_row = block % blocks_per_head * kBlockRows;
  const int b = flat_head / shape.heads, head = flat_head % shape.heads;
  const int rows = min(kBlockRows, shape.sequences[b].q_len - first_row);
  if (rows <= 0) return;
  const Index first = shape.q_row(b, first_row, head);
  // Outside the sample the reference is 0, and a value times 0 equals that only if it is finite.
  const bool sampled = shape.is_sampled(b, first_row, head);

  float error = 0.f, magnitude = 0.f, error_squares = 0.f, squares = 0.f, lse_error = 0.f;
#pragma unroll 4
  for (int i = lane; i < rows * kValueDim; i += kLanes) {
    const Index at = (first + i / kValueDim * shape.heads) * kValueDim + i % kValueDim;
    const float expected = params.reference_out[at];
    const float difference = distance(params.out[at].get() * sampled, expected);
    error = fmaxf(error, difference);
    magnitude = fmaxf(magnitude, fabsf(expected));
    error_squares += difference * difference;
    squares += expected * expected;
  }
  if (params.lse && sampled && lane < rows) {
    const Index at = shape.lse_index(b, first_row + lane, head);
    const float expected = params.reference_lse[at];
    const float size = expected == -infinity() ? 1.f : fmaxf(fabsf(expected), 1.f);
    lse_error = distance(params.lse[at], expected) / size;
  }

  float floor = rows * kValueDim * kSmallestRms * kSmallestRms;
  if (params.term_squares) {
    const float own = lane < rows ? params.term_squares[first + lane * shape.heads] : 0.f;
    floor = fmaxf(floor, sum_over_lanes(own) * kValueDim * kSmallestShare * kSmallestShare);
  }
  const float relative =
      sqrtf(sum_over_lanes(error_squares) / fmaxf(sum_over_lanes(squares), floor));
  error = max_over_lanes(error);
  magnitude = max_over_lanes(magnitude);
  lse_error = max_over_lanes(lse_error);
  if (lane == 0) {
    report(params.findings->error, error, block);
    report(params.findings->relative_error, relative, block);
    report(params.findings->lse_error, lse_error, block);
    report(params.findings->magnitude, magnitude, block);
  }
}

extern "C" __global__ void compare(const __grid_constant__ CompareParams params) {
  const int blocks_per_head = (params.shape.longest_q + kBlockRows - 1) / kBlockRows;
  const Index blocks =
      static_cast<Index>(params.shape.batch) * params.shape.heads * blocks_per_head;
  for (Index block = thread_index() / kLanes; block < blocks; block += thread_count() / kLanes) {
    compare_block(params, block, blocks_per_head);
  }
  for (const unsigned* guard : params.guards) {
    for (Index i = thread_index(); i < params.guard_words; i += thread_count()) {
      if (guard[i] != kGuardWord) params.findings->guard_touched = 1;
    }
  }
}
