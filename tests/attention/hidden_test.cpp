// What a call hides by its lengths is never felt, whatever it holds. A KV cache comes from `torch::empty`.

#include <heddle/tests/support/attention_case.h>

namespace heddle::testing {
namespace {

class PastTheLengths : public OnTarget {
 protected:
  /// Runs the call with zeros, NaN and infinity in the keys and values past `lengths`, and expects the same bits.
  static void expect_unfelt(AttentionCase call, const std::vector<int64_t>& lengths) {
    SCOPED_TRACE(c10::str(call.query.sizes(), " on ", call.value.sizes()));
    const Deterministic deterministic;
    call.options.key_lengths(torch::tensor(lengths).to(GetParam().device));
    const auto run_with = [&](double filling) {
      for (int64_t entry = 0; entry < std::ssize(lengths); ++entry) {
        for (const Tensor& tokens : {call.key, call.value}) tokens.detach()[entry].slice(1, lengths[entry]) = filling;
      }
      return call.run();
    };
    const Evaluation clean = run_with(0);
    for (const Tensor& gradient : clean.gradients) EXPECT_TRUE(gradient.isfinite().all().item<bool>());
    for (const double filling : {NAN, INFINITY}) expect_identical(run_with(filling), clean);
  }

  static bool is_sage() { return GetParam().backend.starts_with("sage"); }
};

std::vector<Target> with_sage() {
  std::vector<Target> targets = every_backend();
  targets.push_back({torch::kCUDA, torch::kBFloat16, "sage"});
  targets.push_back({torch::kCUDA, torch::kHalf, "sage_fp16"});
  return targets;
}

INSTANTIATE_TEST_SUITE_P(Every, PastTheLengths, ::testing::ValuesIn(with_sage()), target_name);

TEST_P(PastTheLengths, AValueIsNotInTheOutput) {
  const Tensor ones = torch::ones({1, 1, 2, 8}, GetParam().options());
  const Tensor cache = ones.clone();
  cache.select(2, 1) = NAN;
  const Tensor lengths = torch::ones({1}, torch::dtype(torch::kInt).device(GetParam().device));
  const Tensor output =
      attention(ones, cache, cache, {}, AttentionOptions().key_lengths(lengths).backend(GetParam().backend));
  EXPECT_TRUE(output.allclose(ones, is_sage() ? 1e-2 : 0, 0));
}

TEST_P(PastTheLengths, NoResultOrGradientChanges) {
  // The shapes have many queries, one query, few keys and grouped heads, which take different kernels.
  expect_unfelt({GetParam(), {4, 2, 150, 300, 64}}, {300, 0, 129, 17});
  expect_unfelt({GetParam(), {3, 4, 1, 1100, 128, 2}}, {1, 1099, 512});
  expect_unfelt({GetParam(), {2, 2, 600, 77, 40}}, {70, 3});
  AttentionCase causal(GetParam(), {2, 4, 140, 400, 128, 1});
  causal.options.is_causal(true).bottom_right(true);
  expect_unfelt(causal, {141, 333});
}

TEST_P(PastTheLengths, NorDoesOneOfWideHeads) {
  if (is_sage()) GTEST_SKIP() << kDoesNotApply << "sage takes heads of up to 128 channels";
  expect_unfelt({GetParam(), {2, 1, 140, 300, 192, 1, 128}}, {65, 299});
  expect_unfelt({GetParam(), {2, 1, 140, 300, GetParam().widest_head()}}, {65, 299});
}

TEST_P(PastTheLengths, NorDoesOneUnderABiasALayoutOrChannelsFirst) {
  if (is_sage()) GTEST_SKIP() << kDoesNotApply << "sage takes no bias and no layout";
  AttentionCase call(GetParam(), {2, 2, 200, 264, 64});
  call.mask = GetParam().randn({2, 200, 264}).requires_grad_(GetParam().backend != "tiled");
  expect_unfelt(call, {130, 9});
  call.mask.reset();
  call.layout = torch::rand({13, 17}, GetParam().device) < 0.6;
  expect_unfelt(call, {130, 9});
  call.layout.reset();
  call.put_channels_first();
  expect_unfelt(call, {130, 9});
}

TEST_P(PastTheLengths, NorDoesOneOfPackedSequences) {
  const std::string& backend = GetParam().backend;
  if (is_sage() || backend == "sdpa" || backend == "materialized") GTEST_SKIP() << kDoesNotApply << "it has no packing";
  const Deterministic deterministic;
  const Tensor starts = torch::tensor({0, 70, 100, 290}).to(GetParam().device);
  const TensorFunction packed = [&](const Tensors& in) -> Tensors {
    return {packed_attention(in[0], in[1], in[2], starts, starts, 190, 190, AttentionOptions().backend(backend))};
  };
  Tensors inputs;
  for (int i = 0; i < 3; ++i) inputs.push_back(GetParam().randn({300, 2, 64}).requires_grad_());
  const Evaluation clean = evaluate(packed, inputs);
  // No sequence owns the last ten tokens.
  for (const Tensor& input : inputs) input.detach().slice(0, 290) = NAN;
  expect_identical(evaluate(packed, inputs), clean);
}

TEST(PastAMemorysLengths, NoGradientChanges) {
  torch::manual_seed(0);
  const TensorFunction fused = [](const Tensors& in) -> Tensors {
    const auto options = FusedAttentionFuncOptions().memory(in[2]).key_lengths(torch::tensor({3, 5}));
    return {fused_attention(in[0], in[1], {}, 2, {}, options)};
  };
  const Tensors inputs{torch::randn({2, 4, 8}).requires_grad_(), torch::randn({24, 8}).requires_grad_(),
                       torch::randn({2, 5, 8}).requires_grad_()};
  const Evaluation clean = evaluate(fused, inputs);
  inputs[2].detach()[0].slice(0, 3) = NAN;
  expect_identical(evaluate(fused, inputs), clean);
}

}  // namespace
}  // namespace heddle::testing
