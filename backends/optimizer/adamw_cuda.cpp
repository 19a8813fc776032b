#include <heddle/backends/gemm/narrow_copy.h>
#include <heddle/backends/optimizer/adamw.h>
#include <heddle/backends/runtime/kernels_cuda.h>
#include <heddle/cuda/optimizer/launch.h>

#include <cmath>
#include <map>

namespace heddle::backends::adamw {

at::Tensor sum_squares_cuda(const std::vector<at::Tensor>& gradients, double unscale) {
  const LaunchScope scope(gradients.front());
  std::vector<cuda::optimizer::Parameter> parameters;
  parameters.reserve(gradients.size());
  for (const at::Tensor& gradient : gradients) parameters.push_back({gradient.numel(), address_of<float>(gradient)});
  const at::Tensor parts = gradients.front().new_empty({cuda::optimizer::count_blocks(parameters)});
  cuda::optimizer::sum_squares(parameters, static_cast<float>(unscale), address_of<float>(parts), scope.stream());
  return parts.sum();
}

void update_cuda(const Batch& batch, const Scaling& scaling) {
  const at::Tensor& first = batch.parameters.front().values;
  const LaunchScope scope(first);
  std::map<cuda::ElementType, std::vector<cuda::optimizer::Parameter>> by_narrow_type;
  for (const Parameter& parameter : batch.parameters) {
    const at::Tensor copy = gemm::narrow_copy_of(parameter.values);
    by_narrow_type[copy.defined() ? element_type(copy) : cuda::ElementType::kBFloat16].push_back(
        {parameter.values.numel(), address_of<float>(parameter.gradient), address_of<float>(parameter.values),
         address_of<float>(parameter.average), address_of<float>(parameter.square), address_of(copy)});
  }
  const auto real = [](double value) { return static_cast<float>(value); };
  const auto correction = [&](double beta) { return 1 - std::pow(beta, batch.step); };
  const at::Tensor norm = scaling.norm.defined() ? scaling.norm.to(first.options()) : scaling.norm;
  for (const auto& [type, parameters] : by_narrow_type) {
    cuda::optimizer::update(parameters,
                            {.decay = real(batch.learning_rate * batch.weight_decay),
                             .step_size = real(batch.learning_rate / correction(batch.beta1)),
                             .square_correction = real(std::sqrt(correction(batch.beta2))),
                             .average_rate = real(1 - batch.beta1),
                             .square_rate = real(1 - batch.beta2),
                             .epsilon = real(batch.epsilon),
                             .unscale = real(scaling.unscale),
                             .norm = address_of<float>(norm),
                             .max_norm = real(scaling.max_norm),
                             .narrow_type = type},
                            scope.stream());
  }
}

}  // namespace heddle::backends::adamw
