#include <heddle/backends/attention/qkv_attention.h>
#include <heddle/backends/gate/gate.h>
#include <heddle/backends/rotary/packed.h>
#include <heddle/core/attention/heads.h>

namespace heddle::backends {
namespace {

/// The calls that QkvAttention is made of.
struct QkvCalls {
  explicit QkvCalls(const QkvAttention::Call& whole) : call(whole), heads(whole.packing.split(whole.qkv, whole.kv)) {}

  [[nodiscard]] bool has_qk_norm() const { return query_norm().is_needed(); }
  [[nodiscard]] Rotary::Call query_norm() const { return {{heads.query, call.query_norm}, call.qk_norm}; }
  [[nodiscard]] Rotary::Call key_norm() const { return {{heads.key, call.key_norm}, call.qk_norm}; }
  [[nodiscard]] Gate::Call gate(const at::Tensor& ungated) const { return {{ungated, heads.gate}}; }

  [[nodiscard]] AttentionCall attention(const QkvAttention::Outputs& outputs) const {
    return {{has_qk_norm() ? outputs.normed_query : heads.query, has_qk_norm() ? outputs.normed_key : heads.key,
             heads.value, call.mask, call.sinks, call.tables},
            call.attention};
  }

  const QkvAttention::Call& call;
  QkvHeads heads;
};

// `context` is attention's own output, or the gradient of that.
AttentionResult attention_outputs(const QkvAttention::Outputs& outputs, const at::Tensor& context, int64_t heads) {
  return {context.defined() ? split_heads(context, heads) : context, outputs.row_stats, outputs.probabilities,
          outputs.dropout_mask};
}

AttentionResult attention_outputs(const QkvAttention::Outputs& outputs, int64_t heads) {
  return attention_outputs(outputs, outputs.ungated.defined() ? outputs.ungated : outputs.context, heads);
}

// Writes the gate's gradient, and returns that of attention's own output.
at::Tensor gate_backward(const QkvCalls& calls, const at::Tensor& ungated, const at::Tensor& grad_context,
                         const at::Tensor& grad_gate) {
  if (!grad_context.defined()) {
    grad_gate.zero_();
    return {};
  }
  const int64_t heads = calls.call.packing.heads;
  at::Tensor grad_ungated = empty_contiguous(ungated);
  Gate::backward(calls.gate(split_heads(ungated, heads)), Gate::Outputs{},
                 Gate::Outputs{split_heads(grad_context, heads)},
                 Gate::Inputs{split_heads(grad_ungated, heads), grad_gate});
  return grad_ungated;
}

}  // namespace

QkvAttention::Outputs QkvAttention::compose(const Call& call) {
  const QkvCalls calls(call);
  Outputs normed;
  if (calls.has_qk_norm()) {
    normed.normed_query = Rotary::compose(calls.query_norm()).output;
    normed.normed_key = Rotary::compose(calls.key_norm()).output;
  }
  const AttentionResult result = Attention::compose(calls.attention(normed));
  const at::Tensor output = call.packing.is_gated ? Gate::compose(calls.gate(result.output)).output : result.output;
  return {merge_heads(output), result.probabilities, result.dropout_mask};
}

QkvAttention::Outputs QkvAttention::empty_outputs(const Call& call) {
  const c10::SymInt batch = call.qkv.sym_size(0);
  const c10::SymInt queries = call.qkv.sym_size(1);
  const QkvLayout& packing = call.packing;
  const c10::SymInt head_dim =
      call.qkv.sym_size(2) / (packing.query_width() + (call.kv.defined() ? 0 : packing.key_width()));
  const at::Tensor context = call.qkv.new_empty_symint({batch, queries, packing.heads * head_dim});
  const AttentionResult result = Attention::empty_outputs(call.attention, context, {batch, packing.heads, queries},
                                                          (call.kv.defined() ? call.kv : call.qkv).sym_size(1));
  Outputs outputs{context, result.probabilities, result.dropout_mask, result.row_stats};
  if (packing.is_gated) {
    outputs.ungated = context;
    outputs.context = (call.forms.floats ? empty_contiguous : stand_in_for)(context, {});
    outputs.float8 = gemm::empty_float8_copies(as_matrix(context), gemm::kFloat8, call.forms);
  }
  if (call.query_norm.defined() || call.qk_norm.cos.defined()) {
    const QkvCalls calls(call);
    outputs.normed_query = Rotary::empty_outputs(calls.query_norm()).output;
    outputs.normed_key = Rotary::empty_outputs(calls.key_norm()).output;
  }
  return outputs;
}

void QkvAttention::forget_unread(Inputs& /*inputs*/, Outputs& outputs) {
  if (outputs.ungated.defined()) outputs.context.reset();
  outputs.float8 = {};
}

void QkvAttention::forward(const Call& call, const Outputs& outputs) {
  const QkvCalls calls(call);
  if (calls.has_qk_norm()) {
    Rotary::forward(calls.query_norm(), Rotary::Outputs{outputs.normed_query});
    Rotary::forward(calls.key_norm(), Rotary::Outputs{outputs.normed_key});
  }
  const AttentionResult result = attention_outputs(outputs, call.packing.heads);
  Attention::forward(calls.attention(outputs), result);
  if (!call.packing.is_gated) return;
  const Gate::Call gate = calls.gate(result.output);
  if constexpr (kWithCuda) {
    if (call.forms.plain && Gate::forward_to_float8_cuda(gate, outputs.context, outputs.float8)) return;
  }
  gemm::write_and_quantize(outputs.context, outputs.float8, [&](const at::Tensor& context) {
    Gate::forward(gate, Gate::Outputs{split_heads(context, call.packing.heads)});
  });
}

void QkvAttention::backward(const Call& call, const Outputs& outputs, const Outputs& incoming,
                            const Inputs& gradients) {
  const QkvCalls calls(call);
  // QK-norm's weights need dQ and dK even where the projection wants neither.
  const QkvHeads parts = call.packing.split(gradients.qkv.defined() ? gradients.qkv : empty_contiguous(call.qkv),
                                            gradients.kv.defined() ? gradients.kv : empty_contiguous(call.kv));
  AttentionInputs packed{parts.query, parts.key, parts.value, gradients.mask, gradients.sinks, gradients.tables};
  const bool needs_keys = (call.kv.defined() ? gradients.kv : gradients.qkv).defined();
  if (!gradients.qkv.defined() && !gradients.query_norm.defined()) packed.query.reset();
  if (!needs_keys && !gradients.key_norm.defined()) packed.key = packed.value = at::Tensor();
  const at::Tensor grad_output =
      call.packing.is_gated ? gate_backward(calls, outputs.ungated, incoming.context, parts.gate) : incoming.context;
  Attention::backward(calls.attention(outputs), attention_outputs(outputs, call.packing.heads),
                      attention_outputs(incoming, grad_output, call.packing.heads), packed);
  if (!calls.has_qk_norm()) return;
  if constexpr (kWithCuda) {
    if (!call.kv.defined() &&
        packed_backward_to_float8_cuda(call.packing, call.qk_norm, {call.qkv, call.query_norm, call.key_norm},
                                       gradients.qkv, {gradients.qkv, gradients.query_norm, gradients.key_norm}))
      return;
  }

  const auto in_place = [](const Rotary::Call& norm, const at::Tensor& gradient, const at::Tensor& grad_weight) {
    if (!gradient.defined()) return;
    Rotary::backward(norm, Rotary::Outputs{}, Rotary::Outputs{gradient}, Rotary::Inputs{gradient, grad_weight});
  };
  in_place(calls.query_norm(), packed.query, gradients.query_norm);
  in_place(calls.key_norm(), packed.key, gradients.key_norm);
}

}  // namespace heddle::backends
