// Linear layers whose frozen weights are in NF4: the format, training over it, and how it is copied and saved.

#include <heddle/backends/gemm/float8.h>
#include <heddle/tests/support/targets.h>

namespace heddle::testing {
namespace {

FusedLinear nf4_layer(const Tensor& matrix) {
  const QuantizeGuard guard(WeightFormat::kNf4);
  FusedLinear layer(FusedLinearOptions(matrix.size(1), matrix.size(0)).bias(false).placement(matrix.device()));
  layer->set_weight(matrix);
  return layer;
}

/// Sizes with a partial word, block and group, and with several groups.
std::vector<std::vector<int64_t>> nf4_sizes() {
  return {{1, 2}, {3, 6}, {1, 8}, {5, 40}, {7, 70}, {256, 64}, {257, 64}, {12, 2734}, {130, 384}};
}

class Nf4 : public OnTarget {};

INSTANTIATE_TEST_SUITE_P(Every, Nf4, ::testing::ValuesIn(every_type()), target_name);

TEST_P(Nf4, StaysWithinHalfALevelOfEachWeight) {
  constexpr double kHalfOfWidestGap = 0.152;
  for (const std::vector<int64_t>& sizes : nf4_sizes()) {
    const Tensor matrix = GetParam().randn(sizes);
    const auto in_blocks = [](const Tensor& weights) {
      return torch::constant_pad_nd(weights.flatten(), {0, (64 - (weights.numel() % 64)) % 64}).view({-1, 64});
    };
    const Tensor exact = in_blocks(matrix.to(torch::kFloat));
    const Tensor decoded = in_blocks(nf4_layer(matrix)->float_weight());
    const Tensor maxima = exact.abs().amax(1);
    EXPECT_LT(((decoded.abs().amax(1) / maxima) - 1).abs().max().item<double>(), 0.005) << sizes;
    EXPECT_LT(((decoded - exact).abs().amax(1) / maxima).max().item<double>(), kHalfOfWidestGap + 0.005) << sizes;
  }
}

TEST_P(Nf4, HasTheBitsOfTheCpuAndMultipliesByThem) {
  for (const std::vector<int64_t>& sizes : nf4_sizes()) {
    const Tensor matrix = GetParam().randn(sizes) * GetParam().randn({sizes[0], 1}).exp();
    FusedLinear layer = nf4_layer(matrix);
    const FusedLinear twin = nf4_layer(matrix.cpu());
    EXPECT_TRUE(layer->weight.cpu().equal(twin->weight) && layer->scales.cpu().equal(twin->scales)) << sizes;
    const Tensor inputs = torch::eye(std::min<int64_t>(sizes[1], 64), sizes[1], GetParam().options());
    const Tensor expected = twin->float_weight().to(GetParam().type);
    EXPECT_TRUE(layer(inputs).t().cpu().equal(expected.slice(1, 0, inputs.size(0)))) << sizes;
    EXPECT_TRUE(layer->float_weight().cpu().equal(twin->float_weight())) << sizes;
  }
}

TEST_P(Nf4, HoldsZerosExactlyAndHidesNoNan) {
  const Tensor matrix = GetParam().randn({600, 64}).clone();
  matrix.slice(0, 0, 300).zero_();
  matrix.select(1, 5).zero_();
  const Tensor decoded = nf4_layer(matrix)->float_weight();
  EXPECT_TRUE(decoded.masked_select(matrix == 0).eq(0).all().item<bool>());
  EXPECT_TRUE(decoded.isfinite().all().item<bool>());
  for (const double fault : {NAN, INFINITY}) {
    matrix[599][7].fill_(fault);
    const Tensor with_fault = nf4_layer(matrix)->float_weight();
    EXPECT_FALSE(with_fault[599][7].isfinite().item<bool>());
    EXPECT_TRUE(with_fault.slice(0, 0, 512).equal(decoded.slice(0, 0, 512)));
  }
}

TEST_P(Nf4, GoesIntoFp8GemmsAsItsDecodedWeight) {
  if (GetParam().type != torch::kBFloat16) GTEST_SKIP() << kDoesNotApply << "FP8 is taken from bfloat16";
  if (!backends::gemm::lack_of_float8(GetParam().randn({1}).device()).empty()) GTEST_SKIP() << "no Hopper GPU";
  const int64_t width = GetParam().device == torch::kCUDA ? 4096 : 64;  // A GPU takes only large GEMMs in FP8.
  const FusedLinear layer = nf4_layer(GetParam().randn({width, width}));
  const Tensor input = GetParam().randn({width, width}).requires_grad_();
  const auto in_type = [&](const LinearWeights& weights, torch::ScalarType type) {
    const auto project = [&](const Tensors& inputs) {
      const AutocastGuard autocast(GetParam().device, type);
      return Tensors{fused_linear(inputs[0], weights)};
    };
    return evaluate(project, {input});
  };
  const Evaluation actual = in_type(layer->weights(), torch::kFloat8_e4m3fn);
  expect_identical(actual, in_type({layer->float_weight().to(torch::kBFloat16)}, torch::kFloat8_e4m3fn));
  EXPECT_FALSE(actual.outputs[0].equal(in_type(layer->weights(), torch::kBFloat16).outputs[0]));
}

TEST(Nf4Format, TakesLittleMoreThanFourBitsAndRefusesWhatItCannotHold) {
  const FusedLinear layer = nf4_layer(torch::empty({4096, 4096}, torch::kMeta));
  EXPECT_NEAR(8.0 * static_cast<double>(layer->weight.nbytes() + layer->scales.nbytes()) / 4096 / 4096, 4.129, 1e-3);

  EXPECT_FAILS("an even number of columns", nf4_layer(torch::ones({4, 3})));
  const FusedLinear small = nf4_layer(torch::ones({4, 8}));
  EXPECT_FAILS("its weight is [4, 8], but got [8, 4]", small->set_weight(torch::ones({8, 4})));
  LinearWeights weights = small->weights();
  weights.scales = weights.scales.slice(1, 1);
  EXPECT_FAILS("with uint8 scales [1, 264]", fused_linear(torch::ones({2, 8}), weights));
}

/// A block with adapters over NF4 weights, and one whose float weights have the same values.
class QuantizedBlock : public OnTarget {
 protected:
  static TransformerBlock make_block(WeightFormat format) {
    const QuantizeGuard guard(format);
    TransformerBlockOptions options(FusedAttentionOptions(32, 2));
    options.attention().causal(true).lora().emplace(8);
    options.mlp().gated(true).hidden_dim(48).lora().emplace(8);
    TransformerBlock block(options);
    freeze_all_but_lora(*block);
    block->to(GetParam().device);
    return block;
  }

