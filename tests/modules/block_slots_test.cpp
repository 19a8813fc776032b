// A block takes any layer in its slots, and a cache any state.

#include <heddle/tests/support/targets.h>

namespace heddle::testing {
namespace {

class RunningSum;

struct RunningSumOptions {
  using Module = RunningSum;
  static constexpr const char* kType = "RunningSum";

  TORCH_ARG(int64_t, embed_dim) = 0;
};

void describe(yaml::Fields& fields, RunningSumOptions& options) {
  std::string type = RunningSumOptions::kType;
  fields.choice("type", type, {type});
  fields.optional("embed_dim", options.embed_dim());
}

/// A recurrent token mixer: each token gets a projection of the sum of the tokens up to it.
class RunningSum : public torch::nn::Cloneable<RunningSum>, public BlockLayer {
 public:
  explicit RunningSum(RunningSumOptions settings) : options(settings) { RunningSum::reset(); }

  void reset() override { out = register_module("out", FusedLinear(options.embed_dim(), options.embed_dim())); }

  Tensor forward_in_block(const Tensor& input, const BatchLayout& batch) override { return forward(input, batch); }

  Tensor forward(const Tensor& input, const BatchLayout& batch) {
    if (!batch.cache) return out(input.cumsum(1));
    return out(batch.cache->extend<State>(this, [&](State& state) {
      Tensor sums = input.cumsum(1) + state.sum;
      state.sum = sums.slice(1, -1);
      return sums;
    }));
  }

  RunningSumOptions options;
  FusedLinear out{nullptr};

 private:
  struct State : CacheEntry {
    Tensor sum = torch::zeros({});
  };
};

const bool kRunningSumIsInYaml = add_yaml_module<RunningSum>();

TEST(BlockSlots, TakeAMixerOfTheCallersOwnThatDecodesFromTheCache) {
  const torch::NoGradGuard no_grad;
  TransformerBlock block(TransformerBlockOptions(RunningSumOptions().embed_dim(8)));
  TransformerBlock next(TransformerBlockOptions(FusedAttentionOptions(8, 2).causal(true)));
  const Tensor x = torch::randn({2, 5, 8});
  const Tensor middle = x + block->attention->as<RunningSum>()->out(torch::layer_norm(x, {8}).cumsum(1));
  const Tensor expected = middle + block->mlp->as<FusedMlp>()->forward(torch::layer_norm(middle, {8}));
  EXPECT_TRUE(block->clone()->as<TransformerBlock>()->forward(x).allclose(expected, 1e-4, 1e-5));

  KvCache cache(2, 5);
  for (int64_t i = 0; i < 5; ++i) {
    const BatchLayout batch = cache.extend(1);
    const Tensor output = next->forward(block->forward(x.narrow(1, i, 1), {}, {}, batch), {}, {}, batch);
    EXPECT_TRUE(output.allclose(next(expected).narrow(1, i, 1), 1e-4, 1e-5));
    EXPECT_EQ(batch.cache->entry<CacheEntry>(block->attention->as<RunningSum>()).extensions, i + 1);
  }
  EXPECT_FAILS("it cannot truncate, since a layer's state", cache.truncate({4, 4}));
  EXPECT_FAILS("the slot holds a RunningSum, not a FusedAttention", block->options.attention());
}

TEST(BlockSlots, CallASubclassThroughItsOwnOverride) {
  struct Silent : FusedMlpImpl {
    using FusedMlpImpl::FusedMlpImpl;
    Tensor forward_in_block(const Tensor& input, const BatchLayout& /*batch*/) override { return input * 0; }
  };
  TransformerBlock block(TransformerBlockOptions(FusedAttentionOptions(8, 2)));
  block->mlp = std::make_shared<Silent>(8);
  EXPECT_FALSE(block->forward_residual({torch::randn({2, 5, 8})}).update.any().item<bool>());
}

TEST(BlockSlots, AreFilledByTheirTypeInYaml) {
  const auto options = options_from_yaml<TransformerBlockOptions>(
      yaml::parse("{attention: {type: FusedMlp, embed_dim: 8}, mlp: {type: FusedAttention, num_heads: 2}}"));
  const TransformerBlock block(options_from_yaml<TransformerBlockOptions>(to_yaml(options)));
  EXPECT_NE(block->attention->as<FusedMlp>(), nullptr);
  EXPECT_EQ(block->named_parameters()["mlp.out.weight"].sizes(), at::IntArrayRef({8, 8}));
  EXPECT_FAILS("unknown value 'FusedNorm' (valid: FusedAttention, FusedMlp, GatedDeltaNet, RunningSum)",
               make_module(yaml::parse("{type: TransformerBlock, attention: {type: FusedNorm, embed_dim: 8}}")));
}

TEST(BlockSlots, TakeTheCallersOwnTypeInYaml) {
  const auto block = make_module(yaml::parse("{type: TransformerBlock, attention: {type: RunningSum, embed_dim: 8}}"));
  EXPECT_NE(block.get<TransformerBlock>()->attention->as<RunningSum>(), nullptr);
  EXPECT_EQ(make_module(yaml::parse("{type: RunningSum, embed_dim: 6}")).get<RunningSum>().options.embed_dim(), 6);
  EXPECT_FAILS("another module has the type RunningSum", add_yaml_module<RunningSum>());
}

}  // namespace
}  // namespace heddle::testing
