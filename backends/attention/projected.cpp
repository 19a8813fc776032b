#include <ATen/ops/addmm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/mm.h>
#include <heddle/backends/attention/projected.h>
#include <heddle/backends/gemm/gemm.h>
#include <heddle/backends/norm/layer_norm.h>
#include <heddle/core/attention/heads.h>

namespace heddle::backends {
namespace {

at::Tensor as_rows(const at::Tensor& tokens) { return tokens.flatten(0, 1); }

/// One GEMM: some of the packed weight's rows, applied to the input or to the memory.
struct Projection {
  at::Tensor source;  ///< [B, S, E]; undefined for a memory that is not there
  c10::SymInt first_row;
  c10::SymInt rows;

  /// Returns its rows of the packed weight, of the bias, or of their gradients.
  [[nodiscard]] at::Tensor part_of(const at::Tensor& packed) const {
    return packed.defined() && rows != packed.sym_size(0) ? packed.narrow_symint(0, first_row, rows) : packed;
  }

  [[nodiscard]] at::Tensor compose(const ProjectedAttention::Call& call) const {
    return source.defined() ? at::linear(source, part_of(call.weight), part_of(call.bias)) : source;
  }

  [[nodiscard]] at::Tensor empty_result() const {
    return source.defined() ? source.new_empty_symint({source.sym_size(0), source.sym_size(1), rows}) : source;
  }

  // LibTorch runs addmm with a vector bias as one cuBLASLt call, with the bias in the epilogue.
  void forward(const ProjectedAttention::Call& call, const at::Tensor& result) const {
    if (!source.defined()) return;
    at::Tensor target = as_rows(result);
    const at::Tensor weight = part_of(call.weight).t();
    call.bias.defined() ? at::addmm_out(target, part_of(call.bias), as_rows(source), weight)
                        : at::mm_out(target, as_rows(source), weight);
  }

  void differentiate_parameters(const at::Tensor& grad_result, const ProjectedAttention::Inputs& gradients) const {
    if (!source.defined()) return;
    if (at::Tensor weight = part_of(gradients.weight); weight.defined()) {
      at::mm_out(weight, as_rows(grad_result).t(), as_rows(source));
    }
    if (gradients.bias.defined()) gemm::sum_rows(as_rows(grad_result), part_of(gradients.bias));
  }

  void differentiate_source(const at::Tensor& grad_result, const at::Tensor& weight, const at::Tensor& gradient) const {
    at::Tensor target = as_rows(gradient);
    at::mm_out(target, as_rows(grad_result), part_of(weight));
  }
};

/// The steps between the normalized input and attention.
struct Projections {
  const ProjectedAttention::Call& call;
  c10::SymInt head_dim;
  Projection of_input;
  Projection of_memory;

  Projections(const ProjectedAttention::Call& all, const LayerNorm::Outputs& normed)
      : call(all), head_dim(all.weight.sym_size(0) / (all.heads + (2 * all.key_heads))) {
    const at::Tensor& widest = normed.output.defined() ? normed.output : call.input;
    const c10::SymInt rows = call.memory.defined() ? call.heads * head_dim : call.weight.sym_size(0);
    of_input = {normed.narrow_output.defined() ? normed.narrow_output : widest, 0, rows};
    of_memory = {call.memory, rows, call.weight.sym_size(0) - rows};
  }

  /// Returns Q, K and V as views of the GEMMs' results, or of their gradients.
  [[nodiscard]] AttentionInputs heads_of(const at::Tensor& from_input, const at::Tensor& from_memory) const {
    const at::Tensor& keys = from_memory.defined() ? from_memory : from_input;
    const c10::SymInt key_width = call.key_heads * head_dim;
    const auto from_the_end = [&](int64_t place) {
      return split_heads(keys.narrow_symint(2, keys.sym_size(2) - (place * key_width), key_width), call.key_heads);
    };
    return {split_heads(from_input.narrow_symint(2, 0, call.heads * head_dim), call.heads), from_the_end(2),
            from_the_end(1)};
  }

