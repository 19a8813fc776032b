#pragma once

// What the tests of FP8 share.

#include <heddle/backends/attention/qkv_attention.h>
#include <heddle/tests/support/targets.h>

namespace heddle::testing {

namespace gemm = backends::gemm;

inline double relative_error(const Tensor& actual, const Tensor& expected) {
  return ((actual.to(torch::kDouble) - expected).norm() / expected.to(torch::kDouble).norm()).item<double>();
}

inline gemm::Float8Copies empty_copies(const Tensor& matrix, torch::ScalarType type, bool scales_rows = false) {
  gemm::Float8Copies copies{gemm::empty_float8(matrix, type, scales_rows),
                            gemm::empty_transposed_float8(matrix, type, scales_rows)};
  for (const Tensor& values : {copies.plain.values, copies.transposed.values}) values.view(torch::kByte).fill_(0x7F);
  return copies;
}

inline void expect_same_bytes(const gemm::Float8Matrix& actual, const gemm::Float8Matrix& expected) {
  EXPECT_TRUE(actual.scales.equal(expected.scales));
  EXPECT_TRUE(actual.values.view(torch::kByte).equal(expected.values.view(torch::kByte)));
}

inline void expect_copies_of(const Tensor& floats, const gemm::Float8Copies& actual, torch::ScalarType type) {
  const gemm::Float8Copies expected = empty_copies(as_matrix(floats), type);
  gemm::compose_quantize(as_matrix(floats), expected);
  if (actual.plain.values.defined()) expect_same_bytes(actual.plain, expected.plain);
  if (actual.transposed.values.defined()) expect_same_bytes(actual.transposed, expected.transposed);
}

/// Freezes all but a module's adapters, and returns those, with values as after some training.
inline Tensors with_trained_adapters(torch::nn::Module& module) {
  freeze_all_but_lora(module);
  Tensors adapters;
  for (const Tensor& parameter : module.parameters()) {
    if (!parameter.requires_grad()) continue;
    parameter.detach().normal_(0, 0.05);
    adapters.push_back(parameter);
  }
  return adapters;
}

inline auto float8_targets() {
  return ::testing::Values(Target{torch::kCPU, torch::kBFloat16}, Target{torch::kCUDA, torch::kBFloat16});
}

class Float8 : public OnTarget {
 protected:
  void SetUp() override {
    OnTarget::SetUp();
    if (IsSkipped()) return;
    if (const std::string lack = gemm::lack_of_float8(GetParam().device); !lack.empty())
      GTEST_SKIP() << kDoesNotApply << lack;
  }

  [[nodiscard]] static bool is_gpu() { return GetParam().device == torch::kCUDA; }
  [[nodiscard]] static Tensor normal(at::IntArrayRef sizes) { return torch::randn(sizes, GetParam().options()); }
  [[nodiscard]] static Tensor master(at::IntArrayRef sizes) {
    return (torch::randn(sizes, GetParam().device) / std::sqrt(sizes.back())).requires_grad_();
  }

  static AttentionSettings causal_attention() { return {.backend = "chunked", .band = {.right = 0}}; }

  static Evaluation run(torch::ScalarType type, const TensorFunction& function, const Tensors& inputs,
                        Tensors incoming = {}) {
    const auto guarded = [&](const Tensors& given) {
      const AutocastGuard autocast(GetParam().device, type);
      return function(given);
    };
    return evaluate(guarded, inputs, std::move(incoming));
  }

  /// Rounds to a type under one scale that fits the largest number, and returns float64.
  static Tensor rounded(const Tensor& tensor, torch::ScalarType type) {
    const Tensor scale = tensor.detach().abs().max().to(torch::kFloat).log2().ceil().exp2() / 64;
    return (tensor.detach().to(torch::kFloat) / scale).to(type).to(torch::kDouble) * scale;
  }

  // A GPU takes FP8 only where the layer is large enough to gain.
  int64_t tokens_ = is_gpu() ? 1203 : 37;
  int64_t width_ = is_gpu() ? 1168 : 24;
  int64_t hidden_ = is_gpu() ? 1552 : 40;
};

}  // namespace heddle::testing
