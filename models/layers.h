#pragma once

// What the families share in building their layers.

#include <ATen/autocast_mode.h>
#include <heddle/heddle.h>
#include <heddle/models/adapter.h>
#include <torch/types.h>

#include <algorithm>

namespace heddle::models {

/// Frozen embeddings may have 16 bits, but under autocast the residual stream is float32.
inline torch::Tensor as_residual(const torch::Tensor& embedded) {
  return at::autocast::is_autocast_enabled(embedded.device().type()) ? embedded.to(torch::kFloat) : embedded;
}

/// Bounds one side of attention's window, which is unbounded while it is negative.
inline void limit_window(int64_t& side, int64_t keys) { side = side < 0 ? keys : std::min(side, keys); }

/// Returns the footprint of `layers` transformer blocks.
template <typename Options>
Footprint blocks_footprint(const Options& attention, int64_t layers, int64_t mlp_width) {
  const auto width = static_cast<double>(attention.embed_dim());
  const int64_t head_dim = attention.head_dim().value_or(attention.embed_dim() / attention.num_heads());
  const int64_t heads = attention.num_heads() + attention.num_kv_heads().value_or(attention.num_heads());
  // Q, K, V and the context have this many channels together with the MLP's two hidden tensors.
  const auto channels = static_cast<double>(2 * ((heads * head_dim) + mlp_width));
  return {.parameters = static_cast<double>(layers) * width * channels};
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
