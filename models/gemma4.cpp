// Gemma 4's dense text model. Its full layers have wider heads than its sliding ones, and may take K as V. Its last
// layers may read the keys and values of the last earlier layer of their type. After each block, a layer may mix in an
// embedding of its own, and then scales the stream.

#include <heddle/models/activation.h>
#include <heddle/models/decoder.h>
#include <heddle/models/gemma.h>
#include <heddle/models/registry.h>
#include <heddle/models/rotary_tables.h>
#include <heddle/models/run_keys.h>
#include <heddle/models/settings.h>
#include <torch/torch.h>

#include <cmath>
#include <numbers>

namespace heddle::models {
namespace {

constexpr DecoderFamily kGemma4 =
    gemma_family("Gemma4ForCausalLM",
                 /*defaults=*/R"({"vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512,
      "max_position_embeddings": 131072})",
                 /*fixed=*/R"({"mlp_bias": false, "attn_logit_softcapping": null, "rope_scaling": null})");

// Text is causal also where the tokens of an image see each other. The default rotation is not Llama's.
nlohmann::json gemma4_common_keys(nlohmann::json json) {
  if (json.value("use_bidirectional_attention", nlohmann::json()) == "vision")
    json.erase("use_bidirectional_attention");
  if (json["rope_parameters"].is_null()) {
    json["rope_parameters"][LayerPattern::kFull] = {{"rope_type", "proportional"}, {"partial_rotary_factor", 0.25}};
  }
  return json;
}

/// `block.attention()` has the sliding layers' heads, and the full layers' rotary positions and `keys_as_values`.
class Gemma4Config : public GemmaConfig {
 public:
  explicit Gemma4Config(const nlohmann::json& json) : GemmaConfig(gemma4_common_keys(json), kGemma4) {
    block.attention().scale(1).qk_norm(NormType::kRms).qk_norm_eps(block.eps()).value_norm(true);
    block.attention().keys_as_values(read_flag(json, "attention_k_eq_v", false));
    read_rotary_by_layer_type(1e6, 1e4);
    read_window(LayerPattern::all_but(-1, 6));
    read_full_heads(json);
    shared_layers_ = read_count(json, "num_kv_shared_layers", 0);
    doubles_mlp_ = read_flag(json, "use_double_wide_mlp", false);
    per_layer_width = read_count(json, "hidden_size_per_layer_input", 256);
    if (const int64_t rows = read_size(json, "vocab_size_per_layer_input", 262144); rows != vocab_size)
      table_rows_ = rows;
  }

  void describe(yaml::Fields& model) override {
    DecoderConfig::describe(model);
    describe_size(model, "global_head_dim", full_head_dim_);
    model.check(per_layer_width == 0 || per_layer_rows() >= vocab_size, "vocab_size",
                "must be at most the model's vocab_size_per_layer_input, " + std::to_string(per_layer_rows()));
    for (int64_t layer = first_shared_layer(); layer < layers; ++layer) {
      model.check(
          source_of(layer) >= 0, "layers",
          "must have a layer of each type before the last num_kv_shared_layers = " + std::to_string(shared_layers_));
    }
  }

  [[nodiscard]] std::vector<std::string> fixed_keys() const override {
    std::vector<std::string> keys = DecoderConfig::fixed_keys();
    keys.emplace_back("global_head_dim");
    return keys;
  }

  [[nodiscard]] nlohmann::json to_json() const override {
    nlohmann::json json = DecoderConfig::to_json();
    for (const char* older : {"rope_theta", "rope_scaling"}) json.erase(older);
    nlohmann::json full{{"head_dim", full_head_dim_}};
    if (full_key_heads_) full["num_key_value_heads"] = *full_key_heads_;
    for (int64_t layer = 0; layer < layers; ++layer) {
      if (!slides(layer)) json["per_layer_config"][std::to_string(layer)] = full;
    }
    json.update({{"global_head_dim", full_head_dim_},
                 {"num_global_key_value_heads", or_null(full_key_heads_)},
                 {"attention_k_eq_v", block.attention().keys_as_values()},
                 {"sliding_window", or_null(window_)},
                 {"num_kv_shared_layers", shared_layers_},
                 {"use_double_wide_mlp", doubles_mlp_},
                 {"hidden_size_per_layer_input", per_layer_width},
                 {"vocab_size_per_layer_input", per_layer_rows()}});
    return json;
  }

  [[nodiscard]] Footprint footprint() const override {
    Footprint least = DecoderConfig::footprint();
    least.parameters += static_cast<double>(per_layer_rows()) * static_cast<double>(layers * per_layer_width);
    return least;
  }

