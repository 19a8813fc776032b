#pragma once

// What a task knows of a model. A family, such as GPT-2, implements one kind of model and its config in one file, and
// has one line in the registry.

#include <heddle/core/yaml_fields.h>
#include <heddle/training/ranks.h>
#include <heddle/training/weights.h>
#include <torch/nn/module.h>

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
  std::string size_keys;        ///< names the keys that make the model smaller, for a message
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
};

class Model : public torch::nn::Module {
 public:
  /// Says where Hugging Face's checkpoints keep each parameter.
  [[nodiscard]] virtual WeightRules weight_rules() const { return {}; }
  /// Loads the tensors of a Hugging Face checkpoint. Throws std::runtime_error when they do not fit.
  virtual void load_pretrained(const TensorMap& checkpoint) { load_weights(*this, checkpoint, weight_rules()); }

  /// Whether the backward pass runs each block again, so that its activations need not be kept.
  bool checkpoints_activations = false;
};

class LanguageModel : public Model {
 public:
  /// Maps tokens [B, S] to the last hidden states [B, S, E].
  virtual at::Tensor hidden_states(const at::Tensor& tokens) = 0;
  /// Maps hidden states [..., E] to logits [..., vocab_size].
  virtual at::Tensor logits(const at::Tensor& hidden) = 0;
  /// The mean cross-entropy of each token of [B, S + 1] given those before it. Unless `exact`, log-probabilities are
  /// rounded to the logits' type, which halves the memory that a training step moves.
  virtual at::Tensor loss(const at::Tensor& tokens, bool exact) = 0;
  /// Turns on Ulysses context parallelism: in training mode, `loss` then covers this rank's part of each sequence.
  /// Throws when the ranks cannot share the model's attention.
  virtual void split_sequences(const Ranks& ranks, int64_t sequence_length) = 0;
};

struct LanguageModelConfig : Config {
  [[nodiscard]] virtual std::shared_ptr<LanguageModel> build() const = 0;

  int64_t vocab_size = 0;
  int64_t positions = 0;  ///< the longest sequence that the model takes
};

/// `load_pretrained` leaves a classifier's head as it is, since the checkpoint's may be for other classes.
class Classifier : public Model {
 public:
  /// Maps tokens and a tokenizer's mask, both [B, S], to the last hidden states [B, S, E].
  virtual at::Tensor hidden_states(const at::Tensor& tokens, const at::Tensor& attention_mask) = 0;
  /// Maps the same to logits [B, classes].
  virtual at::Tensor logits(const at::Tensor& tokens, const at::Tensor& attention_mask) = 0;
  /// The checkpoint's names for the head's tensors, each of which has a row for each class.
  [[nodiscard]] virtual std::vector<std::string> head_names() const = 0;
};

struct ClassifierConfig : Config {
  [[nodiscard]] virtual std::shared_ptr<Classifier> build(int64_t classes) const = 0;

  int64_t positions = 0;  ///< the longest sequence that the model takes
};

class Autoencoder : public Model {
 public:
  /// Maps images [B, 3, H, W] in [0, 1] to their reconstructions.
  virtual at::Tensor forward(const at::Tensor& images) = 0;
};

struct AutoencoderConfig : Config {
  [[nodiscard]] virtual std::shared_ptr<Autoencoder> build() const = 0;
  /// The sides of an image must be multiples of this.
  [[nodiscard]] virtual int64_t side_multiple() const = 0;
};

}  // namespace heddle::models
