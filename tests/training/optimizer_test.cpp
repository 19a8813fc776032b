// FusedAdamW's clipping and loss scaling, and the gradients that it gets.

#include <heddle/tests/support/layer_formulas.h>

namespace heddle::testing {
namespace {

class Optimizer : public OnTarget {};

INSTANTIATE_TEST_SUITE_P(Every, Optimizer,
                         ::testing::Values(Target{torch::kCPU, torch::kFloat}, Target{torch::kCUDA, torch::kFloat}),
                         target_name);

TEST_P(Optimizer, ClipsAndUnscalesAsSeparateStepsWould) {
  // There are more of them than one launch takes, of sizes that end inside a block, and at odd addresses.
  Tensors ours;
  Tensors theirs;
  for (int64_t i = 0; i < 70; ++i) {
    const int64_t size = i < 3 ? 10000 + i : i - 3;
    ours.push_back(GetParam().randn({size + 1}).narrow(0, i % 2, size).detach().requires_grad_());
    theirs.push_back(ours.back().detach().clone().requires_grad_());
  }
  const auto options = torch::optim::AdamWOptions(0.01).weight_decay(0.2).eps(1e-3);
  FusedAdamW fused(ours, options);
  torch::optim::AdamW plain(theirs, options);
  LossScaler scaler{.factor = 64};
  for (const double max_norm : {1e9, 1.0, 50.0}) {
    for (size_t i = 0; i < ours.size(); ++i) {
      theirs[i].mutable_grad() = torch::randn_like(ours[i]);
      ours[i].mutable_grad() = theirs[i].grad() * scaler.factor;
    }
    const double norm = torch::nn::utils::clip_grad_norm_(theirs, max_norm);
    plain.step();
    EXPECT_NEAR(fused.clip_and_step(max_norm, &scaler).item<double>(), norm, norm * 1e-5);
  }
  ours[1].grad()[7] = INFINITY;
  fused.clip_and_step(1, &scaler);
  EXPECT_EQ(scaler.factor, 32);
  for (size_t i = 0; i < ours.size(); ++i) EXPECT_TRUE(ours[i].allclose(theirs[i], 1e-5, 1e-6)) << i;
}

TEST_P(Optimizer, AGpuSumsAWeightsGradientInFloat32) {
  if (GetParam().device == torch::kCPU) GTEST_SKIP() << kDoesNotApply << "the CPU's GEMMs round their results";
  const Tensors x = leaves_of(GetParam(), {{40, 24}, {40}});
  const Tensor input = GetParam().randn({5000, 24}).to(torch::kBFloat16);
  const Tensor incoming = GetParam().randn({5000, 40}).to(torch::kBFloat16);
  const AutocastGuard autocast(GetParam().device, torch::kBFloat16);
  const Tensors gradients = torch::autograd::grad({fused_linear(input, {x[0], x[1]})}, x, {incoming});
  const Tensor exact = incoming.to(torch::kDouble);
  EXPECT_LT((gradients[0] - exact.t().mm(input.to(torch::kDouble))).abs().max().item<double>(), 5e-3);
  EXPECT_LT((gradients[1] - exact.sum(0)).abs().max().item<double>(), 5e-3);
}

}  // namespace
}  // namespace heddle::testing
