// Causal attention on a GPU, on a stream of the caller's. Any C++ compiler builds it.
#include <cuda_runtime_api.h>
#include <tilewise/attention.h>

#include <bit>
#include <cstdio>
#include <stdexcept>
#include <vector>

namespace {

constexpr std::int64_t kTokens = 100;
constexpr std::int64_t kDim = 64;
constexpr std::size_t kBytes = kTokens * kDim * sizeof(std::uint16_t);
constexpr int kSkipped = 77;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// A bfloat16 is the upper half of a float.
std::uint16_t narrow(float value) { return std::bit_cast<std::uint32_t>(value) >> 16; }
float widen(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

// [batch, tokens, heads, dim], with every element of token t set to t * step.
tilewise::Tensor ramp(float step, cudaStream_t stream) {
  std::vector<std::uint16_t> values;
  for (int token = 0; token < kTokens; ++token) {
    values.insert(values.end(), kDim, narrow(static_cast<float>(token) * step));
  }
  void* data = nullptr;
  check(cudaMallocAsync(&data, kBytes, stream));
  check(cudaMemcpyAsync(data, values.data(), kBytes, cudaMemcpyHostToDevice, stream));
  return tilewise::Tensor::contiguous(data, tilewise::DType::kBFloat16, {1, kTokens, 1, kDim},
                                      tilewise::Device::cuda(0));
}

// All scores are equal and value t is t, so query t gets the mean of 0 to t.
float last_output() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream));
  const tilewise::Inputs inputs{.q = ramp(0, stream), .k = ramp(0, stream), .v = ramp(1, stream)};
  const tilewise::Outputs outputs{.out = ramp(0, stream)};
  const tilewise::Options options{.causal = true};

  tilewise::Resources resources{
      .stream = stream,
      .workspace_bytes = tilewise::attention_workspace_bytes(inputs, outputs, options)};
  check(cudaMallocAsync(&resources.workspace, resources.workspace_bytes, stream));
  tilewise::attention(inputs, outputs, options, resources);

  std::vector<std::uint16_t> out(kTokens * kDim);
  check(cudaMemcpyAsync(out.data(), outputs.out.data, kBytes, cudaMemcpyDeviceToHost, stream));
  for (void* data :
       {inputs.q.data, inputs.k.data, inputs.v.data, outputs.out.data, resources.workspace}) {
    if (data != nullptr) check(cudaFreeAsync(data, stream));
  }
  check(cudaStreamSynchronize(stream));
  check(cudaStreamDestroy(stream));
  return widen(out.back());
}

}  // namespace

int main() {
  if (int gpus = 0; cudaGetDeviceCount(&gpus) != cudaSuccess) {
    std::puts("There is no GPU.");
    return kSkipped;
  }
  try {
    const float last = last_output();
    std::printf("last output %g\n", last);
    return last == 49.5F ? 0 : 1;
  } catch (const tilewise::UnsupportedError& error) {
    std::puts(error.what());
    return kSkipped;
  }
}
