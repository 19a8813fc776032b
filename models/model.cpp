#include <heddle/heddle.h>
#include <heddle/models/adapter.h>
#include <heddle/models/model.h>
#include <torch/torch.h>

namespace heddle::models {

void Model::load_pretrained(const LazyTensors& checkpoint) {
  LazyTensors tensors = in_current_form(checkpoint);
  for (const auto& [name, tensor] : export_weights(*this, weight_rules)) {
    if (is_adapter_weight(name)) tensors.emplace(name, tensor);
  }
  stream_weights(*this, tensors, weight_rules);
}

void Model::place(const BuildOptions& options, const std::vector<std::string>& trained) {
  if (lora) {
    freeze_all_but_lora(*this);
    for (const std::string& name : trained) {
      for (const torch::Tensor& parameter : named_children()[name]->parameters()) parameter.requires_grad_(true);
    }
    for (const torch::Tensor& parameter : parameters()) {
      if (!parameter.requires_grad() && parameter.dim() >= 2) parameter.set_data(parameter.to(options.frozen_type));
    }
  }
  to(options.device);
}

torch::Tensor LanguageModel::logits(const torch::Tensor& hidden) const {
  const torch::Tensor raw = fused_linear(hidden, {output_weight()});
  return logit_softcap_ != 0 ? (raw / logit_softcap_).tanh() * logit_softcap_ : raw;
}

torch::Tensor LanguageModel::cross_entropy(const torch::Tensor& hidden, const torch::Tensor& targets,
                                           Reduction reduction) const {
  const auto settings =
      LinearCrossEntropyFuncOptions().ignore_index(kIgnored).reduction(reduction).softcap(logit_softcap_);
  return linear_cross_entropy(hidden, output_weight(), targets, settings);
}

torch::Tensor LanguageModel::loss(const torch::Tensor& tokens) {
  return cross_entropy(hidden_states(tokens.slice(1, 0, -1), {}), tokens.slice(1, 1));
}

}  // namespace heddle::models
