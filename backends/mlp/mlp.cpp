#include <heddle/backends/mlp/adapters.h>
#include <heddle/backends/mlp/mlp.h>
#include <heddle/cuda/mlp/activation.h>

#include <algorithm>
#include <utility>

namespace heddle::backends {
namespace {

Linear::Call expansion(const Mlp::Call& call) { return {{call.input, call.expand}}; }

Linear::Call contraction(const Mlp::Call& call, const at::Tensor& activated) { return {{activated, call.contract}}; }

/// Returns a view that has the activation's shape.
at::Tensor like_activated(const Mlp::Call& call, const at::Tensor& hidden) {
  return hidden.narrow_symint(-1, 0, call.contract.in_features());
}

bool activates_in_epilogue(const Mlp::Call& call) {
  return static_cast<cuda::mlp::Function>(call.function) == cuda::mlp::Function::kGeluTanh && !call.is_gated &&
         !call.expand.lora_a.defined() && !call.expand.float8.is_on && call.input.element_size() == 2;
}

// Returns where the activation goes in floats, if the second layer's `wanted` gradients read those and they were not
// saved. Without FP8 it replaces its own gradient.
at::Tensor floats_to_recompute(const Mlp::Call& call, const Mlp::Outputs& outputs, const Linear::Layer& wanted,
                               const at::Tensor& grad_activated) {
  if (call.contract.float8.is_on) return wanted.lora_a.defined() ? empty_contiguous(grad_activated) : at::Tensor();
  const bool is_read = wanted.weight.values.defined() || wanted.lora_a.defined();
  return is_read && !outputs.activated.defined() ? grad_activated : at::Tensor();
}

}  // namespace

Mlp::Outputs Mlp::compose(const Call& call) {
  return {Linear::compose(contraction(call, mlp::compose(call, Linear::compose(expansion(call)).output)))};
}

Mlp::Outputs Mlp::empty_outputs(const Call& call) {
  const Linear::Outputs expanded = Linear::empty_outputs(expansion(call));
  const at::Tensor activated = like_activated(call, expanded.output);
  Linear::Outputs contracted = Linear::empty_outputs(contraction(call, activated));
  contracted.transposed_input.values.reset();
  return {contracted, expanded,
          call.is_gated || call.contract.float8.is_on ? at::Tensor() : empty_contiguous(activated)};
}

void Mlp::forget_unread(Inputs& inputs, Outputs& outputs) {
  Linear::forget_unread_input(inputs.expand, inputs.input);
  outputs.contracted.output.reset();
  if (!inputs.contract.weight.values.requires_grad()) outputs.activated.reset();
}

int64_t Mlp::workspace_bytes(const Call& call, bool is_backward) {
  const int64_t tokens = call.input.numel() / std::max<int64_t>(call.input.size(-1), 1);
  const int64_t element = call.input.element_size();
  const Float8Use& float8 = call.contract.float8;
  const int64_t activation = tokens * call.contract.in_features().expect_int();
  const int64_t of_first = Linear::workspace_bytes(call.expand, tokens, element, is_backward);
  const int64_t of_second = Linear::workspace_bytes(call.contract, tokens, element, is_backward);
  const int64_t floats = call.contract.reads_floats() ? activation * element : 0;
  if (!is_backward) return std::max(of_first, (call.is_gated || float8.is_on ? floats : 0) + of_second);
  const int64_t hidden = tokens * call.expand.out_features().expect_int();
  const int64_t grad_hidden = call.expand.reads_floats() ? hidden * element : 0;
  const int64_t in_float8 = float8.is_on ? floats + hidden + (float8.trains_weight ? activation + hidden : 0) : 0;
  return grad_hidden + std::max(of_first, (activation * element) + in_float8 + of_second);
}

void Mlp::forward(const Call& call, const Outputs& outputs) {
  if constexpr (kWithCuda) {
    if (call.expand.defers_update) return mlp::forward_with_adapters_cuda(call, outputs);
  }
  const at::Tensor shape = like_activated(call, outputs.expanded.output);
  const bool is_epilogue = activates_in_epilogue(call);
  Linear::forward(expansion(call), outputs.expanded, {.gelu = is_epilogue ? outputs.activated : at::Tensor()});
  mlp::Activated activated{outputs.activated};
  if (!activated.floats.defined() && call.contract.reads_floats()) activated.floats = empty_contiguous(shape);
  activated.float8 = Linear::empty_float8_input(contraction(call, shape), outputs.contracted);
  if (!is_epilogue) mlp::activate(call, outputs.expanded.output, activated);
  Linear::Call second = contraction(call, activated.floats.defined() ? activated.floats : shape);
  second.layer.float8.input.plain = activated.float8;
  Linear::forward(second, outputs.contracted);
}

void Mlp::backward(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients,
                   const Inputs& addends) {
  if constexpr (kWithCuda) {
    if (call.expand.defers_update)
      return mlp::backward_with_adapters_cuda(call, outputs, incoming.contracted.output, gradients);
  }
  const at::Tensor& hidden = outputs.expanded.output;
  Linear::Inputs of_first{gradients.input, gradients.expand};
  mlp::HiddenGradient grad_hidden{.row_sum = std::exchange(of_first.layer.bias, {})};
  {
    const at::Tensor grad_activated = empty_contiguous(like_activated(call, hidden));
    const LinearBackward second(call.contract, outputs.contracted, {grad_activated, gradients.contract},
                                incoming.contracted.output);
    second.write_input_gradient();
    grad_hidden.float8 = LinearBackward::empty_float8_copies(call.expand, hidden, of_first);
    if (call.expand.reads_floats() || (call.is_gated && grad_hidden.row_sum.defined())) {
      grad_hidden.floats = empty_contiguous(hidden);
    }
    const mlp::Activated again{floats_to_recompute(call, outputs, gradients.contract, grad_activated),
                               second.empty_transposed_input(grad_activated)};
    mlp::activate_backward(call, hidden, grad_activated, again, grad_hidden);
    second.write_weight_gradients(again.floats.defined() ? again.floats : outputs.activated, addends.contract,
                                  again.float8.values);
  }
  const LinearBackward first(call.expand, outputs.expanded, of_first, grad_hidden.floats, {grad_hidden.float8});
  first.write_weight_gradients(call.input, addends.expand);
  first.write_input_gradient();
}

}  // namespace heddle::backends
