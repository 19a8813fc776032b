#include <heddle/tests/support/attention_case.h>

namespace heddle::testing {
namespace {

enum Input : uint8_t { kInput, kWeight, kBias, kNormWeight, kNormBias, kMask, kMemory, kInputs };

struct Block {
  Tensors inputs = Tensors(kInputs);
  int64_t heads;
  FusedAttentionFuncOptions options;

  /// `sizes` is [B, S, E]. The weight has `rows`, by default 3E.
  Block(const Target& target, at::IntArrayRef sizes, int64_t head_count, bool with_norm, int64_t rows = 0)
      : heads(head_count) {
    const int64_t width = sizes.back();
    rows = rows > 0 ? rows : 3 * width;
    inputs[kInput] = target.randn(sizes).requires_grad_();
    inputs[kWeight] = target.randn({rows, width}).div_(std::sqrt(width)).requires_grad_();
    inputs[kBias] = target.randn({rows}).requires_grad_();
    if (!with_norm) return;
    inputs[kNormWeight] = target.randn({width}).div_(4).add_(1).requires_grad_();
    inputs[kNormBias] = target.randn({width}).div_(4).requires_grad_();
  }

  [[nodiscard]] Tensors ours(const Tensors& x) const {
    const auto call = FusedAttentionFuncOptions(options).memory(x[kMemory]);
    if (!x[kNormWeight].defined()) return {fused_attention(x[kInput], x[kWeight], x[kBias], heads, x[kMask], call)};
    const auto [context, normed] = fused_attention_with_layer_norm(x[kInput], x[kNormWeight], x[kNormBias], x[kWeight],
                                                                   x[kBias], heads, x[kMask], call);
    return {context, normed};
  }

  [[nodiscard]] Tensors formula(const Tensors& x) const {
    const bool with_norm = x[kNormWeight].defined();
    const Tensor normed =
        with_norm ? torch::layer_norm(x[kInput], {x[kInput].size(-1)}, x[kNormWeight], x[kNormBias], options.eps())
                  : x[kInput];
    const Tensor tokens = normed.dim() == 2 ? normed.unflatten(0, {x[kMask].size(0), -1}) : normed;
    const int64_t key_heads = options.num_kv_heads().value_or(heads);
    const auto project = [&](const Tensor& source) {
      const Tensor all = torch::linear(source, x[kWeight], x[kBias]).unflatten(2, {heads + (2 * key_heads), -1});
      return all.transpose(1, 2).split_with_sizes({heads, key_heads, key_heads}, 1);
    };
    const Tensors own = project(tokens);
    const Tensors other = x[kMemory].defined() ? project(x[kMemory]) : own;
    const double rate = options.dropout_p();
    const Tensor dropout_mask =
        rate > 0 ? next_dropout_mask({tokens.size(0), heads, tokens.size(1), other[1].size(2)}, rate, tokens.device())
                 : Tensor();
    const Tensor mask = x[kMask].defined() && x[kMask].dim() == 3 ? x[kMask].unsqueeze(1) : x[kMask];
    const auto settings = AttentionOptions().is_causal(options.is_causal()).dropout_p(rate);
    const Tensor context =
        attention_formula(own[0], other[1], other[2], mask, settings, dropout_mask)[0].transpose(1, 2).flatten(2);
    Tensors outputs{normed.dim() == 2 ? context.flatten(0, 1) : context};
    if (with_norm) outputs.push_back(normed);
    return outputs;
  }

