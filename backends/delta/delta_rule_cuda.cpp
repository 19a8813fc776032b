#include <heddle/backends/delta/delta_rule.h>
#include <heddle/backends/rotary/rotary.h>
#include <heddle/backends/runtime/kernels_cuda.h>
#include <heddle/cuda/delta/launch.h>

#include <cmath>

namespace heddle::backends {
namespace {

const cuda::delta::Kernels& delta_kernels([[maybe_unused]] at::Device device) {
#ifdef HEDDLE_WITH_HOPPER
  if (runs_hopper_kernels(device)) return cuda::delta::kHopperKernels;
#endif
  return cuda::delta::kSm80Kernels;
}

at::Tensor with_aligned_rows(const at::Tensor& heads) {
  return has_aligned_rows(heads, 8) ? heads : heads.clone(at::MemoryFormat::Contiguous);
}

at::Tensor dense_state(const at::Tensor& state) { return state.defined() ? state.contiguous() : state; }

cuda::delta::Tensors views_of(const DeltaRule::Inputs& tensors) {
  return {heads_view(tensors.query), heads_view(tensors.key), heads_view(tensors.value),
          heads_view(tensors.log_decay.unsqueeze(3)), heads_view(tensors.beta.unsqueeze(3))};
}

/// Returns the QK-norm that brings heads to length 1.
Rotary::Call unit_length_norm(const at::Tensor& heads) {
  const auto channels = static_cast<double>(heads.size(3));
  return {{heads, heads.new_full({heads.size(3)}, 1 / std::sqrt(channels), at::kFloat)},
          {.epsilon = DeltaRule::kNormEpsilon / channels}};
}

at::Tensor query_or_key_operand(const DeltaRule::Call& call, const at::Tensor& heads) {
  if (!call.normalizes_ahead()) return with_aligned_rows(heads);
  const Rotary::Call norm = unit_length_norm(heads);
  const Rotary::Outputs unit = Rotary::empty_outputs(norm);
  Rotary::forward(norm, unit);
  return unit.output;
}

/// A call's inputs as the kernels read them.
struct DeltaOperands {
  DeltaOperands(const DeltaRule::Call& call, const at::Tensor& records)
      : inputs{query_or_key_operand(call, call.query),
               query_or_key_operand(call, call.key),
               with_aligned_rows(call.value),
               call.log_decay,
               call.beta,
               dense_state(call.initial_state)},
        params{.type = element_type(call.key),
               .inputs = views_of(inputs),
               .scale = static_cast<float>(call.query_scale()),
               .normalizes = call.normalize && !call.normalizes_ahead(),
               .norm_epsilon = DeltaRule::kNormEpsilon,
               .sequences = static_cast<int>(call.sequences().expect_int()),
               .cu_seqlens = address_of<int32_t>(call.cu_seqlens),
               .initial_state = address_of<float>(inputs.initial_state),
               .records = address_of(records)} {}

  DeltaRule::Inputs inputs;
  cuda::delta::Params params;
};

}  // namespace

void DeltaRule::forward_cuda(const Call& call, const Outputs& outputs) {
  const LaunchScope scope(call.key);
  const DeltaOperands operands(call, outputs.records);
  cuda::delta::forward(delta_kernels(call.key.device()),
                       {operands.params, heads_view(outputs.output), address_of<float>(outputs.final_state)},
                       scope.stream());
}

void DeltaRule::backward_cuda(const Call& call, const Outputs& outputs, const Outputs& incoming,
                              const Inputs& gradients) {
  const LaunchScope scope(call.key);
  const DeltaOperands operands(call, outputs.records);
  const at::Tensor grad_output =
      incoming.output.defined() ? with_aligned_rows(incoming.output) : call.value.new_zeros(call.value.sizes());
  const at::Tensor grad_final_state = dense_state(incoming.final_state);
  // The kernels write these five whether or not they are wanted.
  const auto target = [](const at::Tensor& wanted, const at::Tensor& input) {
    return wanted.defined() ? wanted : empty_contiguous(input);
  };
  const Inputs targets{target(gradients.query, call.query), target(gradients.key, call.key),
                       target(gradients.value, call.value), target(gradients.log_decay, call.log_decay),
                       target(gradients.beta, call.beta)};
  const c10::DataPtr workspace = scratch<std::byte>(cuda::delta::workspace_bytes(operands.params));
  cuda::delta::backward(delta_kernels(call.key.device()),
                        {operands.params, heads_view(grad_output), address_of<float>(grad_final_state),
                         views_of(targets), address_of<float>(gradients.initial_state), workspace.get()},
                        scope.stream());
  if (!call.normalizes_ahead()) return;
  for (const auto& [heads, gradient] : {std::pair{call.query, gradients.query}, {call.key, gradients.key}}) {
    if (!gradient.defined()) continue;
    Rotary::backward(unit_length_norm(heads), Rotary::Outputs{}, Rotary::Outputs{gradient}, Rotary::Inputs{gradient});
  }
}

}  // namespace heddle::backends
