#include <heddle/examples/finetune/gpt2.h>
#include <heddle/examples/finetune/layers.h>
#include <heddle/examples/finetune/sources.h>
#include <torch/torch.h>

namespace heddle::finetune {
namespace {

/// From queries, keys and values [B, H, S, D] to the output. Empty for the fused module's own.
using Attend = std::function<torch::Tensor(const torch::Tensor&, const torch::Tensor&, const torch::Tensor&)>;

class DecoderBlock : public torch::nn::Module {
 public:
  explicit DecoderBlock(const Gpt2Config& config)
      : dropout_(config.dropout),
        attention_(register_module("attention", FusedAttentionWithLayerNorm(config.attention))),
        norm_(register_module("norm", layer_norm(config.attention.embed_dim(), config.attention.eps()))) {
    const int64_t width = config.attention.embed_dim();
    const int64_t mlp_width = config.mlp_width.value_or(4 * width);
    expand_ = register_module("expand", torch::nn::Linear(width, mlp_width));
    contract_ = register_module("contract", torch::nn::Linear(mlp_width, width));
  }

  torch::Tensor forward(torch::Tensor x, const Attend& attend) {
    x = x + torch::dropout(attend ? attend_with(attend, x) : std::get<0>(attention_(x)), dropout_, is_training());
    return x + torch::dropout(contract_(torch::gelu(expand_(norm_(x)), "tanh")), dropout_, is_training());
  }

 private:
  /// With the weights of `attention_`, so that a dense model can go on training as a sparse one.
  torch::Tensor attend_with(const Attend& attend, const torch::Tensor& x) {
    const int64_t heads = attention_->options.num_heads();
    const int64_t key_heads = attention_->options.num_kv_heads().value_or(heads);
    const torch::Tensor projected = attention_->qkv(attention_->norm(x)).unflatten(2, {heads + (2 * key_heads), -1});
    const std::vector<torch::Tensor> parts = projected.split_with_sizes({heads, key_heads, key_heads}, 2);
    const torch::Tensor context = attend(parts[0].transpose(1, 2), parts[1].transpose(1, 2), parts[2].transpose(1, 2));
    return attention_->out(context.transpose(1, 2).flatten(2));
  }

