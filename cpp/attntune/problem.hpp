// From a call to the problem that it poses, as attntune/runtime/signature.py goes.
#pragma once
#include <algorithm>
#include <cmath>
#include <tuple>

#include "call.hpp"
#include "constants.hpp"

namespace attntune {

constexpr i64 kMaxLength = 1 << 29, kMaxRowBlocks = 1 << 30, kMaxDecodeTokens = 16;
constexpr i64 kMaxHeadDim = 256;  // of all but the kernels for wide heads

constexpr i64 ceil_div(i64 value, i64 divisor) { return (value + divisor - 1) / divisor; }

inline void require(bool condition, const char* message) {
  if (!condition) throw Error(message);
}

// Lengths that the host knows only as hints count as the next power of two.
constexpr i64 length_class(i64 length) {
  i64 power = kMaxDecodeTokens;
  while (power < length) power *= 2;
  return length <= kMaxDecodeTokens ? length : power;
}

constexpr i64 leading_bits(i64 number) {
  i64 step = 1;
  while (number >= 8 * step) step *= 2;
  return ceil_div(number, step) * step;
}

constexpr i64 whole_tiles(i64 length) {
  const i64 step = length <= kMaxDecodeTokens ? 1 : length <= 2048 ? 16 : 64;
  return ceil_div(length, step) * step;
}

// What a cubin is specialized for.
struct Variant {
  bool decode;
  Dtype dtype, kv_dtype;
  i64 head_dim, value_dim;
  bool fp16_accumulate, negative_scale, variable_lengths;
  i64 page_size;
  i64 features;  // a bit for each compiled one, such as kWindowFeature
  bool grouped;
  i64 query_rows;

  auto fields() const {
    return std::tie(decode, dtype, kv_dtype, head_dim, value_dim, fp16_accumulate, negative_scale,
                    variable_lengths, page_size, features, grouped, query_rows);
  }
};

struct Problem {
  Dtype dtype, kv_dtype;
  i64 batch, seqlen, kv_len, heads, kv_heads, head_dim, value_dim;
  i64 left, right;        // the keys that a query sees on each side, with kMaxLength for all
  i64 page_size, tokens;  // 0 without pages, and unless it is ragged
  i64 features;
  bool causal, fp16_accumulate, negative_scale, cached;

  auto fields() const {
    return std::tie(batch, seqlen, kv_len, tokens, heads, kv_heads, head_dim, value_dim, dtype,
                    kv_dtype, left, right, page_size, causal, features, fp16_accumulate,
                    negative_scale, cached);
  }
  bool operator==(const Problem& other) const { return fields() == other.fields(); }
  bool operator<(const Problem& other) const { return fields() < other.fields(); }

  bool decode() const { return seqlen <= kMaxDecodeTokens && !masked(); }
  bool masked() const { return features & (kMaskFeature | kBiasFeature); }
  bool window() const { return features & kWindowFeature; }
  bool ragged() const { return tokens > 0; }
  i64 group() const { return heads / kv_heads; }
  i64 keys_seen() const { return std::min(kv_len, left + right + 1); }

  Variant variant() const {
    const i64 rows = masked() ? 32 : seqlen * group() <= 8 ? 8 : seqlen * group() <= 16 ? 16 : 32;
    const bool variable = cached || ragged() || window();
    return {decode(),       dtype,    kv_dtype,  head_dim, value_dim,   fp16_accumulate,
            negative_scale, variable, page_size, features, group() > 1, rows};
  }

  // The problem as the table knows it.
  Problem key() const {
    Problem key = *this;
    if (ragged()) key.seqlen = length_class(seqlen);
    if (cached || ragged() || decode()) key.kv_len = length_class(kv_len);
    if (decode() && tokens == batch * seqlen) key.tokens = 0;  // known as the dense decode
    key.cached = cached || decode();
    key.negative_scale = false;
    return key;
  }

