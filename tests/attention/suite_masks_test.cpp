// The behaviour that every backend keeps under masks, biases and the options that hide or change scores.

#include <heddle/tests/attention/suite.h>

namespace heddle::testing {
namespace {

bool is_zero(const Tensor& tensor) { return (tensor == 0).all().item<bool>(); }

TEST_P(Attention, GivesZerosForRowsThatSeeNothing) {
  const Tensor keep = (torch::arange(8, GetParam().device) < 4).unsqueeze(1).repeat({1, 8});
  const Tensor infinite = torch::where(keep, 0, -INFINITY);
  for (const Tensor& mask : {keep, infinite, infinite.nan_to_num(), infinite.to(GetParam().type).nan_to_num(),
                             infinite.to(torch::kHalf).nan_to_num()}) {
    AttentionCase call = make({.queries = 8});
    call.mask = mask;
    const Evaluation result = call.check();
    EXPECT_TRUE(is_zero(result.outputs[0].slice(2, 4)));
    EXPECT_TRUE(is_zero(result.gradients[0].slice(2, 4)));
  }
}

TEST_P(Attention, GivesZerosForEmptyBlockRowsAndColumns) {
  AttentionCase call = make({.batch = 1, .queries = 600});
  call.mask = random_bools({600, 600}, 0.9);
  call.mask.slice(0, 128, 400).zero_();
  call.mask.slice(1, 0, 300).zero_();
  const Evaluation result = call.check();
  EXPECT_TRUE(is_zero(result.outputs[0].slice(2, 128, 400)));
  EXPECT_TRUE(is_zero(result.gradients[1].slice(2, 0, 300)));
  EXPECT_TRUE(is_zero(result.gradients[2].slice(2, 0, 300)));
}

TEST_P(Attention, AlignsCausalityToTheBottomRight) {
  AttentionCase call = make({.queries = 5, .keys = 2});
  call.options.is_causal(true).bottom_right(true);
  const Tensor output = call.check().outputs[0];
  EXPECT_TRUE(is_zero(output.slice(2, 0, 3)));
  EXPECT_TRUE(output.select(2, 3).to(torch::kDouble).allclose(call.value.select(2, 0).to(torch::kDouble)));
}

TEST_P(Attention, TakesMasksOfAnyTypeAndStride) {
  for (const torch::ScalarType type : {torch::kBool, torch::kHalf, torch::kBFloat16, torch::kFloat, torch::kDouble}) {
    SCOPED_TRACE(type);
    AttentionCase call = make({.queries = 43, .keys = 40});
    const Tensor square = randn({43, 43}).clamp_min(0).to(type);
    for (const Tensor& mask :
         {square.slice(1, 3), square.t().slice(1, 0, 40), square[0].slice(0, 0, 40).expand({2, 2, 43, 40})}) {
      call.mask = mask.detach().requires_grad_(type == torch::kFloat || type == torch::kDouble);
      call.check();
    }
  }
}

TEST_P(Attention, SumsABiasGradientOverItsBroadcastAxes) {
  for (const auto& [queries, keys] : {std::pair{140, 270}, {50, 60}, {75, 141}}) {
    AttentionCase call = make({.heads = 3, .queries = queries, .keys = keys, .head_dim = 32});
    for (unsigned axes = 0; axes < 16; ++axes) {
      const auto size = [&](unsigned axis, int64_t full) { return ((axes >> axis) & 1U) != 0 ? full : 1; };
      call.mask = randn({size(0, 2), size(1, 3), size(2, queries), size(3, keys)}).requires_grad_();
      SCOPED_TRACE(call.mask.sizes());
      call.options.is_causal(axes % 3 == 0);
      call.check();
    }
  }
}

TEST_P(Attention, SharesABiasAmongManyTinyWindows) {
  for (const int64_t head_dim : {32, 64}) {
    AttentionCase call = make({.batch = 300, .heads = 4, .queries = 49, .head_dim = head_dim});
    call.mask = randn({4, 49, 49}).requires_grad_();
    call.check();
  }
}

TEST_P(Attention, SumsASharedBiasGradientWithAndWithoutTheDeterministicFlag) {
  for (const auto& [keys, head_dim] : {std::pair{144, 32}, {77, 64}, {203, 64}, {203, 128}}) {
    SCOPED_TRACE(c10::str(keys, " keys, head size ", head_dim));
    AttentionCase call =
        make({.batch = 4, .heads = 4, .queries = 145, .keys = keys, .head_dim = head_dim, .key_heads = 2});
    call.mask = randn({4, 145, keys}).requires_grad_();
    call.check();
    call.options.dropout_p(draws_our_dropout() ? 0.2 : 0).key_lengths(integers({keys, 0, 70, 131}));
    call.check();
    const Deterministic deterministic;
    call.check();
  }
}

TEST_P(Attention, GivesAnyOneGradientAlone) {
  for (const int64_t length : {280, 40}) {
    for (size_t wanted = 0; wanted < 5; ++wanted) {
      SCOPED_TRACE(c10::str("length ", length, ", input ", wanted));
      // Enough heads that the formula is not next to exact in all the sinks' gradients by chance.
      AttentionCase call = make({.batch = 1, .heads = 8, .queries = length});
      call.mask = randn({8, length, length});
      if (wanted == 4) call.options.sinks(randn({8}));
      for (size_t i = 0; i < std::max<size_t>(wanted + 1, 4); ++i) call.inputs()[i].requires_grad_(i == wanted);
      call.check();
    }
  }
}

TEST_P(Attention, SlidesAWindow) {
  for (const auto& [left, right] : {std::pair{0, 0}, {100, -1}, {-1, 30}, {140, 140}}) {
    // With one key dQ is 0. The formula gets that exactly, and LibTorch's own kernels miss it by more than the rule
    // allows.
    if (left == 0 && GetParam().backend == "sdpa") continue;
    AttentionCase call = make({.batch = 1, .queries = 350, .keys = 420});
    call.options.window_left(left).window_right(right).bottom_right(left > 100);
    call.check();
  }
}

TEST_P(Attention, ClampsKeyLengths) {
  AttentionCase call = make({.batch = 5, .heads = 1, .queries = 100, .keys = 300});
  call.options.key_lengths(integers({0, -7, 129, 300, 1LL << 40}));
  call.check();
  call.options.is_causal(true).bottom_right(true);
  call.check();
}

TEST_P(Attention, CapsScoresAndAddsAlibi) {
  AttentionCase call = make({.queries = 200, .keys = 290});
  call.options.alibi_slopes(torch::tensor({0.25, 0.0078125}).to(GetParam().device)).bottom_right(true);
  call.check();
  call.options.softcap(1.5);
  call.mask = randn({200, 290}).requires_grad_();
  call.check();
}

TEST_P(Attention, DifferentiatesSinksAndTheLogSumExp) {
  AttentionCase call = make({.queries = 290, .keys = 270});
  call.options.is_causal(true).bottom_right(true);
  call.with_lse = true;
  call.check();
  call.options.sinks(randn({2}).add(2).requires_grad_());
  call.check();
}

TEST_P(Attention, MasksEverySliceOfQueries) {
  // 2048 keys make `chunked` on a CPU cut 576 queries after 512.
  AttentionCase call = make({.batch = 1, .heads = 1, .queries = 576, .keys = 2048, .head_dim = 16});
  call.mask = random_bools({576, 2048}, 0.1);
  call.check();
}

}  // namespace
}  // namespace heddle::testing
