// The small pieces of a training loop.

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

TEST_P(Loop, ATiedParameterIsClippedAndSteppedOnce) {
  const Tensor tied = torch::zeros({1}, GetParam().options()).requires_grad_();
  tied.mutable_grad() = torch::full({1}, 4, GetParam().options());
  EXPECT_FLOAT_EQ(clip_grad_norm({tied, tied}, 2).item<float>(), 4);
  EXPECT_FLOAT_EQ(tied.grad().item<float>(), 2);
  FusedAdamW optimizer(Tensors{tied, tied}, torch::optim::AdamWOptions(0.1));
  EXPECT_FLOAT_EQ(optimizer.clip_and_step(10).item<float>(), 2);
  EXPECT_NEAR(tied.item<double>(), -0.1, 1e-6);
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

TEST_P(Loop, TheScalerSkipsAnOverflowAndKeepsSmallGradients) {
  const Tensor weight = torch::ones({1}, GetParam().options()).requires_grad_();
  LossScaler scaler;
  const auto step = [&](double slope) {
    weight.mutable_grad().reset();
    scaler.scale(weight.to(torch::kHalf).to(torch::kFloat).sum() * slope).backward();
    return scaler.unscale({weight, weight});
  };
  EXPECT_FALSE(step(1));
  EXPECT_EQ(scaler.factor, 32768);
  EXPECT_TRUE(step(0x1p-30));
  EXPECT_EQ(weight.grad().item<double>(), 0x1p-30);
  scaler.factor = 0x1p-24;
  EXPECT_FAILS("not finite under any factor", step(NAN));
}

TEST_P(Loop, CheckpointedActivationsGiveTheSameGradientsUnderDropoutAndAutocast) {
  const Deterministic deterministic;
  FusedAttention module(FusedAttentionOptions(32, 2).dropout(0.4).output_projection(true));
  module->to(GetParam().device);
  std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> activations;
  const TensorFunction block = [&](const Tensors& in) {
    const Tensor hidden = torch::dropout(module(in[0], in[1]), 0.2, true);
    activations.emplace_back(hidden.getIntrusivePtr());
    return Tensors{in[0] + hidden.sin(), hidden > 0};
  };
  const auto twice = [&](bool is_checkpointed) {
    return [&, is_checkpointed](const Tensors& in) {
      const AutocastGuard autocast(GetParam().device, torch::kBFloat16);
      const auto run = [&](const Tensors& x) { return is_checkpointed ? checkpoint_activations(block, x) : block(x); };
      Tensors outputs = run({run({in[0], Tensor()})[0], in[1] * 2});
      EXPECT_EQ(activations.back().expired(), is_checkpointed);
      return outputs;
    };
  };
  Tensors inputs{GetParam().randn({2, 9, 32}).requires_grad_(), GetParam().randn({9, 9}).requires_grad_()};
  inputs.push_back(module->qkv->bias);
  const Evaluation expected = evaluate(twice(false), inputs);
  const Tensor next_draw = torch::rand({3}, GetParam().device);
  Evaluation actual = evaluate(twice(true), inputs);
  EXPECT_TRUE(torch::rand({3}, GetParam().device).equal(next_draw));
  // The two uses of a parameter are summed before or after they leave bfloat16.
  EXPECT_TRUE(actual.gradients[2].allclose(expected.gradients[2], 0.01, 0.01));
  actual.gradients[2] = expected.gradients[2];
  expect_identical(actual, expected);
}

TEST(CheckpointActivations, RefusesATensorThatWouldLoseItsGradient) {
  const Tensor leaf = torch::ones({2}).requires_grad_();
  const Tensor outside = leaf.exp();
  EXPECT_FAILS("uses a result of ExpBackward0 that was computed outside it",
               checkpoint_activations([&](const Tensor& x) { return x * outside; }, leaf));
  Tensor stored;
  checkpoint_activations([&](const Tensor& x) { return stored = x * 2; }, leaf);
  EXPECT_FAILS("make that tensor an output", stored.sum().backward());
}

TEST(CheckpointActivations, RunsAParametersHookOnceInEachPass) {
  const Tensor weight = torch::ones({2}).requires_grad_();
  weight.register_hook([](const Tensor& gradient) { return gradient / 2; });
  for (const double expected : {4.0, 8.0}) {
    checkpoint_activations([&](const Tensor& x) { return x * weight; }, torch::full({2}, 8.0)).sum().backward();
    EXPECT_TRUE(weight.grad().equal(torch::full({2}, expected)));
  }
}

TEST(Freeze, TakesSubmodulesAndPatternsOrNothing) {
  torch::nn::ModuleList model(FusedAttention(8, 2), FusedAttention(8, 2));
  const auto trained = [&] {
    std::string names;
    for (const auto& parameter : model->named_parameters()) {
      names += parameter->requires_grad() ? parameter.key() + " " : "";
    }
    return names;
  };
  EXPECT_FAILS("no parameter matches '1.q'; the first are 0.qkv.weight, ", freeze(*model, {"0", "1.q"}));
  EXPECT_EQ(trained(), "0.qkv.weight 0.qkv.bias 1.qkv.weight 1.qkv.bias ");
  freeze(*model, {"0", "*.bias"});
  EXPECT_EQ(trained(), "1.qkv.weight ");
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

TEST(WarmupSchedule, KeepsTheRatiosOfTheGroupsThroughARateOfZero) {
  std::vector<torch::optim::OptimizerParamGroup> groups;
  for (const double rate : {0.0, 1e-4, 1e-3}) {
    groups.emplace_back(Tensors{torch::ones({1})}, std::make_unique<torch::optim::SGDOptions>(rate));
  }
  torch::optim::SGD optimizer(groups, /*defaults=*/1);
  const auto rate_of = [&](size_t group) { return optimizer.param_groups()[group].options().get_lr(); };
  for (int64_t step = 0; step < 2 * 9L; ++step) {
    const WarmupSchedule schedule{.peak = 1e-4, .warmup_steps = 4, .total_steps = 9};
    schedule.apply(optimizer, step % 9);
    EXPECT_EQ(rate_of(0), 0);
    EXPECT_NEAR(rate_of(1), schedule.rate(step % 9), 1e-100);
    EXPECT_NEAR(rate_of(2), 10 * schedule.rate(step % 9), 1e-17);
  }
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

TEST(Gradcheck, ChecksTensorsThatTheFunctionHolds) {
  const Tensor w = torch::tensor({{1.0, 2.0}, {3.0, 4.0}}, torch::kDouble).t().requires_grad_();
  const Tensor before = w.detach().clone();
  const Tensor earlier = w.square().sum();
  EXPECT_TRUE(gradcheck([&](auto& in) { return Tensors{w * w * in[0]}; }, {w}).passed);
  EXPECT_FALSE(gradcheck([&](auto&) { return Tensors{w * w.detach()}; }, {w}).passed);
  EXPECT_FALSE(gradcheck([&](auto&) { return Tensors{w.detach().sin()}; }, {w}).passed);
  const auto fails_when_moved = [&](auto&) {
    TORCH_CHECK(w.equal(before), "it has moved");
    return Tensors{w};
  };
  EXPECT_FAILS("it has moved", gradcheck(fails_when_moved, {w}));
  EXPECT_TRUE(torch::autograd::grad({earlier}, {w})[0].equal(2 * before));

  FusedAttention module(FusedAttentionOptions(4, 2).dropout(0.3).causal(true));
  module->to(torch::kDouble);
  const Tensor x = torch::randn({1, 3, 4}, torch::kDouble);
  EXPECT_TRUE(gradcheck([&](auto&) { return Tensors{module(x)}; }, module->parameters()).passed);
  EXPECT_FALSE(gradcheck([&](auto&) { return Tensors{module(x) * module(x).detach()}; }, module->parameters()).passed);
  EXPECT_TRUE(gradcheck([&](auto&) { return Tensors{module(x)}; }, {w}).message.starts_with("no float output depends"));
}

TEST(Gradcheck, VariesArgumentsThatShareMemoryApart) {
  const Tensor x = torch::tensor({1.0, 2.0}, torch::kDouble).requires_grad_();
  const auto product = [](const Tensors& in) { return Tensors{in[0] * in[1].sin() * in[2].exp() * in[3] * in[4]}; };
  const GradcheckResult result = gradcheck(product, {x, x, x * 2, x[0].expand({2}), x.detach()});
  EXPECT_TRUE(result.passed) << result.message;
}

TEST(Gradcheck, RefusesInputsThatItCannotJudge) {
  const auto identity = [](const Tensors& in) { return in; };
  EXPECT_FAILS("input 0 must be float64", gradcheck(identity, {torch::ones({1}).requires_grad_()}));
  EXPECT_FAILS("no input requires a gradient", gradcheck(identity, {torch::ones({1}, torch::kDouble)}));
}

}  // namespace
}  // namespace heddle::testing
