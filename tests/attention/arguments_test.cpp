// What the attention functions add to the backends: shapes, modes and errors.

#include <heddle/tests/support/attention_case.h>

namespace heddle::testing {
namespace {

class AttentionFunction : public OnTarget {
 protected:
  static Tensor leaf(at::IntArrayRef sizes) { return GetParam().randn(sizes).requires_grad_(); }
};

INSTANTIATE_TEST_SUITE_P(Every, AttentionFunction,
                         ::testing::Values(Target{torch::kCPU, torch::kFloat}, Target{torch::kCUDA, torch::kBFloat16}),
                         target_name);

Tensors plain_attention(const Tensors& x) {
  const Tensor scores = x[0].matmul(x[1].mT()) / std::sqrt(x[0].size(-1));
  return {(x.size() > 3 ? scores + x[3] : scores).softmax(-1).matmul(x[2])};
}

TEST_P(AttentionFunction, TakesAnyRankAndBroadcastsTheLeadingAxes) {
  const auto ours = [](const Tensors& x) { return Tensors{attention(x[0], x[1], x[2], x[3])}; };
  for (const Tensors& inputs :
       {Tensors{leaf({9, 16}), leaf({7, 16}), leaf({7, 8}), leaf({7})},
        {leaf({3, 9, 16}), leaf({7, 16}), leaf({3, 7, 8}), leaf({3, 1, 7})},
        {leaf({2, 3, 2, 9, 16}), leaf({3, 1, 7, 16}), leaf({2, 1, 2, 7, 8}), leaf({2, 1, 1, 9, 7})}}) {
    expect_accurate(ours, plain_attention, inputs);
  }
}

TEST_P(AttentionFunction, MultiHeadAttentionSplitsTheChannels) {
  const auto heads = [](const Tensor& x) { return x.unflatten(2, {3, -1}).transpose(1, 2); };
  const auto formula = [&](const Tensors& x) {
    return plain_attention({heads(x[0]), heads(x[1]), heads(x[2]), x[3].unsqueeze(1)});
  };
  const Tensors inputs{leaf({2, 9, 48}), leaf({2, 7, 48}), leaf({2, 7, 24}), leaf({2, 9, 7})};
  expect_accurate(
      [](const Tensors& x) {
        return Tensors{multi_head_attention(x[0], x[1], x[2], 3, x[3], {}, HeadLayout::kSeparate)};
      },
      formula, inputs);
  expect_accurate([&](const Tensors& x) { return Tensors{heads(multi_head_attention(x[0], x[1], x[2], 3, x[3]))}; },
                  formula, inputs);
}

TEST_P(AttentionFunction, ReturnsTheWeightsThatTheFusedPathUses) {
  AttentionCase call(GetParam(), {.queries = 150});
  call.options.dropout_p(0.2).is_causal(true);
  torch::manual_seed(3);
  const auto [output, probabilities, dropout_mask] =
      attention_with_weights(call.query, call.key, call.value, {}, call.options);
  torch::manual_seed(3);
  const Tensor fused = attention(call.query, call.key, call.value, {}, call.options);
  const Tensor expected = (probabilities.to(torch::kDouble) * dropout_mask / 0.8).matmul(call.value.to(torch::kDouble));
  const double tolerance = GetParam().type == torch::kFloat ? 1e-5 : 2e-2;
  EXPECT_TRUE(output.to(torch::kDouble).allclose(expected, tolerance, tolerance));
  EXPECT_TRUE(fused.to(torch::kDouble).allclose(expected, tolerance, tolerance));
  EXPECT_EQ(dropout_mask.scalar_type(), torch::kBool);
  EXPECT_TRUE(std::get<2>(attention_with_weights(call.query, call.key, call.value)).all().item<bool>());
}

TEST_P(AttentionFunction, APreparedMaskFollowsItsMask) {
  const Deterministic deterministic;
  AttentionCase call(GetParam(), {.queries = 200});
  call.mask = padding_mask(
      torch::arange(200, GetParam().device).lt(torch::tensor({{60}, {190}}).to(GetParam().device)).to(torch::kLong));
  AttentionCase prepared = call;
  prepared.mask = PreparedMask(call.mask);
  expect_identical(prepared.run(), call.check());
  call.mask.logical_not_();
  expect_identical(prepared.run(), call.check());
}

TEST_P(AttentionFunction, PrepassesFollowTensorsThatChangeInInferenceMode) {
  const c10::InferenceMode inference;
  const Tensor x = GetParam().randn({1, 2, 200, 64});
  const Tensor shown = torch::arange(200, GetParam().device) < 60;
  const PreparedMask prepared(shown);
  const auto cached = AttentionOptions().keep("shown[j]").tensor("shown", shown).keep_cache(KeepCache());
  for (int round = 0; round < 2; ++round) {
    EXPECT_TRUE(attention(x, x, x, prepared).equal(attention(x, x, x, shown)));
    EXPECT_TRUE(
        attention(x, x, x, {}, cached).equal(attention(x, x, x, {}, AttentionOptions(cached).keep_cache(KeepCache()))));
    shown.logical_not_();
  }
}

TEST_P(AttentionFunction, APreparedBiasGetsItsGradient) {
  const auto ours = [](const Tensors& x) { return Tensors{attention(x[0], x[1], x[2], PreparedMask(x[3]))}; };
  expect_accurate(ours, plain_attention, {leaf({2, 90, 16}), leaf({2, 70, 16}), leaf({2, 70, 16}), leaf({90, 70})});
}

TEST_P(AttentionFunction, RecomputationFromTheSameSeedDropsTheSameWeights) {
  // What activation checkpointing does: a pass without a graph, then one with.
  const Deterministic deterministic;
  AttentionCase call(GetParam(), {});
  call.options.dropout_p(0.5);
  const Evaluation kept = call.run();
  {
    const torch::NoGradGuard no_grad;
    EXPECT_TRUE(call.run().outputs[0].equal(kept.outputs[0]));
  }
  expect_identical(call.run(), kept);
}

TEST_P(AttentionFunction, AutocastCastsTheInputsButNotTheMaskOrTheScores) {
  const Deterministic deterministic;
  const Target wide{GetParam().device, torch::kFloat};
  const Tensors inputs{wide.randn({2, 2, 40, 16}).requires_grad_(), wide.randn({40, 40}).add(1000).requires_grad_()};
  const Evaluation by_hand = evaluate(
      [](const Tensors& x) {
        const auto rounded = [&] { return x[0].to(torch::kBFloat16); };
        return Tensors{attention(rounded(), rounded(), rounded(), x[1])};
      },
      inputs);
  const AutocastGuard autocast(wide.device, torch::kBFloat16);
  const Evaluation automatic =
      evaluate([](const Tensors& x) { return Tensors{attention(x[0], x[0], x[0], x[1])}; }, inputs);
  expect_identical({automatic.outputs, {automatic.gradients[1]}}, {by_hand.outputs, {by_hand.gradients[1]}});
  EXPECT_TRUE(automatic.gradients[0].allclose(by_hand.gradients[0], 0.02, 0.02));
}

TEST_P(AttentionFunction, RunsInInferenceMode) {
  const AttentionCase call(GetParam(), {});
  const Tensor expected = attention(call.query, call.key, call.value);
  const c10::InferenceMode inference;
  const PreparedMask mask(torch::ones({70, 70}, torch::dtype(torch::kBool).device(GetParam().device)));
  EXPECT_TRUE(attention(call.query.clone(), call.key, call.value, mask).allclose(expected));
}

TEST(AttentionOnMetaTensors, GivesShapesForwardAndBackward) {
  const Tensor query = torch::empty({2, 4, 9, 16}, torch::kMeta).requires_grad_();
  const Tensor value = torch::empty({2, 4, 9, 8}, torch::kMeta);
  const Tensor output = attention(query, query, value, {}, 0.1, true);
  EXPECT_EQ(output.sizes(), value.sizes());
  EXPECT_EQ(torch::autograd::grad({output.sum()}, {query})[0].sizes(), query.sizes());
}

TEST(AttentionErrors, NameTheFunctionTheArgumentAndWhatCame) {
  const Tensor x = torch::zeros({2, 4, 5, 8});
  const auto with = [&](const AttentionOptions& options) { return attention(x, x, x, {}, options); };
  EXPECT_FAILS("attention: key and value must have the same length, but are [2, 4, 5, 8] and [2, 4, 6, 8]",
               attention(x, x, torch::zeros({2, 4, 6, 8})));
  EXPECT_FAILS("the same head size", attention(x, x.slice(3, 1), x));
  EXPECT_FAILS("set enable_gqa", attention(x, x.slice(1, 2), x.slice(1, 2)));
  EXPECT_FAILS("no multiple", attention(x, x.slice(1, 1), x.slice(1, 1), {}, AttentionOptions().enable_gqa(true)));
  EXPECT_FAILS("must broadcast", attention(x, torch::zeros({3, 4, 5, 8}), x));
  EXPECT_FAILS("value is an undefined tensor", attention(x, x, Tensor()));
  EXPECT_FAILS("query must be float16", attention(x.to(torch::kLong), x, x));
  EXPECT_FAILS("Half", attention(x, x.to(torch::kHalf), x));
  EXPECT_FAILS("key is on meta", attention(x, x.to(torch::kMeta), x));
  EXPECT_FAILS("the mask must broadcast", attention(x, x, x, torch::zeros({2, 5})));
  EXPECT_FAILS("heddle::padding_mask", attention(x, x, x, torch::ones({5, 5}, torch::kLong)));
  EXPECT_FAILS("dropout_p must be in [0, 1], but is 1.5", with(AttentionOptions().dropout_p(1.5)));
  EXPECT_FAILS("scale must be finite", with(AttentionOptions().scale(NAN)));
  EXPECT_FAILS("window_left must be -1", with(AttentionOptions().window_left(-2)));
  EXPECT_FAILS("softcap must be 0 (off) or positive", with(AttentionOptions().softcap(-1)));
  EXPECT_FAILS("key_lengths must be [B] = [2]", with(AttentionOptions().key_lengths(torch::tensor({1, 2, 3}))));
  EXPECT_FAILS("sinks must be [4]", with(AttentionOptions().sinks(torch::zeros({3}))));
  EXPECT_FAILS("alibi_slopes has no gradient",
               with(AttentionOptions().alibi_slopes(torch::zeros({4}).requires_grad_())));
  EXPECT_FAILS("multi_head_attention: ", multi_head_attention(x[0], x[0], x[0], 3));
  EXPECT_FAILS("padding_mask: ", padding_mask(x));
}

TEST(PaddingMask, TakesATokenizersMaskOrAnAdditiveOne) {
  const Tensor real = torch::tensor({{1, 1, 0}, {1, 1, 1}});
  const Tensor expected = real.to(torch::kBool).view({2, 1, 1, 3});
  const Tensor zeros = torch::zeros({2, 3});
  for (const Tensor& mask :
       {real, real.to(torch::kBool), real.to(torch::kByte), real.to(torch::kHalf),
        zeros.masked_fill(real == 0, -INFINITY), zeros.masked_fill(real == 0, -1e9), (real - 1) * 10000}) {
    EXPECT_TRUE(padding_mask(mask).equal(expected)) << mask;
  }
  EXPECT_TRUE(padding_mask(zeros).all().item<bool>());
  EXPECT_FALSE(padding_mask(zeros.to(torch::kLong)).any().item<bool>());
}

}  // namespace
}  // namespace heddle::testing
