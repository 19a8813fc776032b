#include <heddle/tests/release/released.h>

#include <fstream>

namespace released {
namespace {

namespace patterns = heddle::patterns;

/// Each option that the manual names is a YAML key of the same name.
template <typename Options>
void expect_as_in_yaml(const Options& options, const std::string& text) {
  const heddle::yaml::Node config = heddle::yaml::parse(text);
  EXPECT_EQ(heddle::to_yaml(options).dump(), heddle::to_yaml(heddle::options_from_yaml<Options>(config)).dump());
}

template <typename Options>
void expect_attention_options() {
  Options options(8, 2);
  options.num_kv_heads(1).head_dim(8).bias(false).output_projection(true).output_bias(true).causal(true);
  options.keep_prob(0.75).scale(0.5).bottom_right(true).window_left(3).window_right(2).softcap(30).backend("chunked");
  options.alibi(true).sinks(true).qk_norm(heddle::NormType::kRms).qk_norm_eps(0.25);
  options.rotary(heddle::RotaryOptions().theta(100).fraction(0.5).interleaved(true));
  options.lora(heddle::LoraOptions(4).alpha(2).dropout(0.5).targets(std::vector<std::string>{"q", "out"}));
  expect_as_in_yaml(options, R"({embed_dim: 8, num_heads: 2, num_kv_heads: 1, head_dim: 8, bias: false,
      output_projection: true, output_bias: true, causal: true, dropout: 0.25, scale: 0.5, bottom_right: true,
      window_left: 3, window_right: 2, softcap: 30, backend: chunked, alibi: true, sinks: true, qk_norm: rms,
      qk_norm_eps: 0.25, rotary: {theta: 100, fraction: 0.5, interleaved: true},
      lora: {rank: 4, alpha: 2, dropout: 0.5, targets: [q, out]}})");
  expect_as_in_yaml(Options().embed_dim(8).num_heads(2).memory_dim(4), "{embed_dim: 8, num_heads: 2, memory_dim: 4}");
}

TEST(Modules, HaveAnOptionForEachKey) {
  expect_attention_options<heddle::FusedAttentionOptions>();
  expect_attention_options<heddle::FusedAttentionWithLayerNormOptions>();
  expect_as_in_yaml(heddle::FusedAttentionWithLayerNormOptions(8, 2).norm_type(heddle::NormType::kRms).eps(0.5),
                    "{embed_dim: 8, num_heads: 2, norm_type: rms, eps: 0.5}");
  const auto mlp =
      heddle::FusedMlpOptions(8).hidden_dim(4).activation(heddle::Activation::kSilu).gated(true).bias(false);
  expect_as_in_yaml(mlp, "{embed_dim: 8, hidden_dim: 4, activation: silu, gated: true, bias: false}");
  const heddle::FusedAttentionOptions attention(8, 2);
  heddle::TransformerBlockOptions block;
  block.attention(attention).cross_attention(attention).mlp(mlp).norm_type(heddle::NormType::kRms).eps(0.5);
  expect_as_in_yaml(block.norm_placement(heddle::NormPlacement::kPost).dropout(0.25),
                    R"({attention: {embed_dim: 8, num_heads: 2}, cross_attention: {embed_dim: 8, num_heads: 2},
      mlp: {embed_dim: 8, hidden_dim: 4, activation: silu, gated: true, bias: false}, norm_type: rms, eps: 0.5,
      norm_placement: post, dropout: 0.25})");
  expect_as_in_yaml(heddle::FusedNormOptions(8).norm_type(heddle::NormType::kZeroCenteredRms).eps(0.5),
                    "{embed_dim: 8, norm_type: zero_centered_rms, eps: 0.5}");
  expect_as_in_yaml(
      heddle::LinearCrossEntropyOptions(8, 3).ignore_index(0).reduction(heddle::Reduction::kSum).softcap(9),
      "{embed_dim: 8, classes: 3, ignore_index: 0, reduction: sum, softcap: 9}");
  expect_as_in_yaml(heddle::FusedSoftmaxOptions().log(true).causal(true).scale(0.5),
                    "{log: true, causal: true, scale: 0.5}");
  expect_as_in_yaml(heddle::SpatialAttentionOptions(8).num_heads(2).num_groups(4).eps(0.5).context_channels(3),
                    "{channels: 8, num_heads: 2, num_groups: 4, eps: 0.5, context_channels: 3}");
  expect_as_in_yaml(heddle::BlockSparseAttentionOptions().pattern({patterns::BigBird{}}).block_size(32).causal(true),
                    "{pattern: {type: bigbird}, block_size: 32, causal: true}");
}

/// Holds what the manual says of every module: it is cloned, and `AnyModule` fills in its default arguments.
template <typename Result = Tensor, typename Impl, typename... Inputs>
void expect_module(const torch::nn::ModuleHolder<Impl>& holder, const Inputs&... inputs) {
  const std::shared_ptr<Impl> copy = std::dynamic_pointer_cast<Impl>(holder->clone());
  const auto first = [](const Result& result) { return std::get<0>(std::tuple(result)); };
  const Tensor erased = first(torch::nn::AnyModule(holder).template forward<Result>(inputs...));
  EXPECT_TRUE(is_close(erased, first(copy->forward(inputs...))));
}

