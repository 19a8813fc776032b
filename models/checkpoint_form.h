#pragma once

#include <heddle/training/safetensors.h>

namespace heddle::models {

/// What a model remembers of the checkpoint that it was loaded from, to be saved in the same form: the tensors' types,
/// the text model's place, and the parts that do not train, such as a vision tower.
class CheckpointForm {
 public:
  /// The form of a model with fresh weights: float32, and no other parts.
  CheckpointForm() = default;
  /// Reads the other parts once, for their checksums.
  explicit CheckpointForm(const LazyTensors& checkpoint);

  /// Returns a checkpoint's text model, under the names that it has in a checkpoint of its own.
  [[nodiscard]] static LazyTensors text_model_of(const LazyTensors& checkpoint);
  /// Reverses `text_model_of`, with the other parts as they were. Those are read from their file again, which throws if
  /// it has been overwritten with other values.
  [[nodiscard]] LazyTensors whole_with(const LazyTensors& text_model) const;

  /// A checksum of all the other parts, which is empty if there are none.
  [[nodiscard]] const std::string& checksum_of_other_parts() const { return checksum_; }

  /// The float type that most of the text model's numbers have.
  [[nodiscard]] at::ScalarType type() const { return type_; }
  /// The type of one of the text model's tensors, or `type()` if the checkpoint lacks it.
  [[nodiscard]] at::ScalarType type_of(const std::string& name) const;

 private:
  at::ScalarType type_ = at::kFloat;
  std::map<std::string, at::ScalarType> types_;
  /// Where the text model's own names start with the first text, the checkpoint's start with the second.
  std::pair<std::string_view, std::string_view> renaming_;
  LazyTensors other_parts_;
  std::string checksum_;
};

}  // namespace heddle::models
