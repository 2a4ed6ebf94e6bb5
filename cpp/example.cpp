// A dense prefill, a ragged one and a paged decode, in the type and head dims of the table's first
// entry. It prints each one's kernel, its output's checksum, and the host's time for a launch.
//
//   c++ -std=c++17 -O2 example.cpp -o example -ldl && ./example [FOLDER] [LAUNCHES TO TIME]
#include <chrono>
#include <cstdio>
#include <cstdlib>

#include "attntune/attntune.hpp"

using attntune::Call;
using attntune::i64;
using attntune::Tensor;
using attntune::driver::Function;

// A program that uses the CUDA runtime would call cudaSetDevice() and cudaMalloc() in their place.
void open_gpu() {
  void* context = nullptr;
  Function<unsigned>("cuInit")(0);
  Function<void**, int>("cuDevicePrimaryCtxRetain")(&context, 0);
  Function<void*>("cuCtxSetCurrent")(context);
}

template <class T>
T* upload(const std::vector<T>& values) {
  void* address = nullptr;
  const std::size_t bytes = values.size() * sizeof(T);
  Function<void**, std::size_t>("cuMemAlloc_v2")(&address, bytes);
  Function<void*, const void*, std::size_t>("cuMemcpyHtoD_v2")(address, values.data(), bytes);
  return static_cast<T*>(address);
}

void synchronize() { Function<>("cuCtxSynchronize")(); }

// As either 16-bit type, its values are of both signs and a little under 1 or 2 in size.
Tensor scrambled(attntune::Dtype dtype, i64 batch, i64 rows, i64 heads, i64 dim, unsigned seed) {
  std::vector<std::uint16_t> bits(batch * rows * heads * dim);
  for (std::uint32_t i = 0; i < bits.size(); ++i) {
    bits[i] = std::uint16_t(0x3f00 | ((i + seed) * (i + seed) * 2654435761u >> 16 & 0x807f));
  }
  return Tensor::dense(upload(bits), dtype, batch, rows, heads, dim);
}

Call call_like(const attntune::Problem& p, i64 batch, i64 q_rows, i64 kv_batch, i64 kv_rows) {
  constexpr i64 kHeads = 4, kKvHeads = 2;
  Call call;
  call.q = scrambled(p.dtype, batch, q_rows, kHeads, p.head_dim, 1);
  call.k = scrambled(p.dtype, kv_batch, kv_rows, kKvHeads, p.head_dim, 2);
  call.v = scrambled(p.dtype, kv_batch, kv_rows, kKvHeads, p.value_dim, 3);
  call.out = scrambled(p.dtype, batch, q_rows, kHeads, p.value_dim, 4);
  call.causal = true;
  return call;
}

void run(const attntune::Dispatcher& dispatcher, const char* name, const Call& call, int launches) {
  const std::size_t bytes = dispatcher.workspace_bytes(call);
  const attntune::Workspace workspace = {upload(std::vector<char>(bytes + 1)), bytes};
  dispatcher.launch(call, workspace);

  std::string out(2 * call.out.batch * call.out.batch_stride, '\0');
  synchronize();
  Function<void*, const void*, std::size_t>("cuMemcpyDtoH_v2")(out.data(), call.out.data,
                                                               out.size());
  std::printf("%s: crc32 %08x from %s\n", name, attntune::crc32_of(out),
              dispatcher.choose(call).kernel->config);
  if (launches <= 0) return;

  const auto began = std::chrono::steady_clock::now();
  for (int i = 0; i < launches; ++i) dispatcher.launch(call, workspace);
  const std::chrono::duration<double, std::micro> took = std::chrono::steady_clock::now() - began;
  synchronize();
  std::printf("  %.1f us of host time a launch\n", took.count() / launches);
}

int main(int count, char** arguments) try {
  open_gpu();
  const attntune::Dispatcher dispatcher(count > 1 ? arguments[1] : ".");
  const int launches =
      count > 2 ? std::atoi(arguments[2]) : 500;  // too few to fill the GPU's queue
  const attntune::Table& table = dispatcher.table();
  if (dispatcher.borrowed()) {
    std::fprintf(stderr, "The table was tuned on the %s, and may be slower on this GPU.\n",
                 table.gpu.name.data());
  }
  attntune::require(table.entries.size, "This folder's kernels run from Python only.");
  const attntune::Problem& like = table.entries[0].key;

  run(dispatcher, "dense", call_like(like, 2, 150, 2, 150), launches);

  Call ragged = call_like(like, 1, 200, 1, 200);
  ragged.sequences = 3, ragged.max_seqlen_q = ragged.max_seqlen_k = 130;
  ragged.cu_seqlens_q = ragged.cu_seqlens_k = upload<int>({0, 130, 135, 200});
  run(dispatcher, "ragged", ragged, launches);

  const auto paged =
      std::find_if(table.routes.begin(), table.routes.end(),
                   [](const attntune::Route& route) { return route.variant.page_size; });
  const i64 page_size = paged->variant.page_size, pages = 2 * 1024 / page_size;
  std::vector<int> backwards(pages);
  for (i64 i = 0; i < pages; ++i) backwards[i] = int(pages - 1 - i);
  Call decode = call_like(like, 2, 1, pages, page_size);
  decode.page_table = upload(backwards), decode.max_pages = pages / 2;
  decode.kv_lens = upload<int>({1000, 77});
  run(dispatcher, "decode", decode, launches);
} catch (const attntune::Error& error) {
  std::fprintf(stderr, "Error: %s\n", error.what());
  return 1;
}
