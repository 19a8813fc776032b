#include <heddle/heddle.h>
#include <heddle/models/adapter.h>
#include <heddle/models/model.h>
#include <torch/torch.h>

#include <set>

namespace heddle::models {
namespace {

// Returns the end of a tensor's name, such as ".sinks", if an option of attention adds that tensor. Otherwise "".
std::string added_by_option(const std::string& name) {
  for (const char* part : {".sinks", ".tensor_", ".alibi.", ".sparse."}) {
    if (const size_t start = name.find(part); start != std::string::npos) return name.substr(start);
  }
  return "";
}

// Reads a tensor by its name, whose leading parts name nested archives.
bool read_nested(torch::serialize::InputArchive& archive, const std::string& name, torch::Tensor& tensor,
                 bool is_buffer) {
  const size_t dot = name.find('.');
  if (torch::Tensor saved; dot == std::string::npos) {
    if (!archive.try_read(name, saved, is_buffer)) return false;
    TORCH_CHECK(saved.is_floating_point() == tensor.is_floating_point(), "the saved model's ", name, " is ",
                saved.scalar_type(), " for ", tensor.scalar_type(), "; was only one of the two models quantized?");
    TORCH_CHECK(is_buffer || saved.sizes() == tensor.sizes(), "the saved model's ", name, " is ", saved.sizes(),
                " for ", tensor.sizes());
    // Reading into the tensor itself would take the saved bytes for those of its own type.
    tensor.set_data(saved.detach().to(tensor.scalar_type()));
    return true;
  }
  torch::serialize::InputArchive child;
  return archive.try_read(name.substr(0, dot), child) && read_nested(child, name.substr(dot + 1), tensor, is_buffer);
}

}  // namespace

Model::Model(const Config& config)
    : weight_rules(config.weight_rules()), lora(config.lora), text_prefix(config.text_prefix) {
  const std::string fault = fault_of_targets(config);
  TORCH_CHECK_VALUE(fault.empty(), "lora: the target ", fault);
  TORCH_CHECK_VALUE(lora || !config.quantize, "quantize needs lora, since a quantized weight does not train");
  if (config.quantize) quantizing_ = std::make_unique<QuantizeGuard>(*config.quantize);
}

void Model::load_pretrained(const LazyTensors& checkpoint) {
  form = CheckpointForm(checkpoint);
  LazyTensors tensors = in_current_form(CheckpointForm::text_model_of(checkpoint));
  std::set<std::string> present{""};
  for (const auto& [name, tensor] : tensors) present.insert(added_by_option(name));
  const auto is_new = [&](const std::string& name) { return !present.contains(added_by_option(name)); };
  for (const auto& parameter : named_parameters()) {
    if (!lora || !is_new(parameter.key())) continue;
    parameter->set_data(parameter->to(torch::kFloat));
    parameter->requires_grad_(true);
  }
  if (lora) originals = tensors;
  for (const auto& [name, tensor] : export_weights(*this, weight_rules)) {
    if (is_adapter_weight(name) || is_new(name)) tensors.emplace(name, tensor);
  }
  stream_weights(*this, tensors, weight_rules);
}

void Model::load(torch::serialize::InputArchive& archive) {
  for (const bool is_buffer : {false, true}) {
    for (auto& [name, tensor] : (is_buffer ? named_buffers() : named_parameters()).pairs()) {
      TORCH_CHECK(read_nested(archive, name, tensor, is_buffer) ||
                      read_nested(archive, former_name(*this, name), tensor, is_buffer),
                  "the saved model has no tensor ", name);
    }
  }
}

void Model::place(const BuildOptions& options, const std::vector<std::string>& trained) {
  quantizing_.reset();
  if (lora) {
    freeze_all_but_lora(*this);
    for (const std::string& name : trained) {
      for (const torch::Tensor& parameter : named_children()[name]->parameters()) parameter.requires_grad_(true);
    }
  }
  for (const torch::Tensor& parameter : parameters()) {
    if (options.is_frozen && !lora) parameter.requires_grad_(false);
    const bool is_frozen_matrix = !parameter.requires_grad() && parameter.dim() >= 2;
    if (is_frozen_matrix && parameter.is_floating_point()) parameter.set_data(parameter.to(options.frozen_type));
  }
  to(options.device);
}

std::string LanguageModel::name_of_embedding() const {
  return export_weights(TensorMap{{"tokens.weight", tokens_->weight}}, weight_rules).begin()->first;
}

void LanguageModel::tie_head(LazyTensors& checkpoint) {
  if (head_.defined() || !checkpoint.contains(kHeadName)) return;
  const auto [embedding, was_absent] = checkpoint.try_emplace(name_of_embedding(), checkpoint.at(kHeadName));
  const auto are_equal = [&](const torch::Tensor& own) {
    return own.equal(checkpoint.at(kHeadName).read().to(own.scalar_type()));
  };
  if (was_absent || are_equal(embedding->second.read())) {
    checkpoint.erase(kHeadName);
  } else {
    head_ = register_parameter("head", torch::empty_like(tokens_->weight), tokens_->weight.requires_grad());
  }
}

void LanguageModel::train_tokens(const Tokens& tokens) {
  TORCH_CHECK_VALUE(lora, "train_tokens: without LoRA, every row trains");
  input_rows_ = register_module(kTrainableTokens, std::make_shared<TrainableTokens>(tokens_->weight, tokens));
  trainable_tokens[name_of_embedding()] = input_rows_;
  if (!head_.defined()) return;
  head_rows_ = register_module(kTrainableHead, std::make_shared<TrainableTokens>(head_, tokens));
  trainable_tokens[kHeadName] = head_rows_;
}

torch::Tensor LanguageModel::input_weight() const {
  return input_rows_ ? input_rows_->written_into(tokens_->weight) : tokens_->weight;
}

torch::Tensor LanguageModel::output_weight() const {
  if (!head_.defined()) return input_weight();
  return head_rows_ ? head_rows_->written_into(head_) : head_;
}

torch::Tensor LanguageModel::embed(const torch::Tensor& tokens) const {
  namespace functional = torch::nn::functional;
  return functional::embedding(tokens, input_weight(),
                               functional::EmbeddingFuncOptions().padding_idx(tokens_->options.padding_idx()));
}

torch::Tensor LanguageModel::logits(const torch::Tensor& hidden, const torch::Tensor& head) const {
  const torch::Tensor raw = fused_linear(hidden, {head.defined() ? head : output_weight()});
  return logit_softcap_ != 0 ? (raw / logit_softcap_).tanh() * logit_softcap_ : raw;
}

torch::Tensor LanguageModel::cross_entropy(const torch::Tensor& hidden, const torch::Tensor& targets,
                                           Reduction reduction) const {
  const auto settings =
      LinearCrossEntropyFuncOptions().ignore_index(kIgnored).reduction(reduction).softcap(logit_softcap_);
  return linear_cross_entropy(hidden, output_weight(), targets, settings);
}

}  // namespace heddle::models
