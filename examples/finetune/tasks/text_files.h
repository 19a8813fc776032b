#pragma once

// What a run needs to know of a model's tokenizer, from its files.

#include <heddle/models/text_files.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace heddle::finetune {

using models::read_text_files;
using models::TextFiles;

/// Returns a digest of what decides, beside tokenizer.json, how a model tokenizes a text or a chat. `as_in_0_2` leaves
/// out the files that release 0.2 did not read, as its checkpoints' digests do.
std::string tokenizer_settings_of(const TextFiles& files, bool as_in_0_2 = false);

/// Returns that digest for the model in `folder`.
std::string tokenizer_settings_in(const std::filesystem::path& folder);

/// Returns the ids of the tokenizer's added tokens, from each of the files that may list them.
std::vector<int64_t> added_tokens_in(const TextFiles& files);

/// Returns a tokenizer_config.json under which AutoTokenizer takes tokenizer.json as it is, and fails without one.
/// Otherwise it would make the tokenizer that is usual for the `family`.
std::string plain_tokenizer_config(const std::string& family);

}  // namespace heddle::finetune
