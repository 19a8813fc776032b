#include <heddle/models/head.h>
#include <heddle/models/settings.h>
#include <torch/torch.h>

namespace heddle::models {

nlohmann::ordered_json Head::prediction(const torch::Tensor& logits) const {
  const auto rounded = [](const torch::Tensor& number) { return std::round(number.item<double>() * 1e4) / 1e4; };
  if (kind == Kind::kSingleLabel) {
    const auto [probability, index] = logits.softmax(0).max(0);
    return {{"label", labels.at(index.item<int64_t>())}, {"probability", rounded(probability)}};
  }
  if (kind == Kind::kRegression && labels.size() == 1) return {{"value", logits.item<double>()}};
  nlohmann::ordered_json numbers;
  std::vector<std::string> likely;
  for (int64_t i = 0; i < std::ssize(labels); ++i) {
    const auto logit = logits[i].item<double>();
    numbers[labels[i]] = kind == Kind::kRegression ? logit : rounded(logits[i].sigmoid());
    if (logit > 0) likely.push_back(labels[i]);
  }
  if (kind == Kind::kRegression) return {{"values", numbers}};
  return {{"labels", likely}, {"probabilities", numbers}};
}

std::vector<std::string> labels_in(const nlohmann::json& config) {
  const nlohmann::json names = config.value("id2label", nlohmann::json());
  std::vector<std::string> labels;
  while (names.contains(std::to_string(labels.size()))) {
    const nlohmann::json& label = names[std::to_string(labels.size())];
    labels.push_back(label.is_string() ? label.get<std::string>() : label.dump());
  }
  return labels;
}

Head read_head(const nlohmann::json& config) {
  // A head for tokens or for multiple choice has the same names for its weights.
  for (const nlohmann::json& name : config.value("architectures", nlohmann::json())) {
    TORCH_CHECK(name.is_string() && name.get<std::string>().ends_with("ForSequenceClassification"), "the model is a ",
                name.dump(), ", which has no head for whole texts; train it as a classifier first");
  }
  Head head{Head::Kind::kSingleLabel, labels_in(config)};
  const int64_t unnamed = head.labels.empty() ? read_size(config, "num_labels", 2) : 0;
  for (int64_t i = 0; i < unnamed; ++i) head.labels.push_back("LABEL_" + std::to_string(i));

  require_setting(config, "problem_type",
                  {"single_label_classification", "multi_label_classification", "regression", nullptr});
  const nlohmann::json problem = config.value("problem_type", nlohmann::json());
  if (problem == "multi_label_classification") head.kind = Head::Kind::kMultiLabel;
  if (problem == "regression" || (problem.is_null() && head.labels.size() == 1)) head.kind = Head::Kind::kRegression;
  return head;
}

void copy_head(const Classifier& model, const LazyTensors& checkpoint, const std::string& pooler) {
  const TensorMap own = export_weights(model, model.weight_rules);
  for (const std::string& name : model.head_names()) {
    TORCH_CHECK(checkpoint.contains(pooler) && checkpoint.contains(name) &&
                    checkpoint.at(name).like.sizes() == own.at(name).sizes(),
                "the model has no head for its ", own.at(name).size(0), " classes; train it as a classifier first");
    own.at(name).copy_(checkpoint.at(name).read());
  }
}

}  // namespace heddle::models
