#include <ATen/TensorOperators.h>
#include <heddle/backends/gate/gate.h>

namespace heddle::backends {
namespace {

at::Tensor gate_sigmoid(const Gate::Call& call) { return call.gate.to(accumulation_type(call.gate)).sigmoid(); }

}  // namespace

Gate::Outputs Gate::compose(const Call& call) {
  return {(call.input * gate_sigmoid(call)).to(call.input.scalar_type())};
}

Gate::Inputs Gate::compose_backward(const Call& call, const Outputs& /*outputs*/, const Outputs& incoming,
                                    const Inputs& /*wanted*/) {
  const at::Tensor sigmoid = gate_sigmoid(call);
  const at::Tensor grad_input = incoming.output * sigmoid;
  return {grad_input, grad_input * call.input * (1 - sigmoid)};
}

Gate::Outputs Gate::empty_outputs(const Call& call) {
  return {empty_contiguous(call.input.transpose(1, 2)).transpose(1, 2)};
}

}  // namespace heddle::backends
