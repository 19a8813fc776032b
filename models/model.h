#pragma once

// What a task knows of a model. A family, such as GPT-2, implements one kind of model and its config in one file, and
// has one line in the registry.

#include <heddle/autograd/linear_cross_entropy.h>
#include <heddle/core/yaml_fields.h>
#include <heddle/modules/batch_layout.h>
#include <heddle/modules/lora.h>
#include <heddle/training/weights.h>

#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

namespace heddle::models {

/// Lower bounds on the numbers that training a model holds in memory. Doubles cannot overflow.
struct Footprint {
  double parameters = 0;
  double activations = 0;       ///< what an item of a batch needs at once, even if no block keeps its own
  double kept_activations = 0;  ///< what the blocks keep of an item for the backward pass
  bool is_made_on_host = true;  ///< whether it is built in the host's memory, also for a GPU
  std::string size_keys;        ///< names the keys that make the model smaller, for a message
};

struct BuildOptions {
  at::Device device = at::kCPU;
  at::ScalarType frozen_type = at::kFloat;  ///< Under LoRA, the frozen matrices have this type.
  bool is_fresh = true;                     ///< Otherwise `load_pretrained` follows, so initial weights do not matter.
};

/// A family's settings. They start as a Hugging Face config.json has them, and a run's YAML may change them.
class Config {
 public:
  virtual ~Config() = default;

  /// Binds the settings to the keys of a run's `model` section.
  virtual void describe(yaml::Fields& model) = 0;
  /// The paths of the keys whose values a pretrained model's weights dictate.
  [[nodiscard]] virtual std::vector<std::string> fixed_keys() const = 0;
  /// The settings that the family's config.json has keys for.
  [[nodiscard]] virtual nlohmann::json to_json() const = 0;
  /// An item's `extent` is its number of tokens, or its side in pixels.
  [[nodiscard]] virtual Footprint footprint(double extent) const = 0;
  /// Says where Hugging Face's checkpoints keep each parameter. Rules for `*.lora.NAME` come first, and name the
  /// projection that each adapter belongs to.
  [[nodiscard]] virtual WeightRules weight_rules() const { return {}; }

  /// Its targets have peft's names: the ends of the projections' names in Hugging Face's model.
  std::optional<LoraOptions> lora;
};

class Model : public torch::nn::Module {
 public:
  explicit Model(const Config& config) : weight_rules(config.weight_rules()), lora(config.lora) {}

  /// Loads the tensors of a Hugging Face checkpoint, one at a time. Adapters stay as they are. Throws
  /// std::runtime_error when the tensors do not fit.
  void load_pretrained(const LazyTensors& checkpoint);

  WeightRules weight_rules;
  std::optional<LoraOptions> lora;
  /// Whether the backward pass runs each block again, so that its activations need not be kept.
  bool checkpoints_activations = false;

 protected:
  /// Returns a checkpoint's tensors under the names that `weight_rules` has, whichever of its forms it is in.
  [[nodiscard]] virtual LazyTensors in_current_form(const LazyTensors& checkpoint) const { return checkpoint; }

  /// A constructor ends with this. It moves the model to its device, and under LoRA freezes all but the adapters and
  /// the modules in `trained`.
  void place(const BuildOptions& options, const std::vector<std::string>& trained = {});
};

class LanguageModel : public Model {
 public:
  using Model::Model;

  static constexpr int64_t kIgnored = -100;

  /// Maps tokens [B, S] to the last hidden states [B, S, E].
  virtual at::Tensor hidden_states(const at::Tensor& tokens, const BatchLayout& batch) = 0;
  /// Maps hidden states [..., E] to logits [..., vocab_size].
  [[nodiscard]] at::Tensor logits(const at::Tensor& hidden) const;
  /// The cross-entropy of `targets` [...], given their hidden states. Those that are kIgnored do not count.
  [[nodiscard]] at::Tensor cross_entropy(const at::Tensor& hidden, const at::Tensor& targets,
                                         Reduction reduction = Reduction::kMean) const;
  /// The mean cross-entropy of each token of [B, S + 1] given those before it.
  at::Tensor loss(const at::Tensor& tokens);

  int64_t positions = 0;  ///< the longest sequence that it takes

 protected:
  /// [vocab_size, E]
  [[nodiscard]] virtual at::Tensor output_weight() const = 0;

  double logit_softcap_ = 0;  ///< 0 is off
};

struct LanguageModelConfig : Config {
  [[nodiscard]] virtual std::shared_ptr<LanguageModel> build(const BuildOptions& options) const = 0;
  /// The query heads, which context parallelism shares out.
  [[nodiscard]] virtual int64_t heads() const = 0;
  /// Block-sparse attention excludes packed sequences.
  [[nodiscard]] virtual bool is_sparse() const = 0;

  int64_t vocab_size = 0;
  int64_t positions = 0;  ///< the longest sequence that the model takes
};

/// `load_pretrained` leaves a classifier's head as it is, since the checkpoint's may be for other classes.
class Classifier : public Model {
 public:
  using Model::Model;

  /// Maps tokens and a tokenizer's mask, both [B, S], to the last hidden states [B, S, E].
  virtual at::Tensor hidden_states(const at::Tensor& tokens, const at::Tensor& attention_mask) = 0;
  /// Maps the same to logits [B, classes].
  virtual at::Tensor logits(const at::Tensor& tokens, const at::Tensor& attention_mask) = 0;
  /// The checkpoint's names for the head's tensors, each of which has a row for each class.
  [[nodiscard]] virtual std::vector<std::string> head_names() const = 0;
};

struct ClassifierConfig : Config {
  [[nodiscard]] virtual std::shared_ptr<Classifier> build(int64_t classes, const BuildOptions& options) const = 0;

  int64_t positions = 0;  ///< the longest sequence that the model takes
};

class Autoencoder : public Model {
 public:
  using Model::Model;

  /// Maps images [B, 3, H, W] in [0, 1] to their reconstructions.
  virtual at::Tensor forward(const at::Tensor& images) = 0;
};

struct AutoencoderConfig : Config {
  [[nodiscard]] virtual std::shared_ptr<Autoencoder> build(const BuildOptions& options) const = 0;
  /// The sides of an image must be multiples of this.
  [[nodiscard]] virtual int64_t side_multiple() const = 0;
};

}  // namespace heddle::models
