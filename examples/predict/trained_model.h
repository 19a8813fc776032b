#pragma once

#include <heddle/examples/finetune/run/tuned_weights.h>
#include <heddle/examples/finetune/tasks/keys.h>
#include <heddle/examples/finetune/tasks/model_source.h>
#include <torch/utils.h>

namespace heddle::predict {

/// What the argument RUN names: a model's folder, or an adapter or a checkpoint over its base model.
class TrainedModel {
 public:
  /// Fetches a base model that is on the hub. Throws if a run's folder has no model of its last step.
  explicit TrainedModel(const std::filesystem::path& run);

  /// The task that the model is for, as a config names it.
  [[nodiscard]] std::string task() const;
  [[nodiscard]] const finetune::ModelSource& source() const { return source_; }
  /// The adapter or the checkpoint. It is empty for a whole model.
  [[nodiscard]] const std::filesystem::path& tuned_weights() const { return tuned_weights_; }
  /// Returns the end tokens that tuned weights have learned beyond their base model's.
  [[nodiscard]] models::Tokens trained_end_tokens() const;
  /// Returns the config of the run that trained the model, which is null if the model has left that run's folder.
  [[nodiscard]] yaml::Node run_config() const;
  /// Returns a folder with the tokenizer's files. A checkpoint that has its own tokenizer writes that into `scratch`.
  [[nodiscard]] std::filesystem::path tokenizer_folder(const std::filesystem::path& scratch) const;

  /// Reads the settings as those of a `Kind` of model, once.
  template <typename Kind>
  const Kind& read_config() {
    const Kind& config = source_.read_config<Kind>();
    yaml::Node model_alone;
    model_alone.set("model", *document_.find("model"));
    yaml::read(model_alone, [&](yaml::Fields& root) { source_.describe(root); });
    return config;
  }

  /// Returns the end of a sentence that says how to take less memory. `otherwise` is the last resort.
  [[nodiscard]] std::string memory_advice(const std::string& otherwise) const;

  /// Loads the model that `build` makes from BuildOptions, with its frozen matrices in `type`, and sets it to
  /// evaluation.
  template <typename Build>
  [[nodiscard]] auto load(at::Device device, Build build, at::ScalarType type = at::kFloat) const {
    require_host_memory(device, type);
    // Under LoRA, a checkpoint needs the fresh weights that its run drew.
    if (const yaml::Node* seed = finetune::find_key(document_, "train.seed")) torch::manual_seed(seed->as_integer());
    auto model = build(source_.build_options(device, type));
    if (source_.is_pretrained()) model->load_pretrained(open_safetensors(source_.folder()));
    if (!tuned_weights_.empty()) finetune::load_tuned_weights(*model, source_, tuned_weights_);
    model->eval();
    return model;
  }

 private:
  void require_host_memory(at::Device device, at::ScalarType type) const;

  yaml::Node document_;  ///< a run's config that would start from the model
  std::filesystem::path tuned_weights_;
  finetune::ModelSource source_;
};

}  // namespace heddle::predict
