#pragma once

#include <heddle/examples/finetune/tasks/data_source.h>
#include <heddle/examples/finetune/tasks/model_source.h>

namespace heddle::finetune {

/// Under LoRA, trains the rows of the special tokens that the data holds and the pretrained model has not learned, such
/// as a base model's end of a turn. A run that resumes from a `checkpoint` trains the rows that it did before.
void train_new_tokens(models::LanguageModel& model, const ModelSource& source, const DataSource& data,
                      const std::filesystem::path& checkpoint);

}  // namespace heddle::finetune