  [[nodiscard]] WeightRules weight_rules() const override {
    WeightRules rules = DecoderConfig::weight_rules();
    rules.insert(rules.end(), {{"per_layer_tokens", {"model.embed_tokens_per_layer"}},
                               {"per_layer_projection", {"model.per_layer_model_projection"}},
                               {"per_layer_norm", {"model.per_layer_projection_norm"}},
                               {"layer_ends.*.gate", {"model.layers.*.per_layer_input_gate"}},
                               {"layer_ends.*.projection", {"model.layers.*.per_layer_projection"}},
                               {"layer_ends.*.norm", {"model.layers.*.post_per_layer_input_norm"}},
                               {"layer_ends.*.scalar", {"model.layers.*.layer_scalar"}}});
    return rules;
  }

  [[nodiscard]] std::shared_ptr<LanguageModel> build(const BuildOptions& options) const override;
  [[nodiscard]] int64_t first_shared_layer() const { return std::max<int64_t>(layers - shared_layers_, 0); }
  [[nodiscard]] int64_t per_layer_rows() const { return table_rows_.value_or(vocab_size); }
  [[nodiscard]] FusedNorm norm(int64_t channels) const {
    return FusedNorm(FusedNormOptions(channels).norm_type(NormType::kRms).eps(block.eps()));
  }

  int64_t per_layer_width;  ///< the width of each layer's own embedding; 0 where there is none

 private:
  // `per_layer_config` outranks the two older keys.
  void read_full_heads(const nlohmann::json& json) {
    if (!json.contains("per_layer_config")) {
      full_head_dim_ = read_size(json, "global_head_dim", 512);
      if (block.attention().keys_as_values()) full_key_heads_ = read_optional_size(json, "num_global_key_value_heads");
      return;
    }
    std::vector<nlohmann::json> changes(layers, nlohmann::json::object());
    for (const auto& entry : json["per_layer_config"].items()) {
      const int64_t layer = std::strtoll(entry.key().c_str(), nullptr, 10);
      TORCH_CHECK(layer >= 0 && layer < layers, "the pretrained model's per_layer_config names no layer by ",
                  entry.key());
      changes[layer] = entry.value();
    }
    full_head_dim_ = read_size(changes.back(), "head_dim", read_size(settings_, "head_dim", 256));
    full_key_heads_ = read_optional_size(changes.back(), "num_key_value_heads");
    for (int64_t layer = 0; layer < layers; ++layer) {
      const size_t known =
          slides(layer) ? 0 : changes[layer].count("head_dim") + changes[layer].count("num_key_value_heads");
      TORCH_CHECK(changes[layer].size() == known && (slides(layer) || changes[layer] == changes.back()),
                  "the pretrained model's per_layer_config has ", changes[layer].dump(), " for layer ", layer,
                  ", but may only give all full layers one head_dim and one num_key_value_heads");
    }
  }

  /// Returns the last layer of the same type that has keys of its own, or -1.
  [[nodiscard]] int64_t source_of(int64_t layer) const {
    int64_t source = first_shared_layer() - 1;
    while (source >= 0 && slides(source) != slides(layer)) --source;
    return source;
  }

  [[nodiscard]] bool slides(int64_t layer) const override { return layer < layers - 1 && DecoderConfig::slides(layer); }

  [[nodiscard]] FusedAttentionOptions attention_of(int64_t layer) const override {
    FusedAttentionOptions attention = DecoderConfig::attention_of(layer);
    const char* const type = slides(layer) ? LayerPattern::kSliding : LayerPattern::kFull;
    if (slides(layer)) {
      attention.keys_as_values(false);
    } else {
      attention.head_dim(full_head_dim_).num_kv_heads(full_key_heads_ ? full_key_heads_ : attention.num_kv_heads());
    }
    if (layer >= first_shared_layer()) return attention.keys_from(type).keys_as_values(false).value_norm(false);
    if (shared_layers_ > 0 && source_of(layer) == layer) attention.share_keys(type);
    return attention;
  }

  [[nodiscard]] int64_t mlp_width_of(int64_t layer) const override {
    return DecoderConfig::mlp_width_of(layer) * (doubles_mlp_ && layer >= first_shared_layer() ? 2 : 1);
  }

  int64_t full_head_dim_ = 0;
  std::optional<int64_t> full_key_heads_;
  int64_t shared_layers_;
  bool doubles_mlp_;
  std::optional<int64_t> table_rows_;  ///< of the layers' embeddings; empty while that is the vocabulary's size
};

/// What follows a layer's block.
class Gemma4LayerEnd : public torch::nn::Module {
 public:
  Gemma4LayerEnd(const Gemma4Config& config, const at::TensorOptions& placement)
      : activation_(config.block.mlp().activation()), scalar_(register_buffer("scalar", torch::ones({1}))) {
    if (config.per_layer_width == 0) return;
    const auto linear = [&](int64_t inputs, int64_t outputs) {
      return FusedLinear(FusedLinearOptions(inputs, outputs).bias(false).placement(placement));
    };
    gate_ = register_module("gate", linear(config.width(), config.per_layer_width));
    projection_ = register_module("projection", linear(config.per_layer_width, config.width()));
    norm_ = register_module("norm", config.norm(config.width()));
  }

