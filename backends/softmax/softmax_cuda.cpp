#include <ATen/ExpandUtils.h>
#include <heddle/backends/attention/aten/scores.h>
#include <heddle/backends/runtime/kernels_cuda.h>
#include <heddle/backends/softmax/softmax.h>
#include <heddle/cuda/softmax/launch.h>

#include <algorithm>

namespace heddle::backends {
namespace {

at::Tensor aligned_rows(const at::Tensor& tensor) {
  const bool fits = tensor.is_contiguous() && is_aligned(tensor, cuda::softmax::kAlignment);
  return fits ? tensor : tensor.clone(at::MemoryFormat::Contiguous);
}

at::Tensor readable_mask(const at::Tensor& mask, at::ScalarType type) {
  if (!mask.defined() || mask.scalar_type() == at::kBool || mask.scalar_type() == at::kFloat ||
      mask.scalar_type() == type) {
    return mask;
  }
  return mask.to(at::kFloat).masked_fill_(hidden_by(mask), -kInfinity);
}

// `wide` is the input or the incoming gradient. `keeps` is dropout's mask, if the kernel is to apply it.
cuda::softmax::Problem softmax_problem(const Softmax::Call& call, const at::Tensor& output, const at::Tensor& wide,
                                       const at::Tensor& drawn_mask) {
  const auto size = [&](int64_t axis) { return output.dim() < -axis ? 1 : static_cast<int>(output.size(axis)); };
  return {.lines = output.numel() / size(-1),
          .heads = size(-3),
          .rows = size(-2),
          .columns = size(-1),
          .type = element_type(output),
          .wide_type = element_type(wide),
          .causal = call.causal,
          .log = call.log,
          .may_cluster = !WithoutHopper::is_active(),
          .scale = static_cast<float>(call.scale),
          .keep_scale = drawn_mask.defined() ? static_cast<float>(cuda::dropout::keep_scale(call.dropout_p)) : 1,
          .output = address_of(output),
          .dropout_mask = address_of<bool>(drawn_mask)};
}

}  // namespace

bool Softmax::suits_kernels(const Call& call) {
  return backends::suits_kernels(call.input) &&
         std::ranges::max(four_axes(call.input).sizes()) <= cuda::softmax::kMaxSize;
}

void Softmax::forward_cuda(const Call& call, const Outputs& outputs) {
  const LaunchScope scope(call.input);
  const at::Tensor input = aligned_rows(call.input);
  const at::Tensor mask = readable_mask(call.mask, outputs.output.scalar_type());
  cuda::softmax::ForwardParams params{softmax_problem(call, outputs.output, input, outputs.dropout_mask)};
  params.input = address_of(input);
  params.mask = heads_view(mask);
  if (mask.defined()) params.mask_type = element_type(mask);
  params.seed = address_of<int64_t>(call.dropout_seed);
  params.threshold = cuda::dropout::Threshold::for_rate(call.dropout_p);
  params.dropped = address_of(outputs.dropped);
  cuda::softmax::forward(params, scope.stream());
}

void Softmax::backward_cuda(const Call& call, const Outputs& outputs, const Outputs& incoming,
                            const Inputs& gradients) {
  const LaunchScope scope(outputs.output);
  // The kernel takes one incoming gradient, from before or after dropout.
  const bool drops = !incoming.output.defined();
  const at::Tensor gradient = aligned_rows(drops ? incoming.dropped : total(call, outputs, incoming));
  const at::Tensor grad_input = gradients.input.defined() ? gradients.input : empty_contiguous(outputs.output);
  // Under `vmap`, even the forward pass's own results come back as slices of larger tensors.
  const at::Tensor output = aligned_rows(outputs.output);
  const at::Tensor drawn_mask =
      drops && outputs.dropout_mask.defined() ? aligned_rows(outputs.dropout_mask) : at::Tensor();
  cuda::softmax::BackwardParams params{softmax_problem(call, output, gradient, drawn_mask)};
  params.grad_output = address_of(gradient);
  params.grad_input = address_of(grad_input);
  // The mask's gradient is the input's before the scale.
  if (gradients.mask.defined()) params.scale = 1;
  cuda::softmax::backward(params, scope.stream());
  if (!gradients.mask.defined()) return;
  gradients.mask.copy_(at::sum_to(four_axes(grad_input).to(at::kFloat), gradients.mask.sizes()));
  grad_input.mul_(call.scale);
}

}  // namespace heddle::backends
