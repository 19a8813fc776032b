#include <heddle/autograd/attention/arguments.h>
#include <heddle/autograd/attention/fused_function.h>
#include <heddle/autograd/attention/mask_forms.h>
#include <heddle/autograd/fused_attention.h>

namespace heddle {
namespace autograd {
namespace {

// [B, S, E], from that or from [B * S, E].
at::Tensor as_batch(const Checks& check, const at::Tensor& input, const at::Tensor& mask, bool is_cross_attention) {
  if (input.dim() == 3) return input;
  check(input.dim() == 2, "input must be [B, S, E] or [B * S, E], but is ", input.sym_sizes());
  check(mask.defined() && mask.dim() == 4 && !is_cross_attention, "an input of [B * S, E] = ", input.sym_sizes(),
        " needs a 4-D mask [B, ., ., S] to give B and S, and no memory; or pass it as [B, S, E]");
  check(mask.sym_size(0) * mask.sym_size(3) == input.sym_size(0), "the mask ", mask.sym_sizes(),
        " gives B * S = ", mask.sym_size(0), " * ", mask.sym_size(3), ", but input has ", input.sym_size(0), " rows");
  return input.unflatten_symint(0, {mask.sym_size(0), mask.sym_size(3)});
}

void check_projection(const Checks& check, const FusedCall& call, const at::Tensor& projected, int64_t heads,
                      int64_t key_heads) {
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

AttentionOptions attention_options(const FusedAttentionFuncOptions& options) {
  return AttentionOptions()
      .dropout_p(options.dropout_p())
      .is_causal(options.is_causal())
      .scale(options.scale())
      .enable_gqa(true)
      .bottom_right(options.bottom_right())
      .window_left(options.window_left())
      .window_right(options.window_right())
      .softcap(options.softcap())
      .key_lengths(options.key_lengths())
      .alibi_slopes(options.alibi_slopes());
}

// `call` has the caller's own tensors.
FusedAttentionOutputs check_and_run(const Checks& check, FusedCall call, int64_t heads, const at::Tensor& mask,
                                    const FusedAttentionFuncOptions& options) {
  check.floats("input", call.input);
  const bool is_flat = call.input.dim() == 2;
  // One number, in the type that the projection reads.
  const at::Tensor projected = call.input.new_empty({}, autocast_type(call.input));
  call.input =
      as_batch(check, call.norm_weight.defined() ? call.input : autocast(call.input), mask, options.memory().defined());
  call.weight = autocast(call.weight);
  call.bias = autocast(call.bias);
  call.memory = autocast(options.memory());
  call.epsilon = options.eps();
  const int64_t key_heads = options.num_kv_heads().value_or(heads);
  check_projection(check, call, projected, heads, key_heads);
  if (call.norm_weight.defined()) {
    check.float_vector("norm_weight", call.norm_weight, call.input.sym_size(2), "input", call.input);
    check.float_vector("norm_bias", call.norm_bias, call.input.sym_size(2), "input", call.input);
    check(call.epsilon >= 0 && std::isfinite(call.epsilon), "eps must be finite and not negative, but is ",
          call.epsilon);
  }

  const NoAutocast no_autocast;
  const auto stand_in = [&](const at::Tensor& source, int64_t count) {
    return projected.expand_symint(
        {source.sym_size(0), count, source.sym_size(1), call.weight.sym_size(0) / (heads + (2 * key_heads))});
  };
  const at::Tensor key = stand_in(call.memory.defined() ? call.memory : call.input, key_heads);
  call.attention = AttentionPass::plan(
      check.function(),
      check_merged_heads(check, stand_in(call.input, heads), key, key, mask, attention_options(options)),
      options.backend());
  FusedAttentionOutputs result = run_fused(call);
  if (is_flat) result.context = result.context.flatten(0, 1);
  if (is_flat && result.normed.defined()) result.normed = result.normed.flatten(0, 1);
  return result;
}

}  // namespace
}  // namespace autograd

at::Tensor fused_attention(const at::Tensor& input, const at::Tensor& qkv_weight,
                           const std::optional<at::Tensor>& qkv_bias, int64_t num_heads,
                           const std::optional<at::Tensor>& mask, const FusedAttentionFuncOptions& options) {
  const autograd::FusedCall call{.input = input, .weight = qkv_weight, .bias = qkv_bias.value_or(at::Tensor())};
  return autograd::check_and_run(autograd::Checks("fused_attention"), call, num_heads, mask.value_or(at::Tensor()),
                                 options)
      .context;
}

std::tuple<at::Tensor, at::Tensor> fused_attention_with_layer_norm(
    const at::Tensor& input, const at::Tensor& norm_weight, const at::Tensor& norm_bias, const at::Tensor& qkv_weight,
    const std::optional<at::Tensor>& qkv_bias, int64_t num_heads, const std::optional<at::Tensor>& mask,
    const FusedAttentionFuncOptions& options) {
  const autograd::Checks check("fused_attention_with_layer_norm");
  check.defined("norm_weight", norm_weight);
  const autograd::FusedCall call{input, norm_weight, norm_bias, qkv_weight, qkv_bias.value_or(at::Tensor())};
  const FusedAttentionOutputs result =
      autograd::check_and_run(check, call, num_heads, mask.value_or(at::Tensor()), options);
  return {result.context, result.normed};
}

FusedAttentionOutputs fused_attention_with_weights(const at::Tensor& input, const FusedAttentionWeights& weights,
                                                   int64_t num_heads, const std::optional<at::Tensor>& mask,
                                                   const FusedAttentionFuncOptions& options) {
  const autograd::Checks check("fused_attention_with_weights");
  if (weights.norm_bias.defined()) check.defined("norm_weight", weights.norm_weight);
  const std::string backend(autograd::backend_for_weights(check, options.backend()));
  FusedAttentionOutputs outputs = autograd::check_and_run(
      check, {input, weights.norm_weight, weights.norm_bias, weights.qkv_weight, weights.qkv_bias}, num_heads,
      mask.value_or(at::Tensor()), FusedAttentionFuncOptions(options).backend(backend));
  outputs.dropout_mask = autograd::dropout_mask_or_ones(outputs.dropout_mask, outputs.probabilities);
  return outputs;
}

}  // namespace heddle
