#pragma once

// Reads and writes the folder of a LoRA adapter, in peft's format.

#include <heddle/models/model.h>

#include <filesystem>

namespace heddle::models {

inline constexpr const char* kAdapterConfigFile = "adapter_config.json";
inline constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";
inline constexpr const char* kAdapterNotesFile = "notes.json";

/// What peft's format has no place for. An adapter from peft or from release 0.2 has no notes.
struct AdapterNotes {
  std::optional<std::string> base_checksum;  ///< `checksum_of_weights` of the model that it was trained over
  Tokens end_tokens;                         ///< the tokens that end its texts, but at which that model does not stop
  std::optional<int64_t> positions;          ///< the longest sequence that a language model takes with it
};

/// What an adapter's folder says about the model that it belongs to.
struct AdapterConfig {
  std::optional<std::string> base;  ///< the pretrained model's name or folder
  LoraOptions lora;
  Tokens tokens;            ///< the tokens whose rows it has trained, in the order of its tensors
  nlohmann::json settings;  ///< the `model` keys in which it was trained otherwise than its base model is set up
  AdapterNotes notes;
};

/// Reads a pretrained model's weights, for a checksum of them all. Fresh weights have no folder, and an empty checksum.
std::string checksum_of_weights(const std::optional<std::filesystem::path>& folder);

/// Whether a folder holds an adapter, and no model beside it.
bool is_adapter_folder(const std::filesystem::path& folder);

/// Throws for any of peft's methods and options that plain LoRA does not compute, such as DoRA.
AdapterConfig read_adapter_config(const std::filesystem::path& folder);

/// Lets the base model's parameters train that an adapter holds whole, as peft's `modules_to_save`, so that
/// `load_adapter` takes them.
void unfreeze_saved_modules(Model& model, const std::filesystem::path& folder);

/// Throws unless `lora` has the rank and the alpha of the adapter in `folder`.
void require_lora_of_adapter(const std::optional<LoraOptions>& lora, const std::filesystem::path& folder);

/// Loads an adapter into a model that has its rank, alpha and targets. It comes after `load_pretrained`, and before the
/// optimizer, since it may add the rows of tokens as parameters. Throws if the adapter does not fit, or was trained
/// over other weights than those in the folder `base`.
void load_adapter(Model& model, const std::optional<std::filesystem::path>& base, const std::filesystem::path& folder);

/// Writes what trains into a folder that peft loads onto `base`, the name or the folder of the pretrained model, whose
/// config.json is `source`. Returns the settings in which `config` differs from that model. If there are any, they are
/// saved too, under a `peft_type` that peft refuses. `base_checksum` and `end_tokens` go into the notes.
nlohmann::json save_adapter(const Model& model, Config& config, const nlohmann::json& source,
                            const std::optional<std::string>& base, const std::string& base_checksum,
                            const Tokens& end_tokens, const std::filesystem::path& folder);

}  // namespace heddle::models
