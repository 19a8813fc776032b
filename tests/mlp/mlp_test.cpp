#include <heddle/tests/support/layer_formulas.h>
#include <heddle/tests/support/operation_suite.h>

namespace heddle::testing {
namespace {

struct LinearCase {
  static Tensors inputs(const Target& target) { return leaves_of(target, {{2, 3, 8}, {5, 8}, {5}, {2, 8}, {5, 2}}); }
  static Tensors ours(const Tensors& x) { return {fused_linear(x[0], {x[1], x[2], {x[3], x[4]}})}; }
  static Tensors formula(const Tensors& x) { return {lora_formula(x[0], x[1], x[2], x[3], x[4])}; }
};

struct SwigluCase {
  static Tensors inputs(const Target& target) {
    return leaves_of(target, {{2, 3, 4}, {16, 4}, {16}, {2, 4}, {16, 2}, {4, 8}, {4}, {2, 8}, {4, 2}});
  }
  static Tensors ours(const Tensors& x) {
    return {fused_mlp(x[0], {x[1], x[2], {x[3], x[4]}}, {x[5], x[6], {x[7], x[8]}}, Activation::kSilu, /*gated=*/true)};
  }
  static Tensors formula(const Tensors& x) {
    const Tensors parts = lora_formula(x[0], x[1], x[2], x[3], x[4]).chunk(2, -1);
    return {lora_formula(torch::silu(parts[0]) * parts[1], x[5], x[6], x[7], x[8])};
  }
};

INSTANTIATE_TYPED_TEST_SUITE_P(Cpu_Linear, FusedOperationTest, OnCpu<LinearCase>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cuda_Linear, FusedOperationTest, OnCuda<LinearCase>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cpu_Swiglu, FusedOperationTest, OnCpu<SwigluCase>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cuda_Swiglu, FusedOperationTest, OnCuda<SwigluCase>);

class Mlp : public OnTarget {};

INSTANTIATE_TEST_SUITE_P(Every, Mlp, ::testing::ValuesIn(every_type()), target_name);

TEST_P(Mlp, TakesEveryActivationAndAnyWidth) {
  const std::map<Activation, std::function<Tensor(const Tensor&)>> functions{
      {Activation::kGelu, [](const Tensor& x) { return torch::gelu(x); }},
      {Activation::kGeluTanh, [](const Tensor& x) { return torch::gelu(x, "tanh"); }},
      {Activation::kRelu, [](const Tensor& x) { return x.relu(); }},
      {Activation::kSilu, [](const Tensor& x) { return torch::silu(x); }}};
  for (const auto& entry : functions) {
    for (const int64_t hidden : {64, 37}) {
      const bool gated = (hidden == 64) != (entry.first == Activation::kGelu);
      SCOPED_TRACE(c10::str("activation ", static_cast<int>(entry.first), ", width ", hidden));
      const auto ours = [&](const Tensors& x) { return Tensors{fused_mlp(x[0], {x[1]}, {x[2]}, entry.first, gated)}; };
      const auto formula = [&](const Tensors& x) {
        const Tensors parts = torch::linear(x[0], x[1]).chunk(gated ? 2 : 1, -1);
        return Tensors{torch::linear(gated ? entry.second(parts[0]) * parts[1] : entry.second(parts[0]), x[2])};
      };
      Tensors x = leaves_of(GetParam(), {{70, 24}, {gated ? 2 * hidden : hidden, 24}, {24, hidden}});
      x[0].detach()[0].mul_(30);  // The exponentials must neither overflow nor give NaN.
      expect_accurate(ours, formula, x);
    }
  }
}

TEST_P(Mlp, TakesGeluAsAnEpilogueAndSumsItsBiasesOverManyRows) {
  for (const auto& [rows, hidden, gated] : {std::tuple{2100, 264, false}, {70, 37, false}, {70, 264, true}}) {
    const int64_t expanded = gated ? 2 * hidden : hidden;
    const auto ours = [&, is_gated = gated](const Tensors& x) {
      return Tensors{fused_mlp(x[0], {x[1], x[2]}, {x[3], x[4]}, Activation::kGeluTanh, is_gated)};
    };
    const auto formula = [&, is_gated = gated](const Tensors& x) {
      const Tensors parts = torch::linear(x[0], x[1], x[2]).chunk(is_gated ? 2 : 1, -1);
      const Tensor activated = torch::gelu(parts[0], "tanh");
      return Tensors{torch::linear(is_gated ? activated * parts[1] : activated, x[3], x[4])};
    };
    Tensors x = leaves_of(GetParam(), {{rows, 16}, {expanded, 16}, {expanded}, {16, hidden}, {16}});
    expect_accurate(ours, formula, x);
    x[2] = x[4] = Tensor();
    expect_accurate(ours, formula, x);
  }
}

TEST_P(Mlp, DropsOnlyTheAdaptersInputAndDifferentiatesThatMask) {
  const Tensors x = LinearCase::inputs(GetParam());
  const auto ours = [](const Tensors& in) { return Tensors{fused_linear(in[0], {in[1], in[2], {in[3], in[4], 0.5}})}; };
  const auto formula = [](const Tensors& in) {
    const Tensor dropout_mask = torch::empty(in[0].sizes(), in[0].options().dtype(torch::kBool)).bernoulli_(0.5);
    return Tensors{torch::linear(in[0], in[1], in[2]) + (in[0] * dropout_mask * 2).matmul(in[3].t()).matmul(in[4].t())};
  };
  expect_accurate(ours, formula, x);
}

TEST_P(Mlp, TakesStackedAdaptersOverFrozenWeights) {
  if (c10::elementSize(GetParam().type) > 2) GTEST_SKIP() << kDoesNotApply << "only 16-bit kernels read `blocks`";
  for (const auto& [rows, hidden, rank, down_rank] :
       {std::array<int64_t, 4>{128, 8, 2, 16}, {309, 552, 16, 16}, {150, 264, 6, 10}, {140, 64, 24, 3}}) {
    SCOPED_TRACE(c10::str(rows, " x ", hidden, ", rank ", rank));
    Tensors x = leaves_of(GetParam(), {{rows, 8},
                                       {2 * hidden, 8},
                                       {2 * hidden},
                                       {2 * rank, 8},
                                       {hidden, rank},
                                       {hidden, rank},
                                       {8, hidden},
                                       {down_rank, hidden},
                                       {8, down_rank}});
    for (const size_t weight : {1, 6}) x[weight].requires_grad_(false);
    const auto ours = [](const Tensors& in) {
      const LoraWeights stacked{.down = in[3], .up = torch::block_diag({in[4], in[5]}), .blocks = 2};
      return Tensors{
          fused_mlp(in[0], {in[1], in[2], stacked}, {in[6], {}, {in[7], in[8]}}, Activation::kSilu, /*gated=*/true)};
    };
    const auto formula = [](const Tensors& in) {
      const Tensors parts = lora_formula(in[0], in[1], in[2], in[3], torch::block_diag({in[4], in[5]})).chunk(2, -1);
      return Tensors{lora_formula(torch::silu(parts[0]) * parts[1], in[6], {}, in[7], in[8])};
    };
    expect_accurate(ours, formula, x);
    for (const size_t frozen : {0, 4, 5, 7}) x[frozen].requires_grad_(false);
    expect_accurate(ours, formula, x);
  }
}

TEST(MlpErrors, NameTheArgument) {
  const Tensor x = torch::ones({2, 4});
  EXPECT_FAILS("fused_mlp: contract.weight must be a matrix of 3 columns, but is [4, 6]",
               fused_mlp(x, {torch::ones({6, 4})}, {torch::ones({4, 6})}, Activation::kSilu, /*gated=*/true));
  EXPECT_FAILS("fused_mlp: there is no activation 4", fused_mlp(x, {torch::eye(4)}, {torch::eye(4)}, Activation{4}));
  EXPECT_FAILS("fused_linear: lora.up must have the weight's 6 rows",
               fused_linear(x, {torch::ones({6, 4}), {}, {torch::ones({2, 4}), torch::ones({5, 2})}}));
}

}  // namespace
}  // namespace heddle::testing
