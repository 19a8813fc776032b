#pragma once

// What a task knows of a model. A family, such as GPT-2, implements one kind of model and its config in one file, and
// has one line in the registry.

#include <heddle/autograd/linear_cross_entropy.h>
#include <heddle/core/yaml_fields.h>
#include <heddle/models/checkpoint_form.h>
#include <heddle/models/trainable_tokens.h>
#include <heddle/modules/batch_layout.h>
#include <heddle/modules/fused_linear.h>
#include <heddle/training/weights.h>
#include <torch/nn/modules/embedding.h>

#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

namespace heddle::models {

/// What is known of a model's size before it is built.
struct Footprint {
  double parameters = 0;        ///< a lower bound, in a type that cannot overflow
  bool is_made_on_host = true;  ///< whether it is built in the host's memory, also for a GPU
  std::string size_keys;        ///< names the keys that make the model smaller, for a message
};

struct BuildOptions {
  at::Device device = at::kCPU;
  at::ScalarType frozen_type = at::kFloat;  ///< The frozen matrices have this type.
  bool is_fresh = true;                     ///< Otherwise `load_pretrained` follows, so initial weights do not matter.
  bool is_frozen = false;  ///< Whether the model is only for inference, so that it is frozen even without LoRA.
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
  [[nodiscard]] virtual Footprint footprint() const = 0;
  /// Says where Hugging Face's checkpoints keep each parameter. Rules for `*.lora.NAME` come first, and name the
  /// projection that each adapter belongs to.
  [[nodiscard]] virtual WeightRules weight_rules() const { return {}; }

  /// LoRA's targets have peft's names: the ends of the projections' names in Hugging Face's model.
  std::optional<LoraOptions> lora;
  /// Under LoRA, the format of the blocks' frozen matrices. Each is quantized as it is loaded or drawn.
  std::optional<WeightFormat> quantize;
  /// What stands for `model.` in the names of Hugging Face's modules, which differs in a model that also has a tower.
  std::string text_prefix = "model.";
};

class Model : public torch::nn::Module, public RenamedTensors {
 public:
  /// Throws c10::ValueError for a target of LoRA that is none of the family's projections, and for `quantize` without
  /// LoRA. With `quantize`, each FusedLinear that is made between this and `place` is quantized.
  explicit Model(const Config& config);

  /// Loads the tensors of a Hugging Face checkpoint, one at a time. Adapters stay as they are. So does what an option
  /// of attention adds to the pretrained model, such as `sinks`, and that trains under LoRA too. This may add a
  /// parameter, so it comes before the optimizer. Throws std::runtime_error when the tensors do not fit.
  void load_pretrained(const LazyTensors& checkpoint);

  /// What `torch::load` calls. It also finds each tensor under its former name.
  void load(torch::serialize::InputArchive& archive) override;

  WeightRules weight_rules;
  std::optional<LoraOptions> lora;
  std::string text_prefix;
  CheckpointForm form;
  /// Under LoRA, the pretrained text model's tensors, of which the frozen weights may be 16-bit or quantized copies.
  LazyTensors originals;
  /// Under LoRA, the rows that train in frozen tables, by those tables' names in Hugging Face's model.
  std::map<std::string, std::shared_ptr<TrainableTokens>> trainable_tokens;
  /// Whether the backward pass runs again the layers that no ActivationBudget reaches, such as convolutions.
  bool checkpoints_activations = false;

 protected:
  /// Returns a checkpoint's tensors under the names that `weight_rules` has, whichever of its forms it is in.
  [[nodiscard]] virtual LazyTensors in_current_form(const LazyTensors& checkpoint) { return checkpoint; }

  /// Ends a family's constructor: moves the model to its device, and under LoRA freezes all but the adapters and
  /// the modules in `trained`.
  void place(const BuildOptions& options, const std::vector<std::string>& trained = {});

 private:
  std::unique_ptr<QuantizeGuard> quantizing_;
};

class LanguageModel : public Model {
 public:
  using Model::Model;

  static constexpr int64_t kIgnored = -100;
  /// The names of the submodules that `train_tokens` adds, for the embedding and for an output layer of its own.
  static constexpr const char* kTrainableTokens = "trainable_tokens";
  static constexpr const char* kTrainableHead = "trainable_head";

  /// Maps tokens [B, S] to the last hidden states [B, S, E].
  virtual at::Tensor hidden_states(const at::Tensor& tokens, const BatchLayout& batch) = 0;
  /// Maps hidden states [..., E] to logits [..., vocab_size]. `head` is a copy of `output_weight()`, if given.
  [[nodiscard]] at::Tensor logits(const at::Tensor& hidden, const at::Tensor& head = {}) const;
  /// The cross-entropy of `targets` [...], given their hidden states. Those that are kIgnored do not count.
  [[nodiscard]] at::Tensor cross_entropy(const at::Tensor& hidden, const at::Tensor& targets,
                                         Reduction reduction = Reduction::kMean) const;
  /// Under LoRA, lets these tokens' rows of the embedding and of the output layer train. It comes once, after
  /// `load_pretrained` and before the optimizer.
  void train_tokens(const Tokens& tokens);

  /// The embedding's weight and the output layer's, both [vocab_size, E], with any rows that `train_tokens` replaces.
  [[nodiscard]] at::Tensor input_weight() const;
  [[nodiscard]] at::Tensor output_weight() const;
  /// The embedding's name and the output layer's, as Hugging Face's checkpoints have them.
  [[nodiscard]] std::string name_of_embedding() const;
  static constexpr const char* kHeadName = "lm_head.weight";

  int64_t positions = 0;  ///< the longest sequence that it takes

 protected:
  /// Maps tokens [...] to their embeddings [..., E].
  [[nodiscard]] at::Tensor embed(const at::Tensor& tokens) const;

  /// Where the config ties the output layer to the embedding, a checkpoint may hold their weight under either name or
  /// both, and `tie_head` leaves it under the embedding's. If the two differ, it unties them, as `transformers` does.
  void tie_head(LazyTensors& checkpoint);

  /// A family registers the embedding as `tokens`, and the output layer as `head`. Without a head, the embedding is the
  /// output layer.
  torch::nn::Embedding tokens_{nullptr};
  at::Tensor head_;
  double logit_softcap_ = 0;  ///< 0 is off

 private:
  std::shared_ptr<TrainableTokens> input_rows_;
  std::shared_ptr<TrainableTokens> head_rows_;
};

struct LanguageModelConfig : Config {
  [[nodiscard]] virtual std::shared_ptr<LanguageModel> build(const BuildOptions& options) const = 0;
  /// The query heads, which context parallelism shares out.
  [[nodiscard]] virtual int64_t heads() const = 0;
  /// Block-sparse attention excludes packed sequences.
  [[nodiscard]] virtual bool is_sparse() const = 0;
  /// Whether a layer carries a state along the sequence, which excludes context parallelism.
  [[nodiscard]] virtual bool is_recurrent() const { return false; }

  int64_t vocab_size = 0;
  bool ties_embeddings = true;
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
  /// Loads the head too. Throws unless the checkpoint has one for as many classes.
  virtual void load_head(const LazyTensors& checkpoint) = 0;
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
