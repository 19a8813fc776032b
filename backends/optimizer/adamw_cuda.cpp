#include <heddle/backends/optimizer/adamw.h>
#include <heddle/backends/runtime/kernels_cuda.h>
#include <heddle/cuda/optimizer/launch.h>

#include <cmath>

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

void update_cuda(const Group& group, const Scaling& scaling) {
  const at::Tensor& first = group.parameters.front().values;
  const LaunchScope scope(first);
  std::vector<cuda::optimizer::Parameter> parameters;
  parameters.reserve(group.parameters.size());
  for (const Parameter& parameter : group.parameters) {
    parameters.push_back({parameter.values.numel(), address_of<float>(parameter.gradient),
                          address_of<float>(parameter.values), address_of<float>(parameter.exp_avg),
                          address_of<float>(parameter.exp_avg_sq)});
  }
  const auto real = [](double value) { return static_cast<float>(value); };
  const auto correction = [&](double beta) { return 1 - std::pow(beta, group.step); };
  const at::Tensor norm = scaling.norm.defined() ? scaling.norm.to(first.options()) : scaling.norm;
  cuda::optimizer::update(parameters,
                          {.decay = real(group.learning_rate * group.weight_decay),
                           .step_size = real(group.learning_rate / correction(group.beta1)),
                           .bias_correction2_sqrt = real(std::sqrt(correction(group.beta2))),
                           .one_minus_beta1 = real(1 - group.beta1),
                           .one_minus_beta2 = real(1 - group.beta2),
                           .epsilon = real(group.epsilon),
                           .unscale = real(scaling.unscale),
                           .norm = address_of<float>(norm),
                           .max_norm = real(scaling.max_norm)},
                          scope.stream());
}

}  // namespace heddle::backends::adamw
