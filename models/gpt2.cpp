// GPT-2 (Radford et al., 2019), with the names of Hugging Face's GPT2LMHeadModel in its checkpoints.

#include <heddle/heddle.h>
#include <heddle/models/layers.h>
#include <heddle/models/registry.h>
#include <heddle/models/run_keys.h>
#include <heddle/models/settings.h>
#include <torch/torch.h>

namespace heddle::models {
namespace {

/// The defaults are those of GPT-2 124M.
struct Gpt2Config : LanguageModelConfig {
  explicit Gpt2Config(const nlohmann::json& json) {
    require_setting(json, "scale_attn_weights", {true});
    require_setting(json, "is_causal", {true, nullptr});
    for (const char* key : {"scale_attn_by_inverse_layer_idx", "add_cross_attention"}) {
      require_setting(json, key, {false});
    }
    // Where transformers has two names for a size, its generic one wins.
    layers = read_size(json, "num_hidden_layers", read_size(json, "n_layer", 12, kMaxLayers), kMaxLayers);
    vocab_size = read_size(json, "vocab_size", 50257);
    positions = read_size(json, "max_position_embeddings", read_size(json, "n_positions", 1024));
    mlp_width = read_optional_size(json, "n_inner");
    ties_embeddings = read_flag(json, "tie_word_embeddings", true);
    activation = read_activation(json, "activation_function", Activation::kGeluTanh);
    dropout = read_real(json, "resid_pdrop", 0.1);
    embedding_dropout = read_real(json, "embd_pdrop", 0.1);
    initial_deviation = read_real(json, "initializer_range", 0.02);
    attention.embed_dim(read_size(json, "hidden_size", read_size(json, "n_embd", 768)))
        .num_heads(read_size(json, "num_attention_heads", read_size(json, "n_head", 12)))
        .dropout(read_real(json, "attn_pdrop", 0.1))
        .eps(read_real(json, "layer_norm_epsilon", 1e-5))
        .causal(true)
        .output_projection(true);
  }

  [[nodiscard]] nlohmann::json to_json() const override {
    return {{"model_type", "gpt2"},
            {"architectures", {"GPT2LMHeadModel"}},
            {"n_layer", layers},
            {"vocab_size", vocab_size},
            {"n_positions", positions},
            {"n_inner", or_null(mlp_width)},
            {"tie_word_embeddings", ties_embeddings},
            {"n_embd", attention.embed_dim()},
            {"n_head", attention.num_heads()},
            {"embd_pdrop", embedding_dropout.value_or(dropout)},
            {"resid_pdrop", dropout},
            {"attn_pdrop", attention.dropout()},
            {"layer_norm_epsilon", attention.eps()}};
  }

  void describe(yaml::Fields& model) override {
    describe_size(model, "layers", layers, kMaxLayers);
    describe_size(model, "vocab_size", vocab_size);
    describe_size(model, "positions", positions);
    model.optional("mlp_width", mlp_width);
    check_size(model, "mlp_width", mlp_width.value_or(1));
    describe_dropout(model, dropout, "embedding_dropout", embedding_dropout);
    describe_attention(model, attention);
    model.optional_section("sparse", sparse, describe_layout);
    model.check(!sparse || !attention.sparse(), "sparse", "is the same as attention.sparse; give one of them");
    model.check(!sparse || sparse->pattern().serves_any_length(), "sparse",
                "needs a pattern that serves any length, which literal and token_mask do not");
  }

  [[nodiscard]] std::vector<std::string> fixed_keys() const override {
    return with_attention_shapes({"layers", "vocab_size", "positions", "mlp_width", "attention.eps"});
  }

  [[nodiscard]] Footprint footprint() const override {
    Footprint least = blocks_footprint(attention, layers, mlp_width.value_or(4 * attention.embed_dim()));
    least.parameters += static_cast<double>((vocab_size + positions) * attention.embed_dim());
    least.size_keys = "model.attention.embed_dim, model.layers, model.mlp_width, model.vocab_size or model.positions";
    return least;
  }

  [[nodiscard]] WeightRules weight_rules() const override {
    return {
        {"blocks.*.attention.lora.qkv", {"transformer.h.*.attn.c_attn"}},
        {"blocks.*.attention.lora.out", {"transformer.h.*.attn.c_proj"}},
        {"blocks.*.mlp.lora.up", {"transformer.h.*.mlp.c_fc"}},
        {"blocks.*.mlp.lora.down", {"transformer.h.*.mlp.c_proj"}},
        {"tokens", {"transformer.wte"}},
        {"positions", {"transformer.wpe"}},
        {"blocks.*.attention_norm", {"transformer.h.*.ln_1"}},
        {"blocks.*.attention.qkv", {"transformer.h.*.attn.c_attn"}, Orientation::kInOut},
        {"blocks.*.attention.out", {"transformer.h.*.attn.c_proj"}, Orientation::kInOut},
        {"blocks.*.attention", {"transformer.h.*.attn"}},  // for parameters that an option adds
        {"blocks.*.mlp_norm", {"transformer.h.*.ln_2"}},
        {"blocks.*.mlp.expand", {"transformer.h.*.mlp.c_fc"}, Orientation::kInOut},
        {"blocks.*.mlp.contract", {"transformer.h.*.mlp.c_proj"}, Orientation::kInOut},
        {"norm", {"transformer.ln_f"}},
        {"head", {"lm_head.weight"}},
    };
  }

