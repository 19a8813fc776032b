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

}  // namespace

at::Tensor ResidualNorm::add(const Call& call) {
  return (call.norm.input + after_dropout(call, call.update))
      .to(at::promote_types(call.norm.input.scalar_type(), call.update.scalar_type()));
}

ResidualNorm::Outputs ResidualNorm::compose(const Call& call) {
  const at::Tensor sum = add(call);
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
  if (wanted.update.defined()) gradients.update = after_dropout(call, gradients.norm.input);
  return gradients;
}

ResidualNorm::Outputs ResidualNorm::empty_outputs(const Call& call) {
  return {empty_contiguous(call.norm.input), Norm::empty_outputs({call.norm, call.of_norm})};
}

ResidualNorm::Inputs ResidualNorm::empty_gradients(Inputs wanted, const Outputs& incoming) {
  if (!incoming.normed.output.defined() && !incoming.normed.rounded_output.defined()) wanted.norm = {wanted.norm.input};
  return Operation::empty_gradients(std::move(wanted), incoming);
}

void ResidualNorm::forget_unread(Inputs& inputs, Outputs& outputs) {
  inputs.norm.input = outputs.sum;
  inputs.update = inputs.update.new_empty({}).expand_as(inputs.update);
  Norm::forget_unread(inputs.norm, outputs.normed);
}

}  // namespace heddle::backends
