#include <ATen/TensorOperators.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/layer_norm.h>
#include <heddle/autograd/attention/arguments.h>
#include <heddle/autograd/attention/function.h>
#include <heddle/autograd/attention/fused_function.h>
#include <heddle/autograd/norm/layer_norm_pass.h>
#include <heddle/backends/attention/aten/reference.h>

namespace heddle::autograd {
namespace {

enum Input : uint8_t { kInput, kNormWeight, kNormBias, kWeight, kBias, kMemory, kMask, kInputs };
enum Saved : uint8_t { kProjectedInput = kInputs, kNormStats };
// In the places of attention's first two outputs.
enum FusedOutput : uint8_t { kContext = kOutput, kNormed = kLse };

at::Tensor as_rows(const at::Tensor& tokens) { return tokens.flatten(0, 1); }

// On a GPU, a 16-bit product with ones is faster than LibTorch's sum. A float32 one might be rounded to TF32.
at::Tensor sum_of_rows(const at::Tensor& rows) {
  if (!rows.is_cuda() || rows.element_size() != 2) return rows.sum(0);
  return rows.new_ones_symint({1, rows.sym_size(0)}).mm(rows).squeeze(0);
}

// One matrix product: some of the packed weight's rows, applied to the input or to the memory.
struct Projection {
  at::Tensor source;  ///< [B, S, E]
  c10::SymInt first_row;
  c10::SymInt rows;

  [[nodiscard]] at::Tensor part_of(const at::Tensor& packed) const { return packed.narrow_symint(0, first_row, rows); }
  [[nodiscard]] at::Tensor empty_result() const {
    return source.new_empty_symint({source.sym_size(0), source.sym_size(1), rows});
  }

  // LibTorch runs addmm with a vector bias as one cuBLASLt call, with the bias in the epilogue.
  [[nodiscard]] at::Tensor apply(const at::Tensor& weight, const at::Tensor& bias) const {
    const at::Tensor result = bias.defined() ? at::addmm(part_of(bias), as_rows(source), part_of(weight).t())
                                             : as_rows(source).mm(part_of(weight).t());
    return result.view_symint({source.sym_size(0), source.sym_size(1), rows});
  }
};

// Q, K and V come from one product, or from two in cross-attention.
class Projections {
 public:
  Projections(const AttentionCall& call, const at::Tensor& input, const at::Tensor& memory)
      : heads_(call.query.sym_size(1)), key_heads_(call.key.sym_size(1)), head_dim_(call.query.sym_size(3)) {
    const c10::SymInt query_rows = heads_ * head_dim_;
    const c10::SymInt key_rows = 2 * key_heads_ * head_dim_;
    parts_.push_back({input, 0, memory.defined() ? query_rows : query_rows + key_rows});
    if (memory.defined()) parts_.push_back({memory, query_rows, key_rows});
  }

  /// `make(projection, index)` for each product.
  template <typename Make>
  [[nodiscard]] Tensors map(Make make) const {
    Tensors results;
    for (const Projection& part : parts_) results.push_back(make(part, results.size()));
    return results;
  }

  /// Q, K and V as views of the products' results, or of their gradients.
  [[nodiscard]] std::tuple<at::Tensor, at::Tensor, at::Tensor> heads_of(const Tensors& results) const {
    const c10::SymInt key_width = key_heads_ * head_dim_;
    const auto from_the_end = [&](int64_t place) {
      return split_heads(results.back().narrow_symint(2, results.back().sym_size(2) - (place * key_width), key_width),
                         key_heads_);
    };
    return {split_heads(results.front().narrow_symint(2, 0, heads_ * head_dim_), heads_), from_the_end(2),
            from_the_end(1)};
  }

  void project(const at::Tensor& weight, const at::Tensor& bias, AttentionCall& call) const {
    std::tie(call.query, call.key, call.value) =
        heads_of(map([&](const Projection& part, size_t) { return part.apply(weight, bias); }));
  }

  [[nodiscard]] const Projection& front() const { return parts_.front(); }
  [[nodiscard]] const Projection& back() const { return parts_.back(); }

