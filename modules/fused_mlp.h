#pragma once

#include <heddle/autograd/mlp.h>
#include <heddle/modules/attention_options.h>
#include <heddle/modules/block_layer.h>
#include <heddle/modules/fused_linear.h>

namespace heddle {

class FusedMlpImpl;

struct FusedMlpOptions {
  using Module = FusedMlpImpl;
  static constexpr const char* kType = "FusedMlp";

  FusedMlpOptions() = default;
  explicit FusedMlpOptions(int64_t embed_dim, std::optional<int64_t> hidden_dim = {})
      : embed_dim_(embed_dim), hidden_dim_(hidden_dim) {}

  TORCH_ARG(int64_t, embed_dim) = 0;
  /// The width between the two projections. The default is four times `embed_dim`.
  TORCH_ARG(std::optional<int64_t>, hidden_dim);
  TORCH_ARG(Activation, activation) = Activation::kGelu;
  /// Makes the MLP a SwiGLU or a GeGLU, as in `fused_mlp`.
  TORCH_ARG(bool, gated) = false;
  TORCH_ARG(bool, bias) = true;
  /// LoRA, whose targets are `gate` (when gated), `up` and `down`. The target `gate_up` has one adapter for `gate` and
  /// `up` together.
  TORCH_ARG(std::optional<LoraOptions>, lora);
  /// The device and the type in which the projections are created, which spares a large model a float32 copy on the
  /// host. It has no YAML key.
  TORCH_ARG(at::TensorOptions, placement);

 public:
  void lora(modules::EmptyBraces) = delete;  // Write LoraOptions() or std::nullopt.
};

/// Binds the options to YAML keys of the same names.
HEDDLE_API void describe(yaml::Fields& fields, FusedMlpOptions& options);

/// A transformer's MLP, on `fused_mlp`. Bad options throw c10::ValueError.
class HEDDLE_API FusedMlpImpl : public torch::nn::Cloneable<FusedMlpImpl>, public BlockLayer {
 public:
  explicit FusedMlpImpl(int64_t embed_dim, std::optional<int64_t> hidden_dim = {})
      : FusedMlpImpl(FusedMlpOptions(embed_dim, hidden_dim)) {}
  explicit FusedMlpImpl(FusedMlpOptions settings);

  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  /// Maps [..., E] to [..., E].
  at::Tensor forward(const at::Tensor& input);
  at::Tensor forward_in_block(const at::Tensor& input, const BatchLayout& /*batch*/) override { return forward(input); }
  /// Adds the residual's pending update to its stream, and returns `forward` of the normalized sum. In FP8, that is
  /// faster than calling FusedNorm::forward_to_projection first.
  [[nodiscard]] at::Tensor forward_pre_norm(Residual& residual, const NormWeights& norm) const;

  FusedMlpOptions options;
  FusedLinear expand{nullptr};  ///< when gated, the gate projection's rows and then the up projection's
  FusedLinear contract{nullptr};
};

TORCH_MODULE(FusedMlp);

}  // namespace heddle
