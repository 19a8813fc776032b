#include <ATen/TensorOperators.h>
#include <ATen/ops/gelu.h>
#include <heddle/backends/mlp/mlp.h>
#include <heddle/cuda/mlp/activation.h>

namespace heddle::backends {
namespace {

at::Tensor activation_of(const at::Tensor& x, int64_t function) {
  using enum cuda::mlp::Function;
  switch (static_cast<cuda::mlp::Function>(function)) {
    case kGelu:
      return at::gelu(x);
    case kGeluTanh:
      return at::gelu(x, "tanh");
    case kRelu:
      return x.relu();
    default:
      return x * x.sigmoid();  // The gradient of at::silu is rounded differently under create_graph.
  }
}

Projection::Call expansion(const Mlp::Call& call) { return {{call.input, call.expand}, {call.expand_keeps}}; }

Projection::Call contraction(const Mlp::Call& call, const at::Tensor& activated) {
  return {{activated, call.contract}, {call.contract_keeps}};
}

/// Returns a view that has the activation's shape.
at::Tensor like_activated(const Mlp::Call& call, const at::Tensor& hidden) {
  return hidden.narrow_symint(-1, 0, call.contract.weight.sym_size(1));
}

}  // namespace

Mlp::Outputs Mlp::compose(const Call& call) {
  const at::Tensor hidden = Projection::compose(expansion(call)).output;
  const std::vector<at::Tensor> parts = call.is_gated ? hidden.chunk(2, -1) : std::vector{hidden};
  const at::Tensor activated = activation_of(parts[0], call.function);
  return {Projection::compose(contraction(call, call.is_gated ? activated * parts[1] : activated))};
}

Mlp::Outputs Mlp::empty_outputs(const Call& call) {
  const Projection::Outputs expanded = Projection::empty_outputs(expansion(call));
  return {Projection::empty_outputs(contraction(call, like_activated(call, expanded.output))), expanded};
}

void Mlp::forward(const Call& call, const Outputs& outputs) {
  Projection::forward(expansion(call), outputs.expanded);
  const at::Tensor activated = empty_contiguous(like_activated(call, outputs.expanded.output));
  if constexpr (kWithCuda) activate_cuda(call, outputs.expanded.output, activated);
  Projection::forward(contraction(call, activated), outputs.contracted);
}

void Mlp::backward(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients) {
  const at::Tensor& hidden = outputs.expanded.output;
  const at::Tensor grad_hidden = empty_contiguous(hidden);
  {
    // The activation takes its gradient's place, once that has been read.
    const at::Tensor buffer = empty_contiguous(like_activated(call, hidden));
    const Projection::Call second = contraction(call, buffer);
    Projection::backward(second, outputs.contracted, incoming.contracted, {buffer});
    const bool trains_second = gradients.contract.has_any();
    if constexpr (kWithCuda) activate_cuda(call, hidden, trains_second ? buffer : at::Tensor(), buffer, grad_hidden);
    if (trains_second) Projection::backward(second, outputs.contracted, incoming.contracted, {{}, gradients.contract});
  }
  Projection::backward(expansion(call), outputs.expanded, {grad_hidden}, {gradients.input, gradients.expand});
}

}  // namespace heddle::backends