 private:
  c10::SymInt heads_;
  c10::SymInt key_heads_;
  c10::SymInt head_dim_;
  std::vector<Projection> parts_;
};

// The same computation in differentiable steps, for backends that are compositions and for second derivatives.
Tensors compose(const Tensors& inputs, double epsilon, AttentionCall call,
                backends::Composed (*attend)(const AttentionCall&)) {
  const at::Tensor& input = inputs[kInput];
  at::Tensor normed;
  if (inputs[kNormWeight].defined()) {
    const at::ScalarType type = accumulation_type(input);
    normed = at::layer_norm_symint(input.to(type), {input.sym_size(2)}, inputs[kNormWeight].to(type),
                                   inputs[kNormBias].to(type), epsilon);
  }
  const at::Tensor projected = normed.defined() ? normed.to(inputs[kWeight].scalar_type()) : input;
  Projections(call, projected, inputs[kMemory]).project(inputs[kWeight], inputs[kBias], call);
  call.mask = inputs[kMask];
  const backends::Composed composed = attend(call);
  return {merge_heads(composed.output), normed.defined() ? normed.to(input.scalar_type()) : normed,
          composed.probabilities};
}

Tensors inputs_of(const FusedCall& call) {
  return {call.input, call.norm_weight, call.norm_bias, call.weight, call.bias, call.memory, call.attention.call.mask};
}

at::Tensor joined(const Tensors& parts) { return parts.size() == 1 ? parts.front() : at::cat(parts); }

// `product(grad, weight) + extra`, with `extra` (optional) folded into the matrix product where their types allow.
at::Tensor source_gradient(const at::Tensor& grad, const at::Tensor& weight, const at::Tensor& extra) {
  if (!extra.defined()) return as_rows(grad).mm(weight);
  if (extra.scalar_type() == grad.scalar_type()) return at::addmm(as_rows(extra), as_rows(grad), weight);
  if (grad.is_cuda() && extra.scalar_type() == at::kFloat) {
    return at::addmm(as_rows(extra), as_rows(grad), weight, at::kFloat);
  }
  return as_rows(extra) + as_rows(grad).mm(weight);
}

class FusedAttentionSteps {
 public:
  static Tensors forward(Context& context, const FusedCall& call) {
    const at::Tensor& input = call.input;
    at::Tensor projected = input;
    at::Tensor normed;
    at::Tensor stats;
    if (call.norm_weight.defined()) {
      const bool narrows = input.scalar_type() != call.weight.scalar_type();
      normed = input.new_empty_symint(input.sym_sizes());
      projected = narrows ? call.weight.new_empty_symint(input.sym_sizes()) : normed;
      stats = input.new_empty_symint({input.sym_size(0) * input.sym_size(1), 2}, accumulation_type(input));
      layer_norm_forward({as_rows(input), call.norm_weight, stats}, call.norm_bias, call.epsilon,
                         {as_rows(normed), narrows ? as_rows(projected) : at::Tensor()});
    }

    AttentionPass pass = call.attention;
    Projections(pass.call, projected, call.memory).project(call.weight, call.bias, pass.call);
    const c10::SymInt heads = pass.call.query.sym_size(1);
    const at::Tensor output =
        projected.new_empty_symint({input.sym_size(0), input.sym_size(1), heads * pass.call.query.sym_size(3)});
    pass.forward(split_heads(output, heads));

    // The output is saved as it is returned, so that autograd notices when a caller changes it in place.
    pass.result.output = output;
    Tensors saved = inputs_of(call);
    saved.insert(saved.end(), {projected, stats});
    pass.save(context, std::move(saved));
    context.saved_data["epsilon"] = call.epsilon;
    return {output, normed, pass.result.probabilities, pass.result.dropout_mask};
  }

