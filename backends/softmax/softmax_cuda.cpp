#include <heddle/backends/attention/aten/scores.h>
#include <heddle/backends/runtime/kernels.h>
#include <heddle/backends/runtime/kernels_cuda.h>
#include <heddle/backends/softmax/softmax.h>
#include <heddle/cuda/softmax/launch.h>

#include <algorithm>

namespace heddle::backends::softmax {
namespace {

namespace kernels = cuda::softmax;

at::Tensor readable(const at::Tensor& tensor) {
  const bool fits =
      tensor.is_contiguous() && reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kernels::kAlignment == 0;
  return fits ? tensor : tensor.clone(at::MemoryFormat::Contiguous);
}

at::Tensor readable_mask(const at::Tensor& mask, at::ScalarType type) {
  if (!mask.defined() || mask.scalar_type() == at::kBool || mask.scalar_type() == at::kFloat ||
      mask.scalar_type() == type) {
    return mask;
  }
  return mask.to(at::kFloat).masked_fill_(hidden_by(mask), -kInfinity);
}

kernels::Problem problem_of(const Settings& settings, const Result& result, const at::Tensor& wide) {
  const at::Tensor& output = result.output;
  return {.lines = output.numel() / output.size(3),
          .heads = static_cast<int>(output.size(1)),
          .rows = static_cast<int>(output.size(2)),
          .columns = static_cast<int>(output.size(3)),
          .type = element_type(output),
          .wide_type = element_type(wide),
          .causal = settings.causal,
          .log = settings.log,
          .may_cluster = !WithoutHopper::is_active(),
          .scale = static_cast<float>(settings.scale),
          .keep_scale = result.keeps.defined() ? static_cast<float>(cuda::dropout::keep_scale(settings.dropout_p)) : 1,
          .output = address_of(output),
          .keeps = address_of<bool>(result.keeps)};
}

}  // namespace

bool suits_cuda(const at::Tensor& output) {
  return suits_kernels(output) && std::ranges::max(output.sizes()) <= kernels::kMaxSize;
}

void forward_cuda(const Call& call, const Result& result) {
  const LaunchScope scope(call.input);
  const at::Tensor input = readable(call.input);
  const at::Tensor mask = readable_mask(call.mask, result.output.scalar_type());
  kernels::ForwardParams params{problem_of(call, result, input)};
  params.input = address_of(input);
  params.mask = heads_view(mask);
  if (mask.defined()) params.mask_type = element_type(mask);
  params.seed = address_of<int64_t>(call.dropout_seed);
  params.threshold = cuda::dropout::Threshold::for_rate(call.dropout_p);
  params.dropped = address_of(result.dropped);
  kernels::forward(params, scope.stream());
}

void backward_cuda(const Settings& settings, const Result& result, const at::Tensor& incoming,
                   const at::Tensor& grad_input) {
  const LaunchScope scope(incoming);
  const at::Tensor gradient = readable(incoming);
  kernels::BackwardParams params{problem_of(settings, result, gradient)};
  params.grad_output = address_of(gradient);
  params.grad_input = address_of(grad_input);
  kernels::backward(params, scope.stream());
}

}  // namespace heddle::backends::softmax
