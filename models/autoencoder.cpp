// An image autoencoder: convolutions down to a code and up again, with SpatialAttention on either side of the code.

#include <heddle/heddle.h>
#include <heddle/models/registry.h>
#include <heddle/models/run_keys.h>
#include <heddle/models/settings.h>
#include <torch/torch.h>

namespace heddle::models {
namespace {

namespace nn = torch::nn;

struct ConvAutoencoderConfig : AutoencoderConfig {
  static constexpr int64_t kMaxHalvings = 8;
  static constexpr int64_t kNarrowest = 32;

  explicit ConvAutoencoderConfig(const nlohmann::json& json)
      : halvings(read_size(json, "halvings", 2)), code_channels(read_size(json, "code_channels", 8)) {
    attention.channels(read_size(json, "channels", 64))
        .num_heads(read_size(json, "num_heads", attention.num_heads()))
        .num_groups(read_size(json, "num_groups", attention.num_groups()))
        .eps(read_real(json, "eps", attention.eps()));
    attention.scale(read_setting<double>(json, "scale"));
  }

  [[nodiscard]] nlohmann::json to_json() const override {
    return {{"model_type", "heddle_autoencoder"},
            {"halvings", halvings},
            {"code_channels", code_channels},
            {"channels", attention.channels()},
            {"num_heads", attention.num_heads()},
            {"num_groups", attention.num_groups()},
            {"eps", attention.eps()},
            {"scale", or_null(attention.scale())}};
  }

  void describe(yaml::Fields& model) override {
    model.optional("halvings", halvings);
    model.check(halvings >= 1 && halvings <= kMaxHalvings, "halvings", c10::str("must be from 1 to ", kMaxHalvings));
    describe_size(model, "code_channels", code_channels);
    model.section("attention", [&](yaml::Fields& fields) {
      heddle::describe(fields, attention);
      fields.check(!attention.context_channels(), "context_channels", "must be left out: this model has no context");
    });
  }

  [[nodiscard]] std::vector<std::string> fixed_keys() const override {
    return {"halvings", "code_channels", "attention.channels"};
  }
  [[nodiscard]] int64_t side_multiple() const override {
    return 1U << static_cast<unsigned>(std::clamp<int64_t>(halvings, 0, kMaxHalvings));
  }

  [[nodiscard]] Footprint footprint() const override {
    constexpr double kTaps = 9;
    Footprint least{.size_keys = "model.attention.channels or model.code_channels"};
    const std::vector<int64_t> all = widths();
    // On the way down and on the way up, each level has a residual block of two convolutions.
    for (int64_t level = 1; level <= halvings; ++level) {
      const auto width = static_cast<double>(all[level]);
      least.parameters += 4 * kTaps * width * width;
    }
    least.parameters += 2 * kTaps * static_cast<double>(all.back() * code_channels);
    return least;
  }

  [[nodiscard]] std::shared_ptr<Autoencoder> build(const BuildOptions& options) const override;

  /// The channels at each level. Level 0 is the image, and the last is the middle.
  [[nodiscard]] std::vector<int64_t> widths() const {
    std::vector<int64_t> all(halvings + 1, attention.channels());
    for (int64_t level = halvings - 1; level > 0; --level) all[level] = std::max(all[level + 1] / 2, kNarrowest);
    all[0] = 3;
    return all;
  }

  int64_t halvings;  ///< how often the image's sides are halved on the way to the code
  int64_t code_channels;
  /// Attention's channels are the width in the middle. Each level towards the image halves that, down to kNarrowest.
  SpatialAttentionOptions attention;
};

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

// The block starts as the identity, which keeps the first steps from being spent on undoing noise.
SpatialAttention attention_block(const SpatialAttentionOptions& options) {
  SpatialAttention block(options);
  nn::init::zeros_(block->out->weight);
  return block;
}

class ConvAutoencoder : public Autoencoder {
 public:
  ConvAutoencoder(const ConvAutoencoderConfig& config, const BuildOptions& options)
      : Autoencoder(config),
        encoder_(register_module("encoder", nn::Sequential())),
        decoder_(register_module("decoder", nn::Sequential())) {
    const std::vector<int64_t> widths = config.widths();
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
    place(options);
  }

  torch::Tensor forward(const torch::Tensor& images) override {
    torch::Tensor x = (2 * images) - 1;
    for (nn::Sequential* half : {&encoder_, &decoder_}) {
      for (nn::AnyModule& layer : **half) {
        const auto run = [&layer](const torch::Tensor& input) { return layer.forward(input); };
        x = checkpoints_activations ? checkpoint_activations(run, x) : run(x);
      }
    }
    return (x.to(torch::kFloat) + 1) / 2;
  }

 private:
  nn::Sequential encoder_;
  nn::Sequential decoder_;
};

std::shared_ptr<Autoencoder> ConvAutoencoderConfig::build(const BuildOptions& options) const {
  return std::make_shared<ConvAutoencoder>(*this, options);
}

}  // namespace

std::unique_ptr<Config> read_conv_autoencoder_config(const nlohmann::json& json) {
  return std::make_unique<ConvAutoencoderConfig>(json);
}

}  // namespace heddle::models
