#pragma once

#include <heddle/examples/finetune/tasks/data_source.h>

#include <string>
#include <vector>

namespace heddle::finetune {

/// The prepared rows of a classification task. Their files are mapped. Rows that are yet to be labelled have no labels.
class LabelledTexts {
 public:
  struct Batch {
    at::Tensor tokens;   ///< [B, S], padded to the longest text
    at::Tensor is_real;  ///< [B, S], false for the padding
    at::Tensor labels;   ///< [B], as indices into `labels()`
  };

  LabelledTexts() = default;
  explicit LabelledTexts(const DataSource& data);

  [[nodiscard]] int64_t size() const { return lengths_.size(0); }
  /// The tokens of the longest text.
  [[nodiscard]] int64_t longest() const;
  /// The distinct labels are in sorted order.
  [[nodiscard]] const std::vector<std::string>& labels() const { return labels_; }
  /// `rows` is a vector of row numbers.
  [[nodiscard]] Batch batch(const at::Tensor& rows) const;
  /// Returns the first few words of each row's text.
  [[nodiscard]] std::vector<std::string> openings(const at::Tensor& rows) const;

 private:
  /// Only every this many rows have their start in memory. The others' starts are summed from there.
  static constexpr int64_t kRowsPerStart = 256;

  [[nodiscard]] int64_t tokens_between(int64_t first_row, int64_t end_row) const;

  DataSource data_;
  std::vector<std::string> labels_;
  at::Tensor tokens_;  ///< All texts lie end to end.
  at::Tensor lengths_;
  at::Tensor label_of_row_;
  std::vector<int64_t> starts_;
};

}  // namespace heddle::finetune
