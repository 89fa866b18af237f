// Causal attention and its gradients on the CPU.
#include <tilewise/attention.h>

#include <cmath>
#include <cstdio>
#include <vector>

int main() {
  constexpr std::int64_t kTokens = 100;
  constexpr std::int64_t kDim = 64;
  using Floats = std::vector<float>;
  const auto rows = [&](const Floats& values) {  // [batch, tokens, heads, dim]
    return tilewise::Tensor::contiguous(values.data(), tilewise::DType::kFloat32,
                                        {1, kTokens, 1, kDim});
  };

  // All scores are equal and value t is t, so query t gets the mean of 0 to t.
  const Floats ones(kTokens * kDim, 1);
  Floats v(ones.size());
  for (std::int64_t i = 0; i < kTokens * kDim; ++i) v[i] = std::floor(static_cast<float>(i) / kDim);

  Floats out(ones.size());
  Floats lse(kTokens);
  const tilewise::Inputs inputs{.q = rows(ones), .k = rows(ones), .v = rows(v)};
  const tilewise::Outputs outputs{
      .out = rows(out),
      .lse = tilewise::Tensor::contiguous(lse.data(), tilewise::DType::kFloat32, {1, 1, kTokens})};
  const tilewise::Options options{.causal = true};
  tilewise::attention(inputs, outputs, options);

  Floats grad_q(ones.size());
  Floats grad_k(ones.size());
  Floats grad_v(ones.size());
  tilewise::attention_backward(inputs, outputs, {.out = rows(ones)},
                               {.q = rows(grad_q), .k = rows(grad_k), .v = rows(grad_v)}, options);

  std::printf("last output %g, last value's gradient %g\n", out.back(), grad_v.back());
  return std::abs(out.back() - 49.5) < 1e-3 && std::abs(grad_v.back() - 0.01) < 1e-6 ? 0 : 1;
}
