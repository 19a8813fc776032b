#pragma once

#include <heddle/models/generation_options.h>
#include <heddle/models/model.h>

namespace heddle::models {

/// Returns what follows each prompt, from a KV cache, in evaluation mode and in the type of any autocast. The prompts
/// may differ in length. On a GPU, each token is one replay of a CUDA graph. Throws c10::ValueError for a prompt that
/// is empty, too long or outside the vocabulary, and for an option that is out of range.
std::vector<Tokens> generate(LanguageModel& model, const std::vector<Tokens>& prompts,
                             const GenerationOptions& options);

}  // namespace heddle::models
