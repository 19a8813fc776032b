#pragma once

#include <heddle/examples/finetune/tasks/task.h>
#include <heddle/training/optimizer.h>

#include <memory>
#include <optional>

namespace heddle::finetune {

/// The values of `train.activation_checkpointing`: auto, true and false.
enum class Checkpointing : uint8_t { kAuto, kAlways, kNever };

/// The `train` section. docs/finetune.md explains each key.
struct TrainConfig {
  int64_t steps = 100;  ///< With `epochs`, the run sets the steps once its data has loaded.
  std::optional<double> epochs;
  int64_t batch_size = 8;
  int64_t accumulation_steps = 1;
  double learning_rate = 1e-4;
  int64_t warmup_steps = 0;
  WarmupSchedule::Decay schedule = WarmupSchedule::Decay::kCosine;
  double final_rate_ratio = 0.1;
  std::vector<double> betas{0.9, 0.999};
  double weight_decay = 0.01;
  double clip_norm = 1.0;
  std::vector<std::string> freeze;
  std::optional<std::string> initial_weights;
  int64_t seed = 0;
  bool deterministic = false;
  std::string device = "auto";
  std::string precision = "auto";
  std::optional<double> memory_gib;
  Checkpointing activation_checkpointing = Checkpointing::kAuto;
  bool context_parallel = false;
  std::string context_split = "auto";
  bool shard_optimizer = false;
  int64_t timeout_seconds = Ranks::kDefaultTimeout.count();
  bool cuda_graph = true;
  int64_t log_every = 10;
  int64_t eval_every = 0;
  int64_t eval_batches = 16;
  std::string save = "last";
  std::string save_dtype = "auto";
  bool merge = true;
  std::optional<std::string> output_dir;
  bool overwrite = false;
  int64_t checkpoint_every = 500;
  int64_t keep_checkpoints = 2;
  bool resume = false;

  [[nodiscard]] bool takes_steps() const { return epochs ? *epochs > 0 : steps > 0; }
  /// The type that the model computes in, as `precision` has it on this device. For float8 that is bfloat16.
  [[nodiscard]] at::ScalarType compute_type(c10::DeviceType on) const;
  /// The type of a training step's AutocastGuard, which may also be FP8. A run evaluates as its saved model will.
  [[nodiscard]] at::ScalarType step_type(c10::DeviceType on) const;
  /// The type of the matrices that have no master weights beside them, as LoRA's frozen ones.
  [[nodiscard]] at::ScalarType frozen_type(c10::DeviceType on) const;
};

/// Returns the device that `auto`, `cpu`, `cuda` or `cuda:N` stands for. Its errors name `key`.
at::Device choose_device(const std::string& name, const std::string& key);

class RunConfig {
 public:
  /// Throws yaml::Error.
  explicit RunConfig(const yaml::Node& document);

  /// Every key with its value, defaults included.
  [[nodiscard]] yaml::Node resolved();

  std::string task_name;
  std::unique_ptr<Task> task;
  TrainConfig train;

 private:
  void describe(yaml::Fields& root);
};

}  // namespace heddle::finetune
