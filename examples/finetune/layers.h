#pragma once

// What the example models share.

#include <heddle/core/yaml_fields.h>
#include <heddle/training/activation_checkpoint.h>
#include <torch/nn/module.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

namespace heddle::finetune {

inline torch::nn::LayerNorm layer_norm(int64_t width, double eps) {
  return torch::nn::LayerNorm(torch::nn::LayerNormOptions({width}).eps(eps));
}

/// `block(x)`, which the backward pass runs again if `is_checkpointed`.
inline torch::Tensor run_block(bool is_checkpointed, const std::function<torch::Tensor(const torch::Tensor&)>& block,
                               const torch::Tensor& x) {
  return is_checkpointed ? checkpoint_activations(block, x) : block(x);
}

/// GPT-2's and BERT's initialization: small normal weights and zero biases.
inline void initialize(torch::nn::Module& module) {
  const torch::NoGradGuard no_grad;
  for (const auto& parameter : module.named_parameters()) {
    if (parameter->dim() >= 2) parameter->normal_(0, 0.02);
    if (parameter.key().ends_with("bias")) parameter->zero_();
  }
}

inline void describe_size(yaml::Fields& fields, const std::string& key, int64_t& value) {
  fields.optional(key, value);
  fields.check(value > 0, key, "must be positive");
}

inline void describe_rate(yaml::Fields& fields, const std::string& key, double& value) {
  fields.optional(key, value);
  fields.check(value >= 0 && value < 1, key, "must be in [0, 1)");
}

/// The `attention` section of a model whose blocks add attention's output to their input.
template <typename Options>
void describe_attention(yaml::Fields& model, Options& options) {
  const bool causal = options.causal();
  model.section("attention", [&](yaml::Fields& fields) {
    describe(fields, options);
    fields.check(options.causal() == causal, "causal",
                 causal ? "must be true in a language model" : "must be false in an encoder");
    fields.check(options.output_projection(), "output_projection", "must be true in this model");
  });
}

/// The key paths of the attention options that shape its weights, after `others`.
inline std::vector<std::string> with_attention_shapes(std::vector<std::string> others) {
  for (const std::string key : {"embed_dim", "num_heads", "num_kv_heads", "head_dim", "bias"}) {
    others.push_back("attention." + key);
  }
  return others;
}

/// Whether Hugging Face's own GPT-2 and BERT compute this attention.
template <typename Options>
bool is_standard(const Options& options) {
  return options.num_kv_heads().value_or(options.num_heads()) == options.num_heads() && !options.head_dim() &&
         options.bias() && !options.scale() && options.window_left() == -1 && options.window_right() == -1 &&
         options.softcap() == 0;
}

inline constexpr const char* kNotStandard =
    "Hugging Face's model lacks some of these attention options: load the weights with this run's config.yaml.\n";

}  // namespace heddle::finetune
