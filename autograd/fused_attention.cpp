#include <heddle/autograd/attention/fused.h>
#include <heddle/autograd/fused_attention.h>

namespace heddle {
namespace {

autograd::FusedAttentionArguments fused_arguments(const at::Tensor& input, const FusedAttentionWeights& weights,
                                                  int64_t heads, const std::optional<at::Tensor>& mask,
                                                  const FusedAttentionFuncOptions& options) {
  return {input,
          {weights.qkv_weight, weights.qkv_bias, options.lora()},
          heads,
          mask.value_or(at::Tensor()),
          weights.norm_weight,
          weights.norm_bias};
}

}  // namespace

at::Tensor fused_attention(const at::Tensor& input, const at::Tensor& qkv_weight,
                           const std::optional<at::Tensor>& qkv_bias, int64_t num_heads,
                           const std::optional<at::Tensor>& mask, const FusedAttentionFuncOptions& options) {
  const FusedAttentionWeights weights{qkv_weight, qkv_bias.value_or(at::Tensor())};
  return run_fused_attention(autograd::Checks("fused_attention"),
                             fused_arguments(input, weights, num_heads, mask, options), options)
      .context;
}

std::tuple<at::Tensor, at::Tensor> fused_attention_with_layer_norm(
    const at::Tensor& input, const at::Tensor& norm_weight, const at::Tensor& norm_bias, const at::Tensor& qkv_weight,
    const std::optional<at::Tensor>& qkv_bias, int64_t num_heads, const std::optional<at::Tensor>& mask,
    const FusedAttentionFuncOptions& options) {
  const autograd::Checks check("fused_attention_with_layer_norm");
  check.defined("norm_weight", norm_weight);
  const FusedAttentionWeights weights{qkv_weight, qkv_bias.value_or(at::Tensor()), norm_weight, norm_bias};
  const FusedAttentionOutputs result =
      run_fused_attention(check, fused_arguments(input, weights, num_heads, mask, options), options);
  return {result.context, result.normed};
}

FusedAttentionOutputs fused_attention_with_weights(const at::Tensor& input, const FusedAttentionWeights& weights,
                                                   int64_t num_heads, const std::optional<at::Tensor>& mask,
                                                   const FusedAttentionFuncOptions& options) {
  const autograd::Checks check("fused_attention_with_weights");
  if (weights.norm_bias.defined()) check.defined("norm_weight", weights.norm_weight);
  return run_fused_attention_with_weights(check, fused_arguments(input, weights, num_heads, mask, options), options);
}

}  // namespace heddle
