#include <heddle/tests/support/attention_case.h>
#include <heddle/tests/support/layer_formulas.h>
#include <heddle/tests/support/operation_suite.h>

namespace heddle::testing {
namespace {

AttentionOptions windowed(const Tensor& sinks) {
  return AttentionOptions().is_causal(true).bottom_right(true).window_left(3).enable_gqa(true).sinks(sinks);
}

struct PlainAttentionCase {
  static Tensors inputs(const Target& target) {
    return leaves_of(target, {{1, 4, 5, 4}, {1, 2, 6, 4}, {1, 2, 6, 4}, {5, 6}, {4}});
  }
  static Tensors ours(const Tensors& x) { return {attention(x[0], x[1], x[2], x[3], windowed(x[4]))}; }
  static Tensors formula(const Tensors& x) {
    return {attention_formula(x[0], x[1], x[2], x[3], windowed(x[4]), {})[0]};
  }
};

struct QkvAttentionCase {
  static Tensors inputs(const Target& target) { return leaves_of(target, {{2, 5, 8}, {8}, {8}, {16, 8}, {16}, {4}}); }

  static Tensors ours(const Tensors& x) {
    const auto options = FusedAttentionFuncOptions().shared(windowed(x[5]).shared()).num_kv_heads(2);
    const auto [context, normed] = fused_attention_with_layer_norm(x[0], x[1], x[2], x[3], x[4], 4, {}, options);
    return {context, normed};
  }

  static Tensors formula(const Tensors& x) {
    const Tensor normed = torch::layer_norm(x[0], {8}, x[1], x[2]);
    const Tensors heads =
        torch::linear(normed, x[3], x[4]).unflatten(2, {8, 2}).transpose(1, 2).split_with_sizes({4, 2, 2}, 1);
    const Tensor output = attention_formula(heads[0], heads[1], heads[2], {}, windowed(x[5]), {})[0];
    return {output.transpose(1, 2).flatten(2), normed};
  }
};

/// RMSNorm, LoRA and rotary positions, with or without QK-norm.
template <bool kNormalizesHeads>
struct RotatedAttentionCase {
  static Tensors inputs(const Target& target) {
    Tensors x = leaves_of(target, {{2, 5, 8}, {8}, {32, 8}, {2, 8}, {32, 2}, {4}, {4}});
    x.resize(kNormalizesHeads ? 7 : 5);
    return x;
  }

  static Tensors ours(const Tensors& x) {
    auto options = FusedAttentionFuncOptions().is_causal(true).num_kv_heads(2).norm_type(NormType::kRms);
    options.lora({x[3], x[4]}).rotary(some_tables({5, 2}, x[0], false));
    if (kNormalizesHeads) options.query_norm_weight(x[5]).key_norm_weight(x[6]);
    const auto [context, normed] = fused_attention_with_layer_norm(x[0], x[1], {}, x[2], {}, 4, {}, options);
    return {context, normed};
  }

  static Tensors formula(const Tensors& x) {
    const Tensor normed = rms_formula(x[0], x[1], 1e-5);
    Tensors heads =
        lora_formula(normed, x[2], {}, x[3], x[4]).unflatten(2, {8, 4}).transpose(1, 2).split_with_sizes({4, 2, 2}, 1);
    for (const int i : {0, 1}) {
      heads[i] = rotary_formula(kNormalizesHeads ? rms_formula(heads[i], x[5 + i], 1e-6) : heads[i],
                                some_tables({5, 2}, x[0], false));
    }
    const Tensor output =
        attention_formula(heads[0], heads[1], heads[2], {}, AttentionOptions().is_causal(true), {})[0];
    return {output.transpose(1, 2).flatten(2), normed};
  }
};

/// The output gate, inside the attention node or, with the norm on V, as a node of its own.
template <bool kNormalizesValues>
struct GatedAttentionCase {
  static Tensors inputs(const Target& target) { return leaves_of(target, {{2, 5, 8}, {24, 8}}); }

  static Tensors ours(const Tensors& x) {
    const auto options = FusedAttentionFuncOptions().num_kv_heads(1).output_gate(true).value_norm(kNormalizesValues);
    return {fused_attention(x[0], x[1], {}, 2, {}, options)};
  }

  static Tensors formula(const Tensors& x) {
    const Tensor heads = torch::linear(x[0], x[1]).unflatten(2, {6, 4}).transpose(1, 2);
    const Tensor value =
        kNormalizesValues ? rms_formula(heads.slice(1, 5), heads.new_ones({4}), 1e-6) : heads.slice(1, 5);
    const Tensor output = attention_formula(heads.slice(1, 0, 4, 2), heads.slice(1, 4, 5), value, {}, {}, {})[0];
    return {(output * heads.slice(1, 1, 4, 2).sigmoid()).transpose(1, 2).flatten(2)};
  }
};

INSTANTIATE_TYPED_TEST_SUITE_P(Cpu_GatedAttention, FusedOperationTest, OnCpu<GatedAttentionCase<false>>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cuda_GatedAttention, FusedOperationTest, OnCuda<GatedAttentionCase<false>>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cpu_SeparateHeads, FusedOperationTest, OnCpu<GatedAttentionCase<true>>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cuda_SeparateHeads, FusedOperationTest, OnCuda<GatedAttentionCase<true>>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cpu_RotatedAttention, FusedOperationTest, OnCpu<RotatedAttentionCase<false>>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cuda_RotatedAttention, FusedOperationTest, OnCuda<RotatedAttentionCase<false>>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cpu_NormedAttention, FusedOperationTest, OnCpu<RotatedAttentionCase<true>>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cuda_NormedAttention, FusedOperationTest, OnCuda<RotatedAttentionCase<true>>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cpu_Attention, FusedOperationTest, OnCpu<PlainAttentionCase>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cuda_Attention, FusedOperationTest, OnCuda<PlainAttentionCase>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cpu_QkvAttention, FusedOperationTest, OnCpu<QkvAttentionCase>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cuda_QkvAttention, FusedOperationTest, OnCuda<QkvAttentionCase>);

}  // namespace
}  // namespace heddle::testing
