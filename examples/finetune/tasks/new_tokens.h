#pragma once

#include <heddle/examples/finetune/tasks/data_source.h>
#include <heddle/examples/finetune/tasks/task.h>

namespace heddle::finetune {

/// Under LoRA, trains the rows of the special tokens that the data holds and the pretrained model has not learned, such
/// as a base model's end of a turn. The rows that the initial weights have trained go on training. A run that resumes
/// trains the rows that it did before.
void train_new_tokens(models::LanguageModel& model, const ModelSource& source, const DataSource& data,
                      const Setup& setup);

/// Whether `train_new_tokens` will train any rows, as far as that shows without the pretrained weights.
bool is_sure_of_new_tokens(const ModelSource& source, const DataSource& data,
                           const std::filesystem::path& initial_weights);

/// Returns the tokens whose rows a checkpoint or an adapter has trained under LoRA.
models::Tokens tokens_trained_in(const std::filesystem::path& weights);

}  // namespace heddle::finetune
