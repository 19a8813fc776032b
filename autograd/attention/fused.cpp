#include <heddle/autograd/attention/arguments.h>
#include <heddle/autograd/attention/fused_calls.h>
#include <heddle/autograd/attention/mask_forms.h>
#include <heddle/autograd/attention/run.h>
#include <heddle/autograd/attention/separate_heads.h>
#include <heddle/autograd/layers/operations.h>
#include <heddle/autograd/saved/recipes.h>
#include <heddle/autograd/support/fused_operation.h>
#include <heddle/backends/gate/gate.h>
#include <heddle/core/attention/heads.h>

namespace heddle::autograd {
namespace {

using backends::QkvAttention;
using backends::QkvProjection;

void offer_qkv_projection(const QkvProjection::Call& call, const QkvProjection::Outputs& outputs) {
  if (call.norm_weight.defined())
    offer_norm({{call.input, call.norm_weight, call.norm_bias}, call.norm}, outputs.normed);
  offer_weight_copies(call.layer, outputs.projected);
  QkvProjection::Call again = call;
  again.layer = as_recomputed(call.layer);
  offer_results<QkvProjection, Cost::kGemm>(again, {worth_a_gemm(outputs.projected)});
}

void offer_qkv_attention(const QkvAttention::Call& call, const QkvAttention::Outputs& outputs) {
  if (outputs.normed_query.defined()) {
    const backends::QkvHeads heads = call.packing.split(call.qkv, call.kv);
    offer_elementwise<backends::Rotary>({{heads.query, call.query_norm}, call.qk_norm}, {outputs.normed_query});
    offer_elementwise<backends::Rotary>({{heads.key, call.key_norm}, call.qk_norm}, {outputs.normed_key});
  }
  offer_results<QkvAttention, Cost::kAttention>(call, outputs);
}

const FusedOperation<QkvProjection> kQkvProjection("_qkv_projection_forward", "_qkv_projection_backward",
                                                   offer_qkv_projection);
const FusedOperation<QkvAttention> kQkvAttention("_fused_attention_forward", "_fused_attention_backward",
                                                 offer_qkv_attention);
const FusedOperation<backends::Gate> kGate("_gate_forward", "_gate_backward", offer_elementwise<backends::Gate>);

// Computes what the attention node does, in a node for each operation.
QkvAttention::Outputs attend_to_separate_heads(const Checks& check, const QkvAttention::Call& call,
                                               const FusedAttentionArguments& arguments,
                                               const FusedAttentionFuncOptions& options) {
  const backends::QkvHeads heads = separate_heads(check, call, arguments, options);
  if (arguments.share_keys) arguments.share_keys(heads.key, heads.value);
  const at::Tensor& mask = arguments.mask;
  AttentionResult result;
  if (arguments.attend) {
    result.output = arguments.attend(heads.query, heads.key, heads.value,
                                     mask.defined() && mask.dim() == 3 ? mask.unsqueeze(1) : mask, options.shared());
  } else {
    result = run_attention(check, checked_attention(check, heads, mask, options));
  }
  if (heads.gate.defined()) result.output = kGate({{result.output, heads.gate}}).output;
  return {merge_heads(result.output), result.probabilities, result.dropout_mask};
}

// Also returns the context's FP8 copies, if it has any. The nodes' other tensors are released by then, so that an
// ActivationBudget can drop them before the output projection.
std::pair<FusedAttentionOutputs, backends::gemm::Float8Copies> run_nodes(const Checks& check, FusedCalls calls,
                                                                         const FusedAttentionArguments& arguments,
                                                                         const FusedAttentionFuncOptions& options) {
  if (PendingNorm* const norm = arguments.pending_norm) {
    calls.projection.input = as_batch(check, norm->run_for(calls.projection.layer), arguments.mask, options);
  }
  const QkvProjection::Outputs projected = kQkvProjection(calls.projection);
  calls.attention.qkv = projected.projected.output;
  if (calls.has_memory()) calls.attention.kv = run_linear(calls.of_memory.input, calls.of_memory.layer);
  const QkvAttention::Outputs outputs = needs_separate_heads(arguments, options)
                                            ? attend_to_separate_heads(check, calls.attention, arguments, options)
                                            : kQkvAttention(calls.attention);

  const at::Tensor& input = arguments.input;
  const auto shaped_as_input = [&](const at::Tensor& result) {
    if (!result.defined() || (input.dim() == 3 && !options.cu_seqlens().defined())) return result;
    return result.flatten(0, 1).unflatten_symint(0, input.sym_sizes().slice(0, input.dim() - 1));
  };
  return {{shaped_as_input(outputs.context), shaped_as_input(projected.normed.output), outputs.probabilities,
           outputs.dropout_mask},
          outputs.float8};
}

}  // namespace

FusedAttentionOutputs run_fused_attention(const Checks& check, const FusedAttentionArguments& arguments,
                                          const FusedAttentionFuncOptions& options) {
  FusedCalls calls = checked_calls(check, arguments, options);
  if (!arguments.out || needs_separate_heads(arguments, options)) {
    FusedAttentionOutputs outputs = run_nodes(check, std::move(calls), arguments, options).first;
    if (arguments.out) outputs.context = fused_linear(outputs.context, *arguments.out);
    return outputs;
  }
  // The output projection is checked first, so that a gate can write the forms that it reads.
  const at::Tensor like = stand_in_with_width(arguments.input, arguments.heads * calls.head_dim);
  const backends::Linear::Layer out = checked_linear(check, "out.", like, *arguments.out);
  calls.attention.forms = out.input_forms();
  auto [outputs, float8] = run_nodes(check, std::move(calls), arguments, options);
  outputs.context = run_linear(outputs.context, out.with_input(float8));
  return outputs;
}

FusedAttentionOutputs run_fused_attention_with_weights(const Checks& check, const FusedAttentionArguments& arguments,
                                                       FusedAttentionFuncOptions options) {
  check(!arguments.attend, "a KV cache or context parallelism returns no probabilities");
  options.shared(with_weights(check, options.shared()));
  FusedAttentionOutputs outputs = run_fused_attention(check, arguments, options);
  outputs.dropout_mask = dropout_mask_or_ones(outputs.dropout_mask, outputs.probabilities);
  return outputs;
}

}  // namespace heddle::autograd
