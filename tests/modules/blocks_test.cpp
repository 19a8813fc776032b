// Blocks of known models, built from the modules alone, against their formulas.

#include <heddle/tests/support/attention_case.h>
#include <heddle/tests/support/layer_formulas.h>

namespace heddle::testing {
namespace {

class KnownBlocks : public OnTarget {
 protected:
  template <typename Module>
  static Module make(const std::string& config) {
    Module module(options_from_yaml<decltype(Module::Impl::options)>(yaml::parse(config)));
    for (const Tensor& parameter : module->parameters()) parameter.detach().normal_(0, 0.3);
    module->to(GetParam().device, GetParam().type);
    return module;
  }

  static Tensor attend(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& mask,
                       const AttentionOptions& options) {
    return attention_formula(q, k, v, mask, options, {})[0].transpose(1, 2).flatten(2);
  }

  template <typename Module>
  static Module child(const TransformerBlock& block, const std::string& name) {
    return Module(std::dynamic_pointer_cast<typename Module::Impl>(block->named_children()[name]));
  }

  /// Cuts [B, S, n * 4 * D] into n tensors of four heads.
  static Tensors heads_of(const Tensor& projected, int64_t count) {
    return projected.unflatten(2, {4 * count, -1}).transpose(1, 2).chunk(count, 1);
  }

