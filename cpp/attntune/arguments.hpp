// Fills in a kernel's one argument, as attntune/backends/families/launch.py does.
#pragma once
#include "driver.hpp"
#include "lookup.hpp"
#include "mask.hpp"
#include "params.hpp"

namespace attntune {

inline Divisor divisor_of(i64 value) {
  std::uint32_t shift = 31;
  while ((value - 1) >> (shift - 31)) ++shift;
  const std::uint64_t multiplier = ((std::uint64_t{1} << shift) + value - 1) / value;
  return {static_cast<std::uint32_t>(value), static_cast<std::uint32_t>(multiplier), shift};
}

inline std::uint64_t address_of(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer);
}

// The stride of an axis of size 1 does not matter.
inline StridedTensor strided(const Tensor& tensor, i64 alignment_bytes) {
  const StridedTensor result = {
      static_cast<i64>(address_of(tensor.data)), tensor.batch > 1 ? tensor.batch_stride : 0,
      tensor.rows > 1 ? tensor.row_stride : 0, tensor.heads > 1 ? tensor.head_stride : 0};
  const i64 size = tensor.element_bytes();
  const i64 all = result.batch_stride | result.row_stride | result.head_stride;
  require(tensor.data, "A tensor has no memory.");
  require(all >= 0 && all < (i64{1} << 40) / size && result.row_stride < (i64{1} << 32) / size,
          "A stride is negative or too large. Pass a dense copy.");
  require((result.values | all * size) % alignment_bytes == 0,
          "A tensor's rows must be 16-byte aligned. Pass a dense copy.");
  return result;
}

// A `clipped` map has the rows and the two axes that kernels/attention/hopper_tile.cuh explains.
inline void encode_map(void* map, const Tensor& tensor, Box box, bool clipped) {
  using u64 = std::uint64_t;
  auto bytes = [&](i64 size, i64 stride) {
    return static_cast<u64>(2 * (size > 1 ? stride : ceil_div(tensor.dim, 8) * 8));
  };
  u64 sizes[] = {u64(tensor.dim), u64(tensor.rows), u64(tensor.heads), u64(tensor.batch),
                 u64{1} << 30};
  u64 strides[] = {bytes(tensor.rows, tensor.row_stride), bytes(tensor.heads, tensor.head_stride),
                   bytes(tensor.batch, tensor.batch_stride), u64{1} << 34};
  if (clipped) {
    sizes[1] = kMaxLength, sizes[2] = u64{1} << 30;
    strides[0] *= tensor.rows > 1, strides[1] = 16;
  }
  const std::uint32_t sides[] = {box.columns, box.rows, 1, 1, 1}, steps[] = {1, 1, 1, 1, 1};
  const int swizzle = box.columns == 64 ? driver::kSwizzle128 : driver::kSwizzle64;
  driver::api().encode_tensor_map(map, driver::kUint16, clipped ? 5 : 4, tensor.data, sizes,
                                  strides, sides, steps, 0, swizzle, driver::kPromote128, 0);
}

inline void put_operands(Params& params, const Call& call, const Problem& problem,
                         const Kernel& kernel) {
  Tensor q = call.q, k = call.k, v = call.v, out = call.out;
  // A map cannot be empty; the kernel only loads from past its end.
  if (k.empty()) k = v = Tensor::dense(q.data, q.dtype, 1, 1, 1, q.dim);
  for (Tensor* ragged : {&q, &out, &k, &v}) {
    if (ragged == &k || ragged == &v ? call.cu_seqlens_k : call.cu_seqlens_q) {
      ragged->batch = problem.batch, ragged->batch_stride = 0;
    }
  }
  const i64 alignment = kernel.alignment_bytes;
  params.q = strided(q, alignment), params.k = strided(k, alignment);
  params.v = strided(v, alignment), params.out = strided(out, alignment);
  if (kernel.kv_box.rows == 0) return;
  const bool clipped =
      std::holds_alternative<QueueRule>(kernel.rule) || problem.variant().variable_lengths;
  encode_map(params.k_map, k, kernel.kv_box, clipped);
  encode_map(params.v_map, v, kernel.kv_box, clipped);
  if (kernel.q_box.rows == 0) return;
  encode_map(params.q_map, q, kernel.q_box, clipped);
  encode_map(params.out_map, out, kernel.out_box, clipped);
}

inline void put_mask(Params& params, const BlockMask& mask) {
  const MaskLayout layout = MaskLayout::of(mask.shape);
  params.mask_bits = address_of(mask.data);
  params.mask_cells = params.mask_bits + layout.cells_at();
  params.mask_index = params.mask_bits + layout.index_at();
  params.mask_query_bands = int(layout.query_bands), params.mask_key_bands = int(layout.key_bands);
  params.mask_batch_stride = mask.shape.batch > 1 ? int(mask.shape.heads) : 0;
  params.mask_head_stride = mask.shape.heads > 1;
}

