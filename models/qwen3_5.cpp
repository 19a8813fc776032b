// Qwen3.5's text model is a hybrid. By default three of every four layers are Gated DeltaNet, and the fourth is
// attention with QK-norm and an output gate, which rotates a quarter of each head.

#include <heddle/models/decoder_config.h>
#include <heddle/models/layers.h>
#include <heddle/models/registry.h>
#include <heddle/models/run_keys.h>
#include <heddle/models/settings.h>
#include <heddle/modules/gated_delta_net.h>

#include <array>

namespace heddle::models {
namespace {

constexpr DecoderFamily kQwen35{
    .architecture = "Qwen3_5ForCausalLM",
    .defaults = R"({"vocab_size": 248320, "intermediate_size": 12288, "num_attention_heads": 16, "head_dim": 256,
                    "num_key_value_heads": 4, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25})",
    .fixed = R"({"attn_output_gate": true, "mlp_bias": false, "sliding_window": null})",
    .rotates_fraction = true};

constexpr const char* kLinearAttention = "linear_attention";

struct LinearAttentionSizes {
  int64_t num_heads = 32;
  int64_t num_key_heads = 16;
  int64_t head_dim = 128;
  int64_t value_head_dim = 128;
  int64_t convolution_size = 4;

  [[nodiscard]] int64_t values() const { return num_heads * value_head_dim; }
  [[nodiscard]] int64_t qkv() const { return (2 * num_key_heads * head_dim) + values(); }
};

/// A size's key under `model.linear_attention`, and its key in a config.json.
struct LinearAttentionKey {
  const char* ours;
  const char* theirs;
  int64_t LinearAttentionSizes::* size;
};

constexpr std::array<LinearAttentionKey, 5> kLinearAttentionKeys{{
    {"num_heads", "linear_num_value_heads", &LinearAttentionSizes::num_heads},
    {"num_key_heads", "linear_num_key_heads", &LinearAttentionSizes::num_key_heads},
    {"head_dim", "linear_key_head_dim", &LinearAttentionSizes::head_dim},
    {"value_head_dim", "linear_value_head_dim", &LinearAttentionSizes::value_head_dim},
    {"convolution_size", "linear_conv_kernel_dim", &LinearAttentionSizes::convolution_size},
}};

class Qwen35Config : public DecoderConfig {
 public:
  explicit Qwen35Config(const nlohmann::json& json)
      : DecoderConfig(json, kQwen35),
        linear_layers_(LayerPattern::read(json, kLinearAttention, layers,
                                          LayerPattern::all_but(-1, read_size(json, "full_attention_interval", 4)))) {
    // The convolution has the MLP's activation, and the norm's gate has that of the second key.
    for (const char* key : {"hidden_act", "output_gate_type"}) require_setting(json, key, {"silu", "swish", nullptr});
    read_rotary(1e4);
    block.norm_type(NormType::kZeroCenteredRms);
    block.attention().output_gate(true).qk_norm(block.norm_type()).qk_norm_eps(block.eps());
    for (const auto& [ours, theirs, size] : kLinearAttentionKeys) sizes_.*size = read_size(json, theirs, sizes_.*size);
  }

  void describe(yaml::Fields& model) override {
    DecoderConfig::describe(model);
    model.section(kLinearAttention, [&](yaml::Fields& fields) {
      for (const auto& [ours, theirs, size] : kLinearAttentionKeys) describe_size(fields, ours, sizes_.*size);
      fields.check(sizes_.num_key_heads > 0 && sizes_.num_heads % sizes_.num_key_heads == 0, "num_key_heads",
                   "must divide num_heads = " + std::to_string(sizes_.num_heads));
    });
  }

  [[nodiscard]] std::vector<std::string> fixed_keys() const override {
    std::vector<std::string> keys = DecoderConfig::fixed_keys();
    for (const LinearAttentionKey& key : kLinearAttentionKeys)
      keys.push_back(c10::str(kLinearAttention, ".", key.ours));
    return keys;
  }

  [[nodiscard]] nlohmann::json to_json() const override {
    nlohmann::json json = DecoderConfig::to_json();
    json["layer_types"] = linear_layers_.to_json(kLinearAttention, layers);
    for (const auto& [ours, theirs, size] : kLinearAttentionKeys) json[theirs] = sizes_.*size;
    // The rotary axes are equal for text, but a vision tower still needs their sections.
    const char* const rope =
        settings_.value("rope_scaling", nlohmann::json()).empty() ? "rope_parameters" : "rope_scaling";
    for (const char* key : {"mrope_section", "mrope_interleaved"}) {
      if (settings_.contains(rope) && settings_[rope].contains(key))
        json["rope_parameters"][key] = settings_[rope][key];
    }
    if (!json["rope_scaling"].is_null()) json["rope_scaling"] = json["rope_parameters"];
    return json;
  }

  [[nodiscard]] Footprint footprint() const override {
    Footprint least = DecoderConfig::footprint();
    const double attention = blocks_footprint(block.attention(), /*layers=*/1, /*mlp_width=*/0).parameters;
    const double linear = static_cast<double>(width()) * static_cast<double>(sizes_.qkv() + (2 * sizes_.values()));
    least.parameters += static_cast<double>(count_linear_layers()) * (linear - attention);
    least.size_keys.insert(0, "model.linear_attention, ");
    return least;
  }

  [[nodiscard]] bool is_recurrent() const override { return count_linear_layers() > 0; }

 private:
  [[nodiscard]] int64_t count_linear_layers() const {
    int64_t count = 0;
    for (int64_t layer = 0; layer < layers; ++layer) count += linear_layers_.contains(layer) ? 1 : 0;
    return count;
  }

  [[nodiscard]] BlockSlot mixer_of(int64_t layer, const std::optional<LoraOptions>& adapters,
                                   const at::TensorOptions& placement) const override {
    if (!linear_layers_.contains(layer)) return DecoderConfig::mixer_of(layer, adapters, placement);
    return GatedDeltaNetOptions(width(), sizes_.num_heads)
        .num_key_heads(sizes_.num_key_heads)
        .head_dim(sizes_.head_dim)
        .value_head_dim(sizes_.value_head_dim)
        .convolution_size(sizes_.convolution_size)
        .eps(block.eps())
        .lora(adapters)
        .placement(placement);
  }

  [[nodiscard]] WeightRules mixer_rules(int64_t layer) const override {
    if (!linear_layers_.contains(layer)) return DecoderConfig::mixer_rules(layer);
    const auto projection = [](const std::string& part) { return "linear_attn.in_proj_" + part; };
    return {
        {"attention.lora.qkv", {projection("qkv")}},
        {"attention.lora.z", {projection("z")}},
        {"attention.lora.b", {projection("b")}},
        {"attention.lora.a", {projection("a")}},
        {"attention.lora.out", {"linear_attn.out_proj"}},
        {"attention.qkvz", {projection("qkv"), projection("z")}, Orientation::kOutIn, {sizes_.qkv(), sizes_.values()}},
        {"attention.ba", {projection("b"), projection("a")}},
        {"attention.convolution", {"linear_attn.conv1d.weight"}},
        {"attention.out", {"linear_attn.out_proj"}},
        {"attention", {"linear_attn"}}};
  }

  LayerPattern linear_layers_;
  LinearAttentionSizes sizes_;
};

}  // namespace

std::unique_ptr<Config> read_qwen3_5_config(const nlohmann::json& json) { return std::make_unique<Qwen35Config>(json); }

}  // namespace heddle::models
