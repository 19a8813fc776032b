#pragma once

// All that a run needs to go on as if it had not stopped, in one safetensors file.

#include <heddle/core/api.h>
#include <heddle/training/loss_scaler.h>
#include <heddle/training/ranks.h>
#include <heddle/training/safetensors.h>

namespace torch::nn {
class Module;
}
namespace torch::optim {
class AdamW;
}

namespace heddle {

/// What a checkpoint is saved from and loaded into, together with the default generators.
struct TrainingState {
  torch::nn::Module& model;
  torch::optim::AdamW& optimizer;  ///< its moments and step counts; its options stay as they are
  LossScaler* scaler = nullptr;
  Ranks ranks;
  /// Leaves out the parameters that require no gradient, as under LoRA, but for a few values of each. The model must
  /// then have them again when it loads the checkpoint, in any float type.
  bool omits_frozen = false;
};

struct Progress {
  int64_t step = 0;
  int64_t data_position = 0;
  Metadata notes;  ///< anything else of your own
};

/// Every rank calls it, and rank 0 writes. A ShardedAdamW's state passes through one tensor at a time, and gives the
/// same file as any other optimizer's, so it resumes on any number of ranks. The file appears whole or not at all.
/// Throws std::runtime_error, and leaves an older file as it was, when it cannot be written or when a parameter or a
/// moment is not finite.
HEDDLE_API void save_checkpoint(const std::filesystem::path& file, const TrainingState& state,
                                const Progress& progress);

/// Every rank reads the file. A rank or a device that the saved run lacked keeps its random state. Throws
/// std::runtime_error, and changes nothing, for a file that is damaged, of a later format or of another model.
HEDDLE_API Progress load_checkpoint(const std::filesystem::path& file, const TrainingState& state);

}  // namespace heddle
