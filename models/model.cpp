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

// A GPU's GEMM is faster on a vocabulary that is padded. Only the first logits are real.
torch::Tensor LanguageModel::padded_logits(const torch::Tensor& hidden) const {
  constexpr int64_t kMultiple = 64;
  const torch::Tensor weight = output_weight();
  const bool repays_padding = hidden.is_cuda() && hidden.numel() > kMultiple * hidden.size(-1);
  const int64_t padding = repays_padding ? (kMultiple - (weight.size(0) % kMultiple)) % kMultiple : 0;
  const torch::Tensor raw =
      torch::linear(hidden, padding > 0 ? torch::constant_pad_nd(weight, {0, 0, 0, padding}) : weight);
  return logit_softcap_ != 0 ? (raw / logit_softcap_).tanh() * logit_softcap_ : raw;
}

torch::Tensor LanguageModel::logits(const torch::Tensor& hidden) const {
  return padded_logits(hidden).narrow(-1, 0, output_weight().size(0));
}

torch::Tensor LanguageModel::summed_loss(const torch::Tensor& hidden, const torch::Tensor& targets, bool exact) const {
  constexpr int64_t kLogitsAtOnce = 1 << 27;  // where no gradient needs them all
  const int64_t vocab_size = output_weight().size(0);
  const auto sum_of = [&](const torch::Tensor& rows, const torch::Tensor& tokens) {
    const torch::Tensor padded = padded_logits(rows);
    const torch::Tensor is_real = torch::arange(padded.size(-1), tokens.options()) < vocab_size;
    const torch::Tensor log_probabilities = heddle::log_softmax(exact ? padded.to(torch::kFloat) : padded, is_real);
    return -log_probabilities.gather(-1, tokens.unsqueeze(-1)).sum(torch::kFloat);
  };
  if (hidden.requires_grad()) return sum_of(hidden, targets);
  const int64_t step = std::max<int64_t>(kLogitsAtOnce / vocab_size, 1);
  torch::Tensor sum = hidden.new_zeros({}, torch::kFloat);
  for (int64_t first = 0; first < targets.numel(); first += step) {
    sum = sum +
          sum_of(hidden.flatten(0, -2).slice(0, first, first + step), targets.flatten().slice(0, first, first + step));
  }
  return sum;
}

torch::Tensor LanguageModel::loss(const torch::Tensor& tokens) {
  const torch::Tensor targets = tokens.slice(1, 1);
  return summed_loss(hidden_states(tokens.slice(1, 0, -1), {}), targets, /*exact=*/!is_training()) / targets.numel();
}

}  // namespace heddle::models
