#pragma once

// Where a task's pretrained model and data come from. prepare.py fetches, tokenizes or decodes them into the
// folder `data.prepared`, whose link `model` leads to the pretrained model's files.

#include <ATen/core/Tensor.h>
#include <heddle/models/model.h>

#include <filesystem>
#include <nlohmann/json.hpp>

namespace heddle::finetune {

class Sources {
 public:
  /// Looks ahead in a run's config, since the pretrained model's sizes are defaults for the rest of it.
  explicit Sources(const yaml::Node& document);

  /// Binds `pretrained` and the keys of `config`. Its fixed keys are the pretrained model's: the config
  /// may only repeat them, and they are left out of it until that model is at hand.
  void describe_model(yaml::Fields& root, models::Config& config);
  /// `path`, `held_out` and `prepared`.
  void describe_data(yaml::Fields& data);
  /// Those, and `encoding`.
  void describe_text(yaml::Fields& data);

  [[nodiscard]] bool is_pretrained() const { return pretrained_.has_value(); }
  [[nodiscard]] bool is_prepared() const { return prepared_.has_value(); }
  /// How many of `count` items to hold out: at least `fewest`.
  [[nodiscard]] int64_t held_out_of(int64_t count, int64_t fewest) const;

  /// The pretrained model's config.json; empty while it is not at hand.
  [[nodiscard]] const nlohmann::json& pretrained_config() const { return pretrained_config_; }
  /// These throw when the run has not been prepared.
  [[nodiscard]] std::filesystem::path pretrained_folder() const;
  [[nodiscard]] std::filesystem::path prepared_folder() const;
  [[nodiscard]] nlohmann::json prepared_json(const std::string& file) const;
  /// A file of int32, as int64.
  [[nodiscard]] at::Tensor prepared_integers(const std::string& file) const;

  /// Writes the weights, the tokenizer's files and config.json, which is the pretrained model's with `config` and
  /// `additions` on top.
  void save_model(const std::filesystem::path& folder, const models::Model& model, models::Config& config,
                  const nlohmann::json& additions) const;

 private:
  std::optional<std::string> pretrained_;
  std::optional<std::string> data_path_;
  std::string encoding_ = "utf-8";
  std::optional<std::string> prepared_;
  double held_out_ = 0.1;
  nlohmann::json pretrained_config_ = nlohmann::json::object();
};

}  // namespace heddle::finetune
