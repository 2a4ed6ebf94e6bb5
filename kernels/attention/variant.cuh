// What a cubin is specialized for, from Variant in attntune/problem.py. A feature that is off
// leaves no instruction behind.
#pragma once
#include "ptx/base.cuh"

constexpr Dtype kDtype = DTYPE;
constexpr int kHeadDim = HEAD_DIM;
constexpr int kValueDim = VALUE_DIM;
constexpr bool kNegativeScale = NEGATIVE_SCALE;
constexpr bool kVariableLengths = VARIABLE_LENGTHS;
constexpr int kPageSize = PAGE_SIZE;  // 0 without pages
constexpr bool kWindow = WINDOW;
constexpr bool kSoftcap = SOFTCAP;
constexpr bool kAlibi = ALIBI;
constexpr bool kSinks = SINKS;

static_assert(kVariableLengths || !(kWindow || kPageSize), "these give each tile its own keys");

constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }
constexpr int round_up(int value, int multiple) { return ceil_div(value, multiple) * multiple; }
