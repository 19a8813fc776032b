#include <heddle/backends/runtime/kernels.h>
#include <heddle/tests/delta/definition.h>
#include <heddle/tests/support/operation_suite.h>

namespace heddle::testing {
namespace {

/// Each packed sequence alone, and zeros for the tokens past them.
Tensors by_sequences(const Tensors& x, const std::vector<int64_t>& bounds) {
  Tensors outputs;
  Tensors states;
  for (size_t n = 0; n + 1 < bounds.size(); ++n) {
    Tensors own;
    for (size_t i = 0; i < 5; ++i) own.push_back(x[i].slice(2, bounds[n], bounds[n + 1]));
    if (x.size() > 5) own.push_back(x[5].narrow(0, static_cast<int64_t>(n), 1));
    const Tensors results = by_tokens(own);
    outputs.push_back(results[0]);
    states.push_back(results[1]);
  }
  outputs.push_back(torch::zeros_like(x[2].slice(2, bounds.back())));
  return {torch::cat(outputs, 2), torch::cat(states)};
}

Tensors rule(const Tensors& x, GatedDeltaRuleOptions options = {}) {
  if (x.size() > 5) options.initial_state(x[5]);
  const auto [output, state] = gated_delta_rule(x[0], x[1], x[2], x[3], x[4], options);
  return {output, state};
}

Tensors packed_rule(const Tensors& x, const std::vector<int64_t>& bounds) {
  return rule(x, GatedDeltaRuleOptions().cu_seqlens(torch::tensor(bounds, x[0].device())));
}

Tensors as_leaves(Tensors tensors) {
  for (Tensor& tensor : tensors) tensor = tensor.detach().requires_grad_();
  return tensors;
}

/// Heads lie inside tokens, as a projection leaves them. The first head remembers, and the last one forgets.
Tensors random_inputs(const Target& target, const Sizes& sizes) {
  const auto heads = [&](int64_t count, int64_t channels) {
    return target.randn({sizes.batch, sizes.length, count, channels}).transpose(1, 2);
  };
  const Target wide{target.device, torch::promote_types(target.type, torch::kFloat)};
  const auto gate = [&] { return wide.randn({sizes.batch, sizes.length, sizes.value_heads}); };
  const Tensor rates = torch::logspace(-3, 0, sizes.value_heads, 10, wide.options());
  Tensors x{heads(sizes.key_heads, sizes.key_channels), heads(sizes.key_heads, sizes.key_channels),
            heads(sizes.value_heads, sizes.value_channels), (-rates * torch::softplus(gate())).transpose(1, 2),
            gate().sigmoid().transpose(1, 2)};
  if (sizes.states > 0)
    x.push_back(wide.randn({sizes.states, sizes.value_heads, sizes.key_channels, sizes.value_channels}));
  return as_leaves(x);
}

struct BatchCase {
  static Tensors inputs(const Target& target) { return random_inputs(target, {5, 8, 8, 1, 2, 2, 2}); }
  static Tensors ours(const Tensors& x) { return rule(x); }
  static Tensors formula(const Tensors& x) { return by_tokens(x); }
};

struct PackedCase {
  static Tensors inputs(const Target& target) { return random_inputs(target, {7, 8, 8, 1, 1, 1, 2}); }
  static Tensors ours(const Tensors& x) { return packed_rule(x, {0, 2, 6}); }
  static Tensors formula(const Tensors& x) { return by_sequences(x, {0, 2, 6}); }
};

INSTANTIATE_TYPED_TEST_SUITE_P(Cpu_Batch, FusedOperationTest, OnCpu<BatchCase>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cuda_Batch, FusedOperationTest, OnCuda<BatchCase>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cpu_Packed, FusedOperationTest, OnCpu<PackedCase>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cuda_Packed, FusedOperationTest, OnCuda<PackedCase>);

/// The backend "sm80" stands for the kernels of other GPUs.
class DeltaRule : public OnTarget {
 protected:
  void SetUp() override {
    OnTarget::SetUp();
    if (GetParam().backend == "sm80") without_hopper_.emplace();
  }

