#include <heddle/backends/gate/gate.h>
#include <heddle/backends/runtime/kernels_cuda.h>
#include <heddle/core/attention/heads.h>
#include <heddle/cuda/gate/launch.h>

#include <algorithm>

namespace heddle::backends {
namespace {

void launch_gate(const Gate::Call& call, const at::Tensor& output, const at::Tensor& incoming = {},
                 const at::Tensor& grad_gate = {}) {
  const LaunchScope scope(call.input);
  const at::Tensor input = with_dense_rows(call.input);
  const at::Tensor gate = with_dense_rows(call.gate);
  const at::Tensor grad_output = incoming.defined() ? with_dense_rows(incoming) : incoming;
  const int64_t vector = cuda::gate::kVectorBytes / input.element_size();
  const auto is_aligned = [&](const at::Tensor& heads) {
    return !heads.defined() || (heads.size(3) % vector == 0 && has_aligned_rows(heads, vector));
  };
  cuda::gate::apply(
      {.type = element_type(input),
       .is_aligned = std::ranges::all_of(std::array{input, gate, output, grad_output, grad_gate}, is_aligned),
       .input = heads_view(input),
       .gate = heads_view(gate),
       .output = heads_view(output),
       .grad_output = heads_view(grad_output),
       .grad_gate = heads_view(grad_gate)},
      scope.stream());
}

}  // namespace

void Gate::forward_cuda(const Call& call, const Outputs& outputs) { launch_gate(call, outputs.output); }

void Gate::backward_cuda(const Call& call, const Outputs& /*outputs*/, const Outputs& incoming,
                         const Inputs& gradients) {
  const auto or_scratch = [&](const at::Tensor& gradient) {
    return gradient.defined() ? gradient : empty_contiguous(call.input);
  };
  launch_gate(call, or_scratch(gradients.input), incoming.output, or_scratch(gradients.gate));
}

}  // namespace heddle::backends