  double dropout_;
  FusedAttentionWithLayerNorm attention_;
  torch::nn::LayerNorm norm_;
  torch::nn::Linear expand_{nullptr};
  torch::nn::Linear contract_{nullptr};
};

}  // namespace

Gpt2Config Gpt2Config::from_json(const nlohmann::json& json) {
  require_setting(json, "model_type", {"gpt2"});
  require_setting(json, "activation_function", {"gelu_new", "gelu_pytorch_tanh"});
  for (const char* key : {"scale_attn_weights", "tie_word_embeddings"}) require_setting(json, key, {true});
  for (const char* key : {"scale_attn_by_inverse_layer_idx", "add_cross_attention"}) {
    require_setting(json, key, {false});
  }
  Gpt2Config config;
  config.layers = json.value("n_layer", config.layers);
  config.vocab_size = json.value("vocab_size", config.vocab_size);
  config.positions = json.value("n_positions", config.positions);
  if (json.contains("n_inner") && !json["n_inner"].is_null()) config.mlp_width = json["n_inner"].get<int64_t>();
  config.dropout = json.value("resid_pdrop", config.dropout);
  auto& attention = config.attention;
  attention.embed_dim(json.value("n_embd", attention.embed_dim()))
      .num_heads(json.value("n_head", attention.num_heads()))
      .dropout(json.value("attn_pdrop", attention.dropout()))
      .eps(json.value("layer_norm_epsilon", attention.eps()));
  return config;
}

nlohmann::json Gpt2Config::to_json() const {
  return {{"model_type", "gpt2"},
          {"architectures", {"GPT2LMHeadModel"}},
          {"n_layer", layers},
          {"vocab_size", vocab_size},
          {"n_positions", positions},
          {"n_inner", mlp_width ? nlohmann::json(*mlp_width) : nlohmann::json()},
          {"n_embd", attention.embed_dim()},
          {"n_head", attention.num_heads()},
          {"embd_pdrop", dropout},
          {"resid_pdrop", dropout},
          {"attn_pdrop", attention.dropout()},
          {"layer_norm_epsilon", attention.eps()}};
}

Gpt2::Gpt2(const Gpt2Config& config)
    : config_(config),
      tokens_(register_module("tokens", torch::nn::Embedding(config.vocab_size, config.attention.embed_dim()))),
      positions_(register_module("positions", torch::nn::Embedding(config.positions, config.attention.embed_dim()))),
      blocks_(register_module("blocks", torch::nn::ModuleList())),
      norm_(register_module("norm", layer_norm(config.attention.embed_dim(), config.attention.eps()))) {
  for (int64_t layer = 0; layer < config.layers; ++layer) blocks_->push_back(std::make_shared<DecoderBlock>(config));
  if (config.sparse) {
    const auto& attention = config.attention;
    auto options = *config.sparse;
    options.causal(true).dropout(attention.dropout()).scale(attention.scale()).backend(attention.backend());
    sparse_ = register_module("sparse", BlockSparseAttention(options));
  }
  initialize(*this);
  // What the blocks add to the residual starts smaller in a deeper model.
  for (const auto& parameter : named_parameters()) {
    if (parameter.key().ends_with("out.weight") || parameter.key().ends_with("contract.weight")) {
      parameter->detach().div_(std::sqrt(2.0 * static_cast<double>(config.layers)));
    }
  }
}

torch::Tensor Gpt2::hidden_states(const torch::Tensor& tokens) {
  const torch::Tensor positions =
      positions_->weight.narrow(0, is_split() ? ranks_.rank() * tokens.size(1) : 0, tokens.size(1));
  torch::Tensor x = torch::dropout(tokens_(tokens) + positions, config_.dropout, is_training());
  const Attend unfused = sparse_ || is_split() ? std::bind_front(&Gpt2::attend, this) : Attend();
  for (const auto& block : *blocks_) {
    x = run_block(
        checkpoints_activations,
        [block, unfused](const torch::Tensor& input) { return block->as<DecoderBlock>()->forward(input, unfused); }, x);
  }
  return norm_(x);
}

torch::Tensor Gpt2::attend(const torch::Tensor& query, const torch::Tensor& key, const torch::Tensor& value) {
  if (!is_split()) return sparse_(query, key, value);
  const auto& attention = config_.attention;
  const auto common = [&](auto options) {
    return options.is_causal(true).dropout_p(attention.dropout()).scale(attention.scale()).backend(attention.backend());
  };
  if (!sparse_) {
    return context_parallel_attention(
        ranks_, query, key, value, {},
        common(AttentionOptions().enable_gqa(true).window_left(attention.window_left()).softcap(attention.softcap())));
  }
  const int64_t length = query.size(2) * ranks_.size();
  const int64_t size = sparse_->options.block_size();
  if (!split_layout_.defined() || split_layout_.size(-1) != (length + size - 1) / size) {
    split_layout_ = sparse_->options.pattern().layout(query.size(1), length, length, size).to(query.device());
  }
  return context_parallel_block_sparse_attention(ranks_, query, key, value, split_layout_, size, {},
                                                 common(BlockSparseAttentionFuncOptions()));
}

torch::Tensor Gpt2::padded_logits(const torch::Tensor& hidden) {
  constexpr int64_t kMultiple = 64;
  const int64_t padding = hidden.is_cuda() ? (kMultiple - (config_.vocab_size % kMultiple)) % kMultiple : 0;
  return torch::linear(hidden,
                       padding > 0 ? torch::constant_pad_nd(tokens_->weight, {0, 0, 0, padding}) : tokens_->weight);
}

torch::Tensor Gpt2::loss(const torch::Tensor& tokens, bool exact) {
  const auto own = [&](const torch::Tensor& all) {
    return is_split() ? all.chunk(ranks_.size(), 1)[ranks_.rank()] : all;
  };
  const torch::Tensor logits = padded_logits(hidden_states(own(tokens.slice(1, 0, -1))));
  const torch::Tensor is_real = torch::arange(logits.size(-1), tokens.options()) < config_.vocab_size;
  const torch::Tensor log_probabilities = heddle::log_softmax(exact ? logits.to(torch::kFloat) : logits, is_real);
  return -log_probabilities.gather(-1, own(tokens.slice(1, 1)).unsqueeze(-1)).mean(torch::kFloat);
}

void Gpt2::load_pretrained(const std::filesystem::path& folder) {
  TensorMap checkpoint;
  for (const auto& [name, tensor] : load_safetensors(folder)) {
    // Older checkpoints also hold the causal mask and a copy of the tied embedding.
    if (name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") || name == "lm_head.weight") continue;
    checkpoint[name.starts_with("transformer.") ? name : "transformer." + name] = tensor;
  }
  load_weights(*this, checkpoint, weight_rules());
}

const WeightRules& Gpt2::weight_rules() {
  static const WeightRules kRules{
      {"tokens", {"transformer.wte"}},
      {"positions", {"transformer.wpe"}},
      {"blocks.*.attention.norm", {"transformer.h.*.ln_1"}},
      {"blocks.*.attention.qkv", {"transformer.h.*.attn.c_attn"}, Orientation::kInOut},
      {"blocks.*.attention.out", {"transformer.h.*.attn.c_proj"}, Orientation::kInOut},
      {"blocks.*.norm", {"transformer.h.*.ln_2"}},
      {"blocks.*.expand", {"transformer.h.*.mlp.c_fc"}, Orientation::kInOut},
      {"blocks.*.contract", {"transformer.h.*.mlp.c_proj"}, Orientation::kInOut},
      {"norm", {"transformer.ln_f"}},
  };
  return kRules;
}

}  // namespace heddle::finetune
