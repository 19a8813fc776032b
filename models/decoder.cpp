#include <heddle/models/decoder.h>
#include <heddle/models/layers.h>
#include <heddle/models/rotary_tables.h>
#include <torch/torch.h>

#include <cmath>

namespace heddle::models {

Decoder::Decoder(const DecoderConfig& config, const BuildOptions& options)
    : LanguageModel(config),
      placement_(
          torch::dtype(config.lora || options.is_frozen ? options.frozen_type : torch::kFloat).device(options.device)),
      padding_token_(config.padding_token),
      embedding_scale_(config.scales_embeddings ? std::sqrt(config.width()) : 1) {
  positions = config.positions;
  logit_softcap_ = config.logit_softcap;
  tokens_ = register_module("tokens", make_table(config.vocab_size, config.width()));
  blocks_ = register_module("blocks", torch::nn::ModuleList());
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    blocks_->push_back(TransformerBlock(config.block_of(layer, placement_)));
  }
  norm_ = register_module(
      "norm", FusedNorm(FusedNormOptions(config.width()).norm_type(config.block.norm_type()).eps(config.block.eps())));
  if (!config.ties_embeddings) head_ = register_parameter("head", torch::empty_like(tokens_->weight));
}

void Decoder::finish(const DecoderConfig& config, const BuildOptions& options) {
  if (options.is_fresh) initialize(*this, config.initial_deviation);
  place(options);
}

torch::nn::Embedding Decoder::make_table(int64_t rows, int64_t width) const {
  torch::nn::Embedding table(torch::nn::EmbeddingOptions(rows, width)._weight(torch::empty({rows, width}, placement_)));
  if (padding_token_ && *padding_token_ < rows) table->options.padding_idx(padding_token_);
  return table;
}

torch::Tensor Decoder::first_stream(const torch::Tensor& tokens) const {
  const torch::Tensor embedded = as_residual(embed(tokens));
  return embedding_scale_ != 1 ? embedded * embedding_scale_ : embedded;
}

torch::Tensor Decoder::hidden_states(const torch::Tensor& tokens, const BatchLayout& batch) {
  Residual x{first_stream(tokens)};
  const std::vector<BatchLayout> layouts = with_rotary_tables(batch, tokens, *blocks_);
  for (size_t layer = 0; layer < layouts.size(); ++layer) {
    x = blocks_[layer]->as<TransformerBlock>()->forward_residual(x, {}, {}, layouts[layer]);
  }
  return norm_->forward_to_projection(x);
}

LazyTensors Decoder::in_current_form(const LazyTensors& checkpoint) {
  LazyTensors renamed;
  for (const auto& [name, tensor] : checkpoint) {
    if (name.ends_with("rotary_emb.inv_freq")) continue;  // Older checkpoints hold the frequencies.
    renamed[name.starts_with("model.") || name.starts_with("lm_head.") ? name : "model." + name] = tensor;
  }
  tie_head(renamed);
  return renamed;
}

std::shared_ptr<LanguageModel> DecoderConfig::build(const BuildOptions& options) const {
  const auto model = std::make_shared<Decoder>(*this, options);
  model->finish(*this, options);
  return model;
}

}  // namespace heddle::models
