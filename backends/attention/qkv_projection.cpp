#include <ATen/ops/cat.h>
#include <heddle/backends/attention/qkv_projection.h>
#include <heddle/backends/rotary/packed.h>
#include <heddle/core/attention/heads.h>

namespace heddle::backends {
namespace {

Norm::Call input_norm(const QkvProjection::Call& call) {
  return {{call.input, call.norm_weight, call.norm_bias}, call.norm};
}

Linear::Call qkv_linear(const QkvProjection::Call& call, const Norm::Outputs& normed) {
  const at::Tensor& widest = normed.output.defined() ? normed.output : call.input;
  Linear::Call linear{{normed.rounded_output.defined() ? normed.rounded_output : widest, call.layer}};
  if (call.norm_weight.defined()) linear.layer.float8.input = normed.float8;
  return linear;
}

/// Packed QKV, or its gradient, as [B, heads, S, D] views. One launch rotates the heads of Q and K together.
struct HeadsToRotate {
  HeadsToRotate(const QkvProjection::Call& call, const at::Tensor& qkv) {
    const at::Tensor all = split_heads(qkv, call.heads + (2 * call.key_heads));
    query_and_key = all.slice(1, 0, call.heads + call.key_heads);
    value = all.slice(1, call.heads + call.key_heads);
  }

  at::Tensor query_and_key;
  at::Tensor value;
};

// Returns the gradient of the GEMM's result. An operator leaves its arguments as they are, so this is a new tensor.
at::Tensor rotated_back(const QkvProjection::Call& call, const at::Tensor& gradient, bool trains_bias) {
  if (!call.rotary.cos.defined()) return gradient;
  at::Tensor result = empty_contiguous(gradient);
  if constexpr (kWithCuda) {
    if (call.layer.float8.is_on) Float8Gradient::request(result, {call.layer.reads_floats(), trains_bias});
    if (packed_backward_to_float8_cuda({call.heads, call.key_heads}, call.rotary, {}, gradient, {result}))
      return result;
  }
  const HeadsToRotate from(call, gradient);
  const HeadsToRotate to(call, result);
  Rotary::backward(Rotary::Call{{from.query_and_key}, call.rotary}, Rotary::Outputs{},
                   Rotary::Outputs{from.query_and_key}, Rotary::Inputs{to.query_and_key});
  // Without tables the kernel copies, in wider vectors than ATen's copy of a strided view.
  Rotary::forward(Rotary::Call{{from.value}}, Rotary::Outputs{to.value});
  return result;
}

}  // namespace

QkvProjection::Outputs QkvProjection::compose(const Call& call) {
  const Norm::Outputs normed = call.norm_weight.defined() ? Norm::compose(input_norm(call)) : Norm::Outputs();
  at::Tensor qkv = Linear::compose(qkv_linear(call, normed)).output;
  if (call.rotary.cos.defined()) {
    const HeadsToRotate heads(call, qkv);
    qkv = merge_heads(at::cat({Rotary::compose({{heads.query_and_key}, call.rotary}).output, heads.value}, 1));
  }
  return {{qkv}, {normed.output}};
}

QkvProjection::Outputs QkvProjection::empty_outputs(const Call& call) {
  const Norm::Outputs normed = call.norm_weight.defined() ? Norm::empty_outputs(input_norm(call)) : Norm::Outputs();
  return {Linear::empty_outputs(qkv_linear(call, normed)), normed};
}

void QkvProjection::forget_unread(Inputs& inputs, Outputs& outputs) {
  outputs.projected.output.reset();
  if (outputs.normed.rounded_output.defined()) outputs.normed.output.reset();
  outputs.normed.float8.plain.values.reset();
  if (!inputs.norm_weight.defined()) Linear::forget_unread_input(inputs.layer, inputs.input);
}

QkvProjection::Inputs QkvProjection::empty_gradients(const Inputs& wanted, const Outputs& incoming) {
  const Inputs of_norm{wanted.input, wanted.norm_weight, wanted.norm_bias};
  return Operation::empty_gradients(incoming.projected.output.defined() ? wanted : of_norm, incoming);
}

void QkvProjection::forward(const Call& call, const Outputs& outputs) {
  if (call.norm_weight.defined()) Norm::forward(input_norm(call), outputs.normed);
  Linear::forward(qkv_linear(call, outputs.normed), outputs.projected);
  if (!call.rotary.cos.defined()) return;
  const at::Tensor heads = HeadsToRotate(call, outputs.projected.output).query_and_key;
  Rotary::forward(Rotary::Call{{heads}, call.rotary}, Rotary::Outputs{heads});
}

void QkvProjection::backward(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients,
                             const Inputs& addends) {
  const bool needs_norm = call.norm_weight.defined() && (gradients.input.defined() || gradients.norm_weight.defined() ||
                                                         gradients.norm_bias.defined());
  const at::Tensor& of_normed = incoming.normed.output;
  at::Tensor grad_normed = of_normed;
  if (incoming.projected.output.defined()) {
    // A loss on the norm's output joins in the GEMM's epilogue.
    const Linear::Call linear = qkv_linear(call, outputs.normed);
    if (needs_norm) grad_normed = empty_contiguous(of_normed.defined() ? of_normed : linear.input);
    const LinearBackward pass(linear.layer, outputs.projected,
                              {needs_norm ? grad_normed : gradients.input, gradients.layer},
                              rotated_back(call, incoming.projected.output, gradients.layer.bias.defined()));
    pass.write_weight_gradients(linear.input, addends.layer);
    pass.write_input_gradient(of_normed);
  }
  if (!needs_norm) return;
  const bool is_rounded = grad_normed.scalar_type() != call.input.scalar_type();
  Norm::backward(input_norm(call), outputs.normed,
                 is_rounded ? Norm::Outputs{{}, grad_normed} : Norm::Outputs{grad_normed},
                 Norm::Inputs{gradients.input, gradients.norm_weight, gradients.norm_bias});
}

}  // namespace heddle::backends