  void check() const {
    expect_accurate([&](const Tensors& x) { return ours(x); }, [&](const Tensors& x) { return formula(x); }, inputs);
  }
};

// BERT's mask: 0 for real keys and -10000 for padding, repeated for each query.
Tensor bert_mask(const Target& target, int64_t batch, int64_t length) {
  const Tensor lengths = torch::linspace(length / 4, length, batch, target.device).view({-1, 1, 1, 1});
  return torch::arange(length, target.device).ge(lengths).mul(-10000).to(target.type).repeat({1, 1, length, 1});
}

class Fused : public OnTarget {};

INSTANTIATE_TEST_SUITE_P(Every, Fused, ::testing::ValuesIn(every_type()), target_name);

TEST_P(Fused, MatchesTheComposedLayersAtAnyWidth) {
  for (const auto& [width, heads] : {std::pair{128, 2}, {21, 3}, {100, 1}}) {
    for (const bool with_norm : {false, true}) {
      SCOPED_TRACE(c10::str("width ", width, ", LayerNorm ", with_norm));
      Block block(GetParam(), {2, 45, width}, heads, with_norm);
      block.options.is_causal(with_norm).dropout_p(0.1);
      block.check();
    }
  }
}

TEST_P(Fused, NormalizesWideRowsAndManyRows) {
  for (const auto& [rows, width] : {std::pair{3, 1032}, {3, 4099}, {5, 20000}, {3000, 24}}) {
    SCOPED_TRACE(width);
    Block(GetParam(), {rows, 2, width}, 1, /*with_norm=*/true, 24).check();
  }
}

TEST_P(Fused, AttendsToAMemoryWithGroupedHeads) {
  Block block(GetParam(), {2, 30, 64}, 4, /*with_norm=*/true, 128);
  block.options.num_kv_heads(2);
  block.inputs[kMemory] = GetParam().randn({2, 50, 64}).requires_grad_();
  block.inputs[kMask] = GetParam().randn({2, 30, 50}).requires_grad_();
  block.check();
  block.inputs[kBias] = Tensor();
  block.check();
}

TEST_P(Fused, GivesAnyOneGradientAlone) {
  for (size_t wanted = 0; wanted < kInputs; ++wanted) {
    SCOPED_TRACE(wanted);
    Block block(GetParam(), {2, 20, 32}, 2, /*with_norm=*/true);
    block.inputs[kMask] = GetParam().randn({20, 20});
    if (wanted == kMemory) block.inputs[kMemory] = GetParam().randn({2, 20, 32});
    for (size_t i = 0; i < kInputs; ++i) {
      if (block.inputs[i].defined()) block.inputs[i].requires_grad_(i == wanted);
    }
    block.check();
  }
}

TEST_P(Fused, DifferentiatesALossOnEitherOutputAlone) {
  const Block block(GetParam(), {2, 20, 32}, 2, /*with_norm=*/true);
  for (const size_t output : {0, 1}) {
    expect_accurate([&](const Tensors& x) { return Tensors{block.ours(x)[output]}; },
                    [&](const Tensors& x) { return Tensors{block.formula(x)[output]}; }, block.inputs);
  }
}

TEST_P(Fused, StacksAsPostLayerNormBlocksOnFlatTokens) {
  Block block(GetParam(), {2 * 16L, 768}, 12, /*with_norm=*/true);
  block.inputs[kMask] = bert_mask(GetParam(), 2, 16);
  const auto stack = [&](Tensors (Block::*layer)(const Tensors&) const) {
    return [&block, layer](Tensors x) {
      for (int depth = 0; depth < 2; ++depth) {
        const Tensors outputs = (block.*layer)(x);
        x[kInput] = outputs[0] + outputs[1];
      }
      return Tensors{x[kInput]};
    };
  };
  expect_accurate(stack(&Block::ours), stack(&Block::formula), block.inputs);
}

TEST_P(Fused, NormalizesAConstantRowToTheBias) {
  Block block(GetParam(), {1, 4, 96}, 2, /*with_norm=*/true);
  block.inputs[kInput].detach().fill_(3.3);
  block.options.eps(1e-12);
  EXPECT_TRUE(block.ours(block.inputs)[1].equal(block.inputs[kNormBias].expand({1, 4, 96})));
}

TEST_P(Fused, NormalizesRowsWhoseMeanDwarfsTheirSpread) {
  Block block(GetParam(), {1, 8, 768}, 12, /*with_norm=*/true);
  block.inputs[kInput].detach().add_(c10::elementSize(GetParam().type) == 2 ? 100 : 10000);
  const Tensor exact = block.formula(in_float64(block.inputs))[1];
  EXPECT_TRUE(block.ours(block.inputs)[1]
                  .to(torch::kDouble)
                  .allclose(exact, c10::elementSize(GetParam().type) == 2 ? 1.0 / 128 : 0, 2e-3));
}

TEST_P(Fused, TakesAnEmptyBatch) { Block(GetParam(), {0, 5, 16}, 2, /*with_norm=*/true).check(); }

class FusedCuda : public OnFlash {};

TEST_F(FusedCuda, RunsABertLargeBlockInFloat16) {
  const Target half{torch::kCUDA, torch::kHalf};
  for (const char* backend : {"flash", "materialized"}) {
    Block block(half, {24 * 512L, 1024}, 16, /*with_norm=*/true);
    block.inputs[kMask] = bert_mask(half, 24, 512);
    block.options.dropout_p(0.1).eps(1e-12).backend(backend);
    block.check();
  }
}

TEST_F(FusedCuda, SumsInFloat32WhenFloat16AccumulationIsAllowed) {
  const Block block({torch::kCUDA, torch::kFloat}, {32, 256, 128}, 2, /*with_norm=*/true);
  const auto run = [&](bool allowed) {
    at::globalContext().setAllowFP16AccumulationCuBLAS(allowed);
    Evaluation result = evaluate(
        [&](const Tensors& x) {
          const AutocastGuard autocast(torch::kCUDA, torch::kHalf);
          return block.ours(x);
        },
        block.inputs);
    at::globalContext().setAllowFP16AccumulationCuBLAS(false);
    return result.gradients[kBias];
  };
  const Tensor exact =
      evaluate([&](const Tensors& x) { return block.formula(x); }, in_float64(block.inputs)).gradients[kBias];
  EXPECT_LT((run(true) - exact).norm().item<double>(), 2 * (run(false) - exact).norm().item<double>());
}

class FusedUnderAutocast : public OnTarget {};

INSTANTIATE_TEST_SUITE_P(Every, FusedUnderAutocast,
                         ::testing::Values(Target{torch::kCPU, torch::kFloat}, Target{torch::kCUDA, torch::kFloat}),
                         target_name);

TEST_P(FusedUnderAutocast, KeepsNormedAndTheGradientsInFloat32) {
  const Block block(GetParam(), {2, 40, 64}, 2, /*with_norm=*/true);
  const auto under_autocast = [&](Tensors (Block::*layer)(const Tensors&) const) {
    return evaluate(
        [&](const Tensors& x) {
          const AutocastGuard autocast(GetParam().device, torch::kBFloat16);
          return (block.*layer)(x);
        },
        block.inputs);
  };
  const Evaluation actual = under_autocast(&Block::ours);
  const Evaluation exact = evaluate([&](const Tensors& x) { return block.formula(x); }, in_float64(block.inputs));
  expect_accurate(actual, under_autocast(&Block::formula), exact, torch::kBFloat16);
  EXPECT_EQ(actual.outputs[0].scalar_type(), torch::kBFloat16);
  EXPECT_TRUE(actual.outputs[1].allclose(exact.outputs[1].to(torch::kFloat), 1e-5, 1e-5));
}

TEST(FusedErrors, NameTheArgumentAndWhatWasExpected) {
  const Tensor x = torch::zeros({2, 5, 8});
  const Tensor weight = torch::zeros({24, 8});
  EXPECT_FAILS("fused_attention: qkv_weight must be [(H + 2 * Hkv) * D, E] with E = 8, but is [8, 24]",
               fused_attention(x, weight.t(), {}, 2));
  EXPECT_FAILS("rows do not divide", fused_attention(x, weight, {}, 3));
  EXPECT_FAILS("num_heads must be positive", fused_attention(x, weight, {}, 0));
  EXPECT_FAILS("qkv_bias must be [24]", fused_attention(x, weight, torch::zeros({8}), 2));
  EXPECT_FAILS("needs a 4-D mask", fused_attention(x.flatten(0, 1), weight, {}, 2));
  EXPECT_FAILS("gives B * S = 2 * 4, but input has 10 rows",
               fused_attention(x.flatten(0, 1), weight, {}, 2, torch::zeros({2, 1, 4, 4})));
  EXPECT_FAILS("memory must be [B, Sk, E]",
               fused_attention(x, weight, {}, 2, {}, FusedAttentionFuncOptions().memory(x.slice(0, 1))));
  EXPECT_FAILS("norm_weight must be [8]",
               fused_attention_with_layer_norm(x, torch::ones({7}), torch::ones({8}), weight, {}, 2));
}

}  // namespace
}  // namespace heddle::testing
