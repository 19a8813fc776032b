#include <heddle/tests/support/attention_case.h>
#include <heddle/tests/support/operation_suite.h>

namespace heddle::testing {
namespace {

Tensors leaves(const Target& target, const std::vector<std::vector<int64_t>>& shapes) {
  Tensors tensors;
  for (const auto& sizes : shapes) tensors.push_back(target.randn(sizes).mul(0.5).requires_grad_());
  return tensors;
}

AttentionOptions windowed(const Tensor& sinks) {
  return AttentionOptions().is_causal(true).bottom_right(true).window_left(3).enable_gqa(true).sinks(sinks);
}

struct PlainAttentionCase {
  static Tensors inputs(const Target& target) {
    return leaves(target, {{1, 4, 5, 4}, {1, 2, 6, 4}, {1, 2, 6, 4}, {5, 6}, {4}});
  }
  static Tensors ours(const Tensors& x) { return {attention(x[0], x[1], x[2], x[3], windowed(x[4]))}; }
  static Tensors formula(const Tensors& x) {
    return {attention_formula(x[0], x[1], x[2], x[3], windowed(x[4]), {})[0]};
  }
};

struct ProjectedAttentionCase {
  static Tensors inputs(const Target& target) { return leaves(target, {{2, 5, 8}, {8}, {8}, {16, 8}, {16}, {4}}); }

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

INSTANTIATE_TYPED_TEST_SUITE_P(Cpu_Attention, FusedOperationTest, OnCpu<PlainAttentionCase>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cuda_Attention, FusedOperationTest, OnCuda<PlainAttentionCase>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cpu_ProjectedAttention, FusedOperationTest, OnCpu<ProjectedAttentionCase>);
INSTANTIATE_TYPED_TEST_SUITE_P(Cuda_ProjectedAttention, FusedOperationTest, OnCuda<ProjectedAttentionCase>);

}  // namespace
}  // namespace heddle::testing
