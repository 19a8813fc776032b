// Llama (Touvron et al., 2023) and its relatives, with the names of Hugging Face's LlamaForCausalLM in their
// checkpoints.

#include <heddle/heddle.h>
#include <heddle/models/layers.h>
#include <heddle/models/llama_config.h>
#include <torch/torch.h>

namespace heddle::models {
namespace {

class Llama : public LanguageModel {
 public:
  Llama(const LlamaConfig& config, const BuildOptions& options) : LanguageModel(config), config_(config) {
    positions = config.positions;
    logit_softcap_ = config.logit_softcap;
    // The matrices are made where they stay, so that a large model needs no float32 copy in the host's memory.
    const auto placement = torch::dtype(config.lora ? options.frozen_type : torch::kFloat).device(options.device);
    const int64_t width = config.block.attention().embed_dim();
    const auto table = [&] { return torch::empty({config.vocab_size, width}, placement); };
    tokens_ = register_module(
        "tokens", torch::nn::Embedding(torch::nn::EmbeddingOptions(config.vocab_size, width)._weight(table())));
    if (config.padding_token && *config.padding_token < config.vocab_size)
      tokens_->options.padding_idx(config.padding_token);
    blocks_ = register_module("blocks", torch::nn::ModuleList());
    for (int64_t layer = 0; layer < config.layers; ++layer) {
      TransformerBlockOptions block = config.block_of(layer);
      block.attention().placement(placement);
      block.mlp().placement(placement);
      blocks_->push_back(TransformerBlock(block));
    }
    norm_ = register_module(
        "norm", FusedNorm(FusedNormOptions(width).norm_type(config.block.norm_type()).eps(config.block.eps())));
    if (!config.ties_embeddings) head_ = register_parameter("head", table());
    if (options.is_fresh) initialize(*this, config.initial_deviation);
    place(options);
  }

  torch::Tensor hidden_states(const torch::Tensor& tokens, const BatchLayout& batch) override {
    Residual x{as_residual(embed(tokens))};
    if (config_.embedding_scale() != 1) x.stream = x.stream * config_.embedding_scale();
    // Each kind of layer has its rotary tables made once.
    std::map<bool, BatchLayout> layouts;
    for (int64_t layer = 0; layer < config_.layers; ++layer) {
      const TransformerBlock block(blocks_->ptr<TransformerBlockImpl>(layer));
      const auto [entry, is_new] = layouts.try_emplace(config_.slides(layer), batch);
      if (const RotaryEmbedding& rotary = block->attention->as<FusedAttention>()->rotary;
          is_new && rotary && !batch.rotary.cos.defined()) {
        entry->second.rotary = rotary->tables_of(batch, tokens.sizes(), tokens.device());
      }
      x = run_transformer_block(checkpoints_activations, block.ptr(), x, entry->second);
    }
    return norm_->forward_to_projection(x);
  }

 private:
  /// This also takes the checkpoint of a model without its head.
  [[nodiscard]] LazyTensors in_current_form(const LazyTensors& checkpoint) override {
    LazyTensors renamed;
    for (const auto& [name, tensor] : checkpoint) {
      if (name.ends_with("rotary_emb.inv_freq")) continue;  // Older checkpoints hold the frequencies.
      renamed[name.starts_with("model.") || name.starts_with("lm_head.") ? name : "model." + name] = tensor;
    }
    tie_head(renamed);
    return renamed;
  }

  LlamaConfig config_;
  torch::nn::ModuleList blocks_{nullptr};
  FusedNorm norm_{nullptr};
};

}  // namespace

std::shared_ptr<LanguageModel> LlamaConfig::build(const BuildOptions& options) const {
  return std::make_shared<Llama>(*this, options);
}

}  // namespace heddle::models
