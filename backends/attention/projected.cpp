#include <heddle/backends/attention/projected.h>
#include <heddle/core/attention/heads.h>

namespace heddle::backends {
namespace {

/// This makes each step's call from the whole call and the earlier steps' results.
struct StepCalls {
  const ProjectedAttention::Call& call;

  [[nodiscard]] Norm::Call norm() const { return {{call.input, call.norm_weight, call.norm_bias}, call.norm}; }

  [[nodiscard]] Projection::Call of_input(const Norm::Outputs& normed) const {
    const at::Tensor& widest = normed.output.defined() ? normed.output : call.input;
    return {{normed.narrow_output.defined() ? normed.narrow_output : widest, call.qkv}, call.of_input};
  }

  [[nodiscard]] Projection::Call of_memory() const { return {{call.memory, call.kv}, call.of_memory}; }

  /// Returns Q, K and V as views of the GEMMs' results, or of their gradients.
  [[nodiscard]] AttentionInputs heads_of(const at::Tensor& from_input, const at::Tensor& from_memory) const {
    const at::Tensor& keys = from_memory.defined() ? from_memory : from_input;
    const c10::SymInt key_width = call.key_heads * call.head_dim();
    const auto from_the_end = [&](int64_t place) {
      return split_heads(keys.narrow_symint(2, keys.sym_size(2) - (place * key_width), key_width), call.key_heads);
    };
    return {split_heads(from_input.narrow_symint(2, 0, call.heads * call.head_dim()), call.heads), from_the_end(2),
            from_the_end(1)};
  }

  [[nodiscard]] AttentionInputs heads_of(const ProjectedAttention::Outputs& outputs) const {
    return heads_of(outputs.from_input.output, outputs.from_memory.output);
  }

  [[nodiscard]] Rotary::Call of_query(const AttentionInputs& heads) const {
    return {{heads.query, call.query_norm}, call.rotary};
  }

  [[nodiscard]] Rotary::Call of_key(const AttentionInputs& heads) const {
    return {{heads.key, call.key_norm}, call.rotary};
  }

