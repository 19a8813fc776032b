#pragma once

// Where a task's data comes from. Python tokenizes or decodes it into the folder `data.prepared`, whose files
// docs/data.md describes.

#include <ATen/core/Tensor.h>
#include <heddle/core/yaml_fields.h>

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace heddle::finetune {

class DataSource {
 public:
  DataSource() = default;
  explicit DataSource(std::string prepared) : prepared_(std::move(prepared)) {}

  /// Binds `path`, `eval_path`, `held_out` and `prepared`.
  void describe(yaml::Fields& data);
  /// Binds the keys of `describe`, `encoding` and `text_column`.
  void describe_text(yaml::Fields& data);

  [[nodiscard]] const std::optional<std::string>& path() const { return path_; }
  /// Whether the config names no data of the user's.
  [[nodiscard]] bool is_builtin() const { return !path_ && !prepared_; }
  [[nodiscard]] bool is_prepared() const { return prepared_.has_value(); }
  [[nodiscard]] double held_out() const { return held_out_; }
  /// Says how many of `count` items to hold out, which is at least one.
  [[nodiscard]] int64_t held_out_of(int64_t count) const;
  /// Says how many of `count` held-out items to score. Those of `eval_path` all are.
  [[nodiscard]] int64_t scored_of(int64_t count, int64_t batch_size, int64_t batches) const;
  /// Returns the prepared data of `eval_path`, if that is set.
  [[nodiscard]] std::optional<DataSource> evaluation() const;

  /// The path of a prepared file. Throws when the run has not been prepared.
  [[nodiscard]] std::filesystem::path file(const std::string& name) const;
  /// Maps a prepared file as a read-only vector. Only the pages that are used take memory, and the system can drop
  /// them again, so the file may be larger than memory.
  [[nodiscard]] at::Tensor map(const std::string& name, at::ScalarType type) const;

  /// Reads a prepared JSON list of tokens. It is empty without the file, since earlier releases did not write each.
  [[nodiscard]] std::vector<int64_t> tokens_listed_in(const std::string& name) const;

  /// Throws an error that names the folder, unless its files `agree` with each other.
  void require_agreement(bool agree) const;

 private:
  std::optional<std::string> path_;
  std::optional<std::string> eval_path_;
  double held_out_ = 0.1;
  std::optional<std::string> prepared_;
  std::string encoding_ = "utf-8";
  std::string text_column_ = "text";
};

}  // namespace heddle::finetune
