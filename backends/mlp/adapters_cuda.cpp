#include <heddle/backends/gemm/float8_cuda.h>
#include <heddle/backends/gemm/gemm.h>
#include <heddle/backends/mlp/adapters.h>
#include <heddle/backends/runtime/kernels_cuda.h>
#include <heddle/cuda/mlp/adapters.h>

#include <utility>

namespace heddle::backends::mlp {
namespace {

// `matrix` is [width, rank].
cuda::mlp::AdapterWeight adapter_weight(const at::Tensor& matrix) {
  return {address_of(matrix), matrix.scalar_type() == at::kFloat, matrix.stride(0), matrix.stride(1),
          static_cast<int>(matrix.size(1))};
}

cuda::mlp::AdapterParams adapter_params(const Mlp::Call& call, const Mlp::Outputs& outputs) {
  const at::Tensor hidden = as_matrix(outputs.expanded.output);
  const int64_t width = hidden.size(1) / 2;
  const int64_t rank = call.expand.lora_b.size(1) / 2;
  const auto block = [&](int64_t part) {
    return call.expand.lora_b.narrow(0, part * width, width).narrow(1, part * rank, rank);
  };
  return {{.type = element_type(hidden),
           .function = static_cast<cuda::mlp::Function>(call.function),
           .is_gated = true,
           .rows = hidden.size(0),
           .width = width,
           .input = address_of(hidden)},
          adapter_weight(block(0)),
          adapter_weight(block(1)),
          adapter_weight(call.contract.lora_a.t()),
          address_of(outputs.expanded.low_rank)};
}

at::Tensor like_activation(const at::Tensor& hidden) { return hidden.narrow(-1, 0, hidden.size(-1) / 2); }

at::Tensor empty_parts(int64_t count, const at::Tensor& like) {
  return like.new_empty({count, like.numel()}, at::kFloat);
}

void sum_parts(const at::Tensor& parts, const at::Tensor& sum) {
  if (sum.defined()) gemm::sum_rows(parts, sum.view(-1));
}

}  // namespace

void forward_with_adapters_cuda(const Mlp::Call& call, const Mlp::Outputs& outputs) {
  const LaunchScope scope(call.input);
  Linear::forward({{call.input, call.expand}}, outputs.expanded);
  const bool is_float8 = call.contract.float8.is_on;
  // The kernel also does the one product that would read the activation in floats.
  const at::Tensor shape = like_activation(outputs.expanded.output);
  Linear::Call second{{is_float8 ? stand_in_for(shape) : empty_contiguous(shape), call.contract}};
  {
    cuda::mlp::AdapterParams params = adapter_params(call, outputs);
    const cuda::mlp::AdapterPartition partition(params.rows, params.width, /*is_backward=*/false);
    const at::Tensor projections = empty_parts(partition.strips, outputs.contracted.low_rank);
    params.projections = address_of<float>(projections);
    if (is_float8) {
      second.layer.float8.input.plain = Linear::empty_float8_input(second, outputs.contracted);
      const auto& [values, scales] = second.layer.float8.input.plain;
      const c10::DataPtr strip_scales = scratch<float>(params.rows * partition.strips);
      cuda::mlp::adapters_forward_to_float8(params, partition, {address_of(values), address_of<float>(scales)},
                                            static_cast<float*>(strip_scales.get()), scope.stream());
    } else {
      params.output = address_of(second.input);
      cuda::mlp::activate_with_adapters(params, partition, scope.stream());
    }
    sum_parts(projections, outputs.contracted.low_rank);
  }
  Linear::forward(second, outputs.contracted, {.has_low_rank = true});
}

void backward_with_adapters_cuda(const Mlp::Call& call, const Mlp::Outputs& outputs, const at::Tensor& gradient,
                                 const Mlp::Inputs& gradients) {
  const LaunchScope scope(gradient);
  const at::Tensor& hidden = outputs.expanded.output;
  Linear::Inputs of_first{gradients.input, gradients.expand};
  of_first.layer.lora_b.reset();
  // The kernel does the rest of the work that needs the hidden gradient in floats.
  const auto float8 =
      gradients.input.defined() ? LinearBackward::empty_float8_copies(call.expand, hidden, of_first) : std::nullopt;
  const at::Tensor grad_hidden = float8 ? at::Tensor() : empty_contiguous(hidden);
  const at::Tensor grad_low_rank = as_matrix(empty_contiguous(outputs.expanded.low_rank));
  {
    const at::Tensor grad_activated = empty_contiguous(like_activation(hidden));
    const LinearBackward second(call.contract, outputs.contracted, {grad_activated, gradients.contract}, gradient);
    second.write_input_gradient({}, /*adds_update=*/false);

    cuda::mlp::AdapterParams params = adapter_params(call, outputs);
    const cuda::mlp::AdapterPartition partition(params.rows, params.width, /*is_backward=*/true);
    const at::Tensor projections = empty_parts(partition.strips, grad_low_rank);
    const at::Tensor grad_b = empty_parts(partition.stretches, call.expand.lora_b);
    const at::Tensor grad_a = empty_parts(partition.stretches, call.contract.lora_a);
    params.grad_output = address_of(grad_activated);
    params.grad_input = address_of(grad_hidden);
    params.grad_low_rank = address_of(second.grad_low_rank());
    params.projections = address_of<float>(projections);
    params.grad_b = address_of<float>(grad_b);
    params.grad_a = address_of<float>(grad_a);
    if (float8) {
      const gemm::PartialSums grad_bias(std::exchange(of_first.layer.bias, {}), partition.stretches);
      gemm::Float8Launch launch(as_matrix(hidden), *float8);
      launch.copies.partial_sums = grad_bias.address();
      cuda::mlp::adapters_backward_to_float8(params, partition, launch.copies, scope.stream());
      grad_bias.add_up();
    } else {
      cuda::mlp::activate_with_adapters(params, partition, scope.stream());
    }
    sum_parts(projections, grad_low_rank);
    sum_parts(grad_b, gradients.expand.lora_b);
    sum_parts(grad_a, gradients.contract.lora_a);
  }
  const LinearBackward first(call.expand, outputs.expanded, of_first, grad_hidden, {float8, grad_low_rank});
  first.write_weight_gradients(call.input, {});
  first.write_input_gradient();
}

}  // namespace heddle::backends::mlp
