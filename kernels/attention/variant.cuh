// What a cubin is specialized for, from Variant in attntune/problem/variant.py. A feature that is
// off leaves no instruction behind.
#pragma once
#include "ptx/base.cuh"

constexpr Dtype kDtype = DTYPE;             // of whatever comes in 16 bits
constexpr Dtype kScoreType = SCORE_TYPE;    // of Q and K on the tensor cores
constexpr Dtype kWeightType = WEIGHT_TYPE;  // and of the weights and V
constexpr Dtype kOutType = OUT_TYPE;
constexpr bool kQuantizes = QUANTIZES;
constexpr int kHeadDim = HEAD_DIM;
constexpr int kValueDim = VALUE_DIM;
constexpr bool kNegativeScale = NEGATIVE_SCALE;
constexpr bool kVariableLengths = VARIABLE_LENGTHS;
constexpr int kPageSize = PAGE_SIZE;  // 0 without pages
constexpr bool kWindow = WINDOW;
constexpr bool kSoftcap = SOFTCAP;
constexpr bool kAlibi = ALIBI;
constexpr bool kSinks = SINKS;
constexpr bool kDropout = DROPOUT;
constexpr bool kDraftMask = DRAFT_MASK;
constexpr bool kFp8Queries = FP8_QUERIES;  // over an e4m3 cache; kDtype is then only the output's
constexpr bool kMask = MASK;
constexpr bool kBias = BIAS, kFp32Bias = FP32_BIAS, kBiasGrad = BIAS_GRAD;
constexpr bool kMaskOrBias = kMask || kBias;

static_assert(kVariableLengths || !(kWindow || kPageSize), "these give each tile its own keys");

constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }
constexpr int round_up(int value, int multiple) { return ceil_div(value, multiple) * multiple; }

constexpr bool is_8bit(Dtype type) { return type == Dtype::kE4m3 || type == Dtype::kInt8; }
constexpr bool k8BitScores = is_8bit(kScoreType), k8BitWeights = is_8bit(kWeightType);

// Tiles, fragments and strides all count 16-bit columns. Two 8-bit values move as one such column.
constexpr int values_per_column(Dtype type) { return is_8bit(type) ? 2 : 1; }
constexpr int kMixedChannels = 32;  // see attention/prepared.cuh
constexpr int kHeadColumns =
    (kQuantizes ? round_up(kHeadDim, kMixedChannels) : kHeadDim) / values_per_column(kScoreType);
constexpr int kOutColumns = kValueDim / values_per_column(kOutType);

template <bool kFirst, class First, class Second>
struct Chooser {
  using Type = First;
};
template <class First, class Second>
struct Chooser<false, First, Second> {
  using Type = Second;
};
template <bool kFirst, class First, class Second>
using Either = typename Chooser<kFirst, First, Second>::Type;
