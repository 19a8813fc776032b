#include <ATen/TensorOperators.h>
#include <heddle/backends/dropout/dropout.h>
#include <heddle/backends/norm/residual_norm.h>

namespace heddle::backends {
namespace {

// Applies dropout to the update, or to its gradient.
at::Tensor after_dropout(const ResidualNorm::Call& call, const at::Tensor& values) {
  if (!call.dropout_seed.defined() || values.sym_numel() == 0) return values;
  const c10::SymInt width = values.sym_size(-1);
  const at::Tensor mask = dropout_mask(call.dropout_seed, call.dropout_p, {1, 1, values.sym_numel() / width, width});
  return apply_dropout(values.to(accumulation_type(values)), mask.view_symint(values.sym_sizes()), call.dropout_p);
}

at::Tensor wide_product(const at::Tensor& left, const at::Tensor& right) {
  return left.to(accumulation_type(left)) * right;
}

// Applies the gate to the update, or to its gradient.
at::Tensor after_gate(const ResidualNorm::Call& call, const at::Tensor& values) {
  return call.gate.defined() ? wide_product(values, call.gate) : values;
}

}  // namespace

at::Tensor ResidualNorm::add(const Call& call) {
  return (call.norm.input + after_gate(call, after_dropout(call, call.update)))
      .to(at::promote_types(call.norm.input.scalar_type(), call.update.scalar_type()));
}

ResidualNorm::Outputs ResidualNorm::compose(const Call& call) {
  const at::Tensor sum = add(call);
  if (!call.normalizes) return {sum};
  return {sum, Norm::compose({{sum, call.norm.weight, call.norm.bias}, call.of_norm})};
}

ResidualNorm::Inputs ResidualNorm::compose_backward(const Call& call, const Outputs& outputs, const Outputs& incoming,
                                                    const Inputs& wanted) {
  Inputs gradients{{incoming.sum}};
  if (incoming.normed.output.defined() || incoming.normed.rounded_output.defined()) {
    gradients.norm = Norm::compose_backward({{outputs.sum, call.norm.weight, call.norm.bias}, call.of_norm}, {},
                                            incoming.normed, {outputs.sum, wanted.norm.weight, wanted.norm.bias});
    if (incoming.sum.defined()) gradients.norm.input = gradients.norm.input + incoming.sum;
  }
  if (!wanted.update.defined() && !wanted.gate.defined()) return gradients;
  const at::Tensor of_product = after_dropout(call, gradients.norm.input);
  if (wanted.update.defined()) gradients.update = after_gate(call, of_product);
  if (wanted.gate.defined()) {
    gradients.gate = wide_product(of_product, call.update).sum_to_size_symint(call.gate.sym_sizes());
  }
  return gradients;
}

ResidualNorm::Outputs ResidualNorm::empty_outputs(const Call& call) {
  return {empty_contiguous(call.norm.input),
          call.normalizes ? Norm::empty_outputs({call.norm, call.of_norm}) : Norm::Outputs{}};
}

ResidualNorm::Inputs ResidualNorm::empty_gradients(Inputs wanted, const Outputs& incoming) {
  if (!incoming.normed.output.defined() && !incoming.normed.rounded_output.defined()) wanted.norm = {wanted.norm.input};
  return Operation::empty_gradients(std::move(wanted), incoming);
}

void ResidualNorm::forget_unread(Inputs& inputs, Outputs& outputs) {
  if (!outputs.normed.stats.defined()) outputs.sum = at::Tensor();
  inputs.norm.input = outputs.sum.defined() ? outputs.sum : stand_in_for(inputs.norm.input);
  if (!inputs.gate.defined()) inputs.update = stand_in_for(inputs.update);
  Norm::forget_unread(inputs.norm, outputs.normed);
}

}  // namespace heddle::backends