  static Tensors inputs(const Sizes& sizes) { return random_inputs(GetParam(), sizes); }

  /// The definition runs on the CPU, where its many small steps are quicker.
  static void expect_definition(const TensorFunction& actual, const TensorFunction& definition, const Tensors& x) {
    const auto on = [](Tensors tensors, torch::Device device) {
      for (Tensor& tensor : tensors) tensor = tensor.to(device);
      return tensors;
    };
    expect_accurate(actual, [&](const Tensors& y) { return on(definition(on(y, torch::kCPU)), y[0].device()); }, x);
  }

  static void expect_definition(const Tensors& x) {
    expect_definition([](const Tensors& y) { return rule(y); }, [](const Tensors& y) { return by_tokens(y); }, x);
  }

 private:
  std::optional<backends::WithoutHopper> without_hopper_;
};

std::vector<Target> every_type_and_family() {
  std::vector<Target> targets = every_type();
  for (const auto type : {torch::kBFloat16, torch::kHalf}) targets.push_back({torch::kCUDA, type, "sm80"});
  return targets;
}

INSTANTIATE_TEST_SUITE_P(Every, DeltaRule, ::testing::ValuesIn(every_type_and_family()), target_name);

TEST_P(DeltaRule, FollowsItsDefinitionAtAnyLength) {
  for (const int64_t length : {1, 63, 64, 65, 200}) {
    SCOPED_TRACE(c10::str(length, " tokens"));
    expect_definition(inputs({.length = length, .batch = 2, .states = length % 2 * 2}));
  }
}

TEST_P(DeltaRule, TakesAnyHeads) {
  for (const Sizes& sizes :
       {Sizes{70, 128, 128, 2, 2}, {70, 96, 200, 1, 3}, {20, 8, 72, 3, 6}, {20, 13, 5}, {20, 136, 8}}) {
    SCOPED_TRACE(c10::str("keys of ", sizes.key_channels, ", and values of ", sizes.value_channels));
    expect_definition(inputs(sizes));
  }
}

TEST_P(DeltaRule, TakesAScaleAndKeysAsTheyAre) {
  Tensors x = inputs({70});
  x[1] = x[1] / 5;
  expect_definition([](const Tensors& y) { return rule(y, GatedDeltaRuleOptions().scale(-0.7).normalize(false)); },
                    [](const Tensors& y) { return by_tokens(y, -0.7, /*normalize=*/false); }, as_leaves(x));
}

TEST_P(DeltaRule, IsAccurateWithCorrelatedKeysAndNoDecay) {
  for (const double beta : {0.98, 1.9}) {
    Tensors x = inputs({150, 128, 16});
    x[1] = GetParam().randn({128}) + (0.3 * x[1]);
    x[3] = torch::zeros_like(x[3]);
    x[4] = torch::full_like(x[4], beta);
    expect_definition(as_leaves(x));
  }
}

TEST_P(DeltaRule, IsAccurateWithStrongDecay) {
  for (const double strong : {-25.0, -1e4, -std::numeric_limits<double>::infinity()}) {
    Tensors x = inputs({150});
    x[3] = x[3].masked_fill(torch::rand_like(x[3]) < 0.3, strong);
    expect_definition(as_leaves(x));
  }
}

TEST_P(DeltaRule, KeepsTheDigitsOfAStrongDecaysSmallGradient) {
  const bool is_half = GetParam().type == torch::kHalf;  // Float16's range ends near exp(-16).
  Tensors x = inputs({150});
  x[3] = x[3] - (is_half ? 3 : 25);
  x = as_leaves(x);
  const Tensor actual = evaluate([](const Tensors& y) { return rule(y); }, x).gradients[3];
  const Tensor exact = evaluate([](const Tensors& y) { return by_tokens(y); }, in_float64(x)).gradients[3];
  EXPECT_LT(((actual - exact).norm() / exact.norm()).item<double>(), 0.01);
}

TEST_P(DeltaRule, TakesBetasNearZeroAndRowsOfZeros) {
  Tensors x = inputs({100, 16, 72});
  x[4] = x[4] * torch::tensor({0.0, 1.0, 1e-3, 1e-30, 1.0}, x[4].options()).repeat({20});
  expect_definition(as_leaves(x));
  for (size_t i = 0; i < 2; ++i) x[i] = x[i].detach().clone().index_fill(2, torch::arange(3, 9, x[i].device()), 0);
  expect_definition(as_leaves(x));
}

TEST_P(DeltaRule, RunsPackedSequencesAsIfAlone) {
  const std::vector<int64_t> bounds{0, 0, 1, 131, 131, 195, 256, 270};
  for (const int64_t states : {0, 7}) {
    expect_definition([&](const Tensors& y) { return packed_rule(y, bounds); },
                      [&](const Tensors& y) { return by_sequences(y, bounds); },
                      inputs({.length = 300, .states = states}));
  }
}

TEST_P(DeltaRule, KeepsANanInItsOwnSequence) {
  const torch::NoGradGuard no_gradients;
  const Tensors x = inputs({.length = 90, .states = 0});
  const Tensors clean = packed_rule(x, {0, 20, 50, 90});
  for (const Tensor& input : x) input.slice(2, 20, 50).fill_(NAN);
  const Tensors spoilt = packed_rule(x, {0, 20, 50, 90});
  EXPECT_TRUE(spoilt[0].slice(2, 0, 20).equal(clean[0].slice(2, 0, 20)));
  EXPECT_TRUE(spoilt[0].slice(2, 50).equal(clean[0].slice(2, 50)));
  EXPECT_TRUE(spoilt[1][2].equal(clean[1][2]));
}

TEST_P(DeltaRule, RefusesBadLengthsOrGivesNan) {
  const Tensors x = inputs({.length = 90, .states = 0});
  for (const std::vector<int64_t>& bounds :
       {std::vector<int64_t>{5, 90}, {0, 80, 10, 90}, {0, 40, 1000}, {0, -7, 90}}) {
    if (GetParam().device == torch::kCPU) {
      EXPECT_FAILS("gated_delta_rule: cu_seqlens must start with 0", packed_rule(x, bounds));
      continue;
    }
    const Evaluation results = evaluate([&](const Tensors& y) { return packed_rule(y, bounds); }, x);
    EXPECT_TRUE(results.outputs[0].isnan().all().item<bool>());
    for (const Tensor& gradient : results.gradients) EXPECT_TRUE(gradient.isnan().all().item<bool>());
  }
}

TEST_P(DeltaRule, GoesOnFromItsLastStateInSingleSteps) {
  const auto in_steps = [](const Tensors& x) {
    Tensors rows;
    Tensor state = x[5];
    for (const auto& [first, end] : {std::pair{0, 70}, {70, 71}, {71, 71}, {71, 72}, {72, 73}}) {
      Tensors part;
      for (size_t i = 0; i < 5; ++i) part.push_back(x[i].slice(2, first, end));
      const Tensors results = rule(part, GatedDeltaRuleOptions().initial_state(state));
      rows.push_back(results[0]);
      state = results[1];
    }
    return Tensors{torch::cat(rows, 2), state};
  };
  expect_definition(in_steps, [](const Tensors& y) { return by_tokens(y); }, inputs({73}));
}

TEST_P(DeltaRule, DifferentiatesEitherResultAlone) {
  for (const size_t which : {0, 1}) {
    Tensors x = inputs({70});
    x[0].requires_grad_(which == 0);  // The state does not depend on the queries.
    expect_definition([&](const Tensors& y) { return Tensors{rule(y)[which]}; },
                      [&](const Tensors& y) { return Tensors{by_tokens(y)[which]}; }, x);
  }
}

TEST_P(DeltaRule, RepeatsBitForBitOnManyChunks) {
  if (GetParam().device == torch::kCPU || c10::elementSize(GetParam().type) != 2)
    GTEST_SKIP() << kDoesNotApply << "no kernels";
  const Tensors x = inputs(
      {.length = 3000, .key_channels = 128, .value_channels = 128, .key_heads = 12, .value_heads = 24, .states = 4});
  const auto run = [](const Tensors& y) { return packed_rule(y, {0, 700, 701, 2000, 2990}); };
  const Evaluation first = evaluate(run, x);
  const Evaluation exact = evaluate(run, in_float64(x));
  for (size_t i = 0; i < x.size(); ++i) {
    EXPECT_LT(((first.gradients[i] - exact.gradients[i]).norm() / exact.gradients[i].norm()).item<double>(), 0.008);
  }
  for (int repeat = 0; repeat < 20; ++repeat) expect_identical(evaluate(run, x), first);
}

TEST(DeltaRuleValues, AKeyRecallsTheLatestValueThatItWrote) {
  const Tensor keys = torch::tensor({1.F, 0.F, 0.F, 1.F, 1.F, 0.F}).view({1, 1, 3, 2});
  const Tensor queries = torch::tensor({1.F, 0.F, 1.F, 0.F, 1.F, 1.F}).view({1, 1, 3, 2});
  const Tensor values = torch::tensor({8.F, 6.F, 5.F}).view({1, 1, 3, 1});
  const Tensor halving = torch::full({1, 1, 3}, std::log(0.5));
  const auto [output, state] = gated_delta_rule(queries, keys, values, halving, torch::ones({1, 1, 3}),
                                                GatedDeltaRuleOptions().scale(1).normalize(false));
  EXPECT_TRUE(output.flatten().allclose(torch::tensor({8.F, 4.F, 8.F})));
  EXPECT_TRUE(state.flatten().allclose(torch::tensor({5.F, 3.F})));
}

TEST(DeltaRuleValues, TakesSizesOfZero) {
  for (const Sizes& sizes : {Sizes{0}, {4, 0}, {4, 8, 0}, {4, 8, 8, 1, 2, 0, 0}}) {
    const Tensors x = random_inputs({torch::kCPU, torch::kFloat}, sizes);
    const Evaluation results = evaluate([](const Tensors& y) { return rule(y); }, x);
    EXPECT_TRUE(results.outputs[0].equal(torch::zeros_like(x[2])));
    EXPECT_TRUE(sizes.states == 0 || results.outputs[1].equal(x[5]));
  }
}

TEST(DeltaRuleErrors, NameTheArgument) {
  const Tensor k = torch::ones({2, 2, 3, 8});
  const Tensor gate = torch::ones({2, 2, 3});
  const auto with = [&](const GatedDeltaRuleOptions& options) {
    return gated_delta_rule(k, k, k, gate, gate, options);
  };
  EXPECT_FAILS("gated_delta_rule: query and key must both be [B, Hk, S, Dk]",
               gated_delta_rule(k, k.slice(3, 4), k, gate, gate));
  EXPECT_FAILS("value must be [B, Hv, S, Dv] with the B and S of key",
               gated_delta_rule(k, k, k.slice(2, 1), gate, gate));
  EXPECT_FAILS("the 2 heads of key must divide the 1 heads of value",
               gated_delta_rule(k, k, k.slice(1, 1), gate, gate));
  EXPECT_FAILS("beta must be [B, Hv, S], which is [2, 2, 3], but is [2, 3, 2]",
               gated_delta_rule(k, k, k, gate, gate.mT()));
  EXPECT_FAILS("initial_state must be [sequences, Hv, Dk, Dv]", with(GatedDeltaRuleOptions().initial_state(k)));
  EXPECT_FAILS("with cu_seqlens, B must be 1", with(GatedDeltaRuleOptions().cu_seqlens(torch::tensor({0, 3}))));
  EXPECT_FAILS("scale must be finite", with(GatedDeltaRuleOptions().scale(NAN)));
}

}  // namespace
}  // namespace heddle::testing
