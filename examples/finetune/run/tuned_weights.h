#pragma once

// An adapter's folder and a checkpoint hold tuned weights, but no whole model. Each names the model that it was tuned
// from, and its settings. A run or a prediction builds that model as usual, and then loads the tuned weights over it.

#include <heddle/examples/finetune/tasks/task.h>

namespace heddle::finetune {

/// If a config's `model.pretrained` names tuned weights, this moves them to `train.initial_weights` and puts their base
/// model in their place. Their task and their settings fill the keys that the config leaves out.
void expand_tuned_weights(yaml::Node& document);

/// Returns the tokenizer and the classes that tuned weights have noted, and the folder of their run.
DataNotes data_notes_of_tuned(const std::filesystem::path& weights);

/// Throws if tuned weights have noted another tokenizer than this one, the text of a tokenizer.json.
void require_tokenizer_of(const std::filesystem::path& weights, const std::string& tokenizer);

/// Loads tuned weights into a model that `config` has built. Throws unless they were trained for such a model.
void load_tuned_weights(models::Model& model, models::Config& config, const std::filesystem::path& weights);

}  // namespace heddle::finetune
