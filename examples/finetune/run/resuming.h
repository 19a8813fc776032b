#pragma once

// What a checkpoint notes beside its tensors, so that a run resumes with the same model, tokenizer and labels.

#include <heddle/examples/finetune/run/config.h>
#include <heddle/training/safetensors.h>

namespace heddle::finetune {

/// Whether two texts of tokenizer.json hold the same JSON.
bool is_same_tokenizer(const std::string& one, const std::string& other);

/// Throws unless `model.quantize` is as in a checkpoint's config. Otherwise loading would blame the base model.
void require_same_format(const models::Config& model, const yaml::Node& saved_config);

/// Returns the notes for the checkpoints of a run whose task has loaded: its config, its architecture, a checksum
/// of any towers, its tokenizer, its end tokens and its classes.
Metadata notes_of(RunConfig& config, const models::Model& model);

/// Throws if a checkpoint was trained beside other towers than those that the model would be saved with.
void require_same_towers(const models::Model& model, const std::filesystem::path& checkpoint);

/// Reads a checkpoint's notes about its data from its header. Those of a damaged one are empty, and
/// loading it reports the damage.
DataNotes data_notes_of(const std::filesystem::path& checkpoint);

/// Throws if the run's tokenizer or a setting of its model differs from the checkpoint's, or if it would hold out what
/// the checkpoint has trained on. Otherwise this names every other key that has changed.
void compare_with_checkpoint(RunConfig& config, const Metadata& saved_notes, const DataNotes& saved_data);

/// Throws on every rank, naming the key, if a rank's config differs from rank 0's in more than its paths and its
/// device.
void require_same_config(RunConfig& config, const Ranks& ranks);
/// Throws on every rank if a sample of a rank's prepared data differs.
void require_same_data(RunConfig& config, const Ranks& ranks);

}  // namespace heddle::finetune
