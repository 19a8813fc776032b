#include <heddle/backends/gate/gate.h>
#include <heddle/backends/gemm/float8_cuda.h>
#include <heddle/backends/runtime/kernels_cuda.h>
#include <heddle/core/attention/heads.h>
#include <heddle/cuda/gate/launch.h>

#include <algorithm>

namespace heddle::backends {
namespace {

bool has_gate_vectors(const at::Tensor& heads) {
  if (!heads.defined()) return true;
  const int64_t vector = cuda::gate::kVectorBytes / heads.element_size();
  return heads.size(3) % vector == 0 && has_aligned_rows(heads, vector);
}

void launch_gate(const Gate::Call& call, const at::Tensor& output, const at::Tensor& incoming = {},
                 const at::Tensor& grad_gate = {}) {
  const LaunchScope scope(call.input);
  const at::Tensor input = with_dense_rows(call.input);
  const at::Tensor gate = with_dense_rows(call.gate);
  const at::Tensor grad_output = incoming.defined() ? with_dense_rows(incoming) : incoming;
  cuda::gate::apply(
      {.type = element_type(input),
       .is_aligned = std::ranges::all_of(std::array{input, gate, output, grad_output, grad_gate}, has_gate_vectors),
       .input = heads_view(input),
       .gate = heads_view(gate),
       .output = heads_view(output),
       .grad_output = heads_view(grad_output),
       .grad_gate = heads_view(grad_gate)},
      scope.stream());
}

}  // namespace

void Gate::forward_cuda(const Call& call, const Outputs& outputs) { launch_gate(call, outputs.output); }

bool Gate::forward_to_float8_cuda(const Call& call, const at::Tensor& merged, const gemm::Float8Copies& copies) {
  const auto as_one_sequence = [](const at::Tensor& heads) {
    return heads.transpose(1, 2).flatten(0, 1).transpose(0, 1).unsqueeze(0);
  };
  const at::Tensor input = as_one_sequence(call.input);
  const at::Tensor gate = as_one_sequence(call.gate);
  if (!gemm::suits_float8_kernels(copies.plain.values) || !has_gate_vectors(input) || !has_gate_vectors(gate))
    return false;
  const LaunchScope scope(input);
  cuda::gate::apply_to_float8({.input = heads_view(input),
                               .gate = heads_view(gate),
                               .output = {is_stand_in(merged) ? nullptr : address_of(merged)}},
                              gemm::Float8Launch(copies.plain.values, copies).copies, scope.stream());
  return true;
}

void Gate::backward_cuda(const Call& call, const Outputs& /*outputs*/, const Outputs& incoming,
                         const Inputs& gradients) {
  const auto or_scratch = [&](const at::Tensor& gradient) {
    return gradient.defined() ? gradient : empty_contiguous(call.input);
  };
  launch_gate(call, or_scratch(gradients.input), incoming.output, or_scratch(gradients.gate));
}

}  // namespace heddle::backends
