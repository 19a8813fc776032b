#include <heddle/backends/gemm/float8_cuda.h>
#include <heddle/backends/gemm/gemm.h>
#include <heddle/backends/rotary/rotary.h>
#include <heddle/backends/runtime/kernels_cuda.h>
#include <heddle/core/attention/heads.h>
#include <heddle/cuda/rotary/launch.h>

namespace heddle::backends {
namespace {

/// A call's inputs as the kernels read them.
struct RotaryOperands {
  explicit RotaryOperands(const Rotary::Call& call)
      : input(with_dense_rows(call.input)),
        weight(call.weight.defined() ? call.weight.to(at::kFloat).contiguous() : call.weight),
        params{.type = element_type(input),
               .input = heads_view(input),
               .weight = address_of<float>(weight),
               .weight_offset = static_cast<float>(call.weight_offset),
               .epsilon = static_cast<float>(call.epsilon),
               .cos = heads_view(call.cos),
               .sin = heads_view(call.sin),
               .interleaved = call.interleaved} {}

  at::Tensor input;
  at::Tensor weight;
  cuda::rotary::Params params;
};

}  // namespace

void Rotary::forward_cuda(const Call& call, const Outputs& outputs) {
  const LaunchScope scope(call.input);
  RotaryOperands operands(call);
  operands.params.output = heads_view(outputs.output);
  cuda::rotary::forward(operands.params, scope.stream());
}

void Rotary::backward_cuda(const Call& call, const Outputs& /*outputs*/, const Outputs& incoming,
                           const Inputs& gradients) {
  const LaunchScope scope(call.input);
  const RotaryOperands operands(call);
  const at::Tensor grad_output = with_dense_rows(incoming.output);
  const at::Tensor grad_input = gradients.input.defined() ? gradients.input : empty_contiguous(call.input);
  cuda::rotary::BackwardParams params{operands.params, heads_view(grad_output)};
  params.output = heads_view(grad_input);
  at::Tensor partial_sums;
  if (gradients.weight.defined()) {
    partial_sums = operands.weight.new_empty({cuda::rotary::backward_blocks(params.input), params.input.columns});
  }
  params.partial_sums = address_of<float>(partial_sums);
  cuda::rotary::backward(params, scope.stream());
  if (partial_sums.defined()) gemm::sum_rows(partial_sums, gradients.weight);
}

void Rotary::backward_to_float8_cuda(const Call& call, int64_t rotated_heads, const at::Tensor& floats,
                                     const gemm::Float8Copies& copies) {
  const LaunchScope scope(call.input);
  RotaryOperands operands(call);
  if (floats.defined()) operands.params.output = heads_view(split_heads(floats, call.input.size(1)));
  const gemm::Float8Launch launch(as_matrix(merge_heads(call.input)), copies);
  cuda::rotary::backward_to_float8(operands.params, static_cast<int>(rotated_heads), launch.copies, scope.stream());
}

}  // namespace heddle::backends
