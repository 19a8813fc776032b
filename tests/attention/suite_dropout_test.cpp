// The behaviour that every backend keeps under dropout.

#include <heddle/tests/attention/suite.h>

namespace heddle::testing {
namespace {

TEST_P(Attention, GivesEqualGradientsWhenBackwardRunsTwice) {
  const Deterministic deterministic;
  AttentionCase call = make({.queries = 300});
  call.options.dropout_p(0.25);
  const Tensor loss = call.on(GetParam().backend)(call.inputs())[0].square().sum();
  const auto backward = [&] {
    return Evaluation{{}, torch::autograd::grad({loss}, {call.query, call.key, call.value}, {}, /*retain_graph=*/true)};
  };
  expect_identical(backward(), backward());
}

TEST_P(Attention, DropsExactlyTheWeightsOfTheSharedMask) {
  if (!draws_our_dropout()) GTEST_SKIP() << kDoesNotApply << "LibTorch draws its own mask";
  // With identity matrices for V and dO, the output is the dropped weights, and dV their transpose.
  for (const double rate : {0.1, 0.75}) {
    AttentionCase call = make({.queries = 256, .value_dim = 256});
    call.value = torch::eye(256, GetParam().options()).repeat({2, 2, 1, 1}).requires_grad_();
    call.query.detach().mul_(0.25);
    call.incoming = {call.value.detach()};
    call.options.dropout_p(rate);
    const Evaluation result = call.check();
    torch::manual_seed(1);
    const Tensor dropout_mask = next_dropout_mask({2, 2, 256, 256}, rate, GetParam().device);
    EXPECT_TRUE((result.outputs[0] != 0).equal(dropout_mask));
    EXPECT_TRUE((result.gradients[2].mT() != 0).equal(dropout_mask));
  }
}

TEST_P(Attention, DifferentiatesThroughDropoutAtEachTileWidth) {
  if (!draws_our_dropout()) GTEST_SKIP() << kDoesNotApply << "LibTorch draws its own mask";
  for (const auto& [head_dim, rate] : {std::pair{64, 0.1}, {128, 0.5}, {256, 0.6}, {512, 0.2}, {32, 1.0}}) {
    AttentionCase call = make({.batch = 1, .queries = 300, .head_dim = head_dim});
    call.options.dropout_p(rate);
    call.check();
    call.mask = randn({300, 300}).requires_grad_();
    call.check();
    const Deterministic deterministic;
    call.check();
  }
}

TEST_P(Attention, DrawsAnotherMaskForEachCallAndHead) {
  const Tensor zeros = torch::zeros({1, 2, 64, 64}, GetParam().options());
  const Tensor identity = torch::eye(64, GetParam().options()).repeat({1, 2, 1, 1});
  const auto draw = [&] {
    return attention(zeros, zeros, identity, {}, AttentionOptions().dropout_p(0.5).backend(GetParam().backend)) != 0;
  };
  const auto agreement = [](const Tensor& a, const Tensor& b) {
    return (a == b).to(torch::kDouble).mean().item<double>();
  };
  torch::manual_seed(5);
  const Tensor first = draw();
  EXPECT_NEAR(agreement(first, draw()), 0.5, 0.03);
  EXPECT_NEAR(agreement(first[0][0], first[0][1]), 0.5, 0.04);
  torch::manual_seed(5);
  EXPECT_TRUE(draw().equal(first));
}

}  // namespace
}  // namespace heddle::testing
