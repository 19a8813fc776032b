#pragma once

// The projections inside the modules.

#include <heddle/modules/lora.h>
#include <torch/nn/modules/linear.h>

namespace heddle::modules {

/// Returns a layer with nn::Linear's initial weights, which are drawn on the placement's device and in its type.
inline torch::nn::Linear make_linear(int64_t inputs, int64_t outputs, bool bias, const at::TensorOptions& placement) {
  const auto options = torch::nn::LinearOptions(inputs, outputs).bias(bias);
  if (!placement.has_device() && !placement.has_dtype()) return torch::nn::Linear(options);
  torch::nn::Linear linear(torch::nn::LinearOptions(1, 1).bias(bias));
  linear->options = options;
  linear->weight.set_data(at::empty({outputs, inputs}, placement));
  if (bias) linear->bias.set_data(at::empty({outputs}, placement));
  linear->reset_parameters();
  return linear;
}

/// `name` is the layer's among the parts of `lora`, which may be empty.
inline LinearWeights weights_of(const torch::nn::Linear& linear, const Lora& lora, const std::string& name) {
  return {linear->weight, linear->bias, lora ? lora->update_of(name) : LoraWeights()};
}

}  // namespace heddle::modules
