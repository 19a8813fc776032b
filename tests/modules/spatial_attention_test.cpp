#include <heddle/tests/support/targets.h>

#include <sstream>

namespace heddle::testing {
namespace {

class SpatialModule : public OnTarget {
 protected:
  static SpatialAttention make(const SpatialAttentionOptions& options) {
    SpatialAttention module(options);
    module->to(GetParam().device, GetParam().type);
    return module;
  }
};

INSTANTIATE_TEST_SUITE_P(Every, SpatialModule,
                         ::testing::Values(Target{torch::kCPU, torch::kDouble}, Target{torch::kCUDA, torch::kBFloat16}),
                         target_name);

TEST_P(SpatialModule, KeepsTheInputsShapeAndMemoryFormat) {
  SpatialAttention module = make(SpatialAttentionOptions(64).num_heads(2));
  const Tensor image = GetParam().randn({2, 64, 6, 8});
  const Tensor expected = module(image);
  EXPECT_TRUE(expected.is_contiguous());
  const double tolerance = GetParam().type == torch::kDouble ? 1e-12 : 0.04;
  for (const Tensor& input : {image.contiguous(at::MemoryFormat::ChannelsLast), image.flatten(2),
                              image.unflatten(2, {2, 3}).contiguous(at::MemoryFormat::ChannelsLast3d)}) {
    const Tensor output = module(input);
    EXPECT_EQ(output.strides(), input.strides());
    EXPECT_TRUE(output.reshape_as(image).allclose(expected, 0, tolerance));
  }
}

TEST_P(SpatialModule, IsClonedAndSaved) {
  SpatialAttention original = make(SpatialAttentionOptions(32));
  const Tensor input = GetParam().randn({2, 32, 4, 4});
  const Tensor expected = original(input);
  const auto copy = std::dynamic_pointer_cast<SpatialAttentionImpl>(original->clone());
  std::stringstream file;
  torch::save(original, file);
  original->qkv->weight.detach().zero_();

  EXPECT_TRUE(copy->forward(input).equal(expected));
  SpatialAttention loaded = make(SpatialAttentionOptions(32));
  torch::load(loaded, file);
  EXPECT_TRUE(loaded(input).equal(expected));
}

TEST(SpatialModuleOnCpu, PassesAGradientCheckWithAContextAndDropout) {
  torch::manual_seed(0);
  SpatialAttention module(SpatialAttentionOptions(4).num_heads(2).num_groups(2).context_channels(3).dropout(0.2));
  module->to(torch::kDouble);
  const auto leaf = [](at::IntArrayRef sizes) { return torch::randn(sizes, torch::kDouble).requires_grad_(); };
  const GradcheckResult result = gradcheck([&](const Tensors& x) { return Tensors{module(x[0], x[1], x[2])}; },
                                           {leaf({2, 4, 2, 3}), leaf({6, 5}), leaf({2, 3, 5})});
  EXPECT_TRUE(result.passed) << result.message;
}

TEST(SpatialModuleOnCpu, ComesFromYamlAndDropsOnlyInTrainingMode) {
  const std::string text =
      "type: SpatialAttention\nchannels: 8\nnum_heads: 2\nnum_groups: 4\neps: 0.001\ncontext_channels: null\n"
      "causal: false\ndropout: 0.5\nscale: 0.25\nbottom_right: false\nwindow_left: -1\nwindow_right: -1\nsoftcap: 0.0\n"
      "score: null\nkeep: null\nbackend: chunked\n";
  const torch::nn::AnyModule module = make_module(yaml::parse(text));
  EXPECT_EQ(to_yaml(module.get<SpatialAttention>()->options).dump(), text);
  torch::nn::Sequential model(module);
  const Tensor input = torch::randn({2, 8, 3, 3});
  EXPECT_FALSE(model->forward(input).equal(model->forward(input)));
  model->eval();
  EXPECT_TRUE(model->forward(input).equal(model->forward(input)));
}

TEST(SpatialModuleOnCpu, NamesWhatIsWrong) {
  const Tensor input = torch::zeros({1, 32, 2, 2});
  EXPECT_FAILS("SpatialAttention: num_groups: must divide channels = 48, but is 32", SpatialAttention(48));
  EXPECT_FAILS("input must be [B, 64, ...], but is [1, 32, 2, 2]", SpatialAttention(64)(input));
  EXPECT_FAILS("a context needs the option context_channels", SpatialAttention(32)(input, Tensor(), input));
  EXPECT_FAILS("no context was given", SpatialAttention(SpatialAttentionOptions(32).context_channels(8))(input));
  EXPECT_FAILS("has none of mid.q.weight, mid.to_q.weight", load_spatial_attention(*SpatialAttention(32), {}, "mid"));
}

}  // namespace
}  // namespace heddle::testing
