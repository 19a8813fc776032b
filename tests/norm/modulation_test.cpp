// Norms without weights, and adaLN's scale, shift and gate for each sample.

#include <heddle/tests/support/layer_formulas.h>
#include <heddle/tests/support/operation_suite.h>

#include <random>

namespace heddle::testing {
namespace {

Tensor norm_formula(const Tensor& x, const NormWeights& norm) {
  const Tensor ones = x.new_ones({x.size(-1)});
  Tensor y = norm.type == NormType::kLayer ? torch::layer_norm(x, ones.sizes(), {}, {}, norm.eps)
                                           : rms_formula(x, ones, norm.eps);
  if (norm.weight.defined()) y = y * (norm.weight + (norm.type == NormType::kZeroCenteredRms ? 1 : 0));
  if (norm.bias.defined()) y = y + norm.bias;
  if (norm.scale.defined()) y = y * (1 + norm.scale.unsqueeze(1));
  return norm.shift.defined() ? y + norm.shift.unsqueeze(1) : y;
}

struct AdaptiveNormCase {
  static Tensors inputs(const Target& target) {
    return leaves_of(target, {{2, 3, 12}, {2, 3, 12}, {2, 12}, {2, 12}, {2, 12}});
  }
  static Tensors ours(const Tensors& x) {
    const ResidualNormOutputs outputs = fused_residual_norm({.stream = x[0], .update = x[1], .gate = x[2]},
                                                            {.scale = x[3], .shift = x[4].unsqueeze(1)});
    return {outputs.sum, outputs.normed, fused_norm(x[1])};
  }
  static Tensors formula(const Tensors& x) {
    const Tensor sum = x[0] + (x[2].unsqueeze(1) * x[1]);
    return {sum, norm_formula(sum, {.scale = x[3], .shift = x[4]}), norm_formula(x[1], {})};
  }
};

struct GatedSumCase {
  static Tensors inputs(const Target& target) { return leaves_of(target, {{3, 2, 2, 7}, {3, 2, 2, 7}, {3, 7}}); }
  static Tensors ours(const Tensors& x) { return {Residual{.stream = x[0], .update = x[1], .gate = x[2]}.sum()}; }
  static Tensors formula(const Tensors& x) { return {x[0] + (x[2].unsqueeze(1).unsqueeze(1) * x[1])}; }
};

INSTANTIATE_TYPED_TEST_SUITE_P(Cpu_AdaptiveNorm, FusedOperationTest, OnCpu<AdaptiveNormCase>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cuda_AdaptiveNorm, FusedOperationTest, OnCuda<AdaptiveNormCase>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cpu_GatedSum, FusedOperationTest, OnCpu<GatedSumCase>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cuda_GatedSum, FusedOperationTest, OnCuda<GatedSumCase>);

class Modulated : public OnTarget {};

INSTANTIATE_TEST_SUITE_P(Every, Modulated, ::testing::ValuesIn(every_type()), target_name);

TEST_P(Modulated, PassesARandomSweep) {
  constexpr double kRate = 0.25;
  const Target& target = GetParam();
  std::mt19937 random(2);
  const auto below = [&](int64_t bound) { return static_cast<int64_t>(random() % bound); };
  const auto one_or_all = [&](int64_t samples) { return below(4) == 0 ? int64_t{1} : samples; };
  // There are more rows than blocks in the second, and more samples than blocks in the third.
  const std::vector<std::array<int64_t, 3>> shapes{
      {3, 5, 1152}, {2, 3000, 24}, {5000, 1, 20}, {2, 9, 577}, {2, 2, 8192}};
  for (int round = 0; round < (target.device == torch::kCUDA ? 80 : 10); ++round) {
    const std::array sizes = shapes[round % shapes.size()];
    const auto type = static_cast<NormType>(below(3));
    const double rate = below(3) == 0 ? kRate : 0;
    Tensors x = leaves_of(target, {{sizes.begin(), sizes.end()}, {sizes.begin(), sizes.end()}, {sizes[2]}, {sizes[2]}});
    for (int n = 0; n < 3; ++n) x.push_back(leaves_of(target, {{one_or_all(sizes[0]), sizes[2]}})[0]);
    for (size_t n = 2; n < x.size(); ++n) x[n] = below(3) == 0 ? Tensor() : x[n];
    SCOPED_TRACE(c10::str("round ", round));
    const auto weights = [&](const Tensors& in) { return NormWeights{in[2], in[3], type, 1e-3, in[4], in[5]}; };
    const Tensor ones = torch::ones_like(x[0]);
    const Tensor is_kept =
        evaluate([&](const Tensors&) { return Tensors{Residual{ones * 0, ones, rate}.sum() != 0}; }, {ones}).outputs[0];
    const bool is_sum_alone = round % 4 == 3;
    if (is_sum_alone) std::fill(x.begin() + 2, x.end() - 1, Tensor());
    const auto ours = [&](const Tensors& in) {
      const Residual residual{.stream = in[0], .update = in[1], .dropout_p = rate, .gate = in[6]};
      if (is_sum_alone) return Tensors{residual.sum()};
      const ResidualNormOutputs outputs = fused_residual_norm(residual, weights(in));
      return Tensors{outputs.sum, outputs.normed};
    };
    const auto formula = [&](const Tensors& in) {
      const Tensor dropped = in[1] * is_kept / (1 - rate);
      const Tensor sum = in[0] + (in[6].defined() ? dropped * in[6].unsqueeze(1) : dropped);
      return is_sum_alone ? Tensors{sum} : Tensors{sum, norm_formula(sum, weights(in))};
    };
    expect_accurate(ours, formula, x);
  }
}

TEST_P(Modulated, KeepsAFloat32StreamBesideRoundedModulation) {
  if (GetParam().type == torch::kDouble) GTEST_SKIP() << kDoesNotApply << "autocast leaves float64 alone";
  Tensors x = AdaptiveNormCase::inputs(GetParam());
  x[0] = x[0].detach().to(torch::kFloat).requires_grad_();
  const auto ours = [](const Tensors& in) {
    const AutocastGuard autocast(GetParam().device, torch::kBFloat16);
    const Residual residual{.stream = in[0], .update = in[1], .gate = in[2]};
    const auto [sum, normed, rounded] =
        fused_residual_norm(residual, {.scale = in[3], .shift = in[4]}, NormedForms::kBoth);
    EXPECT_TRUE(rounded.equal(normed.to(torch::kBFloat16)));
    EXPECT_TRUE(residual.sum().equal(sum));
    return Tensors{sum, normed};
  };
  const auto formula = [](const Tensors& in) {
    Tensors outputs = AdaptiveNormCase::formula(in);
    outputs.pop_back();
    return outputs;
  };
  expect_accurate(ours, formula, x);
}

TEST(ModulatedErrors, NameTheArgument) {
  const Tensor x = torch::ones({2, 3, 4});
  EXPECT_FAILS("fused_norm: scale must be [B, E] = [2, 4] or [B, 1, ..., E], but is [3, 4]",
               fused_norm(x, {.scale = x[0]}));
  EXPECT_FAILS("shift must be [B, E]", fused_norm(x, {.shift = x}));
  EXPECT_FAILS("gate must be [B, E]", Residual{.stream = x, .update = x, .gate = x[0][0]}.sum());
  EXPECT_FAILS("gate multiplies the update, but there is none", Residual{.stream = x, .gate = x.select(1, 0)}.sum());
}

}  // namespace
}  // namespace heddle::testing
