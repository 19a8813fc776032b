#pragma once

#include <string>
#include <vector>

namespace heddle::finetune {

/// Reads the value of `--gpus`. Throws std::runtime_error unless it is a number from 1 on.
int parse_rank_count(const std::string& text);

/// Replaces this process with torchrun, which starts this program with `arguments` once for each of `count` ranks.
/// Throws std::system_error if python3 cannot be started.
[[noreturn]] void launch_ranks(int count, const std::vector<std::string>& arguments);

}  // namespace heddle::finetune
