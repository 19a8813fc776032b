// The quantized backends. They are held to a direction and a norm, not to the rule of the exact ones.

#include <heddle/tests/support/attention_case.h>

namespace heddle::testing {
namespace {

class Sage : public OnTarget {
 protected:
  static AttentionCase make(Shape shape) { return {GetParam(), shape}; }

  static void expect_aligned(const Tensor& actual, const Tensor& exact, const char* what) {
    const Tensor ours = actual.to(torch::kDouble);
    const auto norm = exact.norm().item<double>();
    EXPECT_GE((ours * exact).sum().item<double>() / ours.norm().item<double>() / norm, 0.999) << what;
    EXPECT_NEAR(ours.norm().item<double>() / norm, 1, 0.02) << what;
  }

  static Evaluation check(const AttentionCase& call) {
    Evaluation actual = call.run();
    const Evaluation exact = evaluate(call.on("reference", /*as_plain_attention=*/true), in_float64(call.inputs()));
    expect_aligned(actual.outputs[0], exact.outputs[0], "output");
    for (size_t i = 0; i < exact.gradients.size(); ++i) {
      expect_aligned(actual.gradients[i], exact.gradients[i], std::array{"dQ", "dK", "dV"}.at(i));
    }
    return actual;
  }
};

INSTANTIATE_TEST_SUITE_P(Every, Sage,
                         ::testing::Values(Target{torch::kCUDA, torch::kBFloat16, "sage"},
                                           Target{torch::kCUDA, torch::kHalf, "sage"},
                                           Target{torch::kCUDA, torch::kBFloat16, "sage_fp16"},
                                           Target{torch::kCUDA, torch::kHalf, "sage_fp16"}),
                         target_name);

TEST_P(Sage, TakesRaggedLengthsGroupedHeadsAndAnyHeadSize) {
  for (const Shape shape : {Shape{2, 2, 1000, -1, 128},
                            {2, 6, 1025, 1153, 64, 2},
                            {3, 40, 300, 77, 40},
                            {4, 8, 1, 2100, 59, 1, 100},
                            {1, 2, 200, 3, 96}}) {
    for (const bool causal : {false, true}) {
      AttentionCase call = make(shape);
      SCOPED_TRACE(c10::str(call.query.sizes(), call.value.sizes(), causal));
      call.options.is_causal(causal).bottom_right(shape.queries == 1);
      check(call);
    }
  }
}

TEST_P(Sage, KeepsItsNormOverLongRows) {
  AttentionCase call = make({1, 2, 128, 65536, 128});
  call.value.detach().add_(3);
  call.query.requires_grad_(false);
  call.key.requires_grad_(false);
  check(call);
}

TEST_P(Sage, SmoothsKeysWithLargeOffsets) {
  AttentionCase call = make({2, 2, 700, -1, 128});
  call.key.detach().add_(30 * GetParam().randn({2, 2, 1, 128}));
  check(call);
}

TEST_P(Sage, TakesChannelsAndBlocksOfZeros) {
  AttentionCase call = make({2, 2, 1400, -1, 128});
  for (const Tensor& input : {call.query, call.key, call.value}) {
    input.detach().slice(3, 8, 24).zero_();
    input.detach().slice(2, 256, 512).zero_();
    input.detach()[1][1].zero_();
  }
  const Tensor output = check(call).outputs[0];
  EXPECT_EQ(output.slice(3, 8, 24).count_nonzero().item<int64_t>() + output[1][1].count_nonzero().item<int64_t>(), 0);
}

TEST_P(Sage, KeepsSmallChannelsBesideLargeOnes) {
  AttentionCase call = make({1, 2, 600, -1, 64});
  call.value.detach().slice(3, 0, 4).mul_(300);
  const Tensors exact = in_float64(call.inputs());
  expect_aligned(check(call).outputs[0].slice(3, 4), call.on("reference")(exact)[0].slice(3, 4), "small channels");
}

TEST_P(Sage, IgnoresWhatPaddingHolds) {
  AttentionCase call = make({4, 2, 500, 900, 64});
  const Tensor lengths = torch::tensor({900, 301, 5, 0}).cuda();
  const Tensor is_real = torch::arange(900, torch::kCUDA) < lengths.unsqueeze(1);
  call.key.detach().add_(10);
  for (const Tensor& input : {call.key, call.value}) input.detach().masked_fill_(~is_real.view({4, 1, 900, 1}), -200);
  call.options.key_lengths(lengths);
  EXPECT_EQ(check(call).outputs[0][3].count_nonzero().item<int64_t>(), 0);
  call.options.key_lengths({});
  call.mask = padding_mask(is_real);
  check(call);
}

TEST_P(Sage, TakesBoolMasksWindowsAndFeatureMaps) {
  AttentionCase call = make({2, 2, 600, 520, 64});
  call.mask = torch::rand({2, 600, 520}, torch::kCUDA) < 0.5;
  call.mask.slice(1, 128, 300).zero_();
  call.options.window_left(200);
  check(call);
  call.options.window_left(-1);
  call.mask.reset();
  call.put_channels_first();
  check(call);
}

TEST_P(Sage, PassesOnANan) {
  for (size_t which = 0; which < 3; ++which) {
    const AttentionCase call = make({1, 1, 300});
    call.inputs()[which].detach()[0][0][7][3] = NAN;
    EXPECT_TRUE(call.run().outputs[0][0][0][7][3].isnan().item<bool>()) << which;
  }
}

TEST_P(Sage, RepeatsBitForBit) {
  const Deterministic deterministic;
  AttentionCase call = make({3, 16, 1300, -1, 128});
  call.options.is_causal(true);
  const Evaluation first = call.run();
  for (int repeat = 0; repeat < 100 && !HasFailure(); ++repeat) expect_identical(call.run(), first);
}

TEST_P(Sage, IsChosenOnlyByNameAndLeavesWhatItCannotTakeToTheNext) {
  const Tensor x = GetParam().randn({1, 1, 8, 64});
  const auto listed = AttentionOptions().backend(GetParam().backend + ",flash");
  EXPECT_EQ(explain(x, x, x).backend, "flash");
  EXPECT_EQ(explain(x, x, x, {}, listed).backend, GetParam().backend);
  EXPECT_EQ(explain(x, x, x, {}, AttentionOptions(listed).dropout_p(0.1)).backend, "flash");
}

TEST(SageRefusals, GiveTheReason) {
  const Tensor x = torch::zeros({1, 1, 8, 64}, torch::kBFloat16);
  const Tensor wide = x.repeat({1, 1, 1, 3});
  const auto sage = AttentionOptions().backend("sage");
  EXPECT_FAILS("sage: it has no dropout", attention(x, x, x, {}, AttentionOptions(sage).dropout_p(0.1)));
  EXPECT_FAILS("it has no float mask", attention(x, x, x, torch::zeros({8, 8}), sage));
  EXPECT_FAILS("it takes head sizes up to 128, and this one is 192", attention(wide, wide, wide, {}, sage));
  EXPECT_FAILS("it needs CUDA tensors", attention(x, x, x, {}, sage));
}

}  // namespace
}  // namespace heddle::testing
