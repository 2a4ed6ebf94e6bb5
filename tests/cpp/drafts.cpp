// Runs one call with a draft mask and FP8 queries. Its arguments are an exported folder and the
// files of test_launcher.py. It prints the output's checksum.
#include "gpu.hpp"

int main(int, char** arguments) {
  open_gpu();
  const Dispatcher dispatcher(arguments[1], /*strict=*/true);

  Call call;
  call.q = Tensor::dense(upload_file(arguments[2]), Dtype::kE4m3, 2, 5, 4, 64);
  call.k = Tensor::dense(upload_file(arguments[3]), Dtype::kE4m3, 8, 16, 2, 64);
  call.v = Tensor::dense(upload_file(arguments[4]), Dtype::kE4m3, 8, 16, 2, 64);
  call.out = Tensor::dense(allocate(2 * 2 * call.q.batch_stride), Dtype::kBf16, 2, 5, 4, 64);
  call.page_table = static_cast<const int*>(upload_file(arguments[5])), call.max_pages = 4;
  call.kv_lens = static_cast<const int*>(upload_file(arguments[6]));
  call.draft_mask = {static_cast<const bool*>(upload_file(arguments[7])), 5, 25, 5};
  call.causal = true, call.q_scale = 0.5;
  const std::size_t bytes = dispatcher.workspace_bytes(call);
  dispatcher.launch(call, {upload(std::string(bytes + 1, '\0')), bytes});
  print_checksum(call);
}
