#pragma once

// LoRA for whole models, with peft's names for its targets and its parameters.

#include <heddle/models/model.h>

#include <string_view>

namespace heddle::models {

/// The ends of the names of an adapter's two matrices.
inline constexpr std::string_view kLoraA = ".lora_A.weight";
inline constexpr std::string_view kLoraB = ".lora_B.weight";

/// Binds `lora` and `quantize`, and checks the targets against the family's projections.
void describe_lora(yaml::Fields& model, Config& config);

/// Says which target of `config.lora` is none of the family's projections. The result is empty if there is none.
std::string fault_of_targets(const Config& config);

/// Returns the options of the module whose adapters lie under `prefix`, such as "blocks.*.attention.lora.". They are
/// empty if none of its projections is a target.
std::optional<LoraOptions> lora_under(const Config& config, const std::string& prefix);

/// Whether a parameter is an adapter's matrix or a trainable token's row. It takes our name or Hugging Face's.
bool is_adapter_weight(const std::string& name);

/// Whether a parameter is a trainable token's row.
bool is_token_row(const std::string& name);

/// Returns the name of a parameter's module.
std::string module_of(const std::string& name);

/// Whether the family's checkpoints have their matrices as [in, out], which peft calls `fan_in_fan_out`.
bool stores_inputs_first(const Model& model);

}  // namespace heddle::models
