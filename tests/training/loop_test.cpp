// The optimizer, autocast and gradcheck.

#include <heddle/tests/support/targets.h>

namespace heddle::testing {
namespace {

class Loop : public OnTarget {};

INSTANTIATE_TEST_SUITE_P(Every, Loop,
                         ::testing::Values(Target{torch::kCPU, torch::kFloat}, Target{torch::kCUDA, torch::kFloat}),
                         target_name);

TEST_P(Loop, FusedAdamWFollowsAdamWThroughMissingAndStridedGradients) {
  for (const bool amsgrad : {false, true}) {
    const Tensors ours{GetParam().randn({6, 6}).requires_grad_(), GetParam().randn({5}).requires_grad_()};
    const Tensors theirs{ours[0].detach().clone().requires_grad_(), ours[1].detach().clone().requires_grad_()};
    const auto options = torch::optim::AdamWOptions(0.1).weight_decay(0.2).amsgrad(amsgrad);
    FusedAdamW fused(ours, options);
    torch::optim::AdamW plain(theirs, options);
    for (int step = 0; step < 6; ++step) {
      ours[0].mutable_grad() = theirs[0].mutable_grad() = GetParam().randn({6, 6}).t();
      ours[1].mutable_grad() = theirs[1].mutable_grad() = step % 2 == 0 ? Tensor() : GetParam().randn({5});
      fused.step();
      plain.step();
    }
    for (const size_t i : {0, 1}) EXPECT_TRUE(ours[i].allclose(theirs[i], 1e-5, 1e-6));
  }
}

TEST_P(Loop, ClippingScalesOnlyLargeGradients) {
  const Tensors parameters{GetParam().randn({1}), GetParam().randn({1}), GetParam().randn({1})};
  parameters[0].mutable_grad() = torch::full({1}, 3, GetParam().options());
  parameters[1].mutable_grad() = torch::full({1}, 4, GetParam().options());
  EXPECT_FLOAT_EQ(clip_grad_norm(parameters, 10).item<float>(), 5);
  EXPECT_FLOAT_EQ(clip_grad_norm(parameters, 1).item<float>(), 5);
  EXPECT_FLOAT_EQ(parameters[1].grad().item<float>(), 0.8);
}

TEST_P(Loop, AutocastSeesUpdatedWeights) {
  const Tensor weight = torch::ones({8, 8}, GetParam().options()).requires_grad_();
  const auto product = [&] {
    const AutocastGuard autocast(GetParam().device, torch::kBFloat16);
    return weight.mm(weight);
  };
  EXPECT_EQ(product().scalar_type(), torch::kBFloat16);
  weight.detach().fill_(2);
  EXPECT_EQ(product()[0][0].item<double>(), 32);
  EXPECT_EQ(weight.mm(weight).scalar_type(), torch::kFloat);
}

TEST(WarmupSchedule, RisesToThePeakAndEndsAtTheFloor) {
  WarmupSchedule schedule{.peak = 1, .warmup_steps = 4, .total_steps = 9, .floor = 0.2};
  EXPECT_DOUBLE_EQ(schedule.rate(0), 0.25);
  EXPECT_DOUBLE_EQ(schedule.rate(4), 1);
  EXPECT_DOUBLE_EQ(schedule.rate(6), 0.6);
  EXPECT_DOUBLE_EQ(schedule.rate(8), 0.2);
  schedule.decay = WarmupSchedule::Decay::kLinear;
  EXPECT_DOUBLE_EQ(schedule.rate(5), 0.8);
}

TEST(Gradcheck, FindsAWrongDerivative) {
  const Tensor x = torch::tensor({1.0, 2.0}, torch::kDouble).requires_grad_();
  EXPECT_TRUE(
      gradcheck([](const Tensors& in) { return Tensors{torch::dropout(in[0] * in[0], 0.5, true)}; }, {x}).passed);
  const GradcheckResult result =
      gradcheck([](const Tensors& in) { return Tensors{in[0], in[0] * in[0].detach()}; }, {x});
  EXPECT_FALSE(result.passed);
  EXPECT_TRUE(
      result.message.starts_with("the derivative of output 1 (entry 0) by input 0 (entry 0) is 1 by autograd and 2"))
      << result.message;
}

TEST(Gradcheck, RefusesInputsThatItCannotJudge) {
  const auto identity = [](const Tensors& in) { return in; };
  EXPECT_FAILS("input 0 must be float64", gradcheck(identity, {torch::ones({1}).requires_grad_()}));
  EXPECT_FAILS("no input requires a gradient", gradcheck(identity, {torch::ones({1}, torch::kDouble)}));
}

}  // namespace
}  // namespace heddle::testing
