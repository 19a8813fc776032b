#include <heddle/backends/attention/qkv_attention.h>
#include <heddle/core/attention/heads.h>

namespace heddle::backends {
namespace {

/// The calls that QkvAttention is made of.
struct QkvCalls {
  explicit QkvCalls(const QkvAttention::Call& whole) : call(whole), heads(whole.heads_of(whole.qkv, whole.kv)) {}

  [[nodiscard]] bool has_qk_norm() const { return call.query_norm.defined(); }
  [[nodiscard]] Rotary::Call query_norm() const { return {{heads.query, call.query_norm}, call.qk_norm}; }
  [[nodiscard]] Rotary::Call key_norm() const { return {{heads.key, call.key_norm}, call.qk_norm}; }

  [[nodiscard]] AttentionCall attention(const QkvAttention::Outputs& outputs) const {
    return {{has_qk_norm() ? outputs.normed_query : heads.query, has_qk_norm() ? outputs.normed_key : heads.key,
             heads.value, call.mask, call.sinks, call.tables},
            call.attention};
  }

  const QkvAttention::Call& call;
  AttentionInputs heads;
};

c10::SymInt packed_head_dim(const QkvAttention::Call& call) {
  return call.qkv.sym_size(2) / (call.kv.defined() ? call.heads : call.heads + (2 * call.key_heads));
}

AttentionResult attention_outputs(const QkvAttention::Outputs& outputs, int64_t heads) {
  return {outputs.context.defined() ? split_heads(outputs.context, heads) : at::Tensor(), outputs.row_stats,
          outputs.probabilities, outputs.dropout_mask};
}

}  // namespace

AttentionInputs QkvAttention::Call::heads_of(const at::Tensor& of_input, const at::Tensor& of_memory) const {
  const at::Tensor first = split_heads(of_input, of_memory.defined() ? heads : heads + (2 * key_heads));
  const at::Tensor last = of_memory.defined() ? split_heads(of_memory, 2 * key_heads) : first;
  return {first.slice(1, 0, heads), last.slice(1, -2 * key_heads, -key_heads), last.slice(1, -key_heads)};
}

QkvAttention::Outputs QkvAttention::compose(const Call& call) {
  const QkvCalls calls(call);
  Outputs normed;
  if (calls.has_qk_norm()) {
    normed.normed_query = Rotary::compose(calls.query_norm()).output;
    normed.normed_key = Rotary::compose(calls.key_norm()).output;
  }
  const AttentionResult result = Attention::compose(calls.attention(normed));
  return {merge_heads(result.output), result.probabilities, result.dropout_mask};
}

QkvAttention::Outputs QkvAttention::empty_outputs(const Call& call) {
  const c10::SymInt batch = call.qkv.sym_size(0);
  const c10::SymInt queries = call.qkv.sym_size(1);
  const at::Tensor context = call.qkv.new_empty_symint({batch, queries, call.heads * packed_head_dim(call)});
  const AttentionResult result = Attention::empty_outputs(call.attention, context, {batch, call.heads, queries},
                                                          (call.kv.defined() ? call.kv : call.qkv).sym_size(1));
  Outputs outputs{context, result.probabilities, result.dropout_mask, result.row_stats};
  if (call.query_norm.defined()) {
    const QkvCalls calls(call);
    outputs.normed_query = Rotary::empty_outputs(calls.query_norm()).output;
    outputs.normed_key = Rotary::empty_outputs(calls.key_norm()).output;
  }
  return outputs;
}

void QkvAttention::forward(const Call& call, const Outputs& outputs) {
  const QkvCalls calls(call);
  if (calls.has_qk_norm()) {
    Rotary::forward(calls.query_norm(), Rotary::Outputs{outputs.normed_query});
    Rotary::forward(calls.key_norm(), Rotary::Outputs{outputs.normed_key});
  }
  Attention::forward(calls.attention(outputs), attention_outputs(outputs, call.heads));
}

void QkvAttention::backward(const Call& call, const Outputs& outputs, const Outputs& incoming,
                            const Inputs& gradients) {
  const QkvCalls calls(call);
  // QK-norm's weights need dQ and dK even where the projection wants neither.
  AttentionInputs packed = call.heads_of(gradients.qkv.defined() ? gradients.qkv : empty_contiguous(call.qkv),
                                         gradients.kv.defined() ? gradients.kv : empty_contiguous(call.kv));
  const bool needs_keys = (call.kv.defined() ? gradients.kv : gradients.qkv).defined();
  if (!gradients.qkv.defined() && !gradients.query_norm.defined()) packed.query.reset();
  if (!needs_keys && !gradients.key_norm.defined()) packed.key = packed.value = at::Tensor();
  packed.mask = gradients.mask;
  packed.sinks = gradients.sinks;
  packed.tables = gradients.tables;
  Attention::backward(calls.attention(outputs), attention_outputs(outputs, call.heads),
                      attention_outputs(incoming, call.heads), packed);
  if (!calls.has_qk_norm()) return;

  const auto in_place = [](const Rotary::Call& norm, const at::Tensor& gradient, const at::Tensor& grad_weight) {
    if (!gradient.defined()) return;
    Rotary::backward(norm, Rotary::Outputs{}, Rotary::Outputs{gradient}, Rotary::Inputs{gradient, grad_weight});
  };
  in_place(calls.query_norm(), packed.query, gradients.query_norm);
  in_place(calls.key_norm(), packed.key, gradients.key_norm);
}

}  // namespace heddle::backends
