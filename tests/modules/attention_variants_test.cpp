// FusedAttention's output gate, its norms on heads and its shared keys, against their formulas.

#include <heddle/tests/support/attention_case.h>
#include <heddle/tests/support/layer_formulas.h>

namespace heddle::testing {
namespace {

constexpr int64_t kVariantTokens = 19;

/// The keys of a stack of causal modules, each with 4 heads on 2, beside those that all have.
const std::vector<std::vector<std::string>> kVariants{
    {"output_gate: true, qk_norm: zero_centered_rms, rotary: {fraction: 0.25}, head_dim: 256"},
    {"output_gate: true, rotary: {}, head_dim: 6"},
    {"keys_as_values: true, rotary: {}, head_dim: 16"},
    {"qk_norm: rms, qk_norm_across_heads: true, value_norm: true, output_gate: true, rotary: {}, head_dim: 16"},
    {"share_keys: a, qk_norm: rms, value_norm: true, keys_as_values: true, head_dim: 512, "
     "rotary: {scaling: proportional, fraction: 0.25}",
     "keys_from: a, qk_norm: rms, head_dim: 512, rotary: {scaling: proportional, fraction: 0.25}",
     "keys_from: a, window_left: 3, output_gate: true, head_dim: 512"}};

class AttentionVariants : public OnTarget {
 protected:
  static std::vector<FusedAttention> make_stack(const std::vector<std::string>& variant) {
    std::vector<FusedAttention> stack;
    for (const std::string& keys : variant) {
      stack.emplace_back(options_from_yaml<FusedAttentionOptions>(yaml::parse(
          "{embed_dim: 32, num_heads: 4, num_kv_heads: 2, causal: true, output_projection: true, " + keys + "}")));
      for (const Tensor& parameter : stack.back()->parameters()) {
        if (parameter.dim() == 1) parameter.detach().add_(torch::randn_like(parameter), 0.2);
      }
      stack.back()->to(GetParam().device, GetParam().type);
    }
    return stack;
  }

  static Tensor run(std::vector<FusedAttention>& stack, Tensor x, BatchLayout batch = {}) {
    batch.shared_keys = std::make_shared<SharedKeys>();
    for (FusedAttention& layer : stack) x = x + layer->forward(x, {}, {}, batch);
    return x;
  }

  /// Computes one module from its `weights`. `keys` holds the K and V of the latest module that had its own.
  static Tensor layer_formula(const FusedAttention& layer, const TensorMap& weights, const Tensor& x, Tensors& keys) {
    const FusedAttentionOptions& options = layer->options;
    const int64_t size = options.head_dim().value_or(0);
    const auto linear = [&](const std::string& name, const Tensor& input) {
      return torch::linear(input, weights.at(name + ".weight"), weights.at(name + ".bias"));
    };
    const auto prepared = [&](Tensor heads, const std::string& norm) {
      if (options.qk_norm()) {
        const Tensor weight = weights.at(norm + ".weight") + (options.qk_norm() == NormType::kRms ? 0 : 1);
        heads = rms_formula(options.qk_norm_across_heads() ? heads.flatten(2) : heads, weight, 1e-6).view_as(heads);
      }
      const Tensor positions = torch::arange(x.size(1), x.device());
      return rotary_formula(heads.transpose(1, 2), layer->rotary ? layer->rotary->forward(positions) : RotaryTables());
    };
    const Tensor projected = linear(options.keys_from() ? "q" : "qkv", x);
    const int64_t query_channels = (options.output_gate() ? 8 : 4) * size;
    const Tensor queries = projected.slice(2, 0, query_channels).unflatten(2, {4, -1});
    if (!options.keys_from()) {
      const Tensor others = projected.slice(2, query_channels).unflatten(2, {-1, size});
      const Tensor value = others.slice(2, -2).transpose(1, 2);
      keys = {prepared(others.slice(2, 0, 2), "k_norm"),
              options.value_norm() ? rms_formula(value, value.new_ones({size}), 1e-6) : value};
    }
    const auto causal = AttentionOptions().is_causal(true).window_left(options.window_left());
    const Tensor context =
        attention_formula(prepared(queries.slice(3, 0, size), "q_norm"), keys[0], keys[1], {}, causal, {})[0].transpose(
            1, 2);
    return linear("out", (options.output_gate() ? context * queries.slice(3, size).sigmoid() : context).flatten(2));
  }

