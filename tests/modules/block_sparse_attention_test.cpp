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
  // More shapes than the module keeps, twice over.
  for (int64_t call = 0; call < 24; ++call) {
    const Tensor query = heads(1 + (call % 12 * 40));
    const Tensor key = heads(300);
    const Tensor mask = torch::rand({300}, key.device()) < 0.9;
    const Tensor layout = options.pattern().layout(2, query.size(2), 300, 32).to(key.device());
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
