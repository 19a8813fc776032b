#include <heddle/examples/finetune/autoencoder.h>
#include <heddle/examples/finetune/layers.h>
#include <heddle/examples/finetune/sources.h>
#include <torch/torch.h>

namespace heddle::finetune {
namespace {

namespace nn = torch::nn;

constexpr const char* kModelType = "heddle_autoencoder";
constexpr int64_t kNarrowest = 32;

nn::Conv2d convolution(int64_t inputs, int64_t outputs) {
  return nn::Conv2d(nn::Conv2dOptions(inputs, outputs, 3).padding(1));
}

class ResidualBlock : public nn::Module {
 public:
  explicit ResidualBlock(int64_t width)
      : first_(register_module("first", convolution(width, width))),
        second_(register_module("second", convolution(width, width))) {}

  torch::Tensor forward(const torch::Tensor& x) { return x + second_(torch::silu(first_(torch::silu(x)))); }

 private:
  nn::Conv2d first_;
  nn::Conv2d second_;
};

// It starts as the identity, which keeps the first steps from being spent on undoing noise.
SpatialAttention attention_block(const SpatialAttentionOptions& options) {
  SpatialAttention block(options);
  nn::init::zeros_(block->out->weight);
  return block;
}

}  // namespace

AutoencoderConfig AutoencoderConfig::from_json(const nlohmann::json& json) {
  require_setting(json, "model_type", {kModelType});
  AutoencoderConfig config;
  config.halvings = json.value("halvings", config.halvings);
  config.code_channels = json.value("code_channels", config.code_channels);
  auto& attention = config.attention;
  attention.channels(json.value("channels", attention.channels()))
      .num_heads(json.value("num_heads", attention.num_heads()))
      .num_groups(json.value("num_groups", attention.num_groups()))
      .eps(json.value("eps", attention.eps()));
  if (json.contains("scale")) attention.scale(json["scale"].get<double>());
  return config;
}

nlohmann::json AutoencoderConfig::to_json() const {
  nlohmann::json json{{"model_type", kModelType},
                      {"halvings", halvings},
                      {"code_channels", code_channels},
                      {"channels", attention.channels()},
                      {"num_heads", attention.num_heads()},
                      {"num_groups", attention.num_groups()},
                      {"eps", attention.eps()}};
  if (const std::optional<double> scale = attention.scale()) json["scale"] = *scale;
  return json;
}

Autoencoder::Autoencoder(const AutoencoderConfig& config)
    : encoder_(register_module("encoder", nn::Sequential())), decoder_(register_module("decoder", nn::Sequential())) {
  // Level 0 is the image, and the last is the middle.
  std::vector<int64_t> widths(config.halvings + 1, config.attention.channels());
  for (int64_t level = config.halvings - 1; level > 0; --level) {
    widths[level] = std::max(widths[level + 1] / 2, kNarrowest);
  }
  widths[0] = 3;

  for (int64_t level = 1; level <= config.halvings; ++level) {
    encoder_->push_back(nn::PixelUnshuffle(2));
    encoder_->push_back(convolution(4 * widths[level - 1], widths[level]));
    encoder_->push_back(std::make_shared<ResidualBlock>(widths[level]));
  }
  encoder_->push_back(attention_block(config.attention));
  encoder_->push_back(convolution(widths.back(), config.code_channels));

  decoder_->push_back(convolution(config.code_channels, widths.back()));
  decoder_->push_back(attention_block(config.attention));
  for (int64_t level = config.halvings; level >= 1; --level) {
    decoder_->push_back(std::make_shared<ResidualBlock>(widths[level]));
    decoder_->push_back(convolution(widths[level], 4 * widths[level - 1]));
    decoder_->push_back(nn::PixelShuffle(2));
  }
}

torch::Tensor Autoencoder::forward(const torch::Tensor& images) {
  torch::Tensor x = (2 * images) - 1;
  for (nn::Sequential* half : {&encoder_, &decoder_}) {
    for (nn::AnyModule& layer : **half) {
      x = run_block(checkpoints_activations, [&layer](const torch::Tensor& input) { return layer.forward(input); }, x);
    }
  }
  return (x.to(torch::kFloat) + 1) / 2;
}

}  // namespace heddle::finetune
