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
  /// The dropout rate of the adapter's input, in training mode. The parts of one linear layer, such as Q, K and V,
  /// share one dropout mask.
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

  /// Returns the stacked LoRA matrices for a linear layer with these parts. They are undefined if no part is a target.
  [[nodiscard]] LoraWeights update_of(const std::vector<LinearPart>& parts) const;

  LoraOptions options;
  bool is_enabled = true;  ///< When false, the layers compute as if they had no adapters.

 private:
  std::vector<Projection> projections_;
};

TORCH_MODULE(Lora);

/// Freezes all of a model's parameters except LoRA's. Throws c10::ValueError if the model has no adapter.
HEDDLE_API void freeze_all_but_lora(torch::nn::Module& model);

}  // namespace heddle
