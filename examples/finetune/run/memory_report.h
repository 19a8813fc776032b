#pragma once

// What a run says about its memory: its plan, and which keys to change where it does not fit.

#include <heddle/examples/finetune/run/memory.h>

#include <exception>

namespace heddle::finetune {

/// Returns one line with the memory that the run will take, and how it fits.
std::string summary_of(const MemoryPlan& plan);

/// Returns that line, and below it what the memory holds.
std::string details_of(const MemoryPlan& plan);

/// Throws for a plan that exceeds its limit. `auto_fits` says that `train.activation_checkpointing: auto` would not.
[[noreturn]] void refuse_for_memory(const RunConfig& config, const MemoryPlan& plan, bool auto_fits);

/// Throws if a plan for a GPU needs more of the host's memory than there is.
void require_host_memory(const RunConfig& config, const MemoryPlan& plan);

/// If `error` is an allocator's, this throws one in its place that says which keys to change.
void explain_out_of_memory(const RunConfig& config, const std::exception& error);

}  // namespace heddle::finetune
