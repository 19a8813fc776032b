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
    case kSilu:
      return x * x.sigmoid();  // The gradient of at::silu is rounded differently under create_graph.
  }
  C10_THROW_ERROR(ValueError, c10::str("fused_mlp: there is no activation ", function));
}

Linear::Call expansion(const Mlp::Call& call) { return {{call.input, call.expand}}; }

Linear::Call contraction(const Mlp::Call& call, const at::Tensor& activated) { return {{activated, call.contract}}; }

/// Returns a view that has the activation's shape.
at::Tensor like_activated(const Mlp::Call& call, const at::Tensor& hidden) {
  return hidden.narrow_symint(-1, 0, call.contract.in_features());
}

}  // namespace

Mlp::Outputs Mlp::compose(const Call& call) {
  const at::Tensor hidden = Linear::compose(expansion(call)).output;
  const std::vector<at::Tensor> parts = call.is_gated ? hidden.chunk(2, -1) : std::vector{hidden};
  const at::Tensor activated = activation_of(parts[0], call.function);
  return {Linear::compose(contraction(call, call.is_gated ? activated * parts[1] : activated))};
}

Mlp::Outputs Mlp::empty_outputs(const Call& call) {
  const Linear::Outputs expanded = Linear::empty_outputs(expansion(call));
  const at::Tensor activated = like_activated(call, expanded.output);
  return {Linear::empty_outputs(contraction(call, activated)), expanded,
          call.is_gated ? at::Tensor() : empty_contiguous(activated)};
}

void Mlp::forget_unread(Inputs& inputs, Outputs& outputs) {
  outputs.contracted.output.reset();
  if (!inputs.contract.weight.values.requires_grad()) outputs.activated.reset();
}

void Mlp::forward(const Call& call, const Outputs& outputs) {
  const at::Tensor activated =
      call.is_gated ? empty_contiguous(like_activated(call, outputs.expanded.output)) : outputs.activated;
  const bool is_epilogue = static_cast<cuda::mlp::Function>(call.function) == cuda::mlp::Function::kGeluTanh &&
                           !call.is_gated && !call.expand.lora_a.defined() && call.input.element_size() == 2;
  Linear::forward(expansion(call), outputs.expanded, is_epilogue ? activated : at::Tensor());
  if constexpr (kWithCuda) {
    if (!is_epilogue) activate_cuda(call, outputs.expanded.output, activated);
  }
  Linear::forward(contraction(call, activated), outputs.contracted);
}

void Mlp::backward(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients,
                   const Inputs& addends) {
  const at::Tensor& hidden = outputs.expanded.output;
  const at::Tensor grad_hidden = empty_contiguous(hidden);
  {
    // An activation that was not saved takes its gradient's place, once that has been read.
    const at::Tensor buffer = empty_contiguous(like_activated(call, hidden));
    const Linear::Call second = contraction(call, outputs.activated.defined() ? outputs.activated : buffer);
    Linear::backward(second, outputs.contracted, incoming.contracted, {buffer});
    const bool trains_second = gradients.contract.has_any();
    const bool recomputes = trains_second && !outputs.activated.defined();
    if constexpr (kWithCuda)
      activate_cuda(call, hidden, recomputes ? buffer : at::Tensor(), buffer, grad_hidden, gradients.expand.bias);
    if (trains_second) {
      Linear::backward(second, outputs.contracted, incoming.contracted, {{}, gradients.contract},
                       {{}, addends.contract});
    }
  }
  Linear::Inputs of_first{gradients.input, gradients.expand};
  of_first.layer.bias.reset();
  Linear::backward(expansion(call), outputs.expanded, {grad_hidden}, of_first, {{}, addends.expand});
}

}  // namespace heddle::backends
