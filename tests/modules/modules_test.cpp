#include <heddle/tests/support/targets.h>

#include <sstream>

namespace heddle::testing {
namespace {

std::vector<std::string> names_in(const torch::nn::Module& module) { return module.named_parameters().keys(); }

TEST(Modules, HoldTheDocumentedParameters) {
  using Names = std::vector<std::string>;
  EXPECT_EQ(names_in(*FusedAttention(16, 2)), (Names{"qkv.weight", "qkv.bias"}));
  const FusedAttentionWithLayerNorm grouped(
      FusedAttentionWithLayerNormOptions(16, 4).num_kv_heads(2).head_dim(6).bias(false).output_projection(true));
  EXPECT_EQ(names_in(*grouped), (Names{"norm.weight", "norm.bias", "qkv.weight", "out.weight"}));
  EXPECT_EQ(grouped->qkv->weight.sizes(), at::IntArrayRef({48, 16}));
  EXPECT_EQ(grouped->out->weight.sizes(), at::IntArrayRef({16, 24}));
  EXPECT_EQ(c10::str(*FusedSoftmax()), "heddle::FusedSoftmax(log=false, causal=false, scale=1.0, dropout=0.0)");
}

template <typename Options>
constexpr bool kTakesEmptyBraces = requires(Options options) { options.rotary({}); } || requires(Options options) {
  options.sparse({});
} || requires(Options options) { options.lora({}); } || requires(Options options) { options.cross_attention({}); };

TEST(Modules, TakeNoEmptyBracesForASectionThatTheyWouldTurnOff) {
  EXPECT_FALSE(kTakesEmptyBraces<FusedAttentionOptions>);
  EXPECT_FALSE(kTakesEmptyBraces<FusedAttentionWithLayerNormOptions>);
  EXPECT_FALSE(kTakesEmptyBraces<FusedMlpOptions>);
  EXPECT_FALSE(kTakesEmptyBraces<TransformerBlockOptions>);
  EXPECT_TRUE(FusedAttentionOptions().rotary(RotaryOptions()).rotary());
  EXPECT_FALSE(FusedAttentionOptions().rotary(RotaryOptions()).rotary(std::nullopt).rotary());
}

TEST(Modules, FusedAttentionEqualsMultiheadAttention) {
  torch::manual_seed(0);
  torch::nn::MultiheadAttention theirs(32, 4);
  FusedAttention ours(FusedAttentionOptions(32, 4).output_projection(true));
  theirs->in_proj_bias.detach().normal_();
  load_weights(*ours, export_weights(*theirs),
               {{"qkv.weight", {"in_proj_weight"}}, {"qkv.bias", {"in_proj_bias"}}, {"out", {"out_proj"}}});
  const Tensor input = torch::randn({2, 5, 32});
  const Tensor memory = torch::randn({2, 7, 32});
  const Tensor real = torch::arange(7) < torch::tensor({{7}, {3}});
  const auto [expected, mean_weights] =
      theirs(input.transpose(0, 1), memory.transpose(0, 1), memory.transpose(0, 1), ~real);
  EXPECT_TRUE(ours(input, padding_mask(real), memory).allclose(expected.transpose(0, 1), 1e-5, 1e-5));
  const FusedAttentionOutputs outputs = ours->forward_with_weights(input, padding_mask(real), memory);
  EXPECT_TRUE(outputs.context.allclose(expected.transpose(0, 1), 1e-5, 1e-5));
  EXPECT_TRUE(outputs.probabilities.mean(1).allclose(mean_weights, 1e-5, 1e-6));
}

TEST(Modules, PassEveryOptionOn) {
  torch::manual_seed(0);
  FusedAttentionWithLayerNorm module(
      FusedAttentionWithLayerNormOptions(16, 2).causal(true).scale(2).window_left(2).softcap(1).eps(0.5).backend(
          "reference"));
  const Tensor input = torch::randn({2, 9, 16});
  const Tensors parts = module->qkv(module->norm(input)).chunk(3, 2);
  const auto options = AttentionOptions().is_causal(true).scale(2).window_left(2).softcap(1);
  EXPECT_TRUE(std::get<0>(module(input))
                  .allclose(multi_head_attention(parts[0], parts[1], parts[2], 2, {}, options), 1e-5, 1e-5));
  EXPECT_FAILS("flash: it needs CUDA", FusedAttention(FusedAttentionOptions(16, 2).backend("flash"))(input));
  FusedSoftmax softmax(FusedSoftmaxOptions().log(true).causal(true).scale(3));
  EXPECT_TRUE(softmax(input).equal(heddle::log_softmax(input, {}, SoftmaxOptions().is_causal(true).scale(3))));
}

TEST(Modules, TakeAlibiSinksAndKeyLengths) {
  torch::manual_seed(0);
  FusedAttention module(FusedAttentionOptions(24, 6).causal(true).alibi(true).sinks(true));
  EXPECT_TRUE(module->alibi->slopes.equal(torch::tensor({2, 4, 6, 8, 1, 3}).neg().exp2()));
  module->sinks.detach().normal_();
  const Tensor input = torch::randn({2, 9, 24});
  const Tensor lengths = torch::tensor({9, 4});
  const Tensors parts = module->qkv(input).chunk(3, 2);
  const auto options =
      AttentionOptions().is_causal(true).alibi_slopes(module->alibi->slopes).sinks(module->sinks).key_lengths(lengths);
  const Tensor actual = module->forward(input, {}, {}, {.key_lengths = lengths});
  const Tensor expected = multi_head_attention(parts[0], parts[1], parts[2], 6, {}, options);
  EXPECT_TRUE(actual.allclose(expected, 1e-5, 1e-5));
  const auto sink_gradient = [&](const Tensor& output) {
    return torch::autograd::grad({output.sum()}, {module->sinks})[0];
  };
  EXPECT_TRUE(sink_gradient(actual).allclose(sink_gradient(expected), 1e-5, 1e-5));
  module->to(torch::kBFloat16);
  EXPECT_EQ(module->alibi->slopes.scalar_type(), torch::kFloat);
  EXPECT_EQ(module->clone()->named_buffers().keys(), std::vector<std::string>{"alibi.slopes"});
}

TEST(Modules, DecodeTheLastTokensWithThePrefixAsMemory) {
  torch::manual_seed(0);
  FusedAttention module(FusedAttentionOptions(16, 2).causal(true).bottom_right(true));
  const Tensor input = torch::randn({2, 9, 16});
  EXPECT_TRUE(module(input.slice(1, 7), Tensor(), input).allclose(module(input).slice(1, 7), 1e-5, 1e-6));
}

TEST(Modules, ThatAreSparseOrSpatialTakeTheSharedOptions) {
  torch::manual_seed(0);
  const auto options = AttentionOptions().is_causal(true).window_left(5).softcap(1);
  const Tensor x = torch::randn({1, 2, 40, 8});
  BlockSparseAttention sparse(BlockSparseAttentionOptions(BlockPattern{patterns::Dense{}}).shared(options.shared()));
  EXPECT_TRUE(sparse(x, x, x).allclose(attention(x, x, x, {}, options), 1e-5, 1e-6));
  SpatialAttention spatial(SpatialAttentionOptions(8).num_groups(2).window_right(0));
  const Tensor map = torch::randn({1, 8, 3, 4});
  const Tensor masked = spatial(map);
  spatial->options.window_right(-1);
  EXPECT_TRUE(masked.allclose(spatial(map, torch::ones({12, 12}, torch::kBool).tril()), 1e-5, 1e-6));
}

TEST(Modules, KeepTheTensorsOfCopiedOptions) {
  torch::manual_seed(0);
  const auto options = FusedAttentionFuncOptions().key_lengths(torch::tensor({3, 7})).sinks(torch::randn({2}));
  FusedAttention module(FusedAttentionOptions(16, 2).shared(options.shared()));
  const Tensor x = torch::randn({2, 9, 16});
  EXPECT_TRUE(module(x).equal(fused_attention(x, module->qkv->weight, module->qkv->bias, 2, {}, options)));
}

TEST(Modules, DropOnlyInTrainingMode) {
  const Tensor input = torch::randn({2, 9, 16});
  for (const char* config :
       {"{type: FusedAttention, embed_dim: 16, num_heads: 2, dropout: 0.5}", "{type: FusedSoftmax, keep_prob: 0.5}"}) {
    torch::nn::Sequential model(make_module(yaml::parse(config)));
    EXPECT_FALSE(model->forward(input).equal(model->forward(input)));
    model->eval();
    EXPECT_TRUE(model->forward(input).equal(model->forward(input)));
  }
}

class ModuleConventions : public OnTarget {};

INSTANTIATE_TEST_SUITE_P(Every, ModuleConventions,
                         ::testing::Values(Target{torch::kCPU, torch::kDouble}, Target{torch::kCUDA, torch::kBFloat16}),
                         target_name);

TEST_P(ModuleConventions, MoveCloneAndSave) {
  const auto make = [] {
    FusedAttentionWithLayerNorm module(FusedAttentionWithLayerNormOptions(32, 2).causal(true).output_projection(true));
    module->to(GetParam().device, GetParam().type);
    return module;
  };
  FusedAttentionWithLayerNorm original = make();
  const Tensor input = GetParam().randn({2, 9, 32});
  const Tensor expected = std::get<0>(original(input));
  const auto copy = std::dynamic_pointer_cast<FusedAttentionWithLayerNormImpl>(original->clone());
  std::stringstream file;
  torch::save(original, file);
  original->qkv->weight.detach().zero_();

  EXPECT_TRUE(std::get<0>(copy->forward(input)).equal(expected));
  FusedAttentionWithLayerNorm loaded = make();
  torch::load(loaded, file);
  EXPECT_TRUE(std::get<0>(loaded(input)).equal(expected));
}

TEST(ModuleOptions, AreCheckedAtConstruction) {
  EXPECT_FAILS("FusedAttention: num_heads: must divide embed_dim = 10", FusedAttention(10, 3));
  EXPECT_FAILS("num_kv_heads: must divide num_heads = 4", FusedAttention(FusedAttentionOptions(16, 4).num_kv_heads(3)));
  EXPECT_FAILS("embed_dim: must be in", FusedAttentionWithLayerNorm(0, 1));
  EXPECT_FAILS("keep_prob must be in (0, 1], but is 0", FusedAttentionOptions().keep_prob(0));
  EXPECT_FAILS("excludes dropout", FusedSoftmax(FusedSoftmaxOptions().log(true).dropout(0.1)));
}

TEST(ModuleYaml, WritesBackWhatItRead) {
  const std::string text =
      "type: FusedAttentionWithLayerNorm\nembed_dim: 768\nnum_heads: 12\nnum_kv_heads: 4\nhead_dim: null\n"
      "memory_dim: null\nbias: false\noutput_projection: true\noutput_bias: true\noutput_gate: false\n"
      "causal: true\ndropout: 0.1\n"
      "scale: 0.25\nbottom_right: true\nwindow_left: 128\nwindow_right: -1\nsoftcap: 30.0\n"
      "score: s + t[h]\nkeep: null\nbackend: chunked\nalibi: true\nsinks: false\ntensors:\n  t: [12]\n"
      "qk_norm: rms\nqk_norm_eps: 0.5\nqk_norm_across_heads: false\nvalue_norm: false\nkeys_as_values: false\n"
      "share_keys: null\nkeys_from: null\nrotary:\n  theta: 500.0\n  fraction: 0.5\n"
      "  interleaved: true\n  scaling: linear\n  factor: 2.0\nsparse: null\nlora: null\nnorm_type: zero_centered_rms\n"
      "eps: 1.0e-12\n";
  const torch::nn::AnyModule module = make_module(yaml::parse(text));
  EXPECT_EQ(to_yaml(module.get<FusedAttentionWithLayerNorm>()->options).dump(), text);
}

TEST(ModuleYaml, TakesKeepProbUnlessItIsZeroOrClashes) {
  const auto dropout = [](const char* text) {
    return options_from_yaml<FusedSoftmaxOptions>(yaml::parse(text)).dropout();
  };
  EXPECT_EQ(dropout("keep_prob: 0.9"), 0.1);
  EXPECT_EQ(dropout("keep_prob: 1"), 0);
  EXPECT_EQ(dropout("{keep_prob: 0.9, dropout: 0.1}"), 0.1);
  EXPECT_FAILS("keep_prob: must be in (0, 1]", dropout("keep_prob: 0"));
  EXPECT_FAILS("keep_prob: clashes with dropout", dropout("{keep_prob: 0.9, dropout: 0.2}"));
}

TEST(ModuleYaml, NamesEachFaultsLine) {
  const auto make = [](const std::string& text) { return make_module(yaml::parse(text, "a.yaml")); };
  EXPECT_FAILS("a.yaml:1: type: unknown value 'FusedAtention'; did you mean 'FusedAttention'?",
               make("type: FusedAtention"));
  EXPECT_FAILS("the key 'type' is missing", make("embed_dim: 8"));
  EXPECT_FAILS("the key 'num_heads' is missing", make("type: FusedAttention\nembed_dim: 8"));
  EXPECT_FAILS("a.yaml:3: num_head: unknown key; did you mean 'num_heads'?",
               make("type: FusedAttention\nembed_dim: 8\nnum_head: 2"));
  EXPECT_FAILS("a.yaml:4: backend: must be one of",
               make("type: FusedAttention\nembed_dim: 8\nnum_heads: 2\nbackend: flsh"));
}

}  // namespace
}  // namespace heddle::testing
