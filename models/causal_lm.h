#pragma once

// Whole language models, from a folder in Hugging Face's format. Link `heddle::models`.
//
//   heddle::models::CausalLM model(heddle::models::CausalLMOptions("SmolLM2").lora(heddle::LoraOptions(8)));
//   model->loss(tokens).backward();
//   model->save_adapter("adapter");

#include <heddle/core/weight_format.h>
#include <heddle/models/generation_options.h>
#include <heddle/modules/lora.h>
#include <torch/nn/module.h>
#include <torch/nn/pimpl.h>

#include <filesystem>
#include <memory>
#include <optional>

namespace heddle::models {

struct CausalLMOptions {
  /// `folder` has a config.json and safetensors.
  explicit CausalLMOptions(std::filesystem::path folder) : folder_(std::move(folder)) {}

  TORCH_ARG(std::filesystem::path, folder);
  /// The device that the model is built on. The default is a GPU, if there is one.
  TORCH_ARG(std::optional<at::Device>, device);
  /// The type that the model computes in, as AutocastGuard takes it. The default is bfloat16 on a GPU and float32 on
  /// the CPU. The parameters that train are float32 in any case.
  TORCH_ARG(std::optional<at::ScalarType>, precision);
  /// Adds a LoRA adapter, and freezes the other parameters. The targets have peft's names, such as "q_proj".
  TORCH_ARG(std::optional<LoraOptions>, lora);
  /// The folder of an adapter to load, from `save_adapter`, a run or peft. Unless `lora` is set, the adapter's own LoRA
  /// options are used. One that Heddle saved brings its end tokens and its context length, and is refused over other
  /// weights than it was trained over.
  TORCH_ARG(std::optional<std::filesystem::path>, adapter);
  /// With an adapter, the format of the blocks' frozen matrices.
  TORCH_ARG(std::optional<WeightFormat>, quantize);
};

/// A pretrained language model of any family that heddle-finetune trains. It starts in evaluation mode, as in
/// `transformers`. Tokens are integers [B, S] on any device, and shorter texts are padded on the right. Loading throws
/// for a family, a setting or an adapter that Heddle does not implement, and a wrong call throws c10::ValueError.
class CausalLMImpl : public torch::nn::Module {
 public:
  explicit CausalLMImpl(const CausalLMOptions& options);

  /// Returns the next-token logits [B, S, vocab_size] at each position.
  at::Tensor forward(const at::Tensor& tokens);

  /// Returns each token's log-probability [B, S] given the tokens before it, in float32, without materializing all the
  /// logits. It is 0 for each text's first token, and wherever `is_target`, an optional bool [B, S], is false.
  at::Tensor log_probabilities(const at::Tensor& tokens, const at::Tensor& is_target = {});

  /// Returns the mean cross-entropy of next-token prediction, over the tokens where the optional bool `is_target`
  /// [B, S] is true. Its backward pass is faster than that of `log_probabilities`.
  at::Tensor loss(const at::Tensor& tokens, const at::Tensor& is_target = {});

  /// Returns the new tokens for each prompt. If `options.end_tokens` is empty, the model's own are used. On a GPU, each
  /// token is one replay of a CUDA graph.
  std::vector<Tokens> generate(const std::vector<Tokens>& prompts, GenerationOptions options = {});

  /// Returns the options of the model's generation_config.json, for sampling at `temperature`. Throws if that file has
  /// an option that Heddle does not implement.
  [[nodiscard]] GenerationOptions generation_options(double temperature = 0) const;

  /// Writes the adapter, with any other parameter that trains, as a folder that peft loads too.
  void save_adapter(const std::filesystem::path& folder) const;

  /// Writes the whole model, with any adapter merged into it and with its tokenizer's files, as a folder that
  /// `transformers` loads too. The default `type` is the pretrained model's own.
  void save_model(const std::filesystem::path& folder, std::optional<at::ScalarType> type = {}) const;

 private:
  friend class AdapterOffGuard;
  struct State;

  std::shared_ptr<State> state_;
};

TORCH_MODULE(CausalLM);

/// Within the guard's scope, a model computes without its adapter, as the reference model of DPO or RLHF does. The
/// guard turns gradients off. Throws c10::ValueError if the model has no adapter, or has one from a run that also
/// changed the model's settings, such as its rotary positions, or if a parameter of the base model trains too.
class AdapterOffGuard {
 public:
  explicit AdapterOffGuard(const CausalLM& model);
  AdapterOffGuard(const AdapterOffGuard&) = delete;
  AdapterOffGuard& operator=(const AdapterOffGuard&) = delete;
  ~AdapterOffGuard();

 private:
  c10::NoGradGuard no_grad_;
  CausalLM model_;
  std::vector<bool*> switches_;  ///< the flags that the guard has turned off
};

}  // namespace heddle::models