  static void expect_close(const Tensor& actual, const Tensor& expected) {
    const double tolerance = GetParam().type == torch::kBFloat16 ? 3e-2 : 1e-5;
    EXPECT_LT((actual - expected).norm().item<double>(), tolerance * expected.norm().item<double>());
  }
};

INSTANTIATE_TEST_SUITE_P(Every, AttentionVariants,
                         ::testing::Values(Target{torch::kCPU, torch::kFloat}, Target{torch::kCUDA, torch::kFloat},
                                           Target{torch::kCUDA, torch::kBFloat16}),
                         target_name);

TEST_P(AttentionVariants, HaveTheOutputsAndGradientsOfTheirFormulas) {
  for (const std::vector<std::string>& variant : kVariants) {
    SCOPED_TRACE(variant[0]);
    std::vector<FusedAttention> stack = make_stack(variant);
    Tensors inputs{GetParam().randn({2, kVariantTokens, 32}).requires_grad_()};
    for (const FusedAttention& layer : stack) std::ranges::copy(layer->parameters(), std::back_inserter(inputs));
    const auto formula = [&](const Tensors& given) {
      Tensor x = given[0];
      Tensors keys;
      size_t next = 1;
      for (const FusedAttention& layer : stack) {
        TensorMap weights;
        for (const std::string& name : layer->named_parameters().keys()) weights[name] = given[next++];
        x = x + layer_formula(layer, weights, x, keys);
      }
      return Tensors{x};
    };
    expect_accurate([&](const Tensors& given) { return Tensors{run(stack, given[0])}; }, formula, inputs);
  }
}

TEST_P(AttentionVariants, HaveTheSameGradientsWhenRecomputed) {
  const Deterministic deterministic;
  for (const std::vector<std::string>& variant : kVariants) {
    SCOPED_TRACE(variant[0]);
    std::vector<FusedAttention> stack = make_stack(variant);
    Tensors inputs{GetParam().randn({2, 150, 32}).requires_grad_()};
    for (const FusedAttention& layer : stack) std::ranges::copy(layer->parameters(), std::back_inserter(inputs));
    ActivationBudget budget(GetParam().device, {.offloads = false, .recomputes_attention = true});
    const auto recomputed = [&](const Tensors& given) {
      const ActivationBudget::Guard guard(budget);
      return Tensors{run(stack, given[0])};
    };
    expect_identical(evaluate(recomputed, inputs),
                     evaluate([&](const Tensors& given) { return Tensors{run(stack, given[0])}; }, inputs));
    EXPECT_GT(budget.savings().attention, 0);
  }
}

TEST_P(AttentionVariants, DrawTheirDropoutBeforeThatOfTheOutputProjection) {
  for (std::vector<std::string> variant : kVariants) {
    SCOPED_TRACE(variant[0]);
    variant = {variant[0] + ", dropout: 0.2, lora: {rank: 2, dropout: 0.5}"};
    std::vector<FusedAttention> stack = make_stack(variant);
    for (const Tensor& parameter : stack[0]->parameters()) parameter.detach().normal_(0, 0.1);
    const Tensor x = GetParam().randn({2, 9, 32});
    const BatchLayout batch{.shared_keys = std::make_shared<SharedKeys>()};
    torch::manual_seed(1);
    const Tensor whole = stack[0]->forward(x, {}, {}, batch);
    FusedLinear out = std::exchange(stack[0]->out, nullptr);
    torch::manual_seed(1);
    EXPECT_TRUE(out(stack[0]->forward(x, {}, {}, batch)).equal(whole));
  }
}

TEST(OutputProjection, ChecksAndCastsWhatASplitReturns) {
  FusedAttention attention(FusedAttentionOptions(32, 4).output_projection(true));
  const Tensor x = torch::randn({2, 9, 32});
  const AutocastGuard autocast(torch::kCPU, torch::kBFloat16);
  BatchLayout batch;
  batch.split.attend = [](const Tensor& query, auto&&...) { return query.to(torch::kFloat); };
  EXPECT_EQ(attention->forward(x, {}, {}, batch).scalar_type(), torch::kBFloat16);
  batch.split.attend = [](const Tensor& query, auto&&...) { return query.slice(3, 1); };
  EXPECT_FAILS("weight must be a matrix of 28 columns", attention->forward(x, {}, {}, batch));
  attention->out->weight.reset();
  EXPECT_FAILS("out.weight", attention(x));
}

TEST_P(AttentionVariants, GiveTheSameWhenPackedAndFromACache) {
  const torch::NoGradGuard no_grad;
  for (const std::vector<std::string>& variant : kVariants) {
    SCOPED_TRACE(variant[0]);
    std::vector<FusedAttention> stack = make_stack(variant);
    const Tensor x = GetParam().randn({2, kVariantTokens, 32});
    const Tensor whole = run(stack, x);
    expect_close(run(stack, x.flatten(0, 1), BatchLayout::packed({kVariantTokens, kVariantTokens}, x.device())),
                 whole.flatten(0, 1));
    KvCache cache(2, kVariantTokens, x.device());
    Tensors pieces;
    for (const Tensor& piece : x.split_with_sizes({kVariantTokens - 2, 1, 1}, 1)) {
      pieces.push_back(run(stack, piece, cache.extend(piece.size(1))));
    }
    expect_close(torch::cat(pieces, 1), whole);
  }
}

TEST(ProportionalRotary, PairsTheWholeHeadAndTurnsOnlyItsFirstPairs) {
  const auto options = RotaryOptions().theta(16).scaling(RotaryScaling::kProportional).fraction(0.5).factor(2);
  const Tensor angles = torch::tensor({1.5F, 0.75F, 0.F, 0.F});
  EXPECT_TRUE(RotaryEmbedding(8, options)->forward(torch::tensor({3})).sin.allclose(angles.sin()));
}

TEST(KeysOfAnEarlierLayer, AreRefusedWhereTheyDoNotFit) {
  const auto make = [](const char* keys) {
    return FusedAttention(
        options_from_yaml<FusedAttentionOptions>(yaml::parse(c10::str("{embed_dim: 8, num_heads: 2, ", keys, "}"))));
  };
  const Tensor x = torch::ones({1, 3, 8});
  const BatchLayout batch{.shared_keys = std::make_shared<SharedKeys>()};
  EXPECT_FAILS("keys_from: takes an earlier module's keys and values as they are",
               make("keys_from: a, value_norm: true"));
  EXPECT_FAILS("need a BatchLayout that has `shared_keys`", make("share_keys: a")->forward(x));
  EXPECT_FAILS("no earlier module has that as its share_keys", make("keys_from: a")->forward(x, {}, {}, batch));
  EXPECT_FAILS("cannot come from a memory", make("share_keys: a")->forward(x, {}, x, batch));
  make("share_keys: a, num_kv_heads: 1")->forward(x, {}, {}, batch);
  EXPECT_FAILS("keys must be [B, Hkv, S, D] = [1, 2, 3, 4], but are [1, 1, 3, 4]",
               make("keys_from: a")->forward(x, {}, {}, batch));

  FusedAttention first = make("share_keys: a");
  const Tensor hidden = checkpoint_activations(
      [&](const Tensor& input) { return first->forward(input, {}, {}, batch); }, x.clone().requires_grad_());
  EXPECT_FAILS("make that tensor an output", make("keys_from: a")->forward(hidden, {}, {}, batch).sum().backward());
}

}  // namespace
}  // namespace heddle::testing