TEST(Modules, FollowLibTorchsConventions) {
  const Tensor input = wave({1, 6, 8});
  const Tensor mask = torch::ones({6, 6}, torch::kBool).tril();
  const Tensor heads = wave({1, 2, 32, 4});
  expect_module(heddle::FusedAttention(8, 2), input);
  expect_module(heddle::FusedAttention(8, 2), input, mask, wave({1, 6, 8}, 2));
  expect_module<std::tuple<Tensor, Tensor>>(heddle::FusedAttentionWithLayerNorm(8, 2), input, mask);
  expect_module(heddle::TransformerBlock(heddle::TransformerBlockOptions(heddle::FusedAttentionOptions(8, 2))), input);
  expect_module(heddle::FusedMlp(8), input);
  expect_module(heddle::FusedNorm(8), input);
  expect_module(heddle::LinearCrossEntropy(8, 6), input[0], torch::arange(6));
  expect_module(heddle::FusedSoftmax(), input, wave({8}));
  expect_module(heddle::SpatialAttention(32), wave({1, 32, 2, 3}), wave({6, 6}));
  expect_module(heddle::BlockSparseAttention(heddle::BlockPattern{patterns::BigBird{}}, 16), heads, heads, heads);
  expect_module(heddle::BlockSparseAttention(torch::eye(2, torch::kBool)), heads, heads, heads, wave({32, 32}));
}

TEST(Modules, HaveTheParametersThatTheManualNames) {
  const auto expect_names = [](const torch::nn::Module& module, std::initializer_list<const char*> names) {
    for (const char* name : names) EXPECT_TRUE(module.named_parameters().contains(name)) << name;
  };
  auto options = heddle::options_from_yaml<heddle::FusedAttentionWithLayerNormOptions>(
      heddle::yaml::parse("{embed_dim: 8, num_heads: 2}"));
  options.output_projection(true).sinks(true).qk_norm(heddle::NormType::kRms).lora(heddle::LoraOptions(2));
  heddle::FusedAttentionWithLayerNorm attention(options);
  expect_names(*attention, {"norm.weight", "qkv.weight", "out.bias", "sinks", "q_norm.weight", "k_norm.weight",
                            "lora.q.lora_A.weight", "lora.out.lora_B.weight"});
  heddle::freeze_all_but_lora(*attention);
  EXPECT_TRUE(attention->qkv->weight.size(0) == 24 && !attention->qkv->weight.requires_grad());
  expect_names(*heddle::FusedAttention(heddle::FusedAttentionOptions(8, 2).memory_dim(4)), {"q.weight", "kv.weight"});
  heddle::FusedMlp mlp(heddle::FusedMlpOptions(8).gated(true).lora(heddle::LoraOptions(2)).placement(torch::kHalf));
  expect_names(*mlp, {"expand.weight", "contract.bias", "lora.gate.lora_A.weight", "lora.down.lora_B.weight"});
  EXPECT_EQ(mlp->expand->weight.scalar_type(), torch::kHalf);
  expect_names(*heddle::SpatialAttention(32), {"norm.weight", "qkv.weight", "out.weight"});
}

TEST(Modules, AttentionReturnsItsNormedInputAndItsWeights) {
  const Tensor x = wave({1, 6, 8});
  const heddle::PreparedMask mask(torch::ones({6, 6}, torch::kBool).tril());
  heddle::FusedAttentionWithLayerNorm attention(8, 2);
  const auto [context, normed] = attention->forward(x, mask);
  EXPECT_TRUE(is_close(normed, torch::layer_norm(x, {8})));
  const auto all = attention->forward_with_weights(x, mask);
  EXPECT_TRUE(is_close(all.context, context) && all.probabilities.size(-1) == 6 && all.dropout_mask.defined());
  heddle::Residual residual{x};
  EXPECT_TRUE(is_close(attention->forward_pre_norm(residual, mask), context));
}

class Block : public ::testing::Test {
 protected:
  heddle::yaml::Node config = heddle::yaml::parse(R"(
type: TransformerBlock
attention: {embed_dim: 16, num_heads: 2, num_kv_heads: 1, causal: true, qk_norm: rms, rotary: {theta: 1e6}, lora: {}}
mlp: {hidden_dim: 32, activation: silu, gated: true, bias: false, lora: {rank: 16}}
norm_type: rms
eps: 1e-6)");
  heddle::TransformerBlock block{heddle::options_from_yaml<heddle::TransformerBlockOptions>(config)};
  Tensor input = wave({2, 6, 16});
  Tensor output = block(input);
};

TEST_F(Block, IsMadeFromYaml) { EXPECT_EQ(heddle::make_module(config).forward(input).sizes(), input.sizes()); }

