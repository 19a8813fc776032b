#pragma once

// The layers, the initialization and the handling of checkpoints that the families share.

#include <ATen/autocast_mode.h>
#include <heddle/heddle.h>
#include <heddle/models/adapter.h>

namespace heddle::models {

/// Frozen embeddings may have 16 bits, but under autocast the residual stream is float32.
inline torch::Tensor as_residual(const torch::Tensor& embedded) {
  return at::autocast::is_autocast_enabled(embedded.device().type()) ? embedded.to(torch::kFloat) : embedded;
}

/// Initializes a module as Hugging Face does, with small normal weights and zero biases. Adapters and the tensors of
/// expressions stay as they are.
inline void initialize(torch::nn::Module& module, double deviation) {
  const torch::NoGradGuard no_grad;
  for (const auto& parameter : module.named_parameters()) {
    const bool has_own_start =
        is_adapter_weight(parameter.key()) || parameter.key().find(".tensor_") != std::string::npos;
    if (parameter->dim() >= 2 && parameter->is_floating_point() && !has_own_start) parameter->normal_(0, deviation);
    if (parameter.key().ends_with(".bias")) parameter->zero_();
  }
  for (const auto& [prefix, layer] : quantized_layers(module)) {
    const std::array sizes{layer->weight.size(0), layer->options.in_features()};
    layer->set_weight(torch::empty(sizes, layer->weight.device()).normal_(0, deviation));
  }
}

}  // namespace heddle::models