inline void put_bias(Params& params, const Call& call, const Kernel& kernel) {
  // With the axes of q, and in 16-bit columns, of which a float32 takes two.
  const PairTensor& bias = call.bias;
  const i64 width = call.bias_is_fp32 ? 2 : 1;
  Tensor columns = call.q;
  columns.data = bias.data, columns.dim = width * bias.shape.columns;
  columns.batch_stride = bias.shape.batch > 1 ? width * bias.batch_stride : 0;
  columns.row_stride = bias.shape.rows > 1 ? width * bias.row_stride : 0;
  columns.head_stride = bias.shape.heads > 1 ? width * bias.head_stride : 0;
  const StridedTensor own = strided(columns, std::max(kernel.alignment_bytes, 2 * width));
  params.bias = {own.values, own.batch_stride / width, own.row_stride / width,
                 own.head_stride / width};
  if (kernel.q_box.rows == 0 || columns.empty()) return;
  const TileRule& tiles = std::get<TileRule>(kernel.rule);
  const i64 rows = own.row_stride ? tiles.warps * tiles.slab_rows : kSharedBiasRows;
  const Box box = {unsigned(rows), unsigned(kBiasPanelColumns)};
  encode_map(params.bias_map, columns, box, false);
}

inline void put_schedule(Params& params, const Problem& problem, const Rule& rule,
                         const Grid& grid) {
  params.group = divisor_of(problem.group());
  if (const TileRule* tiles = std::get_if<TileRule>(&rule)) {
    params.tile_order = tiles->dynamic_order, params.l2_group_bytes = int(tiles->l2_group_bytes);
    return;
  }
  params.by_kv_heads = divisor_of(problem.kv_heads);
  params.splits = int(grid.splits), params.split_budget = int(grid.split_budget);
  if (const QueueRule* queue = std::get_if<QueueRule>(&rule)) {
    params.l2_group_bytes = int(queue->l2_group_bytes);
    return;
  }
  params.parts = divisor_of(grid.parts), params.tasks = divisor_of(grid.tasks);
  params.split_rounds = divisor_of(std::get<SplitRule>(rule).split_rounds);
}

inline void put_options(Params& params, const Call& call, const Problem& p) {
  params.batch = int(p.batch), params.heads = int(p.heads), params.kv_heads = int(p.kv_heads);
  params.q_len = int(call.q.rows), params.max_q_len = int(p.seqlen);
  params.kv_len = call.page_table && call.k.batch == 0 ? 0 : int(key_capacity(call));
  params.max_kv_len = int(p.kv_len), params.pages = int(call.k.batch);
  params.causal = p.causal, params.window_left = int(p.left), params.window_right = int(p.right);

  const double scale = std::abs(call.scale.value_or(std::pow(double(p.head_dim), -0.5)));
  // A scale of 0 would turn a masked score into NaN.
  const double gain = call.softcap ? call.softcap : scale;
  params.scale_log2 = float(std::max((call.bias.data ? 1 : gain) / std::log(2.0), 1e-30));
  params.score_gain = call.bias.data ? float(gain) : 0;
  params.softcap_gain = float(scale / (call.softcap ? call.softcap : 1));
  params.q_scale = call.q_scale, params.k_scale = call.k_scale, params.v_scale = call.v_scale;
  params.page_table_stride = call.page_table ? call.max_pages : 0;
  params.alibi_batch_stride = call.alibi_batch_stride;
  params.sinks_are_fp32 = call.sinks && call.sinks_are_fp32;

  params.lse = address_of(call.lse);
  params.cu_seqlens_q = address_of(call.cu_seqlens_q),
  params.cu_seqlens_k = address_of(call.cu_seqlens_k);
  params.kv_lens = address_of(call.kv_lens), params.page_table = address_of(call.page_table);
  params.sinks = address_of(call.sinks), params.alibi_slopes = address_of(call.alibi_slopes);
  params.q_scales = address_of(call.q_scales);
  params.k_scales = address_of(call.k_scales), params.v_scales = address_of(call.v_scales);
  if (const DraftMask& drafts = call.draft_mask; drafts.data) {
    params.draft_mask = address_of(drafts.data), params.draft_side = int(drafts.side);
    params.draft_batch_stride = drafts.batch_stride, params.draft_row_stride = drafts.row_stride;
    params.draft_column_stride = drafts.column_stride;
  }
}

}  // namespace attntune
