#include <heddle/tests/delta/definition.h>

namespace heddle::testing {
namespace {

GatedDeltaNetOptions grouped_net() {
  return GatedDeltaNetOptions(24, 4).num_key_heads(2).head_dim(16).value_head_dim(8);
}

class DeltaNet : public OnTarget {
 protected:
  static GatedDeltaNet net_of(const GatedDeltaNetOptions& options) {
    GatedDeltaNet net(options);
    net->norm->weight.detach().uniform_(0.5, 1.5);
    net->to(GetParam().device, GetParam().type);
    return net;
  }

  static Tensor formula(const GatedDeltaNet& net, const Tensor& x) {
    const auto own = [&](const Tensor& parameter) { return parameter.to(x.scalar_type()); };
    const Tensor mixed =
        mixer_formula({torch::linear(x, own(net->qkvz->weight)), torch::linear(x, own(net->ba->weight)),
                       own(net->convolution), own(net->a_log), own(net->dt_bias), own(net->norm->weight)},
                      2, net->options.eps());
    return torch::linear(mixed, own(net->out->weight));
  }

  /// `actual` must give each sequence's leading tokens as if it were alone, and zeros after them.
  static void expect_alone(const GatedDeltaNet& net, const std::function<Tensor(const Tensor&)>& actual,
                           const Tensor& x, const std::vector<int64_t>& lengths) {
    const auto alone = [&](const Tensors& y) {
      Tensors rows;
      for (int64_t row = 0; row < x.size(0); ++row) {
        const Tensor own = formula(net, y[0].narrow(0, row, 1).slice(1, 0, lengths[row]));
        rows.push_back(torch::constant_pad_nd(own, {0, 0, 0, x.size(1) - lengths[row]}));
      }
      return Tensors{torch::cat(rows)};
    };
    expect_accurate([&](const Tensors& y) { return Tensors{actual(y[0])}; }, alone, {x});
  }
};

INSTANTIATE_TEST_SUITE_P(Every, DeltaNet, ::testing::ValuesIn(every_type()), target_name);

TEST_P(DeltaNet, FollowsItsFormulaInABatchAndPacked) {
  GatedDeltaNet net = net_of(grouped_net());
  const Tensor x = GetParam().randn({2, 9, 24}).requires_grad_();
  const BatchLayout packed = BatchLayout::packed({9, 9}, x.device());
  expect_alone(net, [&](const Tensor& y) { return net(y); }, x, {9, 9});
  expect_alone(net, [&](const Tensor& y) { return net(y, packed); }, x, {9, 9});
  expect_alone(net, [&](const Tensor& y) { return net(y.flatten(0, 1), packed).view_as(y); }, x, {9, 9});
}

TEST_P(DeltaNet, NeverReadsItsPadding) {
  GatedDeltaNet net = net_of(grouped_net());
  const Tensor x = GetParam().randn({2, 9, 24});
  x[0].slice(0, 5).fill_(NAN);
  const BatchLayout batch{.key_lengths = torch::tensor({5, 9}, x.device())};
  expect_alone(net, [&](const Tensor& y) { return net(y, batch); }, x.requires_grad_(), {5, 9});
  const Tensor is_real = x.detach().isfinite().all(2);
  const auto padded_on_the_left = [&](const Tensor& y) {
    const auto rolled = [](const Tensor& rows, int64_t shift) {
      return torch::stack({rows[0].roll(shift, 0), rows[1]});
    };
    return rolled(net(rolled(y, 4), BatchLayout{.mask = padding_mask(rolled(is_real, 4))}), -4);
  };
  expect_alone(net, padded_on_the_left, x, {5, 9});
  net(x, batch).sum().backward();
  for (const Tensor& parameter : net->parameters()) EXPECT_TRUE(parameter.grad().isfinite().all().item<bool>());
}

TEST_P(DeltaNet, DecodesPromptsOfDifferentLengthsFromTheCache) {
  const torch::NoGradGuard no_grad;
  for (const int64_t taps : {4, 1}) {
    GatedDeltaNet net = net_of(grouped_net().convolution_size(taps));
    const auto decode = [&](const Tensor& x) {
      KvCache cache(3, 80, x.device());
      Tensor outputs = torch::zeros_like(x);
      for (const std::vector<int64_t>& real : {std::vector<int64_t>{70, 2, 0}, {1, 1, 1}, {1, 5, 2}}) {
        const std::vector<int64_t> before = cache.lengths();
        const Tensor tokens = torch::full({3, std::ranges::max(real), 24}, NAN, x.options());
        for (int row = 0; row < 3; ++row) tokens[row].slice(0, 0, real[row]) = x[row].narrow(0, before[row], real[row]);
        const Tensor latest = net(tokens, cache.extend(tokens.size(1), real));
        for (int row = 0; row < 3; ++row) outputs[row].narrow(0, before[row], tokens.size(1)) = latest[row];
      }
      const Tensor positions = torch::tensor(cache.lengths(), x.device()).unsqueeze(1);
      CapturedCall step(x.device(), [&] {
        const Tensor places = positions.unsqueeze(2).expand({3, 1, 24});
        outputs.scatter_(1, places, net(x.gather(1, places), cache.extend_at(positions)));
        positions.add_(1);
      });
      for (int replay = 0; replay < 4; ++replay) step();
      return outputs;
    };
    expect_alone(net, decode, GetParam().randn({3, 76, 24}), {76, 12, 7});
  }
}

TEST_P(DeltaNet, TrainsFromACudaGraphBitForBit) {
  GatedDeltaNet net = net_of(grouped_net());
  const auto loss = [&](const Tensors& in) { return net(in[0], BatchLayout{.cu_seqlens = in[1]}).square().mean(); };
  CapturedStep step(net->parameters(), loss);
  for (const int64_t first : {10, 70, 3, 41}) {
    const Tensors batch{GetParam().randn({90, 24}),
                        BatchLayout::packed({first, 90 - first}, GetParam().device).cu_seqlens};
    net->zero_grad();
    step.backward(batch);
    Tensors gradients;
    for (const Tensor& parameter : net->parameters()) gradients.push_back(parameter.grad());
    expect_identical({gradients}, {torch::autograd::grad({loss(batch)}, net->parameters())});
  }
  EXPECT_EQ(step.graphs(), GetParam().device == torch::kCUDA ? 1U : 0U);
}

TEST(DeltaNetLora, AdaptsEachProjectionAndTrainsNothingElse) {
  torch::manual_seed(0);
  GatedDeltaNet net(grouped_net().lora(LoraOptions(2).alpha(2)));
  freeze_all_but_lora(*net);
  const auto parameters = net->named_parameters();
  const auto update = [&](const std::string& target) {
    return parameters["lora." + target + ".lora_B.weight"].detach().normal_().mm(
        parameters["lora." + target + ".lora_A.weight"].detach());
  };
  TensorMap weights = export_weights(*net);
  weights["qkvz.weight"] = net->qkvz->weight + torch::cat({update("qkv"), update("z")});
  weights["ba.weight"] = net->ba->weight + torch::cat({update("b"), update("a")});
  weights["out.weight"] = net->out->weight + update("out");
  GatedDeltaNet merged(grouped_net());
  load_weights(*merged, weights, {}, Strictness::kReport);
  const Tensor x = torch::randn({2, 9, 24});
  EXPECT_TRUE(net(x).allclose(merged(x), 1e-3, 1e-4));
  net(x).square().sum().backward();
  for (const auto& parameter : parameters) {
    EXPECT_EQ(parameter->grad().defined() && parameter->grad().any().item<bool>(), parameter.key().starts_with("lora."))
        << parameter.key();
  }
}

TEST(DeltaNetYaml, MakesItAloneAndInABlock) {
  torch::manual_seed(0);
  const Tensor x = torch::randn({2, 5, 24});
  torch::nn::AnyModule any = make_module(to_yaml(grouped_net()));
  EXPECT_EQ(any.ptr()->named_parameters()["convolution"].sizes(), at::IntArrayRef({96, 1, 4}));
  EXPECT_TRUE(any.forward(x).equal(any.ptr()->clone()->as<GatedDeltaNet>()->forward(x)));
  any = make_module(
      yaml::parse("{type: TransformerBlock, attention: {type: GatedDeltaNet, embed_dim: 24, num_heads: 3}}"));
  EXPECT_EQ(any.ptr()->named_parameters()["attention.qkvz.weight"].sizes(), at::IntArrayRef({96, 24}));
  const AutocastGuard autocast(torch::kCPU, torch::kBFloat16);
  EXPECT_TRUE(any.forward(x).isfinite().all().item<bool>());
}

TEST(DeltaNetErrors, NameTheCause) {
  EXPECT_FAILS("must divide num_heads = 4", GatedDeltaNet(grouped_net().num_key_heads(3)));
  EXPECT_FAILS("must divide embed_dim = 24, unless head_dim is set", GatedDeltaNet(24, 5));
  GatedDeltaNet net(grouped_net());
  const Tensor x = torch::ones({2, 4, 24});
  EXPECT_FAILS("GatedDeltaNet: input must be [B, S, E]", net(x[0]));
  EXPECT_FAILS("a recurrent layer takes no mask", net(x, BatchLayout{.mask = torch::ones({4, 4})}));
  EXPECT_FAILS("context parallelism is not implemented for a recurrent layer", net(x, BatchLayout{.split = {2}}));
  EXPECT_FAILS("key_lengths must be [B] = [2]", net(x, BatchLayout{.key_lengths = torch::tensor({4})}));
  EXPECT_FAILS("cu_seqlens must start with 0", net(x, BatchLayout::packed({4, 5})));
  EXPECT_FAILS("only one of cu_seqlens, key_lengths, a mask and a cache",
               net(x, BatchLayout{.key_lengths = torch::tensor({4, 4}), .cu_seqlens = torch::tensor({0, 8})}));
  KvCache cache(2, 8);
  const BatchLayout batch = cache.extend(4);
  EXPECT_FAILS("KvCache: it has no gradient", net(x, batch));
  const torch::NoGradGuard no_grad;
  EXPECT_FAILS("the cache was extended by [B, S] = [2, 4]", net(x.slice(1, 1), batch));
  net(x, batch);
  EXPECT_FAILS("it cannot truncate", cache.truncate({1, 1}));
}

}  // namespace
}  // namespace heddle::testing
