#pragma once

#include <heddle/examples/finetune/tasks/model_source.h>
#include <heddle/training/ranks.h>

#include <bit>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace heddle::finetune {

/// Held-out results by name. "loss" is always there.
using Scores = std::map<std::string, double>;

/// What gives a model's weights their meaning, beside its settings. A part that is not known, or that the task does
/// not have, is empty.
struct Meaning {
  std::optional<std::string> tokenizer;  ///< the text of tokenizer.json, which is "" for bytes
  std::optional<std::vector<std::string>> classes;
  std::optional<std::string> tokenizer_settings;  ///< a checkpoint's digest of them
  std::optional<std::string> split;               ///< says which data is held out
  std::optional<std::string> config;              ///< a checkpoint's config.yaml
};

/// How large the items of a batch are.
struct Extent {
  std::string key;  ///< The user sets it by this key.
  int64_t least;    ///< the tokens or the side of the smallest item
};

/// How a run wants its task to train.
struct Setup {
  const Ranks& ranks;  ///< They also give the device.
  int64_t seed;
  at::ScalarType frozen_type;  ///< Under LoRA, the frozen matrices have this type.
  bool checkpoints_activations;
  /// Under context parallelism, where each rank takes a part of every item, this is `train.context_split`.
  std::optional<std::string> sequence_split;
  const Meaning& resumed;            ///< This is the checkpoint's, if the run resumes.
  std::filesystem::path checkpoint;  ///< The run resumes from this file, unless it is empty.
};

/// Undefined tensors stay so.
inline std::vector<at::Tensor> moved_to(at::Device device, std::vector<at::Tensor> tensors) {
  for (at::Tensor& tensor : tensors) {
    if (tensor.defined()) tensor = tensor.contiguous().to(device, /*non_blocking=*/true);
  }
  return tensors;
}

/// Rounds a size up by less than an eighth, to one of few values.
inline int64_t padded_size(int64_t size, int64_t least_step = 1) {
  const int64_t step = std::max(static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(size)) / 8), least_step);
  return (size + step - 1) / step * step;
}

/// A model with its data: all that the training loop knows of either.
class Task {
 public:
  /// `document` is the run's whole config.
  explicit Task(const yaml::Node& document) : model_source_(document) {}
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;
  virtual ~Task() = default;

  /// Binds the `model` and `data` sections.
  virtual void describe(yaml::Fields& root) = 0;

  /// Reads the data and builds the model on the device.
  virtual models::Model& load(const Setup& setup) = 0;

  [[nodiscard]] const ModelSource& model_source() const { return model_source_; }
  /// This is known once the task has loaded.
  [[nodiscard]] virtual Meaning meaning() const { return {}; }
  [[nodiscard]] virtual Extent extent() const = 0;
  [[nodiscard]] virtual bool can_split_sequences() const { return false; }

  /// Returns the tensors, on the host, of `count` items from `first` in the endless order of the data, which depends on
  /// the seed alone. For a GPU they are padded to a few shapes, since each needs a CUDA graph. Adds their size to
  /// `units`.
  virtual std::vector<at::Tensor> inputs(int64_t first, int64_t count, int64_t& units) = 0;

  /// The mean loss of such tensors on the device. It reads nothing else that changes from step to step.
  virtual at::Tensor loss(const std::vector<at::Tensor>& inputs) = 0;

  /// What those items weigh in a step's loss: their targets, where they may have different numbers of them.
  virtual int64_t weight_of(int64_t /*first*/, int64_t count) { return count; }

  /// Speed is counted in this unit.
  [[nodiscard]] virtual std::string unit() const { return "tokens"; }

  /// Scores the model on at most `batches` batches of held-out data, or on all of `data.eval_path`.
  virtual Scores evaluate(int64_t batch_size, int64_t batches) = 0;

  /// Returns a few lines that show what the model does before it is trained, if there is something to compare.
  virtual std::string preview() { return ""; }

  /// Returns a few lines that show what the model does. Files that they mention go to the run's `folder`.
  virtual std::string demonstrate(const std::filesystem::path& folder) = 0;

  /// Writes the model, with any adapter merged into it, as a folder that `model.pretrained` takes.
  virtual void save(const std::filesystem::path& folder) = 0;

 protected:
  ModelSource model_source_;
};

}  // namespace heddle::finetune