  [[nodiscard]] std::shared_ptr<LanguageModel> build(const BuildOptions& options) const override;
  [[nodiscard]] int64_t heads() const override { return attention.num_heads(); }
  [[nodiscard]] bool is_sparse() const override { return sparse || attention.sparse(); }

  int64_t layers;
  std::optional<int64_t> mlp_width;  ///< four times the width by default
  Activation activation;
  double dropout;  ///< applies to what each block adds
  double initial_deviation;
  std::optional<double> embedding_dropout;
  FusedAttentionWithLayerNormOptions attention;
  std::optional<BlockSparseAttentionOptions> sparse;  ///< another way to give `attention.sparse`
};

FusedNorm gpt2_norm(const Gpt2Config& config, NormType type) {
  return FusedNorm(FusedNormOptions(config.attention.embed_dim()).norm_type(type).eps(config.attention.eps()));
}

TransformerBlock gpt2_block(const Gpt2Config& config) {
  auto attention =
      FusedAttentionOptions().shared(config.attention.shared()).projections(config.attention.projections());
  attention.lora(lora_under(config, "blocks.*.attention."));
  if (config.sparse) attention.sparse(config.sparse);
  auto mlp = FusedMlpOptions(attention.embed_dim(), config.mlp_width).activation(config.activation);
  mlp.lora(lora_under(config, "blocks.*.mlp."));
  TransformerBlock block(
      TransformerBlockOptions(attention).mlp(mlp).eps(config.attention.eps()).dropout(config.dropout));
  // The key `attention.norm_type` is only for the norm before attention.
  *block->named_children()["attention_norm"]->as<FusedNorm>() = *gpt2_norm(config, config.attention.norm_type());
  return block;
}

class Gpt2 : public LanguageModel {
 public:
  Gpt2(const Gpt2Config& config, const BuildOptions& options)
      : LanguageModel(config), embedding_dropout_(config.embedding_dropout.value_or(config.dropout)) {
    positions = config.positions;
    former_names = {{"blocks.*.attention_norm", {"blocks.*.attention.norm"}},
                    {"blocks.*.mlp_norm", {"blocks.*.norm"}},
                    {"blocks.*.mlp", {"blocks.*"}}};
    const int64_t width = config.attention.embed_dim();
    tokens_ = register_module("tokens", torch::nn::Embedding(config.vocab_size, width));
    positions_ = register_module("positions", torch::nn::Embedding(config.positions, width));
    blocks_ = register_module("blocks", torch::nn::ModuleList());
    norm_ = register_module("norm", gpt2_norm(config, NormType::kLayer));
    if (!config.ties_embeddings) head_ = register_parameter("head", torch::empty({config.vocab_size, width}));
    for (int64_t layer = 0; layer < config.layers; ++layer) blocks_->push_back(gpt2_block(config));
    if (options.is_fresh) draw_weights(config);
    place(options);
  }

  torch::Tensor hidden_states(const torch::Tensor& tokens, const BatchLayout& batch) override {
    const torch::Tensor embedded =
        as_residual(embed(tokens)) + positions_(batch.positions_of(tokens.sizes(), tokens.device()));
    Residual x = forward_blocks(blocks_, {torch::dropout(embedded, embedding_dropout_, is_training())}, {}, {}, batch);
    return norm_->forward_to_projection(x);
  }

 private:
  void draw_weights(const Gpt2Config& config) {
    initialize(*this, config.initial_deviation);
    // What the blocks add to the residual stream starts smaller in a deeper model.
    for (const auto& module : named_modules("", /*include_self=*/false)) {
      const auto* const layer = module.value()->as<FusedLinear>();
      if (layer != nullptr && (module.key().ends_with(".out") || module.key().ends_with(".contract"))) {
        layer->set_weight(layer->float_weight() / std::sqrt(2.0 * static_cast<double>(config.layers)));
      }
    }
  }

  /// Takes the checkpoints of both GPT2Model and GPT2LMHeadModel.
  [[nodiscard]] LazyTensors in_current_form(const LazyTensors& checkpoint) override {
    LazyTensors renamed;
    for (const auto& [name, tensor] : checkpoint) {
      // Older checkpoints also hold the causal mask.
      if (name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias")) continue;
      renamed[name.starts_with("transformer.") || name == "lm_head.weight" ? name : "transformer." + name] = tensor;
    }
    tie_head(renamed);
    return renamed;
  }

  double embedding_dropout_;
  torch::nn::Embedding positions_{nullptr};
  torch::nn::ModuleList blocks_{nullptr};
  FusedNorm norm_{nullptr};
};

std::shared_ptr<LanguageModel> Gpt2Config::build(const BuildOptions& options) const {
  return std::make_shared<Gpt2>(*this, options);
}

}  // namespace

std::unique_ptr<Config> read_gpt2_config(const nlohmann::json& json) { return std::make_unique<Gpt2Config>(json); }

}  // namespace heddle::models