  torch::Tensor forward(const torch::Tensor& stream, const torch::Tensor& own_input) {
    if (!gate_) return stream * scalar_;
    return (stream + norm_(projection_(activate(gate_(stream), activation_) * own_input))) * scalar_;
  }

 private:
  Activation activation_;
  torch::Tensor scalar_;
  FusedLinear gate_{nullptr};
  FusedLinear projection_{nullptr};
  FusedNorm norm_{nullptr};
};

class Gemma4 : public Decoder {
 public:
  Gemma4(const Gemma4Config& config, const BuildOptions& options)
      : Decoder(config, options), first_shared_layer_(config.first_shared_layer()) {
    const QuantizeGuard in_floats(WeightFormat::kFloat);  // Only the blocks are quantized.
    layer_ends_ = register_module("layer_ends", torch::nn::ModuleList());
    for (int64_t layer = 0; layer < config.layers; ++layer) layer_ends_->push_back(Gemma4LayerEnd(config, placement_));
    if (config.per_layer_width == 0) return;
    const int64_t channels = config.layers * config.per_layer_width;
    per_layer_tokens_ = register_module("per_layer_tokens", make_table(config.per_layer_rows(), channels));
    per_layer_projection_ =
        register_module("per_layer_projection",
                        FusedLinear(FusedLinearOptions(config.width(), channels).bias(false).placement(placement_)));
    per_layer_norm_ = register_module("per_layer_norm", config.norm(config.per_layer_width));
  }

  torch::Tensor hidden_states(const torch::Tensor& tokens, const BatchLayout& batch) override {
    torch::Tensor stream = first_stream(tokens);
    const std::vector<torch::Tensor> inputs = per_layer_inputs(tokens, stream);
    BatchLayout sharing = batch;
    sharing.shared_keys = std::make_shared<SharedKeys>();
    const std::vector<BatchLayout> layouts = with_rotary_tables(sharing, tokens, *blocks_);
    for (size_t layer = 0; layer < layouts.size(); ++layer) {
      stream = blocks_[layer]->as<TransformerBlock>()->forward(stream, {}, {}, layouts[layer]);
      stream = layer_ends_[layer]->as<Gemma4LayerEnd>()->forward(stream, inputs[layer]);
    }
    Residual last{stream};
    return norm_->forward_to_projection(last);
  }

 private:
  /// Returns each layer's own input [B, S, per_layer_width], which mixes its embedding with a projection of the stream.
  std::vector<torch::Tensor> per_layer_inputs(const torch::Tensor& tokens, const torch::Tensor& stream) {
    if (!per_layer_tokens_) return std::vector<torch::Tensor>(blocks_->size());
    const int64_t width = per_layer_norm_->options.embed_dim();
    const torch::Tensor projected = per_layer_projection_(stream) / std::sqrt(stream.size(-1));
    const torch::Tensor embedded = per_layer_tokens_(tokens).unflatten(-1, {-1, width});
    const torch::Tensor sum = per_layer_norm_(projected.view_as(embedded)).add(embedded, std::sqrt(width));
    return (sum / std::numbers::sqrt2).to(projected.scalar_type()).unbind(-2);
  }

  /// A checkpoint may hold weights for K and V in the layers that read an earlier layer's. Nothing uses those.
  [[nodiscard]] LazyTensors in_current_form(const LazyTensors& checkpoint) override {
    LazyTensors used = Decoder::in_current_form(checkpoint);
    for (size_t layer = first_shared_layer_; layer < blocks_->size(); ++layer) {
      for (const char* unused : {"k_proj.weight", "k_proj.bias", "v_proj.weight", "v_proj.bias", "k_norm.weight"}) {
        used.erase(c10::str("model.layers.", layer, ".self_attn.", unused));
      }
    }
    return used;
  }

  int64_t first_shared_layer_;
  torch::nn::ModuleList layer_ends_{nullptr};
  torch::nn::Embedding per_layer_tokens_{nullptr};
  FusedLinear per_layer_projection_{nullptr};
  FusedNorm per_layer_norm_{nullptr};
};

std::shared_ptr<LanguageModel> Gemma4Config::build(const BuildOptions& options) const {
  const auto model = std::make_shared<Gemma4>(*this, options);
  model->finish(*this, options);
  return model;
}

}  // namespace

std::unique_ptr<Config> read_gemma4_config(const nlohmann::json& json) { return std::make_unique<Gemma4Config>(json); }

}  // namespace heddle::models
