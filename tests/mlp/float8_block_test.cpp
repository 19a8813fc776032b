// In FP8, a block's layers hand each other FP8 operands. The results are those of calling the layers apart.

#include <heddle/tests/mlp/float8_fixture.h>
#include <torch/csrc/autograd/anomaly_mode.h>

namespace heddle::testing {
namespace {

/// A block with rotary positions and dropout, in full training or with LoRA.
class Float8Block : public Float8 {
 protected:
  void make_block(bool has_lora) {
    auto attention = FusedAttentionOptions(embed_dim_, embed_dim_ / 16).causal(true).rotary(RotaryOptions());
    auto mlp = FusedMlpOptions(embed_dim_, 2 * embed_dim_).gated(true);
    if (has_lora) {
      attention.lora(LoraOptions(8).dropout(0.1));
      mlp.lora(LoraOptions(8));
    }
    block_ = TransformerBlock(TransformerBlockOptions(attention).mlp(mlp).dropout(0.1));
    block_->to(GetParam().device);
    trained_ = has_lora ? with_trained_adapters(*block_) : block_->parameters();
  }

  /// Returns the output and the gradients of a function of a residual that has an update pending.
  Evaluation run_on(const std::function<Residual(Residual)>& function, torch::ScalarType type = gemm::kFloat8) {
    torch::manual_seed(1);
    const Tensor stream = torch::randn({1, tokens_, embed_dim_}, GetParam().device).requires_grad_();
    const Tensor output = [&] {
      const AutocastGuard autocast(GetParam().device, type);
      return function({stream, normal(stream.sizes()), 0.2}).sum();
    }();
    Tensors leaves = trained_;
    leaves.push_back(stream);
    return {{output.detach()}, torch::autograd::grad({output.square().sum()}, leaves)};
  }

  Residual whole(Residual residual) { return block_->forward_residual(std::move(residual)); }

  Residual in_separate_calls(Residual residual) {
    const bool is_post = block_->options.norm_placement() == NormPlacement::kPost;
    if (is_post) residual = {residual.sum()};
    for (const auto& [name, layer] : {std::pair{"attention_norm", block_->attention}, {"mlp_norm", block_->mlp}}) {
      const FusedNormImpl& norm = *block_->named_children()[name]->as<FusedNorm>();
      const Tensor input = is_post ? residual.layer_input() : norm.forward_to_projection(residual);
      residual = {residual.stream, dynamic_cast<BlockLayer&>(*layer).forward_in_block(input, {}), 0.1};
      if (is_post) residual = norm.forward_residual(residual);
    }
    return residual;
  }

