#pragma once

#include <heddle/heddle.h>
#include <torch/nn/modules/container/sequential.h>

#include <nlohmann/json.hpp>

namespace heddle::finetune {

struct AutoencoderConfig {
  int64_t halvings = 2;  ///< of the image's sides, down to the code's
  int64_t code_channels = 8;
  /// Its channels are the width in the middle. Each step towards the image halves that, down to 32.
  SpatialAttentionOptions attention{64};

  /// From and to config.json. Throws for another kind of model.
  static AutoencoderConfig from_json(const nlohmann::json& json);
  [[nodiscard]] nlohmann::json to_json() const;
};

/// Convolutions down to a code and up again, with SpatialAttention on either side of the code.
class Autoencoder : public torch::nn::Module {
 public:
  explicit Autoencoder(const AutoencoderConfig& config);

  /// Images are [B, 3, H, W] in [0, 1], with sides that can be halved `halvings` times.
  torch::Tensor forward(const torch::Tensor& images);

  bool checkpoints_activations = false;

 private:
  torch::nn::Sequential encoder_;
  torch::nn::Sequential decoder_;
};

}  // namespace heddle::finetune