  /// Compares two results, and their gradients for the inputs and for all of the module's parameters.
  static void expect_same(const Tensor& actual, const Tensor& expected, const torch::nn::Module& module,
                          Tensors inputs) {
    for (const Tensor& parameter : module.parameters()) inputs.push_back(parameter);
    const Tensor incoming = torch::randn_like(expected);
    Tensors ours = torch::autograd::grad({actual}, inputs, {incoming});
    Tensors theirs = torch::autograd::grad({expected}, inputs, {incoming});
    ours.push_back(actual);
    theirs.push_back(expected);
    for (size_t i = 0; i < ours.size(); ++i) {
      const double tolerance = GetParam().type == torch::kDouble ? 1e-10 : 1e-4;
      EXPECT_LT((ours[i] - theirs[i]).norm().item<double>(), tolerance * (theirs[i].norm().item<double>() + 1)) << i;
    }
  }
};

INSTANTIATE_TEST_SUITE_P(Every, KnownBlocks,
                         ::testing::Values(Target{torch::kCPU, torch::kDouble}, Target{torch::kCUDA, torch::kFloat}),
                         target_name);

TEST_P(KnownBlocks, FluxNormalizesItsHeadsAndRotatesAlongSeveralAxes) {
  auto attention = make<FusedAttention>("{embed_dim: 64, num_heads: 4, qk_norm: rms, output_projection: true}");
  auto mlp = make<FusedMlp>("{embed_dim: 64, activation: gelu_tanh}");
  // A prompt's 4 tokens lie at the origin, and an image of 3 x 5 follows. The axes get 4, 6 and 6 channels.
  const Tensor pixel = torch::arange(-4, 15, GetParam().device).clamp_min(0);
  Tensors cos;
  Tensors sin;
  for (const auto& [channels, positions] : {std::pair{4, pixel * 0}, {6, pixel.floor_divide(5)}, {6, pixel % 5}}) {
    const RotaryTables axis = RotaryEmbedding(channels)->forward(positions);
    cos.push_back(axis.cos);
    sin.push_back(axis.sin);
  }
  const BatchLayout batch{.rotary = {torch::cat(cos, 1), torch::cat(sin, 1), /*interleaved=*/true}};
  const Tensor x = GetParam().randn({2, 19, 64}).requires_grad_();
  const Tensors modulation = leaves_of(GetParam(), {{2, 1, 64}, {2, 1, 64}, {2, 1, 64}});
  const auto block = [&](const auto& layers) {
    return x + (modulation[2] * layers((torch::layer_norm(x, {64}) * (1 + modulation[1])) + modulation[0]));
  };
  const Tensor actual = block([&](const Tensor& in) { return attention->forward(in, {}, {}, batch) + mlp(in); });
  const Tensor expected = block([&](const Tensor& in) {
    const Tensors heads = heads_of(attention->qkv(in), 3);
    const Tensor q = rotary_formula(rms_formula(heads[0], attention->q_norm->weight, 1e-6), batch.rotary);
    const Tensor k = rotary_formula(rms_formula(heads[1], attention->k_norm->weight, 1e-6), batch.rotary);
    return attention->out(attend(q, k, heads[2], {}, {})) + mlp->contract(torch::gelu(mlp->expand(in), "tanh"));
  });
  expect_same(actual, expected, *attention, {x, modulation[1]});
}

TEST_P(KnownBlocks, T5HasRmsNormsALearnedBiasAndNoScale) {
  auto block = make<TransformerBlock>(R"(
attention: {embed_dim: 24, num_heads: 4, head_dim: 8, bias: false, scale: 1}
mlp: {hidden_dim: 40, activation: gelu_tanh, gated: true, bias: false}
norm_type: rms
eps: 1e-6)");
  const Tensor x = GetParam().randn({2, 11, 24}).requires_grad_();
  const Tensor table = GetParam().randn({4, 7}).requires_grad_();
  const Tensor position = torch::arange(11, GetParam().device);
  const auto bias = [&] {
    return table.index({"...", (position - position.unsqueeze(1)).clamp(-3, 3) + 3}).unsqueeze(0);
  };

  const Tensors heads = heads_of(child<FusedAttention>(block, "attention")
                                     ->qkv(rms_formula(x, child<FusedNorm>(block, "attention_norm")->weight, 1e-6)),
                                 3);
  const Tensor middle = x + child<FusedAttention>(block, "attention")
                                ->out(attend(heads[0], heads[1], heads[2], bias(), AttentionOptions().scale(1)));
  const Tensors halves = child<FusedMlp>(block, "mlp")
                             ->expand(rms_formula(middle, child<FusedNorm>(block, "mlp_norm")->weight, 1e-6))
                             .chunk(2, -1);
  expect_same(block(x, bias()),
              middle + child<FusedMlp>(block, "mlp")->contract(torch::gelu(halves[0], "tanh") * halves[1]), *block,
              {x, table});
}

TEST_P(KnownBlocks, WhispersDecoderReadsItsEncoderAndDecodesFromACache) {
  auto block = make<TransformerBlock>(
      "{attention: {embed_dim: 32, num_heads: 4, causal: true}, cross_attention: {memory_dim: 20}}");
  const Tensor x = GetParam().randn({2, 6, 32}).requires_grad_();
  const Tensor audio = GetParam().randn({2, 15, 20}).requires_grad_();
  const auto normed = [&](const Tensor& in, const std::string& layer) {
    const auto norm = child<FusedNorm>(block, layer + "_norm");
    return torch::layer_norm(in, {32}, norm->weight, norm->bias);
  };
  const Tensors own = heads_of(child<FusedAttention>(block, "attention")->qkv(normed(x, "attention")), 3);
  Tensor expected = x + child<FusedAttention>(block, "attention")
                            ->out(attend(own[0], own[1], own[2], {}, AttentionOptions().is_causal(true)));
  FusedAttention& cross = block->cross_attention;
  const Tensors heard = heads_of(cross->kv(audio), 2);
  const Tensor query = heads_of(cross->q(normed(expected, "cross_attention")), 1)[0];
  expected = expected + cross->out(attend(query, heard[0], heard[1], {}, {}));
  expected = expected + child<FusedMlp>(block, "mlp")
                            ->contract(torch::gelu(child<FusedMlp>(block, "mlp")->expand(normed(expected, "mlp"))));
  expect_same(block(x, Tensor(), audio), expected, *block, {x, audio});

  const torch::NoGradGuard no_grad;
  KvCache cache(2, 6, GetParam().device);
  for (int64_t i = 0; i < 6; ++i) {
    EXPECT_TRUE(
        block->forward(x.narrow(1, i, 1), {}, audio, cache.extend(1)).allclose(expected.narrow(1, i, 1), 1e-4, 1e-4));
  }
  EXPECT_FAILS("its cross_attention needs a memory", block(x));
}

TEST_P(KnownBlocks, BertNormalizesAfterEachLayer) {
  auto block = make<TransformerBlock>("{attention: {embed_dim: 16, num_heads: 2}, norm_placement: post}");
  const Tensor x = GetParam().randn({2, 5, 16}).requires_grad_();
  const Tensor middle = child<FusedNorm>(block, "attention_norm")(x + child<FusedAttention>(block, "attention")(x));
  expect_same(block(x), child<FusedNorm>(block, "mlp_norm")(middle + child<FusedMlp>(block, "mlp")(middle)), *block,
              {x});
}

TEST_P(KnownBlocks, PackedSequencesStartAtZeroAndStayApart) {
  auto block = make<TransformerBlock>(R"(
attention: {embed_dim: 32, num_heads: 4, num_kv_heads: 2, causal: true, rotary: {fraction: 0.5}, lora: {rank: 2}}
mlp: {gated: true, lora: {rank: 2, targets: [up]}}
norm_placement: sandwich)");
  const Tensor x = GetParam().randn({2, 20, 32}).requires_grad_();
  Tensors apart;
  for (const Tensor& sequence : x.flatten(0, 1).split_with_sizes({3, 30, 7}))
    apart.push_back(block(sequence.unsqueeze(0))[0]);
  const BatchLayout batch = BatchLayout::packed({3, 0, 30, 7}, GetParam().device);
  EXPECT_EQ(batch.positions_of({40}, GetParam().device).slice(0, 2, 5).sum().item<int64_t>(), 2 + 0 + 1);
  expect_same(block->forward(x, {}, {}, batch), torch::cat(apart).view_as(x), *block, {x});
  EXPECT_TRUE(block->forward(x.flatten(0, 1), {}, {}, batch).allclose(torch::cat(apart), 1e-4, 1e-4));
  EXPECT_FAILS("packed sequences exclude a mask", block->forward(x, torch::ones({20, 20}, x.options()), {}, batch));
}

TEST_P(KnownBlocks, ABlockPatternIsItsMask) {
  auto sparse = make<FusedAttentionWithLayerNorm>(
      "{embed_dim: 32, num_heads: 2, norm_type: rms, rotary: {}, sparse: {pattern: {type: strided}}}");
  const Tensor x = GetParam().randn({2, 200, 32}).requires_grad_();
  const Tensor mask =
      sparse->sparse->layout_for(2, 200, 200, x.device()).repeat_interleave(16, -1).repeat_interleave(16, -2);
  ASSERT_FALSE(mask.all().item<bool>());
  const Tensor actual = std::get<0>(sparse(x));
  sparse->sparse = nullptr;
  expect_same(actual, std::get<0>(sparse(x, mask.slice(-1, 0, 200).slice(-2, 0, 200).unsqueeze(0))), *sparse, {x});
}

TEST(Lora, StartsAsTheModuleWithoutItAndEqualsItsMergedWeights) {
  const auto options = FusedAttentionOptions(16, 4).num_kv_heads(2).output_projection(true);
  const std::vector<std::string> targets{"q", "v", "out"};
  FusedAttention adapted(FusedAttentionOptions(options).lora(LoraOptions(3).alpha(1.5).dropout(0.5).targets(targets)));
  FusedAttention merged(options);
  EXPECT_EQ(load_weights(*merged, export_weights(*adapted), {}, Strictness::kReport).unexpected.size(), 6U);
  const Tensor x = torch::randn({2, 5, 16});
  EXPECT_TRUE(adapted(x).allclose(merged(x), 1e-5, 1e-6));

  const TensorMap own = export_weights(*adapted);
  const auto update = [&](const std::string& name) {
    return own.at("lora." + name + ".lora_B.weight").normal_().matmul(own.at("lora." + name + ".lora_A.weight")) / 2;
  };
  merged->qkv->weight.detach().add_(torch::cat({update("q"), torch::zeros({8, 16}), update("v")}));
  merged->out->weight.detach().add_(update("out"));
  EXPECT_FALSE(adapted(x).allclose(merged(x), 1e-4, 1e-5));
  adapted->eval();
  EXPECT_TRUE(adapted(x).allclose(merged(x), 1e-4, 1e-5));
  EXPECT_TRUE(std::dynamic_pointer_cast<FusedAttentionImpl>(adapted->clone())->forward(x).equal(adapted(x)));

  freeze_all_but_lora(*adapted);
  adapted(x).sum().backward();
  for (const auto& parameter : adapted->named_parameters()) {
    EXPECT_EQ(parameter->grad().defined(), parameter.key().starts_with("lora.")) << parameter.key();
  }
}

TEST(NewOptions, AreRefusedWithTheirCause) {
  const auto make = [](const char* keys) {
    return make_module(yaml::parse(c10::str("{type: FusedAttention, embed_dim: 12, num_heads: 2, ", keys, "}")));
  };
  EXPECT_FAILS("the target 'q_proj' is none of this module's projections: q, k, v", make("lora: {targets: [q_proj]}"));
  EXPECT_FAILS("a fraction of 0.5 of a head of 6 is 3 channels", make("rotary: {fraction: 0.5}"));
  EXPECT_FAILS("factor: needs a scaling", make("rotary: {factor: 4}"));
  EXPECT_FAILS("original_positions must be the length", make("rotary: {scaling: yarn, factor: 4}"));
  EXPECT_FAILS("beta_fast: unknown key", make("rotary: {scaling: linear, beta_fast: 4}"));
  EXPECT_FAILS("qk_norm: must be rms, zero_centered_rms or null", make("qk_norm: layer"));
  EXPECT_FAILS("output_bias: needs output_projection", make("output_bias: true"));
  const Tensor x = torch::ones({1, 3, 12});
  EXPECT_FAILS("rotary positions exclude a memory", make("rotary: {}").forward(x, Tensor(), x));
  EXPECT_FAILS("a projection of their own, but no memory", make("memory_dim: 4").forward(x));
}

TEST(ModulatedBlocks, PassTheirLastGateOnToTheNextNorm) {
  torch::manual_seed(0);
  const auto options = TransformerBlockOptions(FusedAttentionOptions(8, 2)).cross_attention(FusedAttentionOptions());
  TransformerBlock block(options);
  const Tensor x = torch::randn({2, 5, 8});
  const Tensor memory = torch::randn({2, 3, 8});
  BlockModulation modulation = BlockModulation::of_chunks(torch::randn({2, 6, 8}));
  modulation.cross_attention.gate = torch::randn({2, 8});
  const auto layer = [&](const Tensor& stream, const Modulation& own, const auto& function) {
    Tensor normed = torch::layer_norm(stream, {8});
    if (own.scale.defined()) normed = (normed * (1 + own.scale)) + own.shift;
    return stream + (own.gate.reshape({2, 1, 8}) * function(normed));
  };
  Tensor expected = x;
  Residual residual{x};
  for (int depth = 0; depth < 2; ++depth) {
    residual = block->forward_modulated(residual, modulation, {}, memory);
    expected = layer(expected, modulation.attention,
                     [&](const Tensor& in) { return block->attention->as<FusedAttention>()->forward(in); });
    expected = layer(expected, modulation.cross_attention,
                     [&](const Tensor& in) { return block->cross_attention->forward(in, {}, memory); });
    expected =
        layer(expected, modulation.mlp, [&](const Tensor& in) { return block->mlp->as<FusedMlp>()->forward(in); });
  }
  EXPECT_TRUE(residual.sum().allclose(expected, 1e-4, 1e-5));

  EXPECT_FAILS("chunks must be [B, 6 * E] or [B, 6, E], but is [2, 5, 8]", BlockModulation::of_chunks(x));
  EXPECT_FAILS(
      "it has no cross_attention to modulate",
      TransformerBlock(TransformerBlockOptions(FusedAttentionOptions(8, 2)))->forward_modulated({x}, modulation));
  EXPECT_FAILS("leaves it no norm for them", TransformerBlock(TransformerBlockOptions(options).attention_norm(false))
                                                 ->forward_modulated({x}, modulation, {}, memory));
}

TEST(TransformerBlock, GivesItsCrossAttentionTheBatchsTensors) {
  TransformerBlock block(
      TransformerBlockOptions(FusedAttentionOptions(8, 2)).cross_attention(FusedAttentionOptions().keep("j < n[b]")));
  const Tensor x = torch::randn({1, 3, 8});
  const Tensor memory = torch::randn({1, 5, 8});
  const BatchLayout batch{.tensors = {{"n", torch::tensor({2})}}};
  EXPECT_TRUE(
      block->forward(x, {}, memory, batch).allclose(block->forward(x, {}, memory.slice(1, 0, 2), batch), 0, 1e-5));
}

}  // namespace
}  // namespace heddle::testing
