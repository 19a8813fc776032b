// The drop-ins against LibTorch's modules, from files that those have saved.

#include <heddle/tests/support/targets.h>

#include <bitset>

namespace heddle::testing {
namespace {

namespace nn = torch::nn;

constexpr int64_t kModelWidth = 24;
constexpr int64_t kModelHeads = 3;

class DropIns : public OnTarget {
 protected:
  static Tensor tokens(int64_t length, int64_t width = kModelWidth) {
    return GetParam().randn({length, 2, width}).requires_grad_();
  }
  static Tensor added_mask(bool is_given, int64_t queries, int64_t keys) {
    if (!is_given) return {};
    return GetParam().randn({queries, keys}) + torch::full({queries, keys}, -INFINITY, GetParam().options()).triu(2);
  }
  static Tensor padding(bool is_given, int64_t keys) {
    return is_given ? torch::ones({2, keys}, torch::dtype(torch::kBool).device(GetParam().device)).triu(4) : Tensor();
  }

  /// `call(module)` returns the outputs.
  template <typename Ours, typename Theirs, typename Call>
  static void expect_same(Ours ours, Theirs theirs, const Tensors& inputs, Call call) {
    for (const Tensor& parameter : theirs->parameters()) parameter.detach().normal_(0, 0.3);
    std::stringstream file;
    torch::save(theirs, file);
    torch::load(ours, file);
    EXPECT_EQ(ours->named_parameters().keys(), theirs->named_parameters().keys());
    const auto run = [&](auto& module) {
      module->to(GetParam().device, GetParam().type);
      Tensors leaves = module->parameters();
      leaves.insert(leaves.end(), inputs.begin(), inputs.end());
      Tensors results = call(module);
      std::erase_if(results, [](const Tensor& result) { return !result.defined(); });
      Tensor loss = results[0].view(-1).sin().sum();
      if (results.size() > 1) loss = loss + results[1].square().sum();
      for (const Tensor& gradient : torch::autograd::grad({loss}, leaves)) results.push_back(gradient);
      return results;
    };
    const Tensors actual = run(ours);
    const Tensors expected = run(theirs);
    ASSERT_EQ(actual.size(), expected.size());
    const double tolerance = GetParam().type == torch::kDouble ? 1e-11 : 1e-4;
    for (size_t i = 0; i < actual.size(); ++i) {
      ASSERT_EQ(actual[i].sizes(), expected[i].sizes());
      EXPECT_LE(actual[i].dist(expected[i]).item<double>(), tolerance * (expected[i].norm().item<double>() + 1)) << i;
    }
  }

