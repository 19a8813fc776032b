#pragma once

// Ties prepared data to its source. A prepared folder's `source.json` records the keys that it was made with, and the
// size and the time of the file at `data.path`. A folder from release 0.1 has no such record.

#include <heddle/core/yaml.h>

#include <nlohmann/json.hpp>
#include <optional>
#include <string>

namespace heddle::finetune {

/// Returns the record for data that is about to be prepared for a run's config.
nlohmann::json provenance_of(const yaml::Node& document);

/// Whether two configs differ in a key that decides what is prepared.
bool need_other_data(const yaml::Node& one, const yaml::Node& other);

/// Gives a resumed run that names no sequence length that of its checkpoint's config, `saved`.
void inherit_sequence_length(yaml::Node& document, const yaml::Node& saved);

/// Gives a resumed run that names no prepared data that of `saved`, if the same keys made it.
void inherit_prepared_data(yaml::Node& document, const yaml::Node& saved);

/// Whether the config knows the user's data by `data.prepared` alone. Preparing anew would give it the built-in data.
bool names_data_only_as_prepared(const yaml::Node& document);

/// Whether the config's `data.prepared` is up to date with its other keys, and with the files on this machine.
struct Freshness {
  enum class Verdict : uint8_t {
    kCurrent,     ///< The data was made from this source, or the source is not here.
    kUnverified,  ///< The source is a folder or a pipe, which only preparation can look through.
    kOutdated,    ///< The source has changed since.
    kOtherData,   ///< The data has another source, other keys or another tokenizer, or is gone.
  };

  Verdict verdict = Verdict::kCurrent;
  std::string reason;  ///< the end of a sentence about the prepared data
};

Freshness freshness_of(const yaml::Node& document);

}  // namespace heddle::finetune