TEST_F(Block, WorksOnTheResidualStream) {
  heddle::FusedNorm norm(16);
  heddle::Residual x{input};
  x = block->forward_residual(x, {}, {}, heddle::BatchLayout());
  EXPECT_TRUE(is_close(x.sum(), output));
  EXPECT_TRUE(is_close(norm->forward_residual(x).layer_input(), norm(output)));
  EXPECT_TRUE(is_close(norm->forward_to_projection(x), norm(output)));
}

TEST_F(Block, TakesABatchLayout) {
  EXPECT_TRUE(
      is_close(block->forward(input.view({1, 12, 16}), {}, {}, heddle::BatchLayout::packed({6, 6}, torch::kCPU)),
               output.view({1, 12, 16})));
  heddle::BatchLayout batch{.split = heddle::ring_over(heddle::Ranks())};
  EXPECT_TRUE(is_close(block->forward(batch.split.own(input, /*axis=*/1), {}, {}, batch), output));

  batch = {};
  batch.mask = torch::ones({6, 6}, torch::kBool);
  batch.key_lengths = torch::tensor({6, 6});
  batch.positions = torch::arange(6);
  batch.keep_cache = heddle::KeepCache();
  const auto tables = heddle::RotaryEmbedding(8, heddle::RotaryOptions().theta(1e6))->forward(batch.positions);
  batch.rotary = {tables.cos, tables.sin, /*interleaved=*/false};
  EXPECT_TRUE(is_close(block->forward(input, {}, {}, batch), output));
}

TEST_F(Block, DecodesFromACache) {
  const torch::NoGradGuard no_grad;
  heddle::KvCache cache(/*batch_size=*/2, /*capacity=*/512, torch::kCPU);
  block->forward(input, {}, {}, cache.extend(input.size(1), {5, 6}));
  cache.truncate({5, 5});
  EXPECT_TRUE(is_close(block->forward(input.slice(1, 5), {}, {}, cache.extend(1)), output.slice(1, 5)));
}

template <typename Rule>
void expect_pattern(const Rule& rule, const std::string& text) {
  expect_as_in_yaml(heddle::BlockSparseAttentionOptions(heddle::BlockPattern{rule}), "{pattern: {type: " + text + "}}");
}

TEST(Patterns, HaveAMemberForEachKey) {
  expect_pattern(patterns::SlidingWindow{.num_sliding_window_blocks = 5},
                 "sliding_window, num_sliding_window_blocks: 5");
  expect_pattern(patterns::Strided{.stride = 6}, "strided, stride: 6");
  expect_pattern(patterns::Fixed{.num_local_blocks = 8, .num_global_blocks = 2},
                 "fixed, num_local_blocks: 8, num_global_blocks: 2");
  expect_pattern(patterns::Variable{.local_window_blocks = {2, 3}}, "variable, local_window_blocks: [2, 3]");
  expect_pattern(patterns::BigBird{.num_random_blocks = 4}, "bigbird, num_random_blocks: 4");
  expect_pattern(patterns::Longformer{.global_block_indices = {1}}, "longformer, global_block_indices: [1]");
  expect_pattern(patterns::Neighborhood{.width = 8, .radius = 2}, "neighborhood, width: 8, radius: 2");
  expect_pattern(patterns::Literal{.layout = torch::eye(2, torch::kBool)}, "literal, layout: [x., .x]");
  expect_pattern(patterns::TokenMask{.mask = torch::eye(2, torch::kBool)}, "token_mask, mask: [x., .x]");
  expect_pattern(patterns::Union{.patterns = {{patterns::Dense{}}}}, "union, patterns: [{type: dense}]");
  EXPECT_TRUE(heddle::BlockPattern().layout(2, 32, 32, 16).all().item<bool>());
}

TEST(Yaml, FieldsBindAStructOfOnesOwn) {
  int64_t steps = 0;
  std::optional<std::string> path;
  const auto describe = [&](heddle::yaml::Fields& fields) {
    fields.required("steps", steps);
    fields.section("data", [&](heddle::yaml::Fields& data) { data.optional("path", path); });
  };
  const TemporaryFolder folder;
  std::ofstream(folder / "run.yaml") << "{steps: 3, data: {path: a}}";
  heddle::yaml::read(heddle::yaml::load(folder / "run.yaml"), describe);
  EXPECT_TRUE(steps == 3 && path == "a" && heddle::yaml::write(describe).dump().starts_with("steps: 3"));
}

TEST(Backends, KeepTheirNames) {
  heddle::BlockSparseAttentionOptions options;
  for (const std::string name :
       {"auto", "flash", "flash_sm80", "sage", "sage_fp16", "tiled", "sdpa", "sdpa_cudnn", "sdpa_flash",
        "sdpa_efficient", "chunked", "materialized", "reference", "flash,chunked"}) {
    const heddle::yaml::Node config = heddle::to_yaml(options.backend(name));
    EXPECT_EQ(heddle::options_from_yaml<heddle::BlockSparseAttentionOptions>(config).backend(), name);
  }
}

}  // namespace
}  // namespace released
