#pragma once

#include <cstdint>
#include <vector>

namespace heddle::models {

/// A text, as its tokenizer's ids.
using Tokens = std::vector<int64_t>;

}  // namespace heddle::models