  void SetUp() override {
    OnTarget::SetUp();
    if (IsSkipped()) return;
    floats_ = make_block(WeightFormat::kFloat);
    for (const Tensor& parameter : floats_->parameters()) parameter.detach().normal_(0, 0.2);
    quantized_ = make_block(WeightFormat::kNf4);
    load_weights(*quantized_, export_weights(*floats_));
    stream_weights(*floats_, unrounded_weights(*quantized_));
    tokens_ = torch::randn({2, 12, 32}, GetParam().device);
  }

  static Tensor output_of(TransformerBlockImpl& block, const Tensor& tokens) {
    const AutocastGuard autocast(GetParam().device, GetParam().type);
    return block.forward(tokens);
  }

  static Evaluation evaluation_of(const TransformerBlock& block, const Tensor& tokens) {
    Tensors inputs{tokens.clone().requires_grad_()};
    std::ranges::copy_if(block->parameters(), std::back_inserter(inputs), &Tensor::requires_grad);
    const Tensor output = output_of(*block.ptr(), inputs[0]);
    return {{output}, torch::autograd::grad({output.square().sum()}, inputs)};
  }

  TransformerBlock floats_{nullptr};
  TransformerBlock quantized_{nullptr};
  Tensor tokens_;
};

INSTANTIATE_TEST_SUITE_P(Every, QuantizedBlock,
                         ::testing::Values(Target{torch::kCPU, torch::kFloat}, Target{torch::kCPU, torch::kBFloat16},
                                           Target{torch::kCUDA, torch::kFloat}, Target{torch::kCUDA, torch::kBFloat16}),
                         target_name);

TEST_P(QuantizedBlock, TrainsAsOverItsDecodedWeights) {
  const Deterministic deterministic;
  EXPECT_EQ(quantized_layers(*quantized_).size(), 4);
  expect_identical(evaluation_of(quantized_, tokens_), evaluation_of(floats_, tokens_));
}

TEST_P(QuantizedBlock, IsClonedCastAndSavedWithItsBits) {
  const Tensor expected = output_of(*quantized_, tokens_);
  const auto copy = std::dynamic_pointer_cast<TransformerBlockImpl>(quantized_->clone());
  std::stringstream file;
  torch::save(quantized_, file);
  TransformerBlock loaded = make_block(WeightFormat::kNf4);
  torch::load(loaded, file);
  TransformerBlock filled = make_block(WeightFormat::kNf4);
  const WeightRules rules{{"attention.qkv", {"q", "k", "v"}}};
  load_weights(*filled, export_weights(*quantized_, rules), rules);

  quantized_->to(torch::kHalf);
  for (const auto& [prefix, layer] : quantized_layers(*quantized_)) {
    EXPECT_TRUE(layer->float_weight().equal(floats_->named_parameters()[prefix + "weight"]));
    layer->set_weight(torch::zeros_like(layer->float_weight()));
  }
  for (const auto& block : {copy, loaded.ptr(), filled.ptr()}) EXPECT_TRUE(output_of(*block, tokens_).equal(expected));

  file.seekg(0);
  EXPECT_FAILS("the saved weight is quantized, but this one is not", torch::load(floats_, file));
}

TEST(QuantizedWeights, LoadFromPartsAndAreExportedAsTheOriginalsWhileTheyAreTheirCopies) {
  const WeightRules rules{{"weight", {"q", "k"}, Orientation::kInOut, {3, 1}}};
  const TensorMap parts{{"q", torch::randn({64, 6}, torch::kBFloat16)}, {"k", torch::randn({64, 2}, torch::kHalf)}};
  FusedLinear layer = nf4_layer(torch::zeros({8, 64}));
  load_weights(*layer, parts, rules);
  EXPECT_TRUE(layer->holds(torch::cat({parts.at("q"), parts.at("k")}, 1).t()));
  EXPECT_FAILS("missing: k", load_weights(*layer, {{"q", parts.at("q")}}, rules));

  const LazyTensors originals(parts.begin(), parts.end());
  EXPECT_TRUE(unrounded_weights(*layer, rules, originals).at("q").read().equal(parts.at("q")));
  parts.at("k").mul_(2);
  EXPECT_TRUE(unrounded_weights(*layer, rules, originals)
                  .at("k")
                  .read()
                  .equal(layer->float_weight().slice(0, 6).t().to(torch::kHalf)));
}

}  // namespace
}  // namespace heddle::testing
