#pragma once

#include <heddle/autograd/linear.h>
#include <heddle/modules/lora.h>

#include <map>

namespace heddle {

class FusedLinear;

struct FusedLinearOptions {
  /// A layer with a single part. LoRA's `targets` refer to the layer by `name`.
  FusedLinearOptions(int64_t in_features, int64_t out_features, std::string name = "linear")
      : FusedLinearOptions(in_features, {LinearPart{std::move(name), out_features}}) {}
  FusedLinearOptions(int64_t in_features, std::vector<LinearPart> parts)
      : in_features_(in_features), parts_(std::move(parts)) {}

  TORCH_ARG(int64_t, in_features);
  /// The projections whose rows the weight holds one after another, such as Q, K and V.
  TORCH_ARG(std::vector<LinearPart>, parts);
  TORCH_ARG(bool, bias) = true;
  /// How the weight is stored. A quantized weight does not train.
  TORCH_ARG(WeightFormat, format) = WeightFormat::kFloat;
  /// The device and the type in which the weights are created, which spares a large model a float32 copy on the host.
  TORCH_ARG(at::TensorOptions, placement);
};

/// Gives an adapter to each of the layers' parts that is among the options' targets. Returns the module that holds the
/// adapters' parameters, which the layers' owner registers as `lora`. Throws c10::ValueError for an unknown target.
HEDDLE_API Lora add_lora(const LoraOptions& options, const std::vector<FusedLinear>& layers);

/// A linear layer that calls `fused_linear`. It can pack several projections (its parts), give each a LoRA adapter, and
/// quantize its weight. Its parameters have the names and the initialization of torch::nn::Linear's. Bad options throw
/// c10::ValueError.
class HEDDLE_API FusedLinearImpl : public torch::nn::Cloneable<FusedLinearImpl> {
 public:
  FusedLinearImpl(int64_t in_features, int64_t out_features)
      : FusedLinearImpl(FusedLinearOptions(in_features, out_features)) {}
  explicit FusedLinearImpl(FusedLinearOptions settings);

  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  /// `to(dtype)` leaves a quantized weight and its scales as they are.
  using torch::nn::Module::to;
  void to(torch::Device device, torch::Dtype dtype, bool non_blocking = false) override;
  void to(torch::Dtype dtype, bool non_blocking = false) override;

  /// What `torch::load` calls. Throws c10::ValueError if only one of the saved weight and this one is quantized.
  void load(torch::serialize::InputArchive& archive) override;

  /// Maps [..., in_features] to [..., the sum of the parts' rows].
  at::Tensor forward(const at::Tensor& input);

  /// Returns the weight, the bias and the adapters as the fused functions take them. LoRA's dropout rate is 0 unless
  /// the module is in training mode.
  [[nodiscard]] LinearWeights weights() const;

  /// Quantizes the weight to `format`. Throws c10::ValueError if it is quantized already.
  void quantize(WeightFormat format);

  /// Returns the weight [out_features, in_features] without a gradient. A quantized one is decoded to float32.
  [[nodiscard]] at::Tensor float_weight() const;
  /// Overwrites the weight with a float matrix from any device, which is cast or quantized to the weight's own format.
  void set_weight(const at::Tensor& matrix) const;
  /// Whether `set_weight(matrix)` would change nothing.
  [[nodiscard]] bool holds(const at::Tensor& matrix) const;

  FusedLinearOptions options;
  at::Tensor weight;
  at::Tensor scales;  ///< a frozen parameter that only a quantized weight has
  at::Tensor bias;    ///< undefined when the option is off

 private:
  friend class FixedWeightsGuard;
  friend Lora add_lora(const LoraOptions& options, const std::vector<FusedLinear>& layers);

  /// `clone` makes a module's layers and adapters anew, and then assigns a copy of the original to each of them. The
  /// link between the new ones survives that assignment. Any other copy of a layer with adapters has lost them.
  struct Adapters {
    Adapters() = default;
    Adapters(const Adapters& other) : are_needed(other.are_needed) {}
    Adapters& operator=(const Adapters& other) {  // NOLINT(bugprone-unhandled-self-assignment)
      are_needed = are_needed || other.are_needed;
      return *this;
    }

    Lora lora{nullptr};
    bool are_needed = false;
  };

  void reset_to_zeros(WeightFormat format);

  Adapters adapters_;
  /// What `weights` returns while a FixedWeightsGuard owns it.
  std::weak_ptr<const LinearWeights> fixed_;
};

TORCH_MODULE(FusedLinear);

/// Within the guard's scope, each FusedLinear that this thread constructs is quantized from the start, so that a large
/// model never exists in floats. The weights are zeros until `load_weights` or `set_weight` fills them.
class HEDDLE_API QuantizeGuard {
 public:
  explicit QuantizeGuard(WeightFormat format);
  QuantizeGuard(const QuantizeGuard&) = delete;
  QuantizeGuard& operator=(const QuantizeGuard&) = delete;
  ~QuantizeGuard();

 private:
  WeightFormat previous_;
};

/// Speeds up many small calls, as in decoding. Each FusedLinear in the module casts its weight to autocast's type and
/// assembles its adapters once, instead of in every call. Within the guard's scope, gradients are off and the weights
/// must not change.
class HEDDLE_API FixedWeightsGuard {
 public:
  explicit FixedWeightsGuard(torch::nn::Module& module);

 private:
  c10::NoGradGuard no_grad_;
  std::vector<std::shared_ptr<const LinearWeights>> weights_;
};

/// Returns the quantized layers among a module and all of its submodules, keyed by the prefix of their parameters'
/// names, such as "blocks.0.mlp.expand.".
HEDDLE_API std::map<std::string, const FusedLinearImpl*> quantized_layers(const torch::nn::Module& module);

}  // namespace heddle
