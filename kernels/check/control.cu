// The fixed control: its time tells a slower machine from a slower attention kernel.
//
// Each thread runs one chain of dependent multiply-adds. No compiler can shorten it and it draws
// little power, so its time follows only the SM clock and whoever else has the GPU. It includes
// nothing, because any edit to it ends the comparison with earlier nights.

struct ControlParams {
  float* out;  // one for each thread of a block
  float gain;
  int steps;
};

extern "C" __global__ void control(const ControlParams params) {
  float value = static_cast<float>(threadIdx.x);
#pragma unroll 64
  for (int step = 0; step < params.steps; ++step) value = fmaf(value, params.gain, 1.f);
  params.out[threadIdx.x] = value;
}
