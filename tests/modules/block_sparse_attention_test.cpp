#include <heddle/tests/support/targets.h>

#include <sstream>

namespace heddle::testing {
namespace {

class BlockSparseModule : public OnTarget {
 protected:
  static Tensor random_layout() { return torch::rand({2, 13, 13}) < 0.4; }
  static Tensor heads(int64_t length) { return GetParam().randn({1, 2, length, 16}); }
  static void expect_layout(BlockSparseAttention& module, const Tensor& layout) {
    const Tensor x = heads(200);
    EXPECT_TRUE(module(x, x, x).equal(block_sparse_attention(x, x, x, layout.to(x.device()), 16)));
  }
};

INSTANTIATE_TEST_SUITE_P(Every, BlockSparseModule,
                         ::testing::Values(Target{torch::kCPU, torch::kFloat}, Target{torch::kCUDA, torch::kBFloat16}),
                         target_name);

TEST_P(BlockSparseModule, APatternServesAnyLength) {
  const auto options = options_from_yaml<BlockSparseAttentionOptions>(yaml::parse(
      "{block_size: 32, pattern: {type: bigbird, different_layout_per_head: true}, causal: true, scale: 0.5}"));
  BlockSparseAttention module(options);
  EXPECT_TRUE(module->buffers().empty());
  BlockPattern pattern = options.pattern();
  pattern.unidirectional = true;
  // More shapes than the module keeps, twice over.
  for (int64_t call = 0; call < 24; ++call) {
    const Tensor query = heads(1 + (call % 12 * 40));
    const Tensor key = heads(300);
    const Tensor mask = torch::rand({300}, key.device()) < 0.9;
    const Tensor layout = pattern.layout(2, query.size(2), 300, 32).to(key.device());
    const auto same = BlockSparseAttentionFuncOptions().is_causal(true).scale(0.5);
    EXPECT_TRUE(module(query, key, key, mask).equal(block_sparse_attention(query, key, key, layout, 32, mask, same)));
  }
}

TEST_P(BlockSparseModule, ALayoutSurvivesConversionCloningAndSaving) {
  const Tensor layout = random_layout();
  BlockSparseAttention module(layout.to(torch::kInt));
  torch::nn::ModuleList model(module);
  model->to(torch::kHalf);
  model->to(GetParam().device, torch::kBFloat16);
  EXPECT_EQ(module->layout.scalar_type(), torch::kBool);
  expect_layout(module, layout);

  const Tensor changed = random_layout();
  module->layout.copy_(changed);
  expect_layout(module, changed);
  BlockSparseAttention copy(std::dynamic_pointer_cast<BlockSparseAttentionImpl>(module->clone()));
  std::stringstream file;
  torch::save(module, file);
  const TensorMap weights{{"layout", export_weights(*module).at("layout").clone()}};
  module->layout.zero_();
  expect_layout(copy, changed);
  expect_layout(module, torch::zeros_like(layout));
  torch::load(module, file);
  expect_layout(module, changed);
  module->layout.zero_();
  load_weights(*module, weights);
  expect_layout(module, changed);
}

TEST_P(BlockSparseModule, FollowsAPatternThatIsChanged) {
  for (const bool in_inference : {false, true}) {
    const c10::InferenceMode inference(in_inference);
    const Tensor first = random_layout();
    BlockSparseAttention module(first);
    module->to(GetParam().device);
    expect_layout(module, first);
    module->layout.logical_not_();
    expect_layout(module, ~first);

    BlockPattern& pattern = module->options.pattern();
    const auto expect_pattern = [&] { expect_layout(module, pattern.layout(2, 200, 200, 16)); };
    pattern = {patterns::BigBird{}};
    expect_pattern();
    pattern.seed = 1;
    expect_pattern();
    std::get<patterns::BigBird>(pattern.rule).num_global_blocks = 3;
    expect_pattern();
    const Tensor blocks = random_layout();
    pattern = {patterns::Union{{pattern, {patterns::Literal{blocks}}}}};
    expect_pattern();
    blocks.logical_not_();
    expect_pattern();
  }
}

TEST(CausalBlockSparsity, GivesOutputsThatDoNotDependOnTheLengthThatFollows) {
  torch::manual_seed(0);
  const torch::NoGradGuard no_grad;
  const Tensor x = torch::randn({1, 300, 8});
  for (const char* pattern : {"type: bigbird", "type: fixed", "type: variable, num_random_blocks: 1"}) {
    for (const char* causal : {"causal: true", "window_right: 0", "causal: true, bottom_right: true"}) {
      const std::string keys = c10::str("pattern: {", pattern, "}");
      SCOPED_TRACE(keys + causal);
      BlockSparseAttention alone(
          options_from_yaml<BlockSparseAttentionOptions>(yaml::parse(c10::str("{", keys, ", ", causal, "}"))));
      FusedAttention fused(options_from_yaml<FusedAttentionOptions>(
          yaml::parse(c10::str("{embed_dim: 8, num_heads: 2, sparse: {", keys, "}, ", causal, "}"))));
      const Tensor start = x.slice(1, 0, 150);
      EXPECT_TRUE(alone(start, start, start).allclose(alone(x, x, x).slice(1, 0, 150), 1e-4, 1e-5));
      EXPECT_TRUE(fused(start).allclose(fused(x).slice(1, 0, 150), 1e-4, 1e-5));
      KvCache cache(1, 1000);
      EXPECT_TRUE(fused->forward(start, {}, {}, cache.extend(150)).allclose(fused(start), 1e-4, 1e-5));
    }
  }
}

TEST(CausalBlockSparsity, DoesNotTakeLaterQueriesForTheFirstRows) {
  const Tensor x = torch::randn({1, 100, 8});
  const Tensor last = x.slice(1, 90);
  const auto dense = BlockSparseAttentionOptions(BlockPattern()).causal(true).bottom_right(true);
  EXPECT_TRUE(
      BlockSparseAttention(dense)(last, x, x).allclose(BlockSparseAttention(dense)(x, x, x).slice(1, 90), 1e-4, 1e-5));
  const BlockSparseAttentionOptions window(BlockPattern{patterns::SlidingWindow{}});
  FusedAttention fused(FusedAttentionOptions(8, 2).causal(true).bottom_right(true).sparse(window));
  EXPECT_FAILS("needs as many queries as keys, but has 10 and 100; decode with a KvCache", fused(last, Tensor(), x));
}

TEST_P(BlockSparseModule, TrainsAfterACallInInferenceMode) {
  BlockSparseAttention module(BlockPattern{patterns::Longformer{}});
  const Tensor x = heads(100).requires_grad_();
  {
    const c10::InferenceMode inference;
    module(x, x, x);
  }
  module(x, x, x).sum().backward();
  EXPECT_TRUE(x.grad().isfinite().all().item<bool>());
}

TEST(BlockSparseModuleFromYaml, DropsOnlyInTrainingMode) {
  torch::nn::Sequential model(
      make_module(yaml::parse("{type: BlockSparseAttention, pattern: {type: fixed}, keep_prob: 0.5}")));
  const Tensor x = torch::randn({1, 2, 90, 4});
  EXPECT_FALSE(model->forward(x, x, x).equal(model->forward(x, x, x)));
  model->eval();
  EXPECT_TRUE(model->forward(x, x, x).equal(model->forward(x, x, x)));
  EXPECT_EQ(c10::str(*model[0]),
            "heddle::BlockSparseAttention(block_size=16, pattern=fixed, causal=false, dropout=0.5, bottom_right=false, "
            "window_left=-1, window_right=-1, softcap=0.0, backend=auto)");
}

TEST(BlockSparseModuleFromYaml, NamesWhatIsWrong) {
  const auto make = [](const std::string& keys) {
    make_module(yaml::parse("{type: BlockSparseAttention, " + keys + "}"));
  };
  EXPECT_FAILS("block_size: must be 16, 32, 64 or 128, but is 48", make("block_size: 48, pattern: {type: dense}"));
  EXPECT_FAILS("pattern: type must name a pattern", make("block_size: 16"));
  EXPECT_FAILS("pattern.stride: unknown key", make("pattern: {type: fixed, stride: 2}"));
  EXPECT_FAILS("BlockSparseAttention: pattern.layout: must have rows and columns",
               BlockSparseAttention(torch::ones({3})));
}

}  // namespace
}  // namespace heddle::testing