  [[nodiscard]] AttentionCall attention(const ProjectedAttention::Outputs& outputs) const {
    AttentionCall result{heads_of(outputs), call.attention};
    if (outputs.normed_query.defined()) result.query = outputs.normed_query;
    if (outputs.normed_key.defined()) result.key = outputs.normed_key;
    result.mask = call.mask;
    result.sinks = call.sinks;
    result.tables = call.tables;
    return result;
  }
};

AttentionResult attention_outputs(const ProjectedAttention::Outputs& outputs, int64_t heads) {
  return {outputs.context.defined() ? split_heads(outputs.context, heads) : at::Tensor(), outputs.row_stats,
          outputs.probabilities, outputs.dropout_mask};
}

bool reaches_attention(const ProjectedAttention::Outputs& incoming) {
  return incoming.context.defined() || incoming.probabilities.defined();
}

bool reaches_norm(const ProjectedAttention::Inputs& gradients) {
  return gradients.input.defined() || gradients.norm_weight.defined() || gradients.norm_bias.defined();
}

/// Fills the gradients of the GEMMs' results, as far as an earlier step needs them.
void differentiate_heads(const ProjectedAttention::Call& call, const ProjectedAttention::Outputs& outputs,
                         const ProjectedAttention::Outputs& incoming, const ProjectedAttention::Inputs& gradients,
                         AttentionInputs packed) {
  const StepCalls calls{call};
  const bool needs_input = reaches_norm(gradients) || gradients.qkv.has_any();
  const bool needs_keys = call.memory.defined() ? gradients.memory.defined() || gradients.kv.has_any() : needs_input;
  if (!needs_input && !gradients.query_norm.defined()) packed.query.reset();
  if (!needs_keys && !gradients.key_norm.defined()) packed.key = packed.value = at::Tensor();
  packed.mask = gradients.mask;
  packed.sinks = gradients.sinks;
  packed.tables = gradients.tables;
  Attention::backward(calls.attention(outputs), attention_outputs(outputs, call.heads),
                      attention_outputs(incoming, call.heads), packed);

  const AttentionInputs heads = calls.heads_of(outputs);
  const auto in_place = [](const Rotary::Call& step, const at::Tensor& gradient, const at::Tensor& grad_weight) {
    if (step.is_needed() && gradient.defined()) {
      Rotary::backward(step, Rotary::Outputs{}, Rotary::Outputs{gradient}, Rotary::Inputs{gradient, grad_weight});
    }
  };
  in_place(calls.of_query(heads), packed.query, gradients.query_norm);
  in_place(calls.of_key(heads), packed.key, gradients.key_norm);
}

}  // namespace

ProjectedAttention::Outputs ProjectedAttention::compose(const Call& call) { return compose(call, Steps()); }

ProjectedAttention::Outputs ProjectedAttention::compose(const Call& call, const Steps& steps) {
  const StepCalls calls{call};
  Outputs parts;
  if (call.norm_weight.defined()) parts.normed = steps.normalize(calls.norm());
  parts.from_input = steps.project(calls.of_input(parts.normed));
  if (call.memory.defined()) parts.from_memory = steps.project(calls.of_memory());
  if (const AttentionInputs heads = calls.heads_of(parts); calls.of_query(heads).is_needed()) {
    parts.normed_query = steps.rotate(calls.of_query(heads)).output;
    parts.normed_key = steps.rotate(calls.of_key(heads)).output;
  }
  const AttentionResult result = steps.attend(calls.attention(parts));
  return {merge_heads(result.output), result.probabilities, result.dropout_mask, {parts.normed.output}};
}

ProjectedAttention::Outputs ProjectedAttention::empty_outputs(const Call& call) {
  const StepCalls calls{call};
  const c10::SymInt batch = call.input.sym_size(0);
  const c10::SymInt queries = call.input.sym_size(1);
  const at::Tensor context = call.input.new_empty_symint({batch, queries, call.heads * call.head_dim()},
                                                         call.norm.narrow_type.value_or(call.input.scalar_type()));
  const AttentionResult result =
      Attention::empty_outputs(call.attention, context, {batch, call.heads, queries},
                               (call.memory.defined() ? call.memory : call.input).sym_size(1));
  Outputs outputs{context, result.probabilities, result.dropout_mask, {}, result.row_stats};
  if (call.norm_weight.defined()) outputs.normed = Norm::empty_outputs(calls.norm());
  outputs.from_input = Projection::empty_outputs(calls.of_input(outputs.normed));
  if (call.memory.defined()) outputs.from_memory = Projection::empty_outputs(calls.of_memory());
  if (call.query_norm.defined()) {
    const AttentionInputs heads = calls.heads_of(outputs);
    outputs.normed_query = Rotary::empty_outputs(calls.of_query(heads)).output;
    outputs.normed_key = Rotary::empty_outputs(calls.of_key(heads)).output;
  }
  return outputs;
}

void ProjectedAttention::forget_unread(Inputs& /*inputs*/, Outputs& outputs) {
  if (outputs.normed.narrow_output.defined()) outputs.normed.output.reset();
}

ProjectedAttention::Inputs ProjectedAttention::empty_gradients(const Inputs& wanted, const Outputs& incoming) {
  const Inputs of_norm{wanted.input, wanted.norm_weight, wanted.norm_bias};
  return Operation::empty_gradients(reaches_attention(incoming) ? wanted : of_norm, incoming);
}

void ProjectedAttention::forward(const Call& call, const Outputs& outputs) {
  const StepCalls calls{call};
  if (call.norm_weight.defined()) Norm::forward(calls.norm(), outputs.normed);
  Projection::forward(calls.of_input(outputs.normed), outputs.from_input);
  if (call.memory.defined()) Projection::forward(calls.of_memory(), outputs.from_memory);
  const AttentionCall attention = calls.attention(outputs);
  if (call.query_norm.defined() || call.rotary.cos.defined()) {
    const AttentionInputs heads = calls.heads_of(outputs);
    Rotary::forward(calls.of_query(heads), Rotary::Outputs{attention.query});
    Rotary::forward(calls.of_key(heads), Rotary::Outputs{attention.key});
  }
  Attention::forward(attention, attention_outputs(outputs, call.heads));
}

void ProjectedAttention::backward(const Call& call, const Outputs& outputs, const Outputs& incoming,
                                  const Inputs& gradients) {
  const StepCalls calls{call};
  const bool needs_norm = call.norm_weight.defined() && reaches_norm(gradients);
  const at::Tensor& of_normed = incoming.normed.output;
  at::Tensor grad_normed = of_normed;
  if (reaches_attention(incoming)) {
    const at::Tensor from_input = empty_contiguous(outputs.from_input.output);
    const at::Tensor from_memory = empty_contiguous(outputs.from_memory.output);
    differentiate_heads(call, outputs, incoming, gradients, calls.heads_of(from_input, from_memory));
    if (call.memory.defined()) {
      Projection::backward(calls.of_memory(), outputs.from_memory, {from_memory}, {gradients.memory, gradients.kv});
    }
    // A loss on `normed` joins in the GEMM's epilogue.
    const Projection::Call of_input = calls.of_input(outputs.normed);
    if (needs_norm) grad_normed = empty_contiguous(of_normed.defined() ? of_normed : of_input.input);
    Projection::backward(of_input, outputs.from_input, {from_input},
                         {needs_norm ? grad_normed : gradients.input, gradients.qkv}, of_normed);
  }
  if (needs_norm) {
    const bool is_wide = grad_normed.scalar_type() == call.input.scalar_type();
    Norm::backward(calls.norm(), outputs.normed, is_wide ? Norm::Outputs{grad_normed} : Norm::Outputs{{}, grad_normed},
                   Norm::Inputs{gradients.input, gradients.norm_weight, gradients.norm_bias});
  }
}

}  // namespace heddle::backends