  template <typename Options>
  static Options layer_options(int activation, bool drops_all) {
    // A custom activation sees [S, B, .].
    const std::array<nn::activation_t, 3> activations{torch::kReLU, torch::kGELU,
                                                      [](const Tensor& x) { return x.softmax(0); }};
    return Options(kModelWidth, kModelHeads)
        .dim_feedforward(40)
        .dropout(drops_all ? 1 : 0)
        .activation(activations.at(activation));
  }
};

INSTANTIATE_TEST_SUITE_P(Every, DropIns,
                         ::testing::Values(Target{torch::kCPU, torch::kDouble}, Target{torch::kCPU, torch::kFloat},
                                           Target{torch::kCUDA, torch::kFloat}),
                         target_name);

TEST_P(DropIns, EqualMultiheadAttentionWithEveryOptionAndMask) {
  for (unsigned number = 0; number < 4 * 128; number += GetParam().type == torch::kDouble ? 1 : 5) {
    SCOPED_TRACE(number);
    const std::bitset<7> has(number);
    const unsigned sources = number / 128;  // itself, one memory, two, and two of another width
    const int64_t width = sources == 3 ? 10 : kModelWidth;
    auto options = MultiheadAttentionOptions(kModelWidth, kModelHeads).kdim(width).vdim(width);
    options.bias(has[0]).add_bias_kv(has[1]).add_zero_attn(has[2]);
    Tensors x{tokens(7)};
    while (x.size() <= std::min(sources, 2U)) x.push_back(tokens(9, width));
    const Tensor& key = x[std::min(sources, 1U)];
    const Tensor added = added_mask(has[3], 7, key.size(0));
    expect_same(MultiheadAttention(options), nn::MultiheadAttention(options), x, [&](auto& module) {
      const auto [output, weights] = module(x[0], key, x.back(), padding(has[4], key.size(0)), has[5], added, has[6]);
      return Tensors{output, weights};
    });
  }
}

TEST_P(DropIns, EqualTheEncoderLayerAndItsStack) {
  for (int number = 0; number < 3 * 8; ++number) {
    SCOPED_TRACE(number);
    const std::bitset<3> has(number);
    const auto options = layer_options<TransformerEncoderLayerOptions>(number / 8, has[2]);
    const Tensor x = tokens(7);
    const Tensor added = added_mask(has[0], 7, 7);
    const auto call = [&](auto& module) { return Tensors{module(x, added, padding(has[1], 7))}; };
    expect_same(TransformerEncoderLayer(options), nn::TransformerEncoderLayer(options), {x}, call);
    const nn::AnyModule norm(nn::LayerNorm(nn::LayerNormOptions({kModelWidth})));
    expect_same(TransformerEncoder(TransformerEncoderOptions(TransformerEncoderLayer(options), 2).norm(norm)),
                nn::TransformerEncoder(nn::TransformerEncoderOptions(options, 2).norm(norm)), {x}, call);
  }
}

TEST_P(DropIns, EqualTheDecoderLayerAndItsStack) {
  for (int number = 0; number < 16; ++number) {
    SCOPED_TRACE(number);
    const std::bitset<4> has(number);
    const auto options = layer_options<TransformerDecoderLayerOptions>(number % 3, number == 7);
    const Tensors x{tokens(7), tokens(9)};
    const Tensors added{added_mask(has[0], 7, 7), added_mask(has[1], 7, 9)};
    const auto call = [&](auto& module) {
      return Tensors{module(x[0], x[1], added[0], added[1], padding(has[2], 7), padding(has[3], 9))};
    };
    expect_same(TransformerDecoderLayer(options), nn::TransformerDecoderLayer(options), x, call);
    expect_same(TransformerDecoder(TransformerDecoderLayer(options), 2),
                nn::TransformerDecoder(nn::TransformerDecoderOptions(options, 2)), x, call);
  }
}

TEST_P(DropIns, DropWhileTheyTrainAndReturnTheWeightsThatTheyUsed) {
  MultiheadAttention module(MultiheadAttentionOptions(kModelWidth, 1).dropout(0.5).bias(false));
  module->to(GetParam().device, GetParam().type);
  const Tensor x = tokens(30);
  const auto [output, weights] = module(x, x, x);
  EXPECT_NEAR((weights == 0).to(torch::kDouble).mean().item<double>(), 0.5, 0.05);
  const Tensor values = torch::linear(x.transpose(0, 1), module->in_proj_weight.chunk(3)[2]);
  EXPECT_TRUE(output.allclose(module->out_proj(weights.matmul(values)).transpose(0, 1), 1e-4, 1e-5));

  TransformerEncoderLayer layer(kModelWidth, kModelHeads);
  layer->to(GetParam().device, GetParam().type);
  EXPECT_FALSE(layer(x).equal(layer(x)));
  layer->eval();
  EXPECT_TRUE(layer(x).allclose(layer->nn::TransformerEncoderLayerImpl::forward(x), 1e-4, 1e-4));
}

TEST(DropIn, StartsAsLibTorchsModuleDoesAndStaysItselfInClonesAndContainers) {
  torch::manual_seed(3);
  const nn::TransformerEncoderLayer theirs(kModelWidth, kModelHeads);
  torch::manual_seed(3);
  const nn::Sequential ours(TransformerEncoderLayer(kModelWidth, kModelHeads));
  nn::Sequential copy(std::dynamic_pointer_cast<nn::SequentialImpl>(ours->clone()));
  for (size_t i = 0; i < theirs->parameters().size(); ++i) {
    EXPECT_TRUE(copy->parameters()[i].equal(theirs->parameters()[i]));
    EXPECT_FALSE(copy->parameters()[i].is_alias_of(ours->parameters()[i]));
  }
  EXPECT_FAILS("TransformerEncoderLayer: src must be [S, B, 24], but is [5, 24]", copy->forward(torch::ones({5, 24})));
}

TEST_P(DropIns, HideWhereABoolMaskIsTrue) {
  const Tensor x = tokens(7);
  const Tensor hidden = added_mask(true, 7, 7).isinf();
  const Tensor added = torch::zeros({7, 7}, GetParam().options()).masked_fill(hidden, -INFINITY);
  // LibTorch's modules add a bool mask as 0 and 1, so they get the float one.
  const auto mask_for = [&]<typename Module>(const Module& /*module*/) {
    return std::same_as<Module, MultiheadAttention> || std::same_as<Module, TransformerDecoderLayer> ? hidden : added;
  };
  const auto attention = MultiheadAttentionOptions(kModelWidth, kModelHeads).add_bias_kv(true);
  const auto layer = layer_options<TransformerDecoderLayerOptions>(0, false);
  for (const bool is_padded : {false, true}) {
    expect_same(MultiheadAttention(attention), nn::MultiheadAttention(attention), {x}, [&](auto& module) {
      const auto [output, weights] = module(x, x, x, padding(is_padded, 7), true, mask_for(module));
      return Tensors{output, weights};
    });
    expect_same(TransformerDecoderLayer(layer), nn::TransformerDecoderLayer(layer), {x}, [&](auto& module) {
      return Tensors{module(x, x, mask_for(module), mask_for(module), padding(is_padded, 7))};
    });
  }
}

TEST(DropIn, GivesZerosWhereLibTorchGivesNaNAndNamesWhatIsWrong) {
  MultiheadAttention module(kModelWidth, kModelHeads);
  const Tensor x = torch::randn({5, 2, kModelWidth});
  EXPECT_FAILS("must be bool, with true where a score is hidden, or float, but is Byte",
               module(x, x, x, Tensor(), false, torch::ones({5, 5}, torch::kByte).triu(1)));
  EXPECT_FALSE(std::get<0>(module(x, x, x, torch::ones({2, 5}, torch::kBool))).any().item<bool>());
  EXPECT_FAILS("must be bool [B, Sk] = [2, 5]", module(x, x, x, torch::ones({5, 2}, torch::kBool)));
  EXPECT_FAILS("must have one B", module(x, x.slice(1, 1), x.slice(1, 1)));
}

}  // namespace
}  // namespace heddle::testing
