#pragma once

#include <heddle/examples/finetune/run/config.h>

#include <exception>

namespace heddle::finetune {

/// Throws, before anything is built, if the run cannot possibly fit into the host's memory. A GPU reports its own lack
/// of memory at once.
void require_room(const RunConfig& config, at::Device device);

/// If `error` is an allocator's, this throws one in its place that says which keys to change.
void explain_out_of_memory(const RunConfig& config, const std::exception& error);

}  // namespace heddle::finetune