  static Tensors backward(const Backward& state) {
    const Tensors& saved = state.saved;
    const Tensors& incoming = state.incoming;
    AttentionPass pass = AttentionPass::restore(state);
    if (at::GradMode::is_enabled()) {
      const double epsilon = state.context.saved_data.at("epsilon").toDouble();
      return state.recompute(
          [&](const Tensors& aliases) { return compose(aliases, epsilon, pass.call, backends::reference::compose); });
    }

    Tensors gradients(kInputs);
    at::Tensor grad_projected = incoming[kNormed].defined() ? as_rows(incoming[kNormed]) : at::Tensor();
    const bool needs_projected = state.needed[kInput] || state.needed[kNormWeight] || state.needed[kNormBias];
    if (incoming[kContext].defined() || incoming[kProbabilities].defined()) {
      const Projections projections(pass.call, saved[kProjectedInput], saved[kMemory]);
      const bool needs_parameters = state.needed[kWeight] || state.needed[kBias];
      if (state.needed[kMask]) gradients[kMask] = saved[kMask].new_empty_symint(saved[kMask].sym_sizes());
      const bool needs_query = needs_parameters || needs_projected;
      const bool needs_keys = saved[kMemory].defined() ? needs_parameters || state.needed[kMemory] : needs_query;
      const Tensors packed =
          through_attention(std::move(pass), projections, incoming, needs_query, needs_keys, gradients[kMask]);

      if (state.needed[kWeight]) {
        gradients[kWeight] = joined(projections.map(
            [&](const Projection& part, size_t i) { return as_rows(packed[i]).t().mm(as_rows(part.source)); }));
      }
      if (state.needed[kBias]) {
        gradients[kBias] =
            joined(projections.map([&](const Projection&, size_t i) { return sum_of_rows(as_rows(packed[i])); }));
      }
      if (state.needed[kMemory]) {
        gradients[kMemory] =
            source_gradient(packed.back(), projections.back().part_of(saved[kWeight]), {}).view_as(saved[kMemory]);
      }
      if (needs_projected) {
        grad_projected =
            source_gradient(packed.front(), projections.front().part_of(saved[kWeight]), incoming[kNormed]);
      }
    }
    if (needs_projected && grad_projected.defined()) through_norm(state, grad_projected, gradients);
    return gradients;
  }

 private:
  // Returns the gradients of the products' results. Attention writes dQ, dK and dV straight into them.
  static Tensors through_attention(AttentionPass pass, const Projections& projections, const Tensors& incoming,
                                   bool needs_query, bool needs_keys, const at::Tensor& grad_mask) {
    const c10::SymInt heads = pass.call.query.sym_size(1);
    Tensors packed = projections.map([](const Projection& part, size_t) { return part.empty_result(); });
    AttentionGradients gradients{.probabilities = incoming[kProbabilities], .mask = grad_mask};
    if (incoming[kContext].defined()) gradients.output = split_heads(incoming[kContext], heads);
    const auto [query, key, value] = projections.heads_of(packed);
    if (needs_query) gradients.query = query;
    if (needs_keys) std::tie(gradients.key, gradients.value) = std::tie(key, value);
    pass.result.output = split_heads(pass.result.output, heads);
    pass.backward(gradients);
    return packed;
  }

  static void through_norm(const Backward& state, const at::Tensor& grad_projected, Tensors& gradients) {
    const Tensors& saved = state.saved;
    const at::Tensor& input = saved[kInput];
    if (!saved[kNormWeight].defined()) {
      gradients[kInput] = grad_projected.view_as(input);
      return;
    }
    backends::layer_norm::Gradients wanted;
    if (state.needed[kInput]) wanted.input = as_rows(gradients[kInput] = input.new_empty_symint(input.sym_sizes()));
    if (state.needed[kNormWeight] || state.needed[kNormBias]) {
      wanted.parameters = saved[kNormStats].new_empty_symint({2, input.sym_size(2)});
    }
    layer_norm_backward({as_rows(input), saved[kNormWeight], saved[kNormStats]}, grad_projected, wanted);
    if (!wanted.parameters.defined()) return;
    gradients[kNormWeight] = wanted.parameters[0];
    gradients[kNormBias] = wanted.parameters[1];
  }
};

}  // namespace

FusedAttentionOutputs run_fused(const FusedCall& call) {
  const Tensors inputs = inputs_of(call);
  if (call.attention.backend->compose != nullptr) {
    const Tensors outputs = compose(inputs, call.epsilon, call.attention.call, call.attention.backend->compose);
    return {outputs[kContext], outputs[kNormed]};
  }
  const Tensors outputs = Function<FusedAttentionSteps>::run(inputs, call);
  return {outputs[kContext], outputs[kNormed], outputs[kProbabilities], outputs[kDropoutMask]};
}

}  // namespace heddle::autograd
