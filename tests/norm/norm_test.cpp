#include <heddle/tests/support/layer_formulas.h>
#include <heddle/tests/support/operation_suite.h>

namespace heddle::testing {
namespace {

struct LayerNormCase {
  static Tensors inputs(const Target& target) {
    return {target.randn({2, 3, 21}).requires_grad_(), target.randn({21}).requires_grad_(),
            target.randn({21}).requires_grad_()};
  }
  static Tensors ours(const Tensors& x) { return {fused_layer_norm(x[0], x[1], x[2], 1e-3)}; }
  static Tensors formula(const Tensors& x) { return {torch::layer_norm(x[0], x[1].sizes(), x[1], x[2], 1e-3)}; }
};

struct RmsNormCase {
  static Tensors inputs(const Target& target) { return leaves_of(target, {{2, 3, 24}, {24}}); }
  static Tensors ours(const Tensors& x) {
    return {fused_rms_norm(x[0], x[1], 1e-3), fused_rms_norm(x[0], x[1], 1e-3, /*zero_centered=*/true)};
  }
  static Tensors formula(const Tensors& x) {
    return {rms_formula(x[0], x[1], 1e-3), rms_formula(x[0], x[1] + 1, 1e-3)};
  }
};

INSTANTIATE_TYPED_TEST_SUITE_P(Cpu_RmsNorm, FusedOperationTest, OnCpu<RmsNormCase>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cuda_RmsNorm, FusedOperationTest, OnCuda<RmsNormCase>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cpu_LayerNorm, FusedOperationTest, OnCpu<LayerNormCase>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cuda_LayerNorm, FusedOperationTest, OnCuda<LayerNormCase>);

class LayerNorm : public OnTarget {};

INSTANTIATE_TEST_SUITE_P(Every, LayerNorm, ::testing::ValuesIn(every_type()), target_name);

TEST_P(LayerNorm, TakesAnyRankAndNoRows) {
  using Sizes = std::vector<int64_t>;
  for (const Sizes& sizes : {Sizes{768}, {300, 24}, {2, 1, 3, 4099}, {0, 8}}) {
    const auto leaf = [](at::IntArrayRef shape) { return GetParam().randn(shape).requires_grad_(); };
    expect_accurate(LayerNormCase::ours, LayerNormCase::formula, {leaf(sizes), leaf(sizes.back()), leaf(sizes.back())});
    expect_accurate(RmsNormCase::ours, RmsNormCase::formula, {leaf(sizes), leaf(sizes.back())});
  }
}

TEST_P(LayerNorm, LetsItsOutputBeChangedInPlace) {
  const Tensors x = LayerNormCase::inputs(GetParam());
  const auto doubled = [](const TensorFunction& function) {
    return [function](const Tensors& in) { return Tensors{function(in)[0].mul_(2)}; };
  };
  expect_accurate(doubled(LayerNormCase::ours), doubled(LayerNormCase::formula), x);
}

TEST(LayerNormErrors, NameTheArgument) {
  const Tensor row = torch::ones({8});
  EXPECT_FAILS("fused_layer_norm: weight must be [7], but is [8]", fused_layer_norm(torch::ones({2, 7}), row, row));
  EXPECT_FAILS("eps must be finite and not negative", fused_layer_norm(row, row, row, -1));
}

}  // namespace
}  // namespace heddle::testing
