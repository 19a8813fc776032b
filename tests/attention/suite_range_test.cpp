// The behaviour that every backend keeps when scores or scales are extreme.

#include <heddle/tests/attention/suite.h>

namespace heddle::testing {
namespace {

TEST_P(Attention, IsASoftmaxWhenAllLogitsAreHugeOrVeryNegative) {
  for (const double offset : {2048.0, -2048.0, 256.0}) {
    for (const int64_t head_dim : {64, 300}) {
      if (head_dim > 64 && !GetParam().is_flash()) continue;  // only there do wide heads take another path
      AttentionCase call = make({.queries = 301, .head_dim = head_dim});
      call.logit_offset = offset;
      call.check();
    }
  }
}

TEST_P(Attention, FollowsScoresThatLeapAlongARow) {
  // A leap too small to raise a row's base, one that must, and one that would overflow float32.
  for (const double leap : {3.0, 12.0, 120.0}) {
    SCOPED_TRACE(leap);
    AttentionCase call = make({.batch = 1, .queries = 100, .keys = 900});
    call.query.detach().select(3, 0).fill_(8 * leap);
    call.key.detach().select(3, 0).zero_().slice(2, 300, 600).fill_(1);
    call.check();
  }
}

TEST_P(Attention, IsASoftmaxUnderLargeFiniteMasks) {
  for (const double level : {-1e4, -1e9}) {
    // With queries of zero, no score is lost beside the mask, and the rule stays tight.
    AttentionCase call = make({.queries = 301});
    call.query.detach().zero_();
    call.mask = torch::zeros({301, 301}, GetParam().device);
    call.mask.slice(0, 100).fill_(level);
    const Tensor output = call.check().outputs[0].to(torch::kDouble);
    EXPECT_TRUE(output.select(2, 200).allclose(call.value.to(torch::kDouble).mean(2), 0, 2e-3));
  }
}

TEST_P(Attention, StaysFiniteWhenScoresPassTheRangeOfFloat16) {
  AttentionCase call = make();
  call.query.detach().fill_(40);
  call.key.detach().fill_(40);
  const Evaluation result = call.run();
  EXPECT_TRUE(
      result.outputs[0].select(2, 0).to(torch::kDouble).allclose(call.value.to(torch::kDouble).mean(2), 0, 4e-3));
  for (const Tensor& gradient : result.gradients) EXPECT_TRUE(gradient.isfinite().all().item<bool>());
}

TEST_P(Attention, TakesAScaleOfZeroOrBelow) {
  for (const double scale : {0.0, -0.2}) {
    AttentionCase call = make({.queries = 150});
    call.options.scale(scale).is_causal(true);
    call.check();
  }
}

TEST_P(Attention, KeepsItsGradientsUnderASmallScale) {
  Target target = GetParam();
  // The scores' gradients are stored in the inputs' type, and float16 has the least range.
  if (target.backend == "materialized") target.type = torch::kHalf;
  AttentionCase call(target, {.batch = 1, .queries = 150, .head_dim = 64});
  for (Tensor* input : {&call.query, &call.key}) *input = (input->detach() * 64).requires_grad_();
  call.options.scale(0x1p-15);
  call.check();
}

}  // namespace
}  // namespace heddle::testing
