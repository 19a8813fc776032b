#pragma once

#include <heddle/autograd/linear.h>
#include <heddle/core/yaml_fields.h>
#include <torch/arg.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/pimpl.h>

namespace heddle {

struct LoraOptions {
  static constexpr const char* kType = "Lora";

  LoraOptions() = default;
  explicit LoraOptions(int64_t rank) : rank_(rank) {}

  TORCH_ARG(int64_t, rank) = 8;
  /// The update is scaled by alpha / rank. The default is twice the rank.
  TORCH_ARG(std::optional<double>, alpha);
  /// The dropout rate of the adapter's input, in training mode. Parts of one projection, such as Q, K and V, share its
  /// mask.
  TORCH_ARG(double, dropout) = 0;
  /// The names of the projections to adapt. The default is all of a module's.
  TORCH_ARG(std::optional<std::vector<std::string>>, targets);

 public:
  [[nodiscard]] double alpha_or_default() const { return alpha_.value_or(2 * static_cast<double>(rank_)); }
};

/// Binds the options to YAML keys of the same names.
HEDDLE_API void describe(yaml::Fields& fields, LoraOptions& options);

/// Consecutive rows of a linear layer's weight that are a projection of their own, such as Q in packed QKV.
struct LinearPart {
  std::string name;
  int64_t rows = 0;
};

/// LoRA's adapters (Hu et al., 2021) for a module's projections, as `add_lora` makes them. Each target has the
/// parameters `NAME.lora_A.weight`, which starts Kaiming-uniform, and `NAME.lora_B.weight`, which starts at zero, as in
/// peft. Bad options throw c10::ValueError.
class HEDDLE_API LoraImpl : public torch::nn::Cloneable<LoraImpl> {
 public:
  /// A projection that may get an adapter.
  struct Projection {
    LinearPart part;
    int64_t in_features;
  };

  LoraImpl(LoraOptions settings, std::vector<Projection> projections);

  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  /// Returns the update of a weight that is made of these parts. It is empty if none of them is a target.
  [[nodiscard]] LoraWeights update_of(const std::vector<LinearPart>& parts) const;

  LoraOptions options;
  bool is_enabled = true;  ///< Without it, the layers compute as if they had no adapters.

 private:
  std::vector<Projection> projections_;
};

TORCH_MODULE(Lora);

/// Freezes each of a model's parameters that is no adapter's. Throws c10::ValueError if it has no adapter.
HEDDLE_API void freeze_all_but_lora(torch::nn::Module& model);

}  // namespace heddle