  Deterministic deterministic_;
  int64_t embed_dim_ = is_gpu() ? 1280 : 32;
  TransformerBlock block_{nullptr};
  Tensors trained_;
};

INSTANTIATE_TEST_SUITE_P(Every, Float8Block, float8_targets(), target_name);

TEST_P(Float8Block, EqualsItsNormsAndLayersCalledApartAndStaysNearBfloat16) {
  for (const bool has_lora : {false, true}) {
    SCOPED_TRACE(has_lora);
    make_block(has_lora);
    const Evaluation actual = run_on([&](Residual residual) { return whole(std::move(residual)); });
    expect_identical(actual, run_on([&](Residual residual) { return in_separate_calls(std::move(residual)); }));
    const Evaluation expected = run_on([&](Residual residual) { return whole(std::move(residual)); }, torch::kBFloat16);
    EXPECT_FALSE(actual.outputs[0].equal(expected.outputs[0]));
    for (size_t i = 0; i < expected.gradients.size(); ++i) {
      EXPECT_LT(relative_error(actual.gradients[i], expected.gradients[i]), 0.2) << i;
    }
  }
}

TEST_P(Float8Block, AfterAPostNormOrBeforeGatedDeltaNetEqualsTheCallsApart) {
  for (const auto& options :
       {TransformerBlockOptions(FusedAttentionOptions(embed_dim_, embed_dim_ / 16))
            .norm_placement(NormPlacement::kPost),
        TransformerBlockOptions(GatedDeltaNetOptions(embed_dim_, is_gpu() ? embed_dim_ / 128 : 2))}) {
    block_ = TransformerBlock(TransformerBlockOptions(options).dropout(0.1));
    block_->to(GetParam().device);
    trained_ = block_->parameters();
    expect_identical(run_on([&](Residual residual) { return whole(std::move(residual)); }),
                     run_on([&](Residual residual) { return in_separate_calls(std::move(residual)); }));
  }
}

TEST_P(Float8Block, AStackEqualsItsBlocksCalledInTurnAlsoUnderABudget) {
  const auto post = TransformerBlockOptions(FusedAttentionOptions(embed_dim_, embed_dim_ / 16))
                        .norm_placement(NormPlacement::kPost)
                        .dropout(0.1);
  torch::nn::ModuleList blocks;
  for (const auto& options : {post, post, TransformerBlockOptions(post).attention_norm(false),
                              TransformerBlockOptions(post).norm_placement(NormPlacement::kPre), post}) {
    blocks->push_back(TransformerBlock(options));
  }
  blocks->to(GetParam().device);
  trained_ = blocks->parameters();
  const auto stack = [&](Residual residual) { return forward_blocks(blocks, std::move(residual)); };
  const auto in_turn = [&](Residual residual) {
    for (const auto& block : *blocks) residual = block->as<TransformerBlock>()->forward_residual(residual);
    return residual;
  };
  for (const auto type : {torch::kBFloat16, gemm::kFloat8})
    expect_identical(run_on(stack, type), run_on(in_turn, type));
  ActivationBudget budget(GetParam().device, {.bytes = 0, .offloads = true});
  expect_identical(run_on(stack), run_on([&](Residual residual) {
                     const ActivationBudget::Guard guard(budget);
                     return stack(std::move(residual));
                   }));
  blocks->push_back(torch::nn::ReLU());
  EXPECT_FAILS("must hold only TransformerBlocks, but has a torch::nn::ReLU", run_on(stack));
}

TEST_P(Float8Block, TakesAStreamOfAnyType) {
  for (const bool has_lora : {false, true}) {
    make_block(has_lora);
    for (const auto type : {torch::kHalf, torch::kBFloat16}) {
      SCOPED_TRACE(c10::str(type, has_lora ? " with LoRA" : ""));
      expect_identical(run_on([&](const Residual& given) { return whole({given.stream.to(type)}); }),
                       run_on([&](const Residual& given) { return in_separate_calls({given.stream.to(type)}); }));
    }
  }
}

TEST_P(Float8Block, RefusesForwardMode) {
  make_block(/*has_lora=*/false);
  const uint64_t level = torch::autograd::ForwardADLevel::get_next_idx();
  const auto of_dual = [&](const Residual& given) {
    return whole({at::_make_dual(given.stream, given.stream.detach(), static_cast<int64_t>(level))});
  };
  EXPECT_FAILS("FP8 has no second derivative and no forward mode", run_on(of_dual));
  torch::autograd::ForwardADLevel::release_idx(level);
}

TEST_P(Float8Block, RecomputesTheNormsCopiesUnderABudget) {
  for (const bool has_lora : {false, true}) {
    make_block(has_lora);
    const auto twice = [&](Residual residual) { return whole(whole(std::move(residual))); };
    const Evaluation expected = run_on(twice);
    for (const int64_t bytes : {int64_t{0}, 40 * tokens_ * embed_dim_}) {
      SCOPED_TRACE(c10::str(bytes, " bytes", has_lora ? " with LoRA" : ""));
      ActivationBudget budget(GetParam().device, {.bytes = bytes, .offloads = true});
      const auto under_budget = [&](Residual residual) {
        const ActivationBudget::Guard guard(budget);
        return twice(std::move(residual));
      };
      expect_identical(run_on(under_budget), expected);
      // The first three norms have a copy for the weight's gradient, or floats for LoRA's.
      EXPECT_GE(budget.savings().elementwise, bytes == 0 ? 3 * tokens_ * embed_dim_ : 1);
      EXPECT_TRUE(bytes > 0 || budget.savings().gemms > 0);
    }
  }
}

TEST_P(Float8Block, AttentionWithItsOwnNormEqualsTheTwoApart) {
  for (const auto type : {torch::kFloat, torch::kBFloat16}) {
    const Tensors x{normal({1, tokens_, embed_dim_}).to(type).requires_grad_(), master({embed_dim_}),
                    master({embed_dim_}), master({3 * embed_dim_, embed_dim_})};
    const auto together = [&](const Tensors& in) {
      return Tensors{std::get<0>(fused_attention_with_layer_norm(in[0], in[1], in[2], in[3], {}, embed_dim_ / 16))};
    };
    const auto apart = [&](const Tensors& in) {
      return Tensors{fused_attention(fused_layer_norm(in[0], in[1], in[2]), in[3], {}, embed_dim_ / 16)};
    };
    const Tensors incoming{normal(x[0].sizes())};
    expect_identical(run(gemm::kFloat8, together, x, incoming), run(gemm::kFloat8, apart, x, incoming));
  }
}

// Without floats for LoRA, a gate writes only FP8 for the projection after it.
TEST_P(Float8Block, GatedAttentionEqualsItsProjectionCalledApart) {
  for (const bool has_lora : {false, true}) {
    SCOPED_TRACE(has_lora);
    auto options = FusedAttentionOptions(embed_dim_, embed_dim_ / 16).output_gate(true).output_projection(true);
    if (has_lora) options.lora(LoraOptions(8).dropout(0.1));
    FusedAttention attention(options.causal(true).window_left(5));
    attention->to(GetParam().device);
    trained_ = has_lora ? with_trained_adapters(*attention) : attention->parameters();
    const Evaluation actual = run_on([&](const Residual& given) { return Residual{attention(given.stream)}; });
    FusedLinear out = std::exchange(attention->out, nullptr);
    expect_identical(actual, run_on([&](const Residual& given) { return Residual{out(attention(given.stream))}; }));
  }
}

// Anomaly mode reads every gradient, so each layer then quantizes its own. Only sums are taken in another order.
TEST_P(Float8Block, EveryKindOfLayerGivesTheSameWithEachGradientInFloatsAndUnderABudget) {
  const int64_t heads = embed_dim_ / 16;
  const auto plain = FusedAttentionOptions(embed_dim_, heads).num_kv_heads(heads / 2).causal(true).window_left(5);
  const auto normed = FusedAttentionOptions(plain).bias(false).qk_norm(NormType::kRms).rotary(RotaryOptions());
  const auto recurrent = GatedDeltaNetOptions(embed_dim_, is_gpu() ? embed_dim_ / 128 : 2);
  const auto mlp = FusedMlpOptions(embed_dim_, 2 * embed_dim_).gated(true);
  const std::vector blocks{
      TransformerBlockOptions(plain).mlp(mlp).dropout(0.1),
      TransformerBlockOptions(normed).mlp(mlp).norm_placement(NormPlacement::kSandwich),
      TransformerBlockOptions(FusedAttentionOptions(normed).output_gate(true)).norm_placement(NormPlacement::kPost),
      TransformerBlockOptions(FusedAttentionOptions(normed).output_gate(true).lora(LoraOptions(8))),
      TransformerBlockOptions(recurrent).mlp(mlp),
      TransformerBlockOptions(GatedDeltaNetOptions(recurrent).lora(LoraOptions(8))),
      TransformerBlockOptions(FusedAttentionOptions(normed).output_gate(true).bias(true))};
  for (size_t kind = 0; kind < blocks.size(); ++kind) {
    SCOPED_TRACE(kind);
    block_ = TransformerBlock(blocks[kind]);
    block_->to(GetParam().device);
    trained_ = kind == 3 || kind == 5 ? with_trained_adapters(*block_) : block_->parameters();
    const auto twice = [&](Residual residual) { return whole(whole(std::move(residual))); };
    const Evaluation actual = run_on(twice);
    ActivationBudget budget(GetParam().device, {.bytes = 0, .offloads = true});
    expect_identical(actual, run_on([&](Residual residual) {
                       const ActivationBudget::Guard guard(budget);
                       return twice(std::move(residual));
                     }));
    torch::autograd::AnomalyMode::set_enabled(true, /*check_nan=*/false);
    const Evaluation expected = run_on(twice);
    torch::autograd::AnomalyMode::set_enabled(false);
    for (size_t i = 0; i < expected.gradients.size(); ++i) {
      const Tensor& gradient = expected.gradients[i];
      EXPECT_LE(relative_error(actual.gradients[i], gradient), gradient.dim() == 1 ? 1e-5 : 0) << i;
    }
  }
}

}  // namespace
}  // namespace heddle::testing
