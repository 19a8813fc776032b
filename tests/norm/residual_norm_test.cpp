#include <heddle/tests/support/layer_formulas.h>
#include <heddle/tests/support/operation_suite.h>

namespace heddle::testing {
namespace {

Tensors sum_and_norm(const Tensor& sum, const Tensors& x, NormType type) {
  return {sum, type == NormType::kLayer ? torch::layer_norm(sum, x[2].sizes(), x[2], x[3], 1e-3)
                                        : rms_formula(sum, x[2], 1e-3) + x[3]};
}

template <NormType kType>
struct ResidualCase {
  static constexpr int64_t kWidth = kType == NormType::kLayer ? 12 : 7;

  static Tensors inputs(const Target& target) {
    return leaves_of(target, {{2, 3, kWidth}, {2, 3, kWidth}, {kWidth}, {kWidth}});
  }
  static Tensors ours(const Tensors& x) {
    const ResidualNormOutputs outputs = fused_residual_norm({x[0], x[1]}, {x[2], x[3], kType, 1e-3});
    return {outputs.sum, outputs.normed};
  }
  static Tensors formula(const Tensors& x) { return sum_and_norm(x[0] + x[1], x, kType); }
};

INSTANTIATE_TYPED_TEST_SUITE_P(Cpu_ResidualLayerNorm, FusedOperationTest, OnCpu<ResidualCase<NormType::kLayer>>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cuda_ResidualLayerNorm, FusedOperationTest, OnCuda<ResidualCase<NormType::kLayer>>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cpu_ResidualRmsNorm, FusedOperationTest, OnCpu<ResidualCase<NormType::kRms>>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cuda_ResidualRmsNorm, FusedOperationTest, OnCuda<ResidualCase<NormType::kRms>>);

class ResidualNorm : public OnTarget {};

INSTANTIATE_TEST_SUITE_P(Every, ResidualNorm, ::testing::ValuesIn(every_type()), target_name);

TEST_P(ResidualNorm, DropsWhatTheSumAloneDropsAtAnyWidth) {
  constexpr double kRate = 0.25;
  for (const auto& [rows, width] : {std::pair{5000, 20}, {50, 577}, {7, 4096}, {3, 8192}, {3, 8200}}) {
    SCOPED_TRACE(width);
    const Tensors x = leaves_of(GetParam(), {{rows, width}, {rows, width}, {width}, {width}});
    const Tensor ones = torch::ones_like(x[0]);
    const Tensor dropout_mask =
        evaluate([&](const Tensors&) { return Tensors{Residual{ones * 0, ones, kRate}.sum() != 0}; }, {ones})
            .outputs[0];
    EXPECT_NEAR(dropout_mask.to(torch::kDouble).mean().item<double>(), 1 - kRate, 0.02);
    const auto ours = [&](const Tensors& in) {
      const ResidualNormOutputs outputs =
          fused_residual_norm({in[0], in[1], kRate}, {in[2], in[3], NormType::kLayer, 1e-3});
      return Tensors{outputs.sum, outputs.normed};
    };
    expect_accurate(
        ours,
        [&](const Tensors& in) {
          return sum_and_norm(in[0] + (in[1] * dropout_mask / (1 - kRate)), in, NormType::kLayer);
        },
        x);
  }
}

TEST_P(ResidualNorm, GivesEachOutputAGradientOfItsOwn) {
  using Case = ResidualCase<NormType::kLayer>;
  const Tensors x = Case::inputs(GetParam());
  for (const Tensor& parameter : {x[2], x[3]}) parameter.requires_grad_(false);
  for (const size_t output : {0, 1}) {
    expect_accurate([&](const Tensors& in) { return Tensors{Case::ours(in)[output]}; },
                    [&](const Tensors& in) { return Tensors{Case::formula(in)[output]}; }, x);
  }
}

TEST_P(ResidualNorm, KeepsAFloat32StreamUnderAutocastWhateverTheUpdatesType) {
  if (GetParam().type == torch::kDouble) GTEST_SKIP() << kDoesNotApply << "autocast leaves float64 alone";
  Tensors x = ResidualCase<NormType::kLayer>::inputs({GetParam().device, torch::kFloat});
  x[1] = x[1].detach().to(GetParam().type).requires_grad_();
  const auto ours = [](const Tensors& in) {
    const AutocastGuard autocast(GetParam().device, torch::kBFloat16);
    const auto [sum, normed, rounded] =
        fused_residual_norm({in[0], in[1]}, {in[2], in[3], NormType::kLayer, 1e-3}, NormedForms::kBoth);
    EXPECT_EQ(normed.scalar_type(), torch::kFloat);
    EXPECT_TRUE(rounded.equal(normed.to(torch::kBFloat16)));
    return Tensors{sum, normed, rounded};
  };
  const auto formula = [](const Tensors& in) {
    Tensors outputs = sum_and_norm(in[0] + in[1], in, NormType::kLayer);
    outputs.push_back(outputs[1].to(in[0].scalar_type() == torch::kDouble ? torch::kDouble : torch::kBFloat16));
    return outputs;
  };
  expect_accurate(ours, formula, x);
}

TEST(ResidualNormErrors, NameTheArgument) {
  const Tensor rows = torch::ones({2, 4});
  EXPECT_FAILS("update must be [2, 4], as stream is, but is [4]", fused_residual_norm({rows, rows[0]}, {rows[0]}));
  EXPECT_FAILS("dropout_p must be", fused_residual_norm({rows, rows, 2}, {rows[0]}));
}

}  // namespace
}  // namespace heddle::testing