  [[nodiscard]] AttentionCall attention(const at::Tensor& from_input, const at::Tensor& from_memory) const {
    AttentionCall result{heads_of(from_input, from_memory), call.attention};
    result.mask = call.mask;
    result.sinks = call.sinks;
    return result;
  }
};

LayerNorm::Call norm_call(const ProjectedAttention::Call& call) {
  const at::ScalarType type = call.weight.scalar_type();
  return {{call.input, call.norm_weight, call.norm_bias},
          {call.epsilon, type != call.input.scalar_type() ? std::optional(type) : std::nullopt}};
}

LayerNorm::Outputs norm_outputs(const ProjectedAttention::Outputs& outputs) {
  return {outputs.normed, outputs.narrow_normed, outputs.norm_stats};
}

AttentionResult attention_outputs(const ProjectedAttention::Outputs& outputs, int64_t heads) {
  return {outputs.context.defined() ? split_heads(outputs.context, heads) : at::Tensor(), outputs.row_stats,
          outputs.probabilities, outputs.dropout_mask};
}

bool reaches_attention(const ProjectedAttention::Outputs& incoming) {
  return incoming.context.defined() || incoming.probabilities.defined();
}

}  // namespace

ProjectedAttention::Outputs ProjectedAttention::compose(const Call& call) {
  const auto normed = call.norm_weight.defined() ? LayerNorm::compose(norm_call(call)) : LayerNorm::Outputs();
  const Projections projections(call, normed);
  const AttentionResult result = Attention::compose(
      projections.attention(projections.of_input.compose(call), projections.of_memory.compose(call)));
  return {merge_heads(result.output), normed.output, result.probabilities, result.dropout_mask};
}

ProjectedAttention::Outputs ProjectedAttention::empty_outputs(const Call& call) {
  const auto normed = call.norm_weight.defined() ? LayerNorm::empty_outputs(norm_call(call)) : LayerNorm::Outputs();
  const Projections projections(call, normed);
  const c10::SymInt batch = call.input.sym_size(0);
  const c10::SymInt queries = call.input.sym_size(1);
  const at::Tensor context = call.weight.new_empty_symint({batch, queries, call.heads * projections.head_dim});
  const AttentionResult result =
      Attention::empty_outputs(call.attention, context, {batch, call.heads, queries},
                               (call.memory.defined() ? call.memory : call.input).sym_size(1));
  return {.context = context,
          .normed = normed.output,
          .probabilities = result.probabilities,
          .dropout_mask = result.dropout_mask,
          .row_stats = result.row_stats,
          .narrow_normed = normed.narrow_output,
          .norm_stats = normed.stats,
          .from_input = projections.of_input.empty_result(),
          .from_memory = projections.of_memory.empty_result()};
}

void ProjectedAttention::forget_unread(Inputs& /*inputs*/, Outputs& outputs) {
  if (outputs.narrow_normed.defined()) outputs.normed.reset();
}

ProjectedAttention::Inputs ProjectedAttention::empty_gradients(const Inputs& wanted, const Outputs& incoming) {
  const Inputs of_norm{wanted.input, wanted.norm_weight, wanted.norm_bias};
  return Operation::empty_gradients(reaches_attention(incoming) ? wanted : of_norm, incoming);
}

void ProjectedAttention::forward(const Call& call, const Outputs& outputs) {
  if (call.norm_weight.defined()) LayerNorm::forward(norm_call(call), norm_outputs(outputs));
  const Projections projections(call, norm_outputs(outputs));
  projections.of_input.forward(call, outputs.from_input);
  projections.of_memory.forward(call, outputs.from_memory);
  Attention::forward(projections.attention(outputs.from_input, outputs.from_memory),
                     attention_outputs(outputs, call.heads));
}

void ProjectedAttention::backward(const Call& call, const Outputs& outputs, const Outputs& incoming,
                                  const Inputs& gradients) {
  const LayerNorm::Inputs of_norm{gradients.input, gradients.norm_weight, gradients.norm_bias};
  const bool needs_normed = of_norm.input.defined() || of_norm.weight.defined() || of_norm.bias.defined();
  at::Tensor grad_normed = incoming.normed;
  if (reaches_attention(incoming)) {
    const Projections projections(call, norm_outputs(outputs));
    const at::Tensor from_input = empty_contiguous(outputs.from_input);
    const at::Tensor from_memory = empty_contiguous(outputs.from_memory);
    const bool needs_parameters = gradients.weight.defined() || gradients.bias.defined();
    const bool needs_query = needs_parameters || needs_normed;
    const bool needs_keys = call.memory.defined() ? needs_parameters || gradients.memory.defined() : needs_query;
    AttentionInputs packed = projections.heads_of(from_input, from_memory);
    if (!needs_query) packed.query.reset();
    if (!needs_keys) packed.key = packed.value = at::Tensor();
    packed.mask = gradients.mask;
    packed.sinks = gradients.sinks;
    Attention::backward(projections.attention(outputs.from_input, outputs.from_memory),
                        attention_outputs(outputs, call.heads), attention_outputs(incoming, call.heads), packed);

    projections.of_input.differentiate_parameters(from_input, gradients);
    projections.of_memory.differentiate_parameters(from_memory, gradients);
    if (gradients.memory.defined())
      projections.of_memory.differentiate_source(from_memory, call.weight, gradients.memory);
    if (!needs_normed) return;
    if (!call.norm_weight.defined()) {
      return projections.of_input.differentiate_source(from_input, call.weight, gradients.input);
    }
    // A loss on `normed` joins in the GEMM's epilogue.
    const at::Tensor weight = projections.of_input.part_of(call.weight);
    grad_normed = grad_normed.defined() ? gemm::add_product(as_rows(grad_normed), as_rows(from_input), weight)
                                        : as_rows(from_input).mm(weight);
  }
  if (needs_normed) {
    LayerNorm::backward(norm_call(call), norm_outputs(outputs), LayerNorm::Outputs{grad_normed.view_as(call.input)},
                        of_norm);
  }
}

}  // namespace heddle::backends
