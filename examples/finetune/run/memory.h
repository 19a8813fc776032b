#pragma once

// A run's plan for its memory. A rehearsal (rehearsal.h) measures each way to take a step, and the plan is the fastest
// that fits: with every activation saved, or else under the largest ActivationBudget.

#include <heddle/examples/finetune/run/rehearsal.h>

namespace heddle::finetune {

/// The device that a run is planned for.
struct MemoryLimit {
  c10::DeviceType device = at::kCPU;
  int64_t bytes = 0;  ///< for one rank, as nvidia-smi counts them
  int64_t ranks = 1;
  bool is_given = false;  ///< whether `train.memory_gib` sets it, and not what the device has
};

struct MemoryPlan {
  MemoryLimit limit;
  std::optional<ActivationBudgetOptions> budget;  ///< empty where every activation is saved
  bool uses_graph = false;
  int64_t bytes = 0;       ///< an estimate of the most that a rank will hold of its device
  int64_t host_bytes = 0;  ///< what the ranks on a GPU need of the host's memory
  StateBytes state;
  ActivationSavings savings;
};

/// Returns the limit of a rank on this device.
MemoryLimit memory_limit_on(at::Device device, const TrainConfig& train, int64_t ranks);

/// Returns the limit that `--plan` assumes. With `train.memory_gib`, that is a GPU's, whether or not there is one.
MemoryLimit memory_limit_to_plan_for(const TrainConfig& train, int64_t ranks);

/// Reads no weights. Throws if the run cannot fit on its device or on the host, with the keys to change.
MemoryPlan plan_memory(const RunConfig& config, const MemoryLimit& limit);

/// Throws as `plan_memory` does, before a run has started its `ranks`, or has joined those of torchrun.
void require_room(const RunConfig& config, int64_t ranks);

/// Makes the GPU's allocator stay inside the plan's limit.
void enforce_limit(const MemoryPlan& plan, at::Device device);

}  // namespace heddle::finetune
