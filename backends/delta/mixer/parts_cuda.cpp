#include <heddle/backends/delta/mixer/parts.h>
#include <heddle/backends/gemm/float8_cuda.h>
#include <heddle/backends/gemm/partial_sums.h>
#include <heddle/backends/runtime/kernels_cuda.h>
#include <heddle/cuda/delta/mixer/launch.h>

namespace heddle::backends {
namespace {

cuda::delta::ConvolutionParams convolution_params(const CausalConvolution::Call& call, const at::Tensor& output = {}) {
  return {.type = element_type(call.input),
          .tokens = static_cast<int>(call.input.size(0)),
          .channels = static_cast<int>(call.input.size(1)),
          .length = static_cast<int>(call.length),
          .cu_seqlens = address_of<int32_t>(call.cu_seqlens),
          .sequences = call.cu_seqlens.defined() ? static_cast<int>(call.cu_seqlens.size(0) - 1) : 0,
          .input = address_of(call.input),
          .input_stride = call.input.stride(0),
          .weight = address_of<float>(call.weight),
          .output = address_of(output)};
}

cuda::delta::GateParams delta_gate_params(const DeltaGates::Call& call, const DeltaGates::Outputs& outputs = {}) {
  return {.type = element_type(call.input),
          .tokens = call.input.size(0),
          .heads = static_cast<int>(call.a_log.size(0)),
          .input = address_of(call.input),
          .a_log = address_of<float>(call.a_log),
          .dt_bias = address_of<float>(call.dt_bias),
          .log_decay = address_of<float>(outputs.log_decay),
          .beta = address_of<float>(outputs.beta)};
}

cuda::delta::GatedNormParams gated_norm_params(const GatedNorm::Call& call, const at::Tensor& output = {}) {
  return {.type = element_type(call.input),
          .tokens = static_cast<int>(call.input.size(0)),
          .heads = static_cast<int>(call.input.size(1) / call.weight.size(0)),
          .width = static_cast<int>(call.weight.size(0)),
          .epsilon = static_cast<float>(call.epsilon),
          .input = address_of(call.input),
          .gate = address_of(call.gate),
          .gate_stride = call.gate.stride(0),
          .weight = address_of<float>(call.weight),
          .output = address_of(output)};
}

}  // namespace

void CausalConvolution::forward_cuda(const Call& call, const Outputs& outputs) {
  const LaunchScope scope(call.input);
  cuda::delta::forward(convolution_params(call, outputs.output), scope.stream());
}

void CausalConvolution::backward_cuda(const Call& call, const Outputs& /*outputs*/, const Outputs& incoming,
                                      const Inputs& gradients) {
  const LaunchScope scope(call.input);
  const cuda::delta::ConvolutionParams params = convolution_params(call);
  const gemm::PartialSums weight(gradients.weight, cuda::delta::partial_rows(params));
  cuda::delta::backward(params,
                        {.output = address_of(incoming.output),
                         .input = address_of(gradients.input),
                         .input_stride = gradients.input.stride(0),
                         .weight_sums = weight.address()},
                        scope.stream());
  weight.add_up();
}

void DeltaGates::forward_cuda(const Call& call, const Outputs& outputs) {
  const LaunchScope scope(call.input);
  cuda::delta::forward(delta_gate_params(call, outputs), scope.stream());
}

void DeltaGates::backward_cuda(const Call& call, const Outputs& /*outputs*/, const Outputs& incoming,
                               const Inputs& gradients) {
  const LaunchScope scope(call.input);
  const cuda::delta::GateParams params = delta_gate_params(call);
  const gemm::PartialSums a_log(gradients.a_log, cuda::delta::partial_rows(params));
  const gemm::PartialSums dt_bias(gradients.dt_bias, cuda::delta::partial_rows(params));
  cuda::delta::backward(params,
                        {.log_decay = address_of<float>(incoming.log_decay),
                         .beta = address_of<float>(incoming.beta),
                         .input = address_of(gradients.input),
                         .a_log_sums = a_log.address(),
                         .dt_bias_sums = dt_bias.address()},
                        scope.stream());
  a_log.add_up();
  dt_bias.add_up();
}

void GatedNorm::forward_cuda(const Call& call, const Outputs& outputs) {
  const LaunchScope scope(call.input);
  cuda::delta::forward(gated_norm_params(call, outputs.output), scope.stream());
}

bool GatedNorm::forward_to_float8_cuda(const Call& call, const at::Tensor& output, const gemm::Float8Copies& copies) {
  if (!suits_kernels(call) || !gemm::suits_float8_kernels(call.input)) return false;
  const LaunchScope scope(call.input);
  cuda::delta::forward_to_float8(gated_norm_params(call, is_stand_in(output) ? at::Tensor() : output),
                                 gemm::Float8Launch(call.input, copies).copies, scope.stream());
  return true;
}

void GatedNorm::backward_cuda(const Call& call, const Outputs& /*outputs*/, const Outputs& incoming,
                              const Inputs& gradients) {
  const LaunchScope scope(call.input);
  const cuda::delta::GatedNormParams params = gated_norm_params(call);
  const gemm::PartialSums weight(gradients.weight, cuda::delta::partial_rows(params));
  cuda::delta::backward(params,
                        {.output = address_of(incoming.output),
                         .input = address_of(gradients.input),
                         .gate = address_of(gradients.gate),
                         .gate_stride = gradients.gate.stride(0),
                         .weight_sums = weight.address()},
                        scope.stream());
  weight.add_up();
}

}  // namespace heddle::backends
