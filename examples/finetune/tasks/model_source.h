#pragma once

// Where a task's model comes from, and the folder that it is saved as. That is a Hugging Face model's folder, whose
// config.json also has the key `heddle` (models/config_file.h). Under it, `tokenizer` names the kind of tokenizer.

#include <heddle/examples/finetune/tasks/text_files.h>
#include <heddle/models/generation_options.h>
#include <heddle/models/registry.h>

#include <filesystem>
#include <optional>

namespace heddle::finetune {

/// Returns the folder of `model.pretrained` if it is on this machine, under that name or through `data.prepared`.
std::optional<std::filesystem::path> find_pretrained(const yaml::Node& document);

class ModelSource {
 public:
  /// Looks ahead in a run's config, since the pretrained model's settings are defaults for the rest of it.
  explicit ModelSource(const yaml::Node& document);

  /// Reads the settings as those of a `Kind` of model. A task calls this once, before anything else.
  template <typename Kind>
  Kind& read_config() {
    families_ = models::families_of<Kind>();
    adopt(
        [](const nlohmann::json& json) -> std::unique_ptr<models::Config> { return models::read_config<Kind>(json); });
    return static_cast<Kind&>(*config_);
  }
  [[nodiscard]] models::Config& config() const { return *config_; }

  /// Binds the `model` section. The family's fixed keys are the pretrained model's: the config may only repeat them,
  /// and they are left out of it until that model is at hand.
  void describe(yaml::Fields& root);

  [[nodiscard]] bool is_pretrained() const { return name_.has_value(); }
  /// Whether it is pretrained, or has a tokenizer beside its `model.config`.
  [[nodiscard]] bool has_own_tokenizer() const;
  /// Throws if the settings ask for a far larger model than the pretrained weights can fill.
  [[nodiscard]] models::BuildOptions build_options(at::Device device, at::ScalarType frozen_type) const;
  /// A model on the hub is at hand once its config.json has been fetched.
  [[nodiscard]] bool is_at_hand() const { return folder_.has_value(); }
  /// Returns the folder of `model.pretrained` or `model.config`, if one is at hand.
  [[nodiscard]] std::optional<std::filesystem::path> origin() const {
    return config_file_ ? std::filesystem::absolute(*config_file_).parent_path() : folder_;
  }
  /// Throws unless the pretrained model is at hand.
  [[nodiscard]] const std::filesystem::path& folder() const;
  /// Returns `folder()`, or nothing for fresh weights.
  [[nodiscard]] std::optional<std::filesystem::path> pretrained_folder() const {
    return is_pretrained() ? std::optional(folder()) : std::nullopt;
  }
  /// The pretrained model's config.json or `model.config`, and an empty object until one is at hand.
  [[nodiscard]] const nlohmann::json& json() const { return json_; }

  /// The kind is "bytes" or "bpe" for a model that began as a run with that tokenizer, and otherwise "pretrained".
  [[nodiscard]] const std::string& tokenizer_kind() const { return tokenizer_kind_; }
  /// The text of tokenizer.json is empty for a model that reads bytes or images.
  [[nodiscard]] std::string tokenizer() const;
  /// Returns a digest of the tokenizer's settings and the chat templates, which is empty if the run made the tokenizer.
  [[nodiscard]] std::string tokenizer_settings() const;
  /// Whether a checkpoint's digest is that of the same settings.
  [[nodiscard]] bool has_tokenizer_settings(const std::string& digest) const;
  /// Returns the ids of the tokenizer's added tokens.
  [[nodiscard]] models::Tokens added_tokens() const;
  /// Takes the end tokens of the prepared data. A model without `model.pretrained` also takes the tokenizer that the
  /// data was prepared with: its own, a BPE, or bytes.
  void adopt_tokenizer(const std::filesystem::path& prepared, bool is_models_own);
  /// Adds to the tokens at which the saved model stops generating.
  void add_end_tokens(const models::Tokens& tokens);
  /// The end tokens that the run has added to the model's own.
  [[nodiscard]] const models::Tokens& new_end_tokens() const { return new_end_tokens_; }
  /// Returns the tokens that end a text or a turn in prepared data, but at which the model's generation does not stop.
  [[nodiscard]] models::Tokens new_end_tokens_in(const std::filesystem::path& prepared) const;

  /// Returns the model's settings for generation, at a temperature. Throws for a setting that is not implemented.
  [[nodiscard]] models::GenerationOptions generation_options(double temperature) const;

  /// Calls `models::save_model` with the run's tokenizer and end tokens, and `additions` for config.json. Without a
  /// `type`, the weights have the pretrained model's.
  void save(const std::filesystem::path& target, const models::Model& model, nlohmann::json additions,
            std::optional<at::ScalarType> type) const;

  /// Writes the adapter of a model that has LoRA. peft refuses it if the run has changed the base model's function.
  void save_adapter(const std::filesystem::path& target, const models::Model& model,
                    const std::string& base_checksum) const;

 private:
  using Reader = std::unique_ptr<models::Config> (*)(const nlohmann::json&);

  void take_text_files(const std::filesystem::path& source);
  /// The model's generation_config.json, or what its config.json has in place of that.
  [[nodiscard]] nlohmann::json generation_config() const;
  [[nodiscard]] TextFiles text_files_to_save() const;
  void adopt(Reader read);
  void guess_family(Reader read);
  void describe_section(yaml::Fields& model);

  yaml::Node section_;  ///< as the run's config has it
  std::optional<std::string> name_;
  std::optional<std::string> config_file_;
  std::string family_;
  std::vector<std::string> families_;
  std::optional<std::filesystem::path> folder_;
  nlohmann::json json_ = nlohmann::json::object();
  std::string tokenizer_kind_ = "pretrained";
  /// The text files are held from the start, since their folder may change while the run goes on.
  TextFiles text_files_;
  std::optional<nlohmann::json> generation_config_;
  bool has_read_text_files_ = false;
  models::Tokens new_end_tokens_;
  std::unique_ptr<models::Config> config_;
};

}  // namespace heddle::finetune
