#pragma once

// An adapter's folder and a checkpoint hold tuned weights, but no whole model. Each names the model that it was tuned
// from, and its settings. A run or a prediction builds that model as usual, and then loads the tuned weights over it.

#include <heddle/examples/finetune/tasks/task.h>

namespace heddle::finetune {

/// If a config's `model.pretrained` names tuned weights, this moves them to `train.initial_weights` and puts their base
/// model in their place. Their task and their settings fill the keys that the config leaves out.
void expand_tuned_weights(yaml::Node& document);

/// Returns the tokenizer, the end tokens and the classes that tuned weights have noted, and the folder of their run.
DataNotes data_notes_of_tuned(const std::filesystem::path& weights);

/// Throws if tuned weights have noted another tokenizer than this one, the text of a tokenizer.json.
void require_tokenizer_of(const std::filesystem::path& weights, const std::string& tokenizer);

/// Whether tuned weights are an adapter with a tokenizer's files in its folder, as Hugging Face's Trainer saves it.
bool has_tokenizer_files(const std::filesystem::path& weights);

/// Writes a classifier's classes into its adapter's folder, since peft's files leave them out.
void write_classes(const std::filesystem::path& adapter, const DataNotes& data);

/// Throws unless tuned weights were trained with these settings, as far as that shows without a model.
void require_settings_of_tuned(models::Config& config, const std::filesystem::path& weights);

/// Loads tuned weights into the model of `source`. Throws unless they were trained for such a model, over its weights.
void load_tuned_weights(models::Model& model, const ModelSource& source, const std::filesystem::path& weights);

}  // namespace heddle::finetune
