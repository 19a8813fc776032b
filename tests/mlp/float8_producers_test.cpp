// A kernel that writes its result in FP8 gives the bytes of quantizing that result afterwards.

#include <heddle/backends/delta/mixer/mixer.h>
#include <heddle/backends/mlp/activation.h>
#include <heddle/backends/mlp/mlp.h>
#include <heddle/backends/norm/residual_norm.h>
#include <heddle/tests/mlp/float8_fixture.h>

namespace heddle::testing {
namespace {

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

// `qkvz` has 16 heads: two each of Q and K, and six each of V and of the gate.
backends::DeltaMixer::Call mixer_call(const Tensor& qkvz) {
  const int64_t width = qkvz.size(2) / 16;
  const auto parameter = [&](at::IntArrayRef sizes) { return torch::randn(sizes, qkvz.device()); };
  return {{qkvz, torch::randn_like(qkvz.slice(2, 0, 12)), parameter({10 * width, 1, 4}), parameter({6}), parameter({6}),
           parameter({width})},
          {.key_heads = 2, .epsilon = 1e-6}};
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

// The first layer's weight is the identity and its A is zero, so the input's gradient shows the hidden one.
TEST_P(Float8, TheAdaptersKernelWritesWhatQuantizingItsGradientWould) {
  using backends::Mlp;
  constexpr int64_t kRank = 8;
  const int64_t hidden = is_gpu() ? 592 : 16;
  for (const auto& [has_bias, outlier] : {std::pair{false, 1.}, {false, 1e4}, {true, 1.}, {true, 1e4}}) {
    SCOPED_TRACE(c10::str(outlier, has_bias ? " with a bias" : ""));
    const auto thin = [](at::IntArrayRef sizes) { return normal(sizes) / 16; };
    Mlp::Call call{{normal({tokens_, 2 * hidden})}, {/*function=*/2, /*is_gated=*/true}};
    backends::Linear::Layer& expand = call.expand;
    expand.weight = torch::eye(2 * hidden, GetParam().options());
    if (has_bias) expand.bias = master({2 * hidden}).detach();
    expand.lora_a = thin({2 * kRank, 2 * hidden});
    expand.lora_b = torch::block_diag({thin({hidden, kRank}), thin({hidden, kRank})});
    expand.defers_update = is_gpu();
    call.contract.weight = thin({width_, hidden});
    call.contract.lora_a = thin({kRank, hidden});
    call.contract.lora_b = thin({width_, kRank});
    expand.float8.is_on = call.contract.float8.is_on = call.contract.float8.scales_rows = true;
    const Mlp::Outputs outputs = Mlp::empty_outputs(call);
    Mlp::forward(call, outputs);
    expand.lora_a.zero_();
    const Mlp::Outputs incoming{{normal({tokens_, width_})}};
    incoming.contracted.output[7].mul_(outlier);  // The sample of rows misses it.
    const auto gradients = [&](bool is_float8) {
      expand.float8.is_on = is_float8;
      Mlp::Inputs found{torch::empty_like(call.input)};
      found.expand.bias = empty_contiguous(expand.bias);
      found.expand.lora_b = empty_contiguous(expand.lora_b);
      found.contract.lora_a = empty_contiguous(call.contract.lora_a);
      Mlp::backward(call, outputs, incoming, found);
      return found;
    };
    const Mlp::Inputs actual = gradients(true);
    const Mlp::Inputs expected = gradients(false);
    const gemm::Float8Matrix quantized = gemm::empty_float8(expected.input, gemm::kFloat8Gradient);
    gemm::compose_quantize(expected.input, {quantized});
    EXPECT_TRUE(actual.input.equal(quantized.operand().to(torch::kBFloat16)));
    EXPECT_TRUE(actual.expand.lora_b.equal(expected.expand.lora_b));
    EXPECT_TRUE(actual.contract.lora_a.equal(expected.contract.lora_a));
    EXPECT_TRUE(!has_bias || relative_error(actual.expand.bias, expected.input.sum(0, false, torch::kDouble)) < 1e-5);
  }
}

// A second launch gives each row one scale, and rounds a second time what that leaves below FP8's normal range.
TEST_P(Float8, TheAdaptersKernelWritesWhatQuantizingItsActivationWould) {
  FusedMlp mlp(
      FusedMlpOptions(width_, hidden_).gated(true).activation(Activation::kRelu).bias(false).lora(LoraOptions(8)));
  mlp->to(GetParam().device);
  freeze_all_but_lora(*mlp);  // The updates are zero, so the kernel without adapters has the same activation.
  mlp->expand->weight.detach()[hidden_ - 3].mul_(300);
  const Tensor input = normal({tokens_, width_});
  const AutocastGuard autocast(GetParam().device, gemm::kFloat8);
  const Tensor expected = fused_mlp(input, {mlp->expand->weight}, {mlp->contract->weight}, Activation::kRelu, true);
  EXPECT_LT(relative_error(mlp(input), expected), 1e-3);
  mlp->contract->weight.detach().select(1, hidden_ - 3).zero_();
  EXPECT_LT(relative_error(mlp(input),
                           fused_mlp(input, {mlp->expand->weight}, {mlp->contract->weight}, Activation::kRelu, true)),
            5e-3);
}

TEST_P(Float8, TheGatesWriteWhatQuantizingTheirFloatsWould) {
  const auto expect_forms = [&]<typename Op>(Op::Call call, Tensor Op::Outputs::* result) {
    const auto run_in = [&](const gemm::Forms& forms) {
      call.forms = forms;
      auto outputs = Op::empty_outputs(call);
      Op::forward(call, outputs);
      return outputs;
    };
    const Tensor expected = run_in({}).*result;
    for (const gemm::Forms forms : {gemm::Forms{true, true, false}, {false, true, false}, {false, true, true}}) {
      const auto actual = run_in(forms);
      EXPECT_TRUE(forms.floats ? (actual.*result).equal(expected) : is_stand_in(actual.*result));
      EXPECT_EQ(actual.float8.transposed.values.defined(), forms.transposed);
      expect_copies_of(expected, actual.float8, gemm::kFloat8);
    }
  };
  for (const auto& [batch, tokens, width] : {std::tuple{3, 1, 16}, {2, 77, 64}, {1, 150, 24}, {2, 40, 128}}) {
    for (const double outlier : {1., 1e4}) {
      SCOPED_TRACE(c10::str(batch, " x ", tokens, " x ", width, " with ", outlier));
      const Tensor qkv = normal({batch, tokens, 16L * width});
      qkv[batch - 1][tokens - 1].slice(0, 14L * width).mul_(outlier);  // The sample of rows misses it.
      expect_forms.operator()<backends::QkvAttention>(
          {{qkv}, {.packing = {6, 2, /*is_gated=*/true}, .attention = causal_attention()}},
          &backends::QkvAttention::Outputs::context);
      expect_forms.operator()<backends::DeltaMixer>(mixer_call(qkv), &backends::DeltaMixer::Outputs::output);
    }
  }
}

}  // namespace
}  // namespace heddle::testing
