// Runs one call with a mask and a bias. Its arguments are an exported folder and the files of q, k,
// v, the mask and the bias, with the shapes of test_launcher.py. It prints the output's checksum.
#include "gpu.hpp"

int main(int, char** arguments) {
  open_gpu();
  const Dispatcher dispatcher(arguments[1], /*strict=*/true);

  Call call;
  call.q = Tensor::dense(upload_file(arguments[2]), Dtype::kBf16, 2, 9, 4, 64);
  call.k = Tensor::dense(upload_file(arguments[3]), Dtype::kBf16, 2, 200, 2, 64);
  call.v = Tensor::dense(upload_file(arguments[4]), Dtype::kBf16, 2, 200, 2, 64);
  std::string out(2 * 2 * call.q.batch_stride, '\0');
  call.out = Tensor::dense(upload(out), Dtype::kBf16, 2, 9, 4, 64);

  const PairTensor keep = PairTensor::dense(upload_file(arguments[5]), {2, 1, 9, 200});
  const std::size_t mask_bytes = dispatcher.mask_bytes(keep.shape);
  call.mask = dispatcher.pack_mask(keep, {allocate(mask_bytes), mask_bytes});
  call.bias = PairTensor::dense(upload_file(arguments[6]), {1, 4, 9, 200});
  call.bias_is_fp32 = true;
  const std::size_t bytes = dispatcher.workspace_bytes(call);
  dispatcher.launch(call, {upload(std::string(bytes + 1, '\0')), bytes});

  print_checksum(call);

  call.mask.shape.columns = 199;
  try {
    dispatcher.choose(call);
  } catch (const Error& error) {
    std::puts(error.what());
  }
}
