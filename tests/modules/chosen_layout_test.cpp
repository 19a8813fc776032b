// Layouts that change with the input: the pattern `top_k`, and a BatchLayout's own.

#include <heddle/tests/support/layer_formulas.h>

namespace heddle::testing {
namespace {

class ChosenLayout : public OnTarget {
 protected:
  static BlockSparseAttention sparse(const std::string& keys) {
    return BlockSparseAttention(options_from_yaml<BlockSparseAttentionOptions>(yaml::parse("{" + keys + "}")));
  }

  static FusedAttention fused(const std::string& keys) {
    torch::manual_seed(0);
    FusedAttention module(options_from_yaml<FusedAttentionOptions>(
        yaml::parse("{embed_dim: 64, num_heads: 4, num_kv_heads: 2, " + keys + "}")));
    module->to(GetParam().device, GetParam().type);
    return module;
  }

  static void expect_near(const Tensor& actual, const Tensor& expected) {
    EXPECT_LT((actual - expected).abs().max().item<double>(), GetParam().type == torch::kDouble ? 1e-9 : 1e-4);
  }

  Deterministic deterministic_;
};

// In 16 bits, two ways to compute Q and K could round a near tie differently.
INSTANTIATE_TEST_SUITE_P(Every, ChosenLayout,
                         ::testing::Values(Target{torch::kCPU, torch::kDouble}, Target{torch::kCUDA, torch::kFloat}),
                         target_name);

TEST_P(ChosenLayout, IsThatOfTopKLayoutAloneAndInAUnion) {
  const Tensors x = leaves_of(GetParam(), {{2, 4, 150, 16}, {2, 2, 150, 16}, {2, 2, 150, 16}});
  const auto expect_layout = [&](BlockSparseAttention module, const Tensor& layout) {
    const auto options = BlockSparseAttentionFuncOptions().is_causal(module->options.causal());
    EXPECT_TRUE(module->layout_for(x[0], x[1]).equal(layout));
    expect_identical(evaluate([&](const Tensors& in) { return Tensors{module(in[0], in[1], in[2])}; }, x),
                     evaluate(
                         [&](const Tensors& in) {
                           return Tensors{block_sparse_attention(in[0], in[1], in[2], layout, 16, {}, options)};
                         },
                         x));
  };
  const Tensor causal = top_k_layout(x[0], x[1], 16, 3, /*is_causal=*/true);
  expect_layout(sparse("pattern: {type: top_k, k: 3}"), top_k_layout(x[0], x[1], 16, 3));
  expect_layout(sparse("pattern: {type: top_k, k: 3, attention: unidirectional}"), causal);
  const BlockPattern window{.rule = patterns::SlidingWindow{}, .unidirectional = true};
  expect_layout(sparse("causal: true, pattern: {type: union, patterns: [{type: top_k, k: 3}, {type: sliding_window}]}"),
                causal | window.layout(4, 150, 150, 16).to(causal.device()));
}

TEST_P(ChosenLayout, InAFusedModuleFollowsQkNormAndRotaryPositions) {
  for (const std::string keys : {"rotary: {}", "rotary: {}, qk_norm: rms"}) {
    FusedAttention module = fused(keys + ", sparse: {pattern: {type: top_k, k: 2}}");
    FusedAttention dense = fused(keys);
    const Tensor x = GetParam().randn({2, 100, 64}).requires_grad_();
    const Tensor heads = module->qkv(x).unflatten(2, {8, 16}).transpose(1, 2);
    const RotaryTables tables = module->rotary->forward(torch::arange(100, x.device()));
    const auto turned = [&](const Tensor& part, const FusedNorm& norm) {
      return apply_rotary(part, tables, norm ? norm->weight : Tensor());
    };
    const Tensor layout =
        top_k_layout(turned(heads.slice(1, 0, 4), module->q_norm), turned(heads.slice(1, 4, 6), module->k_norm), 16, 2);
    const Tensor mask = layout.repeat_interleave(16, 2).repeat_interleave(16, 3).slice(2, 0, 100).slice(3, 0, 100);
    const Evaluation actual = evaluate([&](const Tensors& in) { return Tensors{module(in[0])}; }, {x});
    const Evaluation masked = evaluate([&](const Tensors& in) { return Tensors{dense(in[0], mask)}; }, {x});
    expect_near(actual.outputs[0], masked.outputs[0]);
    expect_near(actual.gradients[0], masked.gradients[0]);
    expect_near(module->forward_with_weights(x).context, masked.outputs[0]);
    expect_near(dense->forward(x, {}, {}, {.block_layout = layout, .block_size = 16}), masked.outputs[0]);
  }
}

TEST_P(ChosenLayout, LetsNoCausalOutputDependOnALaterToken) {
  FusedAttention module = fused("causal: true, sparse: {pattern: {type: top_k, k: 2}}");
  const Tensor x = GetParam().randn({2, 120, 64});
  const Tensor whole = module(x);
  for (const int64_t length : {49, 70, 97}) {
    const Tensor changed = torch::cat({x.slice(1, 0, length), 9 * GetParam().randn({2, 120 - length, 64})}, 1);
    expect_near(module(changed).slice(1, 0, length), whole.slice(1, 0, length));
    expect_near(module(x.slice(1, 0, length)), whole.slice(1, 0, length));
  }
}

TEST_P(ChosenLayout, LeavesPaddingOutOfTheChoice) {
  FusedAttention module = fused("sparse: {pattern: {type: top_k, k: 2}}");
  const Tensor x = GetParam().randn({2, 150, 64});
  x[0].slice(0, 70).mul_(20);
  const Tensor lengths = torch::tensor({70, 150}).to(x.device());
  const Tensor mask = padding_mask(torch::arange(150, x.device()) < lengths.unsqueeze(1));
  const Tensor additive = (~mask).to(x.scalar_type()) * -10000;
  for (const Tensor& padded :
       {module(x, mask), module(x, additive), module->forward(x, {}, {}, {.key_lengths = lengths})}) {
    expect_near(padded.slice(0, 0, 1).slice(1, 0, 70), module(x.slice(0, 0, 1).slice(1, 0, 70)));
    expect_near(padded.slice(0, 1), module(x.slice(0, 1)));
  }
}

TEST_P(ChosenLayout, DoesNotTakeTheMemorysPaddingForTheQueries) {
  FusedAttention module = fused("sparse: {pattern: {type: top_k, k: 2}}");
  const Tensor x = GetParam().randn({1, 96, 64});
  const Tensor memory = GetParam().randn({1, 96, 64});
  const Tensor lengths = torch::tensor({66}).to(x.device());
  const Tensor mask = padding_mask(torch::arange(96, x.device()) < lengths.unsqueeze(1));
  const Tensor expected = module(x, Tensor(), memory.slice(1, 0, 66));
  expect_near(module(x, mask, memory), expected);
  expect_near(module->forward(x, {}, memory, {.key_lengths = lengths}), expected);
  expect_near(module->forward_with_weights(x, mask, memory).context, expected);
}

TEST_P(ChosenLayout, ReadsNoPaddingThatStartsACausalRow) {
  FusedAttention module = fused("causal: true, sparse: {pattern: {type: top_k, k: 2}}");
  const Tensor x = GetParam().randn({1, 120, 64});
  const Tensor mask = padding_mask(torch::arange(120, x.device()).ne(96).unsqueeze(0));
  const Tensor before = module(x, mask);
  x.select(1, 96).neg_();
  expect_near(module(x, mask).slice(1, 97), before.slice(1, 97));
}

TEST_P(ChosenLayout, DecodesAsOneCallDoes) {
  const torch::NoGradGuard no_grad;
  FusedAttention module = fused("causal: true, rotary: {}, sparse: {pattern: {type: top_k, k: 2}}");
  const Tensor text = GetParam().randn({2, 110, 64});
  const Tensor whole = module(text);
  KvCache cache(2, 120, GetParam().device);
  expect_near(module->forward(text.slice(1, 0, 90), {}, {}, cache.extend(90, {46, 90}))[1], whole[1].slice(0, 0, 90));
  for (const int64_t count : {1, 1, 1, 5, 1}) {
    const auto next = [&, lengths = cache.lengths()](const Tensor& all) {
      return torch::stack({all[0].narrow(0, lengths[0], count), all[1].narrow(0, lengths[1], count)});
    };
    expect_near(module->forward(next(text), {}, {}, cache.extend(count)), next(whole));
  }
  cache.truncate({40, 40});
  expect_near(module->forward(text.slice(1, 40, 52), {}, {}, cache.extend(12)), whole.slice(1, 40, 52));
}

TEST(ChosenLayoutGradients, AgreeWithFiniteDifferences) {
  torch::manual_seed(0);
  FusedAttention module(options_from_yaml<FusedAttentionOptions>(
      yaml::parse("{embed_dim: 4, num_heads: 1, causal: true, sparse: {pattern: {type: top_k, k: 2}}}")));
  module->to(torch::kDouble);
  const GradcheckResult result = gradcheck([&](const Tensors& in) { return Tensors{module(in[0])}; },
                                           {torch::randn({1, 52, 4}, torch::kDouble).requires_grad_()});
  EXPECT_TRUE(result) << result.message;
}

TEST(ChosenLayoutErrors, NameTheCause) {
  const BlockPattern pattern{patterns::TopK{2}};
  const auto module = [&](FusedAttentionOptions options) {
    return FusedAttention(options.embed_dim(8).num_heads(2).sparse(BlockSparseAttentionOptions(pattern)));
  };
  const Tensor x = torch::ones({1, 32, 8});
  EXPECT_FAILS("sizes alone give no layout", pattern.layout(1, 32, 32, 16));
  EXPECT_FAILS("must be in [1, 2^24]", BlockSparseAttention(BlockPattern{patterns::TopK{0}}));
  EXPECT_FAILS("use a union with a sliding_window", module(FusedAttentionOptions().window_left(4))(x));
  EXPECT_FAILS("and no key_lengths", module(FusedAttentionOptions().causal(true).bottom_right(true))
                                         ->forward(x, {}, {}, {.key_lengths = torch::tensor({20})}));
  const Tensor past = torch::ones({32, 32}, torch::kBool).tril();
  EXPECT_FAILS("set `causal`, mask only the padding", module({})(x, past));
  EXPECT_FAILS("set `causal`, mask only the padding", module(FusedAttentionOptions().keep("j <= i"))(x));
  EXPECT_FAILS("mask only the padding", module(FusedAttentionOptions().causal(true))(x, past));
  EXPECT_FAILS("mask only the padding", module(FusedAttentionOptions().causal(true).keep("i // 20 == j // 20"))(x));
  EXPECT_FAILS("packed sequences exclude", module({})->forward(x, {}, {}, BatchLayout::packed({20, 12})));
  BatchLayout split;
  split.split.attend = [](const Tensor& query, auto&&...) { return query; };
  EXPECT_FAILS("top_k needs all of a sequence's keys", module({})->forward(x, {}, {}, split));
  EXPECT_FAILS("block_size must be",
               module({})->forward(x, {}, {}, {.block_layout = torch::ones({2, 2}, torch::kBool)}));
  const torch::NoGradGuard no_grad;
  KvCache cache(1, 64);
  BatchLayout batch = cache.extend(32);
  EXPECT_FAILS("with a KV cache, top_k needs `causal`", module({})->forward(x, {}, {}, batch));
  batch.block_layout = torch::ones({2, 2}, torch::kBool);
  batch.block_size = 16;
  EXPECT_FAILS("[..., 4, 4] to cover the capacity", module({})->forward(x, {}, {}, batch));
}

}  // namespace
}  // namespace heddle::testing
