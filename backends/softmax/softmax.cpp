#include <ATen/ExpandUtils.h>
#include <ATen/TensorOperators.h>
#include <heddle/backends/attention/aten/scores.h>
#include <heddle/backends/dropout/dropout.h>
#include <heddle/backends/softmax/softmax.h>

namespace heddle::backends {

Softmax::Outputs Softmax::compose(const Call& call) {
  at::Tensor scores = four_axes(call.input).to(accumulation_type(call.input)) * call.scale;
  if (call.mask.defined()) {
    if (call.mask.is_floating_point()) scores = scores + call.mask;
    scores = scores.masked_fill(hidden_by(call.mask), -kInfinity);
  }
  if (call.causal) {
    scores.masked_fill_(scores.new_ones_symint(scores.sym_sizes().slice(2), at::kBool).triu(1), -kInfinity);
  }
  const at::Tensor sees_nothing = (scores == -kInfinity).all(-1, /*keepdim=*/true);
  scores.masked_fill_(sees_nothing, 0);
  const at::Tensor output =
      (call.log ? scores.log_softmax(-1) : scores.softmax(-1)).masked_fill(sees_nothing, call.log ? -kInfinity : 0);

  const auto like_input = [&](const at::Tensor& result) {
    return result.view_as(call.input).to(call.input.scalar_type());
  };
  if (call.dropout_p == 0) return {like_input(output)};
  const at::Tensor drawn_mask = dropout_mask(call.dropout_seed, call.dropout_p, scores.sym_sizes());
  return {like_input(output), like_input(apply_dropout(output, drawn_mask, call.dropout_p)),
          drawn_mask.view_as(call.input)};
}

Softmax::Inputs Softmax::compose_backward(const Call& call, const Outputs& outputs, const Outputs& incoming,
                                          const Inputs& wanted) {
  const at::Tensor output = outputs.output.to(accumulation_type(outputs.output));
  at::Tensor gradient = total(call, outputs, incoming).to(output.scalar_type());
  if (call.log) {
    gradient = gradient.masked_fill(output == -kInfinity, 0);
    gradient = gradient - output.exp() * gradient.sum(-1, /*keepdim=*/true);
  } else {
    // Rounded probabilities do not quite add up to 1, so a gradient that is constant in a row would leave a trace.
    const at::Tensor mass = output.sum(-1, /*keepdim=*/true).clamp_min(0.5);
    gradient = output * (gradient - (output * gradient).sum(-1, /*keepdim=*/true) / mass);
  }
  return {call.scale == 1 ? gradient : gradient * call.scale,
          wanted.mask.defined() ? at::sum_to(four_axes(gradient), wanted.mask.sym_sizes()) : at::Tensor()};
}

Softmax::Outputs Softmax::empty_outputs(const Call& call) {
  if (call.dropout_p == 0) return {empty_contiguous(call.input)};
  return {empty_contiguous(call.input), empty_contiguous(call.input), empty_contiguous(call.input, at::kBool)};
}

void Softmax::forget_unread(Inputs& inputs, Outputs& outputs) {
  inputs.input = outputs.output;
  if (inputs.mask.defined()) inputs.mask = stand_in_for(inputs.mask);
  outputs.dropped.reset();
}

at::Tensor Softmax::total(const Call& call, const Outputs& outputs, const Outputs& incoming) {
  if (!incoming.dropped.defined()) return incoming.output;
  const at::Tensor through_dropout =
      apply_dropout(incoming.dropped.to(accumulation_type(outputs.output)), outputs.dropout_mask, call.dropout_p);
  return incoming.output.defined() ? through_dropout + incoming.output : through_dropout;
}

}  // namespace heddle::backends