  // For a key without an entry: the sizes whose choice it shares, as attntune/problem/sizes.py has.
  Problem size_class() const {
    Problem sized = *this;
    if (ragged()) {
      sized.batch = leading_bits(batch), sized.tokens = leading_bits(tokens);
    } else {
      sized.seqlen = whole_tiles(seqlen), sized.kv_len = whole_tiles(kv_len);
    }
    return sized;
  }
};

inline i64 batch_of(const Call& call) { return call.cu_seqlens_q ? call.sequences : call.q.batch; }

// The most keys that a sequence can have, whatever its length on the GPU says.
inline i64 key_capacity(const Call& call) {
  return call.k.rows * (call.page_table ? call.max_pages : 1);
}

inline void check_tensors(const Call& call) {
  const Tensor &q = call.q, &k = call.k, &v = call.v, &out = call.out;
  for (const Tensor* tensor : {&q, &k, &v, &out}) {
    const auto [least, most] =
        std::minmax({tensor->batch, tensor->rows, tensor->heads, tensor->dim});
    require(least >= 0 && most <= kMaxRowBlocks, "A tensor's size is negative, or over 2^30.");
  }
  const bool fp8_queries = call.kv_lens && q.dtype == Dtype::kE4m3 && k.dtype == Dtype::kE4m3;
  require(out.element_bytes() == 2 && (out.dtype == q.dtype || fp8_queries),
          "q and out must both be fp16 or bf16, but q may be e4m3 over an e4m3 cache. Other "
          "kernels for 8-bit queries run from Python only.");
  require(v.dtype == k.dtype && (k.dtype == q.dtype || (call.kv_lens && k.element_bytes() == 1)),
          "k and v must have the type of q, or be a cache of e4m3 or int8.");
  require(std::tie(k.batch, k.rows, k.heads, k.dim) == std::tie(v.batch, v.rows, v.heads, q.dim),
          "k must match q's dim, and v be alike but for its dim.");
  require(std::tie(out.batch, out.rows, out.heads, out.dim) ==
              std::tie(q.batch, q.rows, q.heads, v.dim),
          "out must have the shape of q, with the dim of v.");
  require(k.heads > 0 && q.heads % k.heads == 0 && q.dim > 0 && v.dim > 0,
          "heads must be a whole multiple of kv_heads, and the dims at least 1.");
  require(!call.cu_seqlens_q || (q.batch == 1 && call.sequences > 0 && call.sequences < kMaxLength),
          "A ragged q is a batch of one, and needs `sequences`.");
  require(call.page_table || k.batch == (call.cu_seqlens_k ? 1 : batch_of(call)),
          "k must match q's batch, or be a batch of one if it is ragged.");
}

inline bool is_view_of(const Tensor& v, const Tensor& k) {
  return k.batch * k.rows == 0 ||
         (v.data == k.data && (k.batch == 1 || v.batch_stride == k.batch_stride) &&
          (k.rows == 1 || v.row_stride == k.row_stride) &&
          (k.heads == 1 || v.head_stride == k.head_stride));
}

inline void check_options(const Call& call) {
  require(call.kv_lens ? !call.cu_seqlens_k : !call.cu_seqlens_q == !call.cu_seqlens_k,
          "A ragged batch needs cu_seqlens_q, and either cu_seqlens_k or kv_lens.");
  const i64 page_size = call.k.rows;
  require(
      !call.page_table || (call.kv_lens && call.max_pages > 0 && call.max_pages <= kMaxLength &&
                           page_size > 0 && page_size <= 256 && !(page_size & (page_size - 1))),
      "A page table needs kv_lens, max_pages, and a page size that is a power of two up to 256.");
  require(std::max(call.q.rows, key_capacity(call)) <= kMaxLength,
          "Lengths are limited to 2^29 tokens.");
  require(call.max_seqlen_q.value_or(0) >= 0 && call.max_seqlen_k.value_or(0) >= 0,
          "max_seqlen_q and max_seqlen_k must not be negative.");
  require(call.window_left >= -1 && call.window_right >= -1,
          "A side of the window is 0 or more, or -1 for no limit.");
  require(std::abs(call.scale.value_or(1)) < 1e38 &&
              std::isfinite(call.q_scale + call.k_scale + call.v_scale),
          "The scales must be finite.");
  require(call.softcap == 0 || (call.softcap > 1e-30 && call.softcap < 1e30),
          "softcap must be a positive number or 0.");
  require(!call.fp16_accumulate || call.q.dtype == Dtype::kFp16, "fp16_accumulate needs fp16.");
  const i64 side = call.draft_mask.side;
  require(!call.draft_mask.data || (call.kv_lens && side >= 0 && side <= kMaxLength &&
                                    (call.cu_seqlens_q || side == call.q.rows)),
          "A draft mask needs kv_lens and, without cu_seqlens_q, the rows of q as its side.");
  const bool scaled = call.k_scales || call.v_scales || call.k_scale != 1 || call.v_scale != 1;
  require(!scaled || call.k.element_bytes() == 1, "k_scale and v_scale are for 8-bit caches.");
  require((!call.q_scales && call.q_scale == 1) || call.q.element_bytes() == 1,
          "q_scale is for e4m3 queries.");
}

inline void check_mask_and_bias(const Call& call) {
  auto broadcasts = [&](const PairShape& shape) {
    auto fits = [](i64 size, i64 wanted) { return size == wanted || size == 1; };
    return fits(shape.batch, call.q.batch) && fits(shape.heads, call.q.heads) &&
           fits(shape.rows, call.q.rows) && fits(shape.columns, call.k.rows);
  };
  require(!(call.mask.data || call.bias.data) || !(call.cu_seqlens_q || call.kv_lens),
          "mask and bias are for dense batches, without a cache.");
  require(!call.mask.data || broadcasts(call.mask.shape),
          "The mask must broadcast to [batch, heads, q_len, kv_len].");
  require(
      !call.bias.data || (broadcasts(call.bias.shape) && call.bias.shape.columns == call.k.rows),
      "The bias must broadcast to [batch, heads, q_len], and have a column for each key.");
}

// For a call that has queries.
inline Problem problem_of(const Call& call) {
  check_tensors(call);
  check_options(call);
  check_mask_and_bias(call);
  const Tensor &q = call.q, &k = call.k;
  const bool ragged = call.cu_seqlens_q, cached = call.kv_lens;
  auto hinted = [](bool applies, std::optional<i64> hint, i64 limit) {
    return applies && hint ? std::min(length_class(std::min(*hint, limit)), limit) : limit;
  };
  auto side = [](i64 keys) { return keys < 0 ? kMaxLength : std::min(keys, kMaxLength); };

  Problem p = {};
  p.dtype = call.out.dtype, p.kv_dtype = k.dtype;
  p.batch = batch_of(call), p.heads = q.heads, p.kv_heads = k.heads;
  // Without a hint, a step over a cache has at most this many, if every sequence has a query.
  const i64 most_queries = cached ? std::max<i64>(q.rows - p.batch + 1, 1) : q.rows;
  p.seqlen = std::max<i64>(hinted(ragged, call.max_seqlen_q.value_or(most_queries), q.rows), 1);
  p.kv_len = hinted(ragged || cached, call.max_seqlen_k, key_capacity(call));
  p.head_dim = q.dim, p.value_dim = call.v.dim;
  p.causal = call.causal || call.window_right == 0;
  p.left = side(call.window_left), p.right = p.causal ? 0 : side(call.window_right);
  const bool window = p.left < kMaxLength || (!p.causal && p.right < kMaxLength);
  p.page_size = call.page_table ? k.rows : 0, p.tokens = ragged ? q.rows : 0;
  p.features = window * kWindowFeature | (call.softcap != 0) * kSoftcapFeature |
               bool(call.alibi_slopes) * kAlibiFeature | bool(call.sinks) * kSinksFeature;
  p.features |= bool(call.mask.data) * kMaskFeature;
  if (call.bias.data) p.features |= kBiasFeature | call.bias_is_fp32 * kFp32BiasFeature;
  p.features |= bool(call.draft_mask.data) * kDraftMaskFeature;
  p.features |= (q.element_bytes() == 1) * kFp8QueriesFeature;
  p.fp16_accumulate = call.fp16_accumulate, p.negative_scale = call.scale.value_or(1) < 0;
  p.cached = cached;
  if (cached && q.dim > std::max(kMaxHeadDim, call.v.dim)) {
    p.features |= kLatentFeature;
    require(is_view_of(call.v, k),
            "These head dims are for latent attention, where v is a view of k's first columns.");
  }
  require(q.batch * ceil_div(q.rows, 16) + ragged * p.batch <= kMaxRowBlocks / p.heads,
          "A call is limited to 2^30 blocks of 16 query rows.");
  return p;
}

}  // namespace attntune
