#pragma once

// What a classifier's outputs mean.

#include <heddle/models/model.h>

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

namespace heddle::models {

struct Head {
  enum class Kind : uint8_t { kSingleLabel, kMultiLabel, kRegression };

  /// Describes one text's logits [labels]. A single label gives `label` and `probability`. Several give `labels`, those
  /// that are more likely than not, and all `probabilities`. Regression gives `value`, or `values` by label.
  [[nodiscard]] nlohmann::ordered_json prediction(const at::Tensor& logits) const;

  Kind kind;
  std::vector<std::string> labels;  ///< one for each output
};

/// Returns the labels that a config.json names in `id2label`, in their order.
std::vector<std::string> labels_in(const nlohmann::json& config);

/// Reads a config.json as `transformers` does. Throws unless it is that of a model that classifies whole texts.
Head read_head(const nlohmann::json& config);

/// Copies a classifier's `head_names` from a checkpoint. Throws unless that has them for as many classes, and has the
/// tensor `pooler` of the layer before them, without which the head would read a fresh layer.
void copy_head(const Classifier& model, const LazyTensors& checkpoint, const std::string& pooler);

}  // namespace heddle::models
