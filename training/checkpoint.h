#pragma once

// A checkpoint is one safetensors file with all that a run needs to resume as if it had not stopped.

#include <heddle/core/api.h>
#include <heddle/training/loss_scaler.h>
#include <heddle/training/ranks.h>
#include <heddle/training/weights.h>

namespace torch::nn {
class Module;
}
namespace torch::optim {
class Optimizer;
}

namespace heddle {

/// What a checkpoint is saved from and loaded into, together with the default random number generators.
struct TrainingState {
  torch::nn::Module& model;
  /// Any optimizer. Its state is saved, but not its options. One of your own must override `save` and `load`.
  torch::optim::Optimizer& optimizer;
  LossScaler* scaler = nullptr;
  Ranks ranks;
  /// Leaves out the frozen parameters that the optimizer cannot have trained, as under LoRA, and saves a hash of each.
  /// A model that loads the checkpoint must have the same values in them, though it may have cast them to another
  /// float type.
  bool omits_frozen = false;
  /// Tensors of your own, such as an average of the weights. Rank 0's are saved, and loading overwrites them in place.
  TensorMap tensors;
};

/// How far a run has come.
struct Progress {
  int64_t step = 0;           ///< the optimizer steps that have been taken
  int64_t data_position = 0;  ///< the place of the next batch in the data, in any unit
  Metadata notes;             ///< any text of your own, by name
};

/// Writes a checkpoint atomically. Every rank calls this, and rank 0 writes. A ShardedAdamW's state is gathered one
/// tensor at a time and saved in AdamW's usual format, so it resumes on any number of ranks. Throws std::runtime_error,
/// and leaves an older file as it was, when the file cannot be written or when a parameter or its optimizer state is
/// not finite.
HEDDLE_API void save_checkpoint(const std::filesystem::path& file, const TrainingState& state,
                                const Progress& progress);

/// Restores `state` from a checkpoint, on every rank. The random state of a rank or a device that the saved run lacked
/// stays as it is. Throws std::runtime_error, and changes nothing, for a file that is damaged, of a later format, of
/// another model or kind of optimizer, or without one of `state.tensors`.
HEDDLE_API Progress load_checkpoint(const std::filesystem::path& file, const TrainingState& state);

/// Loads only the model's tensors from a checkpoint, as `load_weights` does. Throws as `load_checkpoint` does.
HEDDLE_API LoadReport load_checkpoint_weights(const std::filesystem::path& file, torch::nn::Module& model,
                                              Strictness strictness = Strictness::kStrict);

/// Returns a checksum of a tensor's type, shape and values, which is the same on every machine. In `Progress::notes`,
/// it ties a checkpoint to a tensor that the checkpoint does not hold.
HEDDLE_API uint64_t checksum_of(const at::Tensor& tensor);

}  // namespace heddle
