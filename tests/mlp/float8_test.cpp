// FP8: the rounding of a matrix, the kernels against their twins, and the layers against their formulas.

#include <heddle/backends/runtime/kernels.h>
#include <heddle/tests/mlp/float8_fixture.h>

namespace heddle::testing {
namespace {

INSTANTIATE_TEST_SUITE_P(Every, Float8, float8_targets(), target_name);

TEST_P(Float8, RoundsEachNumberToItsNearestAndNeverSaturates) {
  for (const auto& [type, precision] : {std::pair{gemm::kFloat8, 1. / 16}, {gemm::kFloat8Gradient, 1. / 8}}) {
    for (const double outlier : {1., 1e3}) {
      const Tensor matrix = (normal({70, 48}).abs() + 1).copysign(normal({70, 48})) * 1e-5;
      matrix[33][5].mul_(outlier);  // The sample of rows misses it.
      const gemm::Float8Copies copies = empty_copies(matrix, type);
      gemm::quantize(matrix, copies);
      const Tensor decoded = copies.plain.operand().to(torch::kFloat);
      EXPECT_LE((decoded / matrix - 1).abs().max().item<double>(), precision);
      EXPECT_TRUE(copies.transposed.operand().to(torch::kFloat).equal(torch::constant_pad_nd(decoded.t(), {0, 10})));
    }
  }
}

TEST_P(Float8, QuantizesAsTheTwinDoes) {
  if (!is_gpu()) GTEST_SKIP() << kDoesNotApply << "the CPU runs the twin";
  for (const auto& [rows, width] : {std::pair{1, 16}, {130, 144}, {517, 400}, {4200, 2064}}) {
    for (const double outlier : {0., 1., 3e3}) {
      SCOPED_TRACE(c10::str(rows, " x ", width, " with ", outlier));
      const Tensor floats = torch::randn({rows, width}, GetParam().device) * (outlier > 0 ? 1 : 0);
      floats[rows - 1][width - 1].fill_(outlier);
      const Tensor factors = torch::randint(-9, 3, {rows, 1}, floats.options()).exp2();
      for (const auto& [matrix, type, row_factors] : {std::tuple{floats, gemm::kFloat8, Tensor()},
                                                      {floats.to(torch::kBFloat16), gemm::kFloat8, {}},
                                                      {floats.to(torch::kBFloat16), gemm::kFloat8Gradient, {}},
                                                      {floats.to(torch::kBFloat16), gemm::kFloat8Gradient, factors}}) {
        const gemm::Float8Copies actual = empty_copies(matrix, type);
        const gemm::Float8Copies expected = empty_copies(matrix, type);
        const Tensor sum = type == gemm::kFloat8 ? Tensor() : floats.new_empty({width});
        gemm::quantize(matrix, actual, {row_factors, sum});
        gemm::compose_quantize(matrix, expected, {row_factors});
        expect_same_bytes(actual.plain, expected.plain);
        expect_same_bytes(actual.transposed, expected.transposed);
        EXPECT_TRUE(!sum.defined() || sum.allclose(matrix.sum(0, false, torch::kFloat), 1e-5, 1e-3));
      }
    }
  }
}

TEST_P(Float8, ALinearLayerMultipliesTheRoundedOperandsInBothPasses) {
  const Tensors x{normal({tokens_, width_}).requires_grad_(), master({hidden_, width_}), master({hidden_})};
  const Tensor gradient = normal({tokens_, hidden_});
  const Evaluation actual =
      run(gemm::kFloat8, [](const Tensors& in) { return Tensors{fused_linear(in[0], {in[1], in[2]})}; }, x, {gradient});
  const Tensor input = rounded(x[0], gemm::kFloat8);
  const Tensor weight = rounded(x[1], gemm::kFloat8);
  const Tensor incoming = rounded(gradient, gemm::kFloat8Gradient);
  // Rounding to FP8 moves each result by 0.04 or more.
  EXPECT_LT(relative_error(actual.outputs[0], input.mm(weight.t()) + x[2]), 4e-3);
  EXPECT_LT(relative_error(actual.gradients[0], incoming.mm(weight)), 4e-3);
  EXPECT_LT(relative_error(actual.gradients[1], incoming.t().mm(input)), 2e-3);
  EXPECT_LT(relative_error(actual.gradients[2], gradient.sum(0, false, torch::kDouble)), 1e-5);
}

TEST_P(Float8, AnMlpStaysNearBfloat16WithAdaptersAndWithoutScalesForRows) {
  for (const bool gated : {false, true}) {
    for (const bool has_lora : {false, true}) {
      SCOPED_TRACE(c10::str(gated ? "gated" : "plain", has_lora ? " with LoRA" : ""));
      const int64_t rows = gated ? 2 * hidden_ : hidden_;
      const Tensors x{normal({tokens_, width_}).requires_grad_(), master({rows, width_}).requires_grad_(!has_lora),
                      master({rows}), master({width_, hidden_}).requires_grad_(!has_lora), master({width_})};
      Tensors all = x;
      if (has_lora)
        all.insert(all.end(), {master({8, width_}), master({rows, 8}), master({8, hidden_}), master({width_, 8})});
      const auto mlp = [&](Tensors in) {
        in.resize(9);
        return Tensors{fused_mlp(in[0], {in[1], in[2], {in[5], in[6]}}, {in[3], in[4], {in[7], in[8]}},
                                 Activation::kGeluTanh, gated)};
      };
      const Evaluation expected = run(torch::kBFloat16, mlp, all);
      const Evaluation actual = run(gemm::kFloat8, mlp, all);
      EXPECT_GT(relative_error(actual.outputs[0], expected.outputs[0]), 0.01);
      EXPECT_LT(relative_error(actual.outputs[0], expected.outputs[0]), 0.1);
      for (size_t i = 0; i < expected.gradients.size(); ++i) {
        EXPECT_LT(relative_error(actual.gradients[i], expected.gradients[i]), 0.15) << i;
      }
      expect_identical(run(gemm::kFloat8, mlp, all), actual);
      const backends::WithoutHopper as_on_ada;
      EXPECT_LT(relative_error(run(gemm::kFloat8, mlp, all).outputs[0], actual.outputs[0]), 6e-3);
    }
  }
}

TEST_P(Float8, AModulesStackedAdaptersGetTheGradientsOfSeparateOnes) {
  FusedMlp mlp(FusedMlpOptions(width_, hidden_).gated(true).activation(Activation::kSilu).lora(LoraOptions(8)));
  mlp->to(GetParam().device);
  Tensors x{normal({tokens_, width_}).requires_grad_()};
  for (const Tensor& adapter : with_trained_adapters(*mlp)) x.push_back(adapter);
  const auto gradients = [&](torch::ScalarType type, bool is_stacked) {
    const AutocastGuard autocast(GetParam().device, type);
    LinearWeights expand = mlp->expand->weights();
    EXPECT_EQ(expand.lora.blocks, 2);
    if (!is_stacked) expand.lora.blocks = 1;
    const Tensor output = fused_mlp(x[0], expand, mlp->contract->weights(), Activation::kSilu, /*gated=*/true);
    return torch::autograd::grad({output.square().sum()}, x);
  };
  for (const auto& [type, tolerance] : {std::pair{torch::kBFloat16, 0.02}, {gemm::kFloat8, 0.1}}) {
    const Tensors expected = gradients(type, false);
    const Tensors actual = gradients(type, true);
    for (size_t i = 0; i < x.size(); ++i) EXPECT_LT(relative_error(actual[i], expected[i]), tolerance) << type << i;
  }
}

TEST_P(Float8, AnOutlierInTheActivationCostsTheOtherTokensNothing) {
  // One channel of one token is a million times the rest, and the output does not read it.
  const Tensors x{normal({tokens_, width_}), master({hidden_, width_}), master({width_, hidden_})};
  x[0].select(1, 0).zero_()[3].fill_(64);
  x[1].detach().select(1, 0).zero_()[0].fill_(8);
  x[2].detach().select(1, 0).zero_();
  const auto mlp = [](const Tensors& in) {
    return Tensors{fused_mlp(in[0], {torch::cat({in[1], in[1]})}, {in[2]}, Activation::kSilu, /*gated=*/true)};
  };
  const Evaluation expected = run(torch::kBFloat16, mlp, x);
  const Evaluation actual = run(gemm::kFloat8, mlp, x);
  EXPECT_LT(relative_error(actual.outputs[0].slice(0, 4), expected.outputs[0].slice(0, 4)), 0.12);
  const auto of_other_channels = [](const Evaluation& result) { return result.gradients.back().slice(1, 1); };
  EXPECT_LT(relative_error(of_other_channels(actual), of_other_channels(expected)), 0.25);
}

TEST_P(Float8, ZerosAndOutliersGiveFiniteGradientsAndAnOverflowShows) {
  const auto mlp = [](const Tensors& in) {
    return Tensors{fused_mlp(in[0], {in[1]}, {in[2]}, Activation::kSilu, true)};
  };
  for (size_t which = 0; which < 4; ++which) {
    for (const double outlier : {0., 1e4, std::numeric_limits<double>::infinity()}) {
      SCOPED_TRACE(c10::str("tensor ", which, " with ", outlier));
      const Tensors x{normal({tokens_, width_}).requires_grad_(), master({2 * hidden_, width_}),
                      master({width_, hidden_}), normal({tokens_, width_})};
      (outlier == 0 ? x[which].detach() : x[which].detach()[5][2]).mul_(outlier);
      const Evaluation result = run(gemm::kFloat8, mlp, {x[0], x[1], x[2]}, {x[3]});
      const auto is_finite = [](const Tensor& tensor) { return tensor.isfinite().all().item<bool>(); };
      EXPECT_EQ(std::ranges::all_of(result.gradients, is_finite), std::isfinite(outlier));
    }
  }
}

TEST_P(Float8, ABlockSavesNoFloatInputAndAddsUpAndRecomputesAsInOnePass) {
  const Deterministic deterministic;
  const int64_t width = is_gpu() ? 1280 : 32;
  TransformerBlock block(TransformerBlockOptions(FusedAttentionOptions(width, width / 16).causal(true)).dropout(0.1));
  block->to(GetParam().device);
  const Tensor x = torch::randn({1, tokens_, width}, GetParam().device).requires_grad_();
  const auto backward = [&](const std::function<Tensor(const Tensor&)>& function) {
    torch::manual_seed(1);
    const Tensor loss = [&] {
      const AutocastGuard autocast(GetParam().device, gemm::kFloat8);
      return function(x).square().sum();
    }();
    loss.backward();
  };
  const auto whole = [&](const Tensor& input) { return block(input); };
  backward(whole);
  Tensors once;
  for (const Tensor& parameter : block->parameters()) once.push_back(parameter.grad().clone());
  backward(whole);
  backward([&](const Tensor& input) { return checkpoint_activations(whole, input); });
  for (size_t i = 0; i < once.size(); ++i) EXPECT_LT(relative_error(block->parameters()[i].grad(), 3 * once[i]), 1e-5);

  const AutocastGuard autocast(GetParam().device, gemm::kFloat8);
  Tensor input = normal({tokens_, width});
  const c10::weak_intrusive_ptr<c10::StorageImpl> storage = input.storage().getWeakStorageImpl();
  const Tensor output = block->mlp->as<FusedMlp>()->forward(std::exchange(input, {}));
  EXPECT_TRUE(storage.expired() && output.requires_grad());
}

TEST(Float8Rules, NarrowLayersStayInBfloat16AndOldCardsAreRefused) {
  EXPECT_TRUE(gemm::gains_from_float8(16384, 1024, 1024));
  EXPECT_FALSE(gemm::gains_from_float8(16384, 256, 4096));
  EXPECT_FALSE(gemm::gains_from_float8(64, 4096, 4096));
  EXPECT_FALSE(gemm::gains_from_float8(16384, 4096, 4104));
  EXPECT_EQ(gemm::lack_of_float8(89, {80, 89}), "");
  EXPECT_NE(gemm::lack_of_float8(86, {86}).find("needs a GPU of compute capability 8.9"), std::string::npos);
  EXPECT_NE(gemm::lack_of_float8(89, {80, 90}).find("HEDDLE_CUDA_ARCHS=89"), std::string::npos);
}

TEST(Float8Rules, AnInnerGuardTurnsItOffAndASecondDerivativeIsRefused) {
  FusedLinear layer(16, 16);
  const Tensor x = torch::randn({4, 16}).requires_grad_();
  const auto in = [&](torch::ScalarType type) {
    const AutocastGuard autocast(torch::kCPU, type);
    return layer(x);
  };
  const Tensor plain = in(torch::kBFloat16);
  const AutocastGuard outer(torch::kCPU, gemm::kFloat8);
  EXPECT_TRUE(in(torch::kBFloat16).equal(plain));
  EXPECT_FALSE(layer(x).equal(plain));
  const Tensor first = torch::autograd::grad({layer(x).square().sum()}, {x}, {}, true, /*create_graph=*/true)[0];
  EXPECT_FAILS("FP8 has no second derivative", first.sum().backward());
}

}  // namespace
}  // namespace heddle::testing
