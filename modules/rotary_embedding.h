#pragma once

#include <heddle/autograd/rotary.h>
#include <heddle/core/yaml_fields.h>
#include <heddle/modules/batch_layout.h>
#include <torch/arg.h>
#include <torch/nn/cloneable.h>
#include <torch/nn/pimpl.h>

namespace heddle {

/// The ways to stretch rotary positions past the length that a model was trained on, as `transformers` defines them.
/// kProportional scales as kLinear does, but changes the meaning of `RotaryOptions::fraction`.
enum class RotaryScaling : uint8_t { kNone, kLinear, kDynamic, kYarn, kLongRope, kLlama3, kProportional };

/// The options of rotary position embeddings (RoPE). With d rotated channels, pair n is rotated by the angle position *
/// theta^(-2n / d).
struct RotaryOptions {
  static constexpr const char* kType = "RotaryEmbedding";

  TORCH_ARG(double, theta) = 10000;
  /// The fraction of a head's channels that is rotated. With kProportional, the frequencies are those of the whole
  /// head, and only this fraction of the pairs is rotated.
  TORCH_ARG(double, fraction) = 1;
  /// Whether pair n is the channels (2n, 2n + 1), and not (n, n + d / 2).
  TORCH_ARG(bool, interleaved) = false;

  TORCH_ARG(RotaryScaling, scaling) = RotaryScaling::kNone;
  TORCH_ARG(double, factor) = 1;
  /// The length that the model was first trained on. Every scaling but kLinear and kProportional needs it.
  TORCH_ARG(int64_t, original_positions) = 0;
  /// With kDynamic and kLongRope, the frequencies depend on the sequence length. If this is set, each packed or cached
  /// sequence uses its own length, instead of the batch's longest.
  TORCH_ARG(bool, per_sequence) = false;
  /// A multiplier of cos and sin under kYarn and kLongRope. The default follows from `factor`.
  TORCH_ARG(std::optional<double>, attention_factor);
  /// `beta_fast`, `beta_slow` and `truncate` are the parameters of kYarn.
  TORCH_ARG(double, beta_fast) = 32;
  TORCH_ARG(double, beta_slow) = 1;
  TORCH_ARG(bool, truncate) = true;
  /// `short_factor` and `long_factor` are the parameters of kLongRope, with a divisor for each pair.
  TORCH_ARG(std::vector<double>, short_factor);
  TORCH_ARG(std::vector<double>, long_factor);
  /// `low_freq_factor` and `high_freq_factor` are the parameters of kLlama3.
  TORCH_ARG(double, low_freq_factor) = 1;
  TORCH_ARG(double, high_freq_factor) = 4;

 public:
  bool operator==(const RotaryOptions&) const = default;
};

/// Binds the options to YAML keys of the same names. Only the chosen scaling's parameters are keys.
HEDDLE_API void describe(yaml::Fields& fields, RotaryOptions& options);

/// Turns positions into RotaryTables. It has no state to save. Bad options throw c10::ValueError.
class HEDDLE_API RotaryEmbeddingImpl : public torch::nn::Cloneable<RotaryEmbeddingImpl> {
 public:
  explicit RotaryEmbeddingImpl(int64_t head_dim, RotaryOptions settings = {});

  void reset() override;
  void pretty_print(std::ostream& stream) const override;

  /// `to` moves the frequencies, but does not round them to another type.
  void to(torch::Device device, torch::Dtype dtype, bool non_blocking = false) override;
  void to(torch::Dtype dtype, bool non_blocking = false) override;
  void to(torch::Device device, bool non_blocking = false) override;

  /// `positions` is [S] or [B, S], and the tables are float32. Under kDynamic and kLongRope, the frequencies depend on
  /// the largest position.
  [[nodiscard]] RotaryTables forward(const at::Tensor& positions) const;
  /// Returns the tables of a batch's tokens, [S] or [B, S]. All parts of a split sequence get the same frequencies.
  [[nodiscard]] RotaryTables tables_of(const BatchLayout& batch, at::IntArrayRef tokens, at::Device device) const;
  /// Whether the two modules make the same tables, so that their layers can share them.
  [[nodiscard]] bool has_tables_of(const RotaryEmbeddingImpl& other) const {
    return head_dim_ == other.head_dim_ && options == other.options;
  }

  RotaryOptions options;

 private:
  [[nodiscard]] bool depends_on_length() const;
  /// `lengths` has that of each position's sequence. Where it is undefined, all have the longest one.
  [[nodiscard]] at::Tensor frequencies_for(const at::Tensor& positions, const at::Tensor& lengths) const;
  [[nodiscard]] RotaryTables tables_at(const at::Tensor& positions, const at::Tensor& lengths) const;

  int64_t head_dim_;
  at::Tensor frequencies_;  ///< [pairs], or under kLongRope [2, pairs]
};

TORCH_MODULE(RotaryEmbedding);

}  // namespace heddle
