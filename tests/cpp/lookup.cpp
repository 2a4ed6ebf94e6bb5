// For each call on stdin, prints the lookup's answer and the kernel's argument. Needs no driver.
#include <cstddef>
#include <cstdio>
#include <iostream>

#include "attntune/attntune.hpp"

using namespace attntune;

i64 number() {
  i64 value = 0;
  std::cin >> value;
  return value;
}

template <class T>
const T* pointer() {
  return reinterpret_cast<const T*>(number());
}

Tensor tensor() {
  const void* data = pointer<void>();
  const i64 values[] = {number(), number(), number(), number(), number()};
  return Tensor::dense(data, Dtype(values[0]), values[1], values[2], values[3], values[4]);
}

Call call() {
  Call c;
  c.q = tensor(), c.k = tensor(), c.v = tensor(), c.out = tensor();
  if (c.v.dim < c.k.dim) {  // a latent cache, whose values are a view of its keys
    c.v = c.k, c.v.dim = c.out.dim;
  }
  c.causal = number(), c.window_left = number(), c.window_right = number(), c.softcap = number();
  if (const i64 eighths = number()) c.scale = eighths / 8.0;
  if (const i64 hint = number(); hint >= 0) c.max_seqlen_q = hint;
  if (const i64 hint = number(); hint >= 0) c.max_seqlen_k = hint;
  c.sequences = number(), c.max_pages = number();
  c.cu_seqlens_q = pointer<int>(), c.cu_seqlens_k = pointer<int>();
  c.kv_lens = pointer<int>(), c.page_table = pointer<int>(), c.sinks = pointer<void>();
  c.alibi_slopes = pointer<float>();
  c.draft_mask = {pointer<bool>(), number(), number()};
  c.draft_mask.row_stride = c.draft_mask.side, c.alibi_batch_stride = int(number());
  return c;
}

int main() {
  for (i64 count = number(); count > 0; --count) {
    const Gpu& listed = kTables[number()].gpu;
    const Gpu gpu = {listed.name, listed.compute_capability, number()};
    const Call asked = call();
    const Table& table = *table_for(kTables, gpu);
    const Problem problem = problem_of(asked);
    const Choice choice = look_up(table, problem, gpu);
    if (!choice.kernel) {
      puts(choice.match == Match::kUnsafe ? "unsafe" : "none");
      continue;
    }
    const Grid grid = grid_of(choice.kernel->rule, problem, gpu.sm_count);
    Params params = {};
    put_schedule(params, problem, choice.kernel->rule, grid);
    put_options(params, asked, problem);
    const char* matches[] = {"exact", "nearest", "default"};
    const char* scalars = reinterpret_cast<const char*>(&params.lse);
    printf("%s %s %s %ld %ld %ld %u\n", matches[int(choice.match)], choice.kernel->config,
           choice.entry ? choice.entry->study : "-", grid.blocks, grid.counters,
           grid.workspace_bytes,
           crc32_of({scalars, offsetof(Params, q_map) - offsetof(Params, lse)}));
  }
}
