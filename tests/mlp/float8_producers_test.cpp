// A kernel that writes its result in FP8 gives the bytes of quantizing that result afterwards.

#include <heddle/backends/mlp/activation.h>
#include <heddle/backends/norm/residual_norm.h>
#include <heddle/tests/mlp/float8_fixture.h>

namespace heddle::testing {
namespace {

void expect_copies_of(const Tensor& floats, const gemm::Float8Copies& actual, torch::ScalarType type) {
  const gemm::Float8Copies expected = empty_copies(as_matrix(floats), type);
  gemm::compose_quantize(as_matrix(floats), expected);
  if (actual.plain.values.defined()) expect_same_bytes(actual.plain, expected.plain);
  if (actual.transposed.values.defined()) expect_same_bytes(actual.transposed, expected.transposed);
}

// Runs the call in each of the forms that a layer can read.
void expect_forms_of_norm(backends::ResidualNorm::Call call) {
  const auto run_in = [&](const gemm::Forms& forms) {
    call.of_norm.ask_for(forms);
    const auto outputs = backends::ResidualNorm::empty_outputs(call);
    backends::ResidualNorm::forward(call, outputs);
    return outputs;
  };
  call.of_norm.rounded_type = torch::kBFloat16;
  const auto [sum, expected] = run_in({});
  for (const gemm::Forms forms : {gemm::Forms{true, true, false}, {false, true, false}, {false, true, true}}) {
    const auto [own_sum, actual] = run_in(forms);
    EXPECT_TRUE(own_sum.equal(sum) && actual.output.equal(expected.output));
    EXPECT_TRUE(forms.floats ? actual.rounded_output.equal(expected.rounded_output)
                             : actual.rounded_output.storage().nbytes() == 2);
    EXPECT_EQ(actual.float8.transposed.values.defined(), forms.transposed);
    expect_copies_of(expected.rounded_output, actual.float8, gemm::kFloat8);
  }
}

// A bias's gradient is a sum of floats, so with one a layer's gradient is quantized in a pass of its own.
template <typename Module>
void expect_same_with_a_trained_bias(Module& module, Tensors leaves, const Tensor& bias, const Tensor& input) {
  const Deterministic deterministic;
  leaves.push_back(input.requires_grad_());
  const auto gradients = [&](bool trains_bias, double outlier) {
    bias.requires_grad_(trains_bias);
    for (const Tensor& leaf : leaves) leaf.mutable_grad().reset();
    torch::manual_seed(1);
    const AutocastGuard autocast(input.device().type(), gemm::kFloat8);
    const Tensor output = module.forward(input);
    const Tensor gradient = torch::randn_like(output);
    gradient[0][7].mul_(outlier);  // The sample of rows misses it.
    output.backward(gradient);
    Evaluation found;
    for (const Tensor& leaf : leaves) found.gradients.push_back(leaf.grad());
    return found;
  };
  for (const double outlier : {1., 1e4}) expect_identical(gradients(false, outlier), gradients(true, outlier));
}

TEST_P(Float8, TheActivationWritesWhatQuantizingItsFloatsWould) {
  for (const int64_t function : {0, 1, 2, 3}) {
    for (const bool is_gated : {false, true}) {
      SCOPED_TRACE(c10::str("function ", function, is_gated ? ", gated" : ""));
      const backends::mlp::Settings settings{function, is_gated};
      const int64_t width = function == 3 && is_gpu() ? 3344 : 144;
      const Tensor hidden = normal({139, is_gated ? 2 * width : width});
      const Tensor gradient = normal({139, width});
      if (function % 2 == 1) gradient[7].mul_(1e4);  // The sample of rows misses it.
      const backends::mlp::Activated reference{torch::empty_like(gradient)};
      const backends::mlp::HiddenGradient grad_reference{torch::empty_like(hidden)};
      activate_backward(settings, hidden, gradient, reference, grad_reference);

      const gemm::Float8Copies activated = empty_copies(gradient, gemm::kFloat8, /*scales_rows=*/true);
      const backends::mlp::Activated forward{torch::empty_like(gradient), activated.plain};
      const backends::mlp::Activated again{torch::empty_like(gradient),
                                           {activated.transposed.values, activated.plain.scales}};
      const gemm::Float8Copies copies = empty_copies(hidden, gemm::kFloat8Gradient);
      const backends::mlp::HiddenGradient grad_hidden{torch::empty_like(hidden), copies,
                                                      hidden.new_empty({hidden.size(1)}, torch::kFloat)};
      activate(settings, hidden, forward);
      activate_backward(settings, hidden, gradient, again, grad_hidden);
      EXPECT_TRUE(forward.floats.equal(again.floats));
      EXPECT_LT(relative_error(forward.floats, reference.floats), 1e-3);
      EXPECT_LT(relative_error(grad_hidden.floats, grad_reference.floats), 1e-3);
      EXPECT_LT(relative_error(grad_hidden.row_sum, grad_hidden.floats.sum(0, false, torch::kDouble)), 1e-5);

      gemm::Float8Copies expected = empty_copies(gradient, gemm::kFloat8, /*scales_rows=*/true);
      gemm::compose_quantize(forward.floats, expected);
      expect_same_bytes(forward.float8, expected.plain);
      expect_same_bytes(again.float8, expected.transposed);
      const gemm::Float8Matrix unfused = gemm::empty_float8(gradient, gemm::kFloat8, /*scales_rows=*/true);
      gemm::quantize(forward.floats, {unfused});
      expect_same_bytes(unfused, expected.plain);
      expected = empty_copies(hidden, gemm::kFloat8Gradient);
      gemm::compose_quantize(grad_hidden.floats, expected);
      expect_same_bytes(copies.plain, expected.plain);
      expect_same_bytes(copies.transposed, expected.transposed);
    }
  }
}

TEST_P(Float8, TheNormWritesWhatQuantizingItsFloatsWould) {
  // The widest rows are beyond the kernels.
  for (const auto& [tokens, width] : {std::pair{1, 16}, {67, 1040}, {is_gpu() ? 700 : 2, 4096}, {3, 8208}}) {
    for (const auto type : {torch::kFloat, torch::kBFloat16}) {
      SCOPED_TRACE(c10::str(tokens, " x ", width, " in ", type));
      const Tensor signs = normal({2, tokens, width}).sign().to(type);
      const Tensor gains = 1 + (normal({width}).to(type) / 16);
      const Tensor update = normal({2, tokens, width}) / 8;
      backends::ResidualNorm::Call call{{{signs, gains}, update}, {{.epsilon = 1e-6, .subtracts_mean = false}}};
      expect_forms_of_norm(call);
      signs[1][tokens - 1][5].fill_(1e4);  // The sample of rows misses it.
      expect_forms_of_norm(call);
      call.of_norm.subtracts_mean = true;
      call.norm = {signs, gains.to(torch::kFloat), normal({width}).to(torch::kFloat)};
      call.dropout_p = 0.25;
      call.dropout_seed = torch::full({1}, 7, signs.options().dtype(torch::kLong));
      expect_forms_of_norm(call);
      call.norm.weight = call.gate = normal({2, 1, width});
      expect_forms_of_norm(call);
      call.norm.input = torch::cat({signs.new_zeros({1}), signs.flatten()}).slice(0, 1).view_as(signs);  // unaligned
      expect_forms_of_norm(call);
    }
  }
}

TEST_P(Float8, Nf4DecodesToWhatQuantizingItsFloatsWould) {
  for (const auto& [rows, width] : {std::pair{1, 16}, {130, 48}, {517, 400}}) {
    for (const double outlier : {1., 3e3}) {
      SCOPED_TRACE(c10::str(rows, " x ", width, " with ", outlier));
      const Tensor floats = normal({rows, width});
      floats[rows - 1][width - 1].fill_(outlier);
      const gemm::Operand weight = gemm::encode(floats, WeightFormat::kNf4);
      const gemm::Float8Copies copies = empty_copies(floats, gemm::kFloat8);
      gemm::quantize_weight(weight, {copies.plain});
      gemm::quantize_weight(weight, {.transposed = copies.transposed});
      expect_copies_of(weight.to(torch::kBFloat16), copies, gemm::kFloat8);
      EXPECT_FAILS("an NF4 weight must be", gemm::quantize_weight({weight.values, floats, weight.format}, copies));
    }
  }
}

TEST_P(Float8, TheAdaptersKernelWritesWhatQuantizingItsGradientWould) {
  FusedMlp mlp(FusedMlpOptions(width_, hidden_).gated(true).activation(Activation::kSilu).lora(LoraOptions(8)));
  mlp->to(GetParam().device);
  expect_same_with_a_trained_bias(*mlp, with_trained_adapters(*mlp), mlp->expand->bias, normal({1, tokens_, width_}));
}

TEST_P(Float8, TheRotationWritesWhatQuantizingItsGradientWould) {
  const int64_t width = is_gpu() ? 1280 : 32;
  for (const auto& [head_dim, rotated, has_lora] :
       {std::tuple{64, 64, false}, {80, 32, true}, {256, 256, false}, {40, 24, false}}) {
    for (const bool interleaved : {false, true}) {
      SCOPED_TRACE(c10::str(rotated, " of ", head_dim, interleaved ? ", interleaved" : ""));
      const int64_t heads = is_gpu() ? 1280 / head_dim : 2;
      auto options = FusedAttentionOptions(width, heads).num_kv_heads(1).head_dim(head_dim).causal(true).window_left(2);
      options.rotary(RotaryOptions().fraction(static_cast<double>(rotated) / head_dim).interleaved(interleaved));
      if (has_lora) options.lora(LoraOptions(8));
      FusedAttention attention(options);
      attention->to(GetParam().device);
      const Tensors trained = has_lora ? with_trained_adapters(*attention) : Tensors{attention->qkv->weight};
      expect_same_with_a_trained_bias(*attention, trained, attention->qkv->bias, normal({3, tokens_ / 3, width}));
    }
  }
}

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
    for (const auto& [name, layer] : {std::pair{"attention_norm", block_->attention}, {"mlp_norm", block_->mlp}}) {
      const Tensor normed = block_->named_children()[name]->as<FusedNorm>()->forward_to_projection(residual);
      residual = {residual.stream, dynamic_cast<BlockLayer&>(*layer).forward_in_block(normed, {}), 0.1};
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

}  // namespace
}  // namespace heddle::testing
