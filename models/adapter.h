#pragma once

// LoRA for whole models, with peft's names and files.

#include <heddle/models/model.h>

#include <filesystem>

namespace heddle::models {

/// Binds `lora` and `quantize`, and checks the targets against the family's projections.
void describe_lora(yaml::Fields& model, Config& config);

/// Says which target of `config.lora` is none of the family's projections. The result is empty if there is none.
std::string fault_of_targets(const Config& config);

/// Returns the options of the module whose adapters lie under `prefix`, such as "blocks.*.attention.lora.". They are
/// empty if none of its projections is a target.
std::optional<LoraOptions> lora_under(const Config& config, const std::string& prefix);

/// Whether a parameter is an adapter's matrix or a trainable token's row. It takes our name or Hugging Face's.
bool is_adapter_weight(const std::string& name);

/// Returns the tensors of the pretrained model's checkpoint, with the adapters merged into them. Each is made on the
/// host when it is read. Where a frozen weight is a rounded or quantized copy, the pretrained one is read again. Sums
/// are taken in float32, and then rounded to `type`, or without one to each tensor's pretrained type. A tower's tensors
/// stay as they are. Reading throws if a weight overflows float16.
LazyTensors merged_weights(const Model& model, std::optional<at::ScalarType> type = at::kFloat);

/// Writes what trains into a folder that peft loads onto `base`, the name or the folder of the pretrained model. If the
/// model has other `settings` than that one, they are saved too, under a `peft_type` that peft refuses.
void save_adapter(const Model& model, const std::filesystem::path& folder, const std::optional<std::string>& base,
                  const nlohmann::json& settings = {});

}  // namespace heddle::models
