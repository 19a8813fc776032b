#include <heddle/tests/release/released.h>

namespace released {
namespace {

namespace patterns = heddle::patterns;
using Integers = std::vector<int64_t>;

template <typename Options>
void expect_module_options(const std::string& type) {
  EXPECT_EQ(Options::kType, type);
  EXPECT_OPTION(Options, double, dropout, 0.0, 0.5);
  static_assert(std::is_same_v<decltype(&Options::keep_prob), Options& (Options::*)(double)>);
  EXPECT_EQ(Options().keep_prob(0.75).dropout(), 0.25);
}

template <typename Options>
void expect_attention_options(const std::string& type) {
  expect_module_options<Options>(type);
  EXPECT_OPTION(Options, MaybeNumber, scale, std::nullopt, 0.5);
  EXPECT_OPTION(Options, std::string, backend, "auto", "chunked");
}

template <typename Options>
void expect_fused_options(const std::string& type) {
  expect_attention_options<Options>(type);
  EXPECT_OPTION(Options, int64_t, embed_dim, 0, 8);
  EXPECT_OPTION(Options, int64_t, num_heads, 0, 2);
  EXPECT_OPTION(Options, MaybeInteger, num_kv_heads, std::nullopt, 2);
  EXPECT_OPTION(Options, MaybeInteger, head_dim, std::nullopt, 2);
  EXPECT_OPTION(Options, bool, bias, true, false);
  EXPECT_OPTION(Options, bool, output_projection, false, true);
  EXPECT_OPTION(Options, bool, causal, false, true);
  EXPECT_OPTION(Options, int64_t, window_left, -1, 3);
  EXPECT_OPTION(Options, int64_t, window_right, -1, 3);
  EXPECT_OPTION(Options, double, softcap, 0.0, 30.0);
  const Options sized(8, 2);
  EXPECT_TRUE(sized.embed_dim() == 8 && sized.num_heads() == 2);
}

TEST(Modules, KeepTheirOptions) {
  expect_fused_options<heddle::FusedAttentionOptions>("FusedAttention");
  expect_fused_options<heddle::FusedAttentionWithLayerNormOptions>("FusedAttentionWithLayerNorm");
  EXPECT_OPTION(heddle::FusedAttentionWithLayerNormOptions, double, eps, 1e-5, 1e-3);

  expect_module_options<heddle::FusedSoftmaxOptions>("FusedSoftmax");
  EXPECT_OPTION(heddle::FusedSoftmaxOptions, bool, log, false, true);
  EXPECT_OPTION(heddle::FusedSoftmaxOptions, bool, causal, false, true);
  EXPECT_OPTION(heddle::FusedSoftmaxOptions, double, scale, 1.0, 0.5);

  expect_attention_options<heddle::SpatialAttentionOptions>("SpatialAttention");
  EXPECT_OPTION(heddle::SpatialAttentionOptions, int64_t, channels, 0, 8);
  EXPECT_OPTION(heddle::SpatialAttentionOptions, int64_t, num_heads, 1, 2);
  EXPECT_OPTION(heddle::SpatialAttentionOptions, int64_t, num_groups, 32, 2);
  EXPECT_OPTION(heddle::SpatialAttentionOptions, double, eps, 1e-6, 1e-3);
  EXPECT_OPTION(heddle::SpatialAttentionOptions, MaybeInteger, context_channels, std::nullopt, 4);

  using Sparse = heddle::BlockSparseAttentionOptions;
  expect_attention_options<Sparse>("BlockSparseAttention");
  EXPECT_OPTION(Sparse, int64_t, block_size, 16, 32);
  EXPECT_OPTION(Sparse, bool, causal, false, true);
  const heddle::BlockPattern pattern{.seed = 7};
  const Tensor layout = torch::eye(2, torch::kBool);
  EXPECT_EQ(Sparse().pattern(pattern).pattern().seed, 7);
  EXPECT_TRUE(Sparse(pattern).block_size() == 16 && Sparse(pattern, 32).block_size() == 32);
  EXPECT_TRUE(Sparse(layout).block_size() == 16 && Sparse(layout, 32).block_size() == 32);
}

/// Holds what LibTorch asks of every module, and that its type-erased form fills in the released defaults.
template <typename Impl, typename Result = Tensor, typename... Inputs>
void expect_module(const torch::nn::ModuleHolder<Impl>& holder, const Inputs&... inputs) {
  const std::shared_ptr<Impl> copy = std::dynamic_pointer_cast<Impl>(holder->clone());
  std::ostringstream text;
  copy->pretty_print(text);
  EXPECT_NE(text.str().find(decltype(copy->options)::kType), std::string::npos);
  const auto first = [](const Result& result) { return std::get<0>(std::tuple(result)); };
  const Tensor erased = first(torch::nn::AnyModule(holder).template forward<Result>(inputs...));
  EXPECT_TRUE(is_close(erased, first(copy->forward(inputs...))));
  static_assert(requires { copy->reset(); });
}

template <typename Holder, typename Impl, typename Result>
void expect_fused_module() {
  const Tensor input = wave({1, 6, 8});
  const Tensor mask = torch::ones({6, 6}, torch::kBool).tril();
  Holder module(8, 2);
  expect_module<Impl, Result>(module, input);
  expect_module<Impl, Result>(module, input, mask);
  expect_module<Impl, Result>(module, input, mask, wave({1, 6, 8}, 2));
  const auto context = [](const Result& result) { return std::get<0>(std::tuple(result)); };
  EXPECT_TRUE(is_close(context(module(input)), module->forward_with_weights(input).context));
  EXPECT_TRUE(is_close(context(module->forward(input, {})), module->forward_with_weights(input, {}).context));
  EXPECT_TRUE(is_close(context(module->forward(input, {}, {})), module->forward_with_weights(input, {}, {}).context));
  const heddle::PreparedMask prepared(mask);
  EXPECT_TRUE(is_close(context(module->forward(input, prepared, input)),
                       module->forward_with_weights(input, prepared, input).context));

  const torch::nn::Linear& qkv = module->qkv;
  EXPECT_TRUE(qkv->weight.size(0) == 24 && module->out.is_empty());
  const Impl projecting(module->options.output_projection(true));
  const torch::nn::Linear& out = projecting.out;
  EXPECT_EQ(out->weight.size(0), 8);
}

TEST(Modules, FusedAttention) { expect_fused_module<heddle::FusedAttention, heddle::FusedAttentionImpl, Tensor>(); }

TEST(Modules, FusedAttentionWithLayerNorm) {
  expect_fused_module<heddle::FusedAttentionWithLayerNorm, heddle::FusedAttentionWithLayerNormImpl,
                      std::tuple<Tensor, Tensor>>();
  const torch::nn::LayerNorm norm = heddle::FusedAttentionWithLayerNorm(8, 2)->norm;
  EXPECT_EQ(norm->weight.size(0), 8);
}

TEST(Modules, FusedSoftmax) {
  expect_module<heddle::FusedSoftmaxImpl>(heddle::FusedSoftmax(), wave({2, 3}));
  heddle::FusedSoftmax module(heddle::FusedSoftmaxOptions().log(true));
  expect_module<heddle::FusedSoftmaxImpl>(module, wave({2, 3}), wave({3}));
  EXPECT_TRUE(is_close(module->forward(wave({2, 3}), {}), wave({2, 3}).log_softmax(-1)));
}

TEST(Modules, SpatialAttention) {
  const Tensor input = wave({1, 32, 2, 3});
  heddle::SpatialAttention own(32);
  expect_module<heddle::SpatialAttentionImpl>(own, input);
  expect_module<heddle::SpatialAttentionImpl>(own, input, wave({6, 6}));
  heddle::SpatialAttention cross(heddle::SpatialAttentionOptions(32).context_channels(4));
  expect_module<heddle::SpatialAttentionImpl>(cross, input, Tensor(), wave({1, 4, 5}));
  EXPECT_EQ(cross->forward(input, {}, wave({1, 4, 5})).sizes(), input.sizes());

  const auto outputs = [](const torch::nn::Conv2d& projection) { return projection->weight.size(0); };
  const torch::nn::GroupNorm& norm = own->norm;
  EXPECT_EQ(
      (Integers{norm->weight.size(0), outputs(own->qkv), outputs(own->out), outputs(cross->q), outputs(cross->kv)}),
      (Integers{32, 96, 32, 32, 64}));
}

TEST(Modules, BlockSparseAttention) {
  using heddle::BlockSparseAttention;
  const Tensor heads = wave({1, 2, 32, 4});
  const Tensor layout = torch::eye(2, torch::kBool);
  const heddle::BlockPattern pattern;
  for (BlockSparseAttention module :
       {BlockSparseAttention(pattern), BlockSparseAttention(pattern, 32), BlockSparseAttention(layout),
        BlockSparseAttention(layout, 16), BlockSparseAttention(heddle::BlockSparseAttentionOptions(pattern))}) {
    expect_module<heddle::BlockSparseAttentionImpl>(module, heads, heads, heads);
    expect_module<heddle::BlockSparseAttentionImpl>(module, heads, heads, heads, wave({32, 32}));
    EXPECT_EQ(module->forward(heads, heads, heads, {}).sizes(), heads.sizes());
  }
  BlockSparseAttention literal(layout);
  literal->to(torch::kCPU);
  literal->to(torch::kDouble);
  literal->to(torch::kDouble, /*non_blocking=*/true);
  literal->to(torch::kCPU, torch::kHalf);
  literal->to(torch::kCPU, torch::kHalf, /*non_blocking=*/true);
  EXPECT_TRUE(literal->layout.equal(layout));
}

template <typename Rule>
std::string described(const Rule& rule) {
  heddle::BlockPattern pattern{rule};
  const heddle::yaml::Node node =
      heddle::yaml::write([&](heddle::yaml::Fields& fields) { heddle::describe(fields, pattern); });
  EXPECT_EQ(node.find("type")->as_string(), Rule::kType);
  return node.dump();
}

/// The members' values come in the released order, and again by name. The saved modules hold the defaults.
template <typename Rule>
void expect_same_rule(const Rule& in_order, const Rule& by_name) {
  EXPECT_EQ(described(in_order), described(by_name));
}

TEST(Patterns, KeepTheirMembersInOrder) {
  const Tensor grid = torch::eye(2, torch::kBool);
  expect_same_rule<patterns::SlidingWindow>({5}, {.num_sliding_window_blocks = 5});
  expect_same_rule<patterns::Strided>({5, 6}, {.num_sliding_window_blocks = 5, .stride = 6});
  expect_same_rule<patterns::Fixed>({8, 2, true, 3}, {.num_local_blocks = 8,
                                                      .num_global_blocks = 2,
                                                      .horizontal_global_attention = true,
                                                      .num_different_global_patterns = 3});
  expect_same_rule<patterns::Variable>({{2, 3}, {1}, {4}, true, 5}, {.local_window_blocks = {2, 3},
                                                                     .global_block_indices = {1},
                                                                     .global_block_end_indices = {4},
                                                                     .horizontal_global_attention = true,
                                                                     .num_random_blocks = 5});
  expect_same_rule<patterns::BigBird>({5, 2, 4},
                                      {.num_sliding_window_blocks = 5, .num_global_blocks = 2, .num_random_blocks = 4});
  expect_same_rule<patterns::Longformer>(
      {5, {1}, {4}}, {.num_sliding_window_blocks = 5, .global_block_indices = {1}, .global_block_end_indices = {4}});
  expect_same_rule<patterns::Neighborhood>({8, 2}, {.width = 8, .radius = 2});
  expect_same_rule<patterns::TokenMask>({grid}, {.mask = grid});
  expect_same_rule<patterns::Literal>({grid}, {.layout = grid});
  const std::vector<heddle::BlockPattern> members{{patterns::Dense{}}};
  expect_same_rule<patterns::Union>({members}, {.patterns = members});
  EXPECT_EQ(patterns::Neighborhood().width, 0);

  const heddle::BlockPattern pattern{patterns::Rule(), true, false, 7};
  EXPECT_TRUE(std::holds_alternative<patterns::Dense>(pattern.rule) && pattern.serves_any_length());
  EXPECT_TRUE(pattern.unidirectional && !pattern.different_layout_per_head && pattern.seed == 7);
  EXPECT_TRUE(pattern.layout(2, 32, 32, 16).equal(torch::ones({1, 2, 2}, torch::kBool).tril()));
}

TEST(Modules, AreDescribedInYaml) {
  heddle::BlockSparseAttentionOptions options;
  heddle::yaml::read(heddle::yaml::parse("{block_size: 32, pattern: {type: dense}}"),
                     [&](heddle::yaml::Fields& fields) { heddle::describe_layout(fields, options); });
  EXPECT_EQ(options.block_size(), 32);
  for (const std::string name :
       {"auto", "flash", "flash_sm80", "sage", "sage_fp16", "tiled", "sdpa", "sdpa_cudnn", "sdpa_flash",
        "sdpa_efficient", "chunked", "materialized", "reference", "flash,chunked"}) {
    const heddle::yaml::Node config = heddle::to_yaml(options.backend(name));
    EXPECT_EQ(heddle::options_from_yaml<heddle::BlockSparseAttentionOptions>(config).backend(), name);
  }
}

}  // namespace
}  // namespace released
