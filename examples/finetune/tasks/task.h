#pragma once

#include <heddle/examples/finetune/tasks/epochs.h>
#include <heddle/examples/finetune/tasks/model_source.h>
#include <heddle/training/batch.h>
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

/// What a checkpoint notes about the data that its weights were trained on: the tokenizer, the labels and the split. A
/// member that is not known, or that the task does not have, is empty.
struct DataNotes {
  std::optional<std::string> tokenizer;  ///< the text of tokenizer.json, which is "" for bytes
  std::optional<std::vector<std::string>> classes;
  std::optional<std::string> tokenizer_settings;  ///< a digest of the tokenizer's settings and chat template
  std::optional<std::string> split;               ///< says which data is held out
  models::Tokens end_tokens;          ///< the tokens that end its texts, but at which the base model does not stop
  std::optional<std::string> config;  ///< a checkpoint's config.yaml
  std::filesystem::path earlier_run;  ///< the run that `train.initial_weights` come from
};

/// A task's model without its weights or its data, on which a run measures its memory in a DryRun.
struct StandIn {
  std::shared_ptr<models::Model> model;
  std::function<at::Tensor()> loss;      ///< returns the loss of one rank's largest batch
  std::function<at::Tensor()> evaluate;  ///< runs the largest held-out batch
};

/// How a run wants its task to train.
struct Setup {
  const Ranks& ranks;  ///< the run's ranks, and this one's device
  int64_t seed;
  at::ScalarType frozen_type;  ///< Under LoRA, the frozen matrices have this type.
  /// Under context parallelism, where each rank takes a part of every item, this is `train.context_split`.
  std::optional<std::string> sequence_split;
  const DataNotes& resumed;               ///< the notes of the checkpoint or of the initial weights
  std::filesystem::path checkpoint;       ///< The run resumes from this file, unless it is empty.
  std::filesystem::path initial_weights;  ///< an adapter or a checkpoint that the run will load and start from
};

/// Rounds a size up by less than an eighth, to one of few values.
inline int64_t padded_size(int64_t size, int64_t least_multiple = 1) {
  const int64_t multiple =
      std::max(static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(size)) / 8), least_multiple);
  return (size + multiple - 1) / multiple * multiple;
}

/// Throws if `data.sequence_length` is more than the model takes.
inline void require_positions(int64_t length, int64_t positions) {
  TORCH_CHECK(length <= positions, "data.sequence_length is ", length, ", but the model has ", positions, " positions");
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

  /// Reads and checks the prepared data, and returns a summary of it to print. It needs no weights.
  virtual std::string read_data(const Setup& setup) = 0;

  /// Builds the model on the device. It comes after `read_data`.
  virtual models::Model& load(const Setup& setup) = 0;

  [[nodiscard]] const ModelSource& model_source() const { return model_source_; }
  /// What the run's checkpoints note about its data. It is known once the task has loaded.
  [[nodiscard]] virtual DataNotes data_notes() const { return {}; }
  /// Comes before `load`, reads no weights, and throws if the items are too long for the model. Under context
  /// parallelism, a rank trains on one of `parts` of each item.
  [[nodiscard]] virtual StandIn stand_in(const models::BuildOptions& options, int64_t batch_size,
                                         int64_t parts) const = 0;
  /// The key of the config that sets the size of an item.
  [[nodiscard]] virtual std::string size_key() const { return "data.sequence_length"; }
  [[nodiscard]] virtual bool can_split_sequences() const { return false; }
  /// Throws unless `train.context_split = kind` can divide the model's sequences, and any data that has been read.
  virtual void check_split(int64_t /*ranks*/, const std::string& /*kind*/) const {}

  /// The number of items in one pass over the training data. It is known once the task has loaded.
  [[nodiscard]] int64_t items() const { return epochs_.items(); }

  /// Returns `count` items from `first` in the endless order of the data, which depends on the seed alone. The batch is
  /// on the host. For a GPU it is padded to one of few shapes, since each needs CUDA graphs. Adds its size to `units`.
  virtual Batch batch(int64_t first, int64_t count, int64_t& units) = 0;

  /// Returns the mean loss of a batch on the device, and any metrics for `metrics.jsonl`, each a scalar mean over the
  /// batch's targets. It reads nothing else that changes from step to step, since a CUDA graph replays it.
  virtual StepResult loss(const Batch& batch) = 0;

  /// Returns the number of targets in `count` items from `first`, by which micro-batches are weighted in a step.
  virtual int64_t count_targets(int64_t /*first*/, int64_t count) { return count; }

  /// The unit in which speed is counted.
  [[nodiscard]] virtual std::string unit() const { return "tokens"; }

  /// Scores the model on at most `batches` batches of held-out data, or on all of `data.eval_path`.
  virtual Scores evaluate(int64_t batch_size, int64_t batches) = 0;

  /// Returns a few lines that show what the model does before it is trained, if there is something to compare.
  virtual std::string preview() { return ""; }

  /// Returns a few lines that show what the model does. Files that they mention go to the run's `folder`.
  virtual std::string demonstrate(const std::filesystem::path& folder) = 0;

  /// Writes the model, with any adapter merged into it, as a folder that `model.pretrained` takes. Without a `type`,
  /// the weights have the pretrained model's.
  virtual void save(const std::filesystem::path& folder, std::optional<at::ScalarType> type) = 0;

 protected:
  ModelSource model_source_;
  Epochs epochs_;
};

}  // namespace heddle::finetune
