#include <heddle/autograd/attention/arguments.h>
#include <heddle/autograd/attention/mask_forms.h>
#include <heddle/autograd/attention/run.h>
#include <heddle/autograd/fused_attention.h>
#include <heddle/autograd/support/fused_operation.h>
#include <heddle/backends/attention/projected.h>

namespace heddle {
namespace autograd {
namespace {

using backends::ProjectedAttention;

const FusedOperation<ProjectedAttention> kProjectedAttention("_fused_attention_forward", "_fused_attention_backward");

// Returns [B, S, E], from that or from [B * S, E].
at::Tensor as_batch(const Checks& check, const at::Tensor& input, const at::Tensor& mask, bool is_cross_attention) {
  if (input.dim() == 3) return input;
  check(input.dim() == 2, "input must be [B, S, E] or [B * S, E], but is ", input.sym_sizes());
  check(mask.defined() && mask.dim() == 4 && !is_cross_attention, "an input of [B * S, E] = ", input.sym_sizes(),
        " needs a 4-D mask [B, ., ., S] to give B and S, and no memory; or pass it as [B, S, E]");
  check(mask.sym_size(0) * mask.sym_size(3) == input.sym_size(0), "the mask ", mask.sym_sizes(),
        " gives B * S = ", mask.sym_size(0), " * ", mask.sym_size(3), ", but input has ", input.sym_size(0), " rows");
  return input.unflatten_symint(0, {mask.sym_size(0), mask.sym_size(3)});
}

void check_projection(const Checks& check, const ProjectedAttention::Call& call, const at::Tensor& projected) {
  const int64_t heads = call.heads;
  const int64_t key_heads = call.key_heads;
  check(heads > 0, "num_heads must be positive, but is ", heads);
  check(key_heads > 0 && heads % key_heads == 0, "num_kv_heads must divide num_heads = ", heads, ", but is ",
        key_heads);
  const at::Tensor& weight = call.weight;
  const c10::SymInt width = call.input.sym_size(2);
  check.same_kind("qkv_weight", weight, "input", projected);
  check(weight.dim() == 2 && weight.sym_size(1) == width, "qkv_weight must be [(H + 2 * Hkv) * D, E] with E = ", width,
        ", but is ", weight.sym_sizes());
  check(weight.sym_size(0) > 0 && weight.sym_size(0) % (heads + (2 * key_heads)) == 0, "qkv_weight's ",
        weight.sym_size(0), " rows do not divide into ", heads, " query heads and twice ", key_heads, " key heads");
  if (call.bias.defined()) {
    check.same_kind("qkv_bias", call.bias, "qkv_weight", weight);
    check.float_vector("qkv_bias", call.bias, weight.sym_size(0), "qkv_weight", weight);
  }
  if (call.memory.defined()) {
    check.same_kind("memory", call.memory, "input", projected);
    check(
        call.memory.dim() == 3 && call.memory.sym_size(0) == call.input.sym_size(0) && call.memory.sym_size(2) == width,
        "memory must be [B, Sk, E] = [", call.input.sym_size(0), ", Sk, ", width, "], but is ",
        call.memory.sym_sizes());
  }
}

// `inputs` are the caller's own tensors.
FusedAttentionOutputs check_and_run(const Checks& check, const ProjectedAttention::Inputs& inputs, int64_t heads,
                                    const std::optional<at::Tensor>& given_mask,
                                    const FusedAttentionFuncOptions& options) {
  check.floats("input", inputs.input);
  const at::Tensor mask = given_mask.value_or(at::Tensor());
  const bool is_flat = inputs.input.dim() == 2;
  // This one number has the type that the projection reads.
  const at::Tensor projected = inputs.input.new_empty({}, autocast_type(inputs.input));
  ProjectedAttention::Call call{inputs, {heads, options.num_kv_heads().value_or(heads), options.eps()}};
  call.input =
      as_batch(check, call.norm_weight.defined() ? call.input : autocast(call.input), mask, options.memory().defined());
  call.weight = autocast(call.weight);
  call.bias = autocast(call.bias);
  call.memory = autocast(options.memory());
  check_projection(check, call, projected);
  if (call.norm_weight.defined()) {
    check.float_vector("norm_weight", call.norm_weight, call.input.sym_size(2), "input", call.input);
    check.float_vector("norm_bias", call.norm_bias, call.input.sym_size(2), "input", call.input);
    check.epsilon("eps", call.epsilon);
  }

  // Attention is checked and planned on stand-ins that have the sizes of Q and K.
  const auto stand_in = [&](const at::Tensor& source, int64_t count) {
    return projected.expand_symint(
        {source.sym_size(0), count, source.sym_size(1), call.weight.sym_size(0) / (heads + (2 * call.key_heads))});
  };
  const at::Tensor key = stand_in(call.memory.defined() ? call.memory : call.input, call.key_heads);
  const AttentionCall attention = plan_attention(
      check,
      check_merged_heads(check, stand_in(call.input, heads), key, key, mask, options.shared(), /*enable_gqa=*/true));
  call.mask = attention.mask;
  call.sinks = attention.sinks;
  call.attention = static_cast<const AttentionSettings&>(attention);

  const ProjectedAttention::Outputs outputs = kProjectedAttention(call);
  FusedAttentionOutputs result{outputs.context, outputs.normed, outputs.probabilities, outputs.dropout_mask};
  if (is_flat) result.context = result.context.flatten(0, 1);
  if (is_flat && result.normed.defined()) result.normed = result.normed.flatten(0, 1);
  return result;
}

}  // namespace
}  // namespace autograd

at::Tensor fused_attention(const at::Tensor& input, const at::Tensor& qkv_weight,
                           const std::optional<at::Tensor>& qkv_bias, int64_t num_heads,
                           const std::optional<at::Tensor>& mask, const FusedAttentionFuncOptions& options) {
  return autograd::check_and_run(autograd::Checks("fused_attention"),
                                 {.input = input, .weight = qkv_weight, .bias = qkv_bias.value_or(at::Tensor())},
                                 num_heads, mask, options)
      .context;
}

std::tuple<at::Tensor, at::Tensor> fused_attention_with_layer_norm(
    const at::Tensor& input, const at::Tensor& norm_weight, const at::Tensor& norm_bias, const at::Tensor& qkv_weight,
    const std::optional<at::Tensor>& qkv_bias, int64_t num_heads, const std::optional<at::Tensor>& mask,
    const FusedAttentionFuncOptions& options) {
  const autograd::Checks check("fused_attention_with_layer_norm");
  check.defined("norm_weight", norm_weight);
  const FusedAttentionOutputs result = autograd::check_and_run(
      check, {input, norm_weight, norm_bias, qkv_weight, qkv_bias.value_or(at::Tensor())}, num_heads, mask, options);
  return {result.context, result.normed};
}

FusedAttentionOutputs fused_attention_with_weights(const at::Tensor& input, const FusedAttentionWeights& weights,
                                                   int64_t num_heads, const std::optional<at::Tensor>& mask,
                                                   const FusedAttentionFuncOptions& options) {
  const autograd::Checks check("fused_attention_with_weights");
  if (weights.norm_bias.defined()) check.defined("norm_weight", weights.norm_weight);
  FusedAttentionOutputs outputs = autograd::check_and_run(
      check, {input, weights.norm_weight, weights.norm_bias, weights.qkv_weight, weights.qkv_bias}, num_heads, mask,
      FusedAttentionFuncOptions(options).shared(autograd::with_weights(check, options.shared())));
  outputs.dropout_mask = autograd::dropout_mask_or_ones(outputs.dropout_mask, outputs.probabilities);
  return outputs;
}

}  // namespace heddle
