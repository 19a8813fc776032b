#pragma once

// The linear layer, of which the fused attention and the MLP are made.
//
// Under autocast, a float32 master weight is rounded to the input's type in the forward pass. That copy is an output
// which autograd saves for the backward pass. Nothing else holds it, so it cannot go stale.

#include <heddle/backends/gemm/operand.h>
#include <heddle/backends/runtime/operation.h>

namespace heddle::backends {

/// `input @ weight^T + bias + (input * dropout_mask) @ lora_a^T @ lora_b^T`.
struct Linear : Operation {
  /// A whole layer, as one member of an operation's Inputs. A float tensor has the input's type, or is a float32
  /// master weight and gets its gradient in float32. All but the weight are optional.
  struct Layer {
    gemm::Operand weight;     ///< [N, E]
    at::Tensor bias;          ///< [N]
    at::Tensor lora_a;        ///< [R, E]
    at::Tensor lora_b;        ///< [N, R], with LoRA's scale and its dropout's in it
    at::Tensor dropout_mask;  ///< LoRA's: bool in the input's shape, true where an entry stays

    HEDDLE_FIELDS(weight, bias, lora_a, lora_b, dropout_mask)

    [[nodiscard]] c10::SymInt out_features() const { return weight.size(0); }
    [[nodiscard]] c10::SymInt in_features() const { return weight.size(1); }
    /// For a Layer that holds gradients: whether any is wanted.
    [[nodiscard]] bool has_any() const {
      return weight.values.defined() || bias.defined() || lora_a.defined() || lora_b.defined();
    }
  };

  struct Inputs {
    at::Tensor input;  ///< [..., E]
    Layer layer;

    HEDDLE_FIELDS(input, layer)
  };

  using Settings = NoSettings;

  struct Outputs {
    at::Tensor output;    ///< [..., N], contiguous
    at::Tensor low_rank;  ///< [..., R]: the product with `lora_a`
    /// The float32 master weights in the input's type. Each is undefined where no copy is needed.
    at::Tensor rounded_weight;
    at::Tensor rounded_lora_a;
    at::Tensor rounded_lora_b;

    HEDDLE_FIELDS(output, low_rank, rounded_weight, rounded_lora_a, rounded_lora_b)
  };

  struct Call : Inputs, Settings {};

  static bool is_fused(const Call& /*call*/) { return true; }
  static Outputs compose(const Call& call);

  static Outputs empty_outputs(const Call& call);
  static void forget_unread(Inputs& /*inputs*/, Outputs& outputs) { outputs.output.reset(); }
  static auto accumulated(Inputs& inputs) { return std::array{&inputs.layer.weight.values}; }

  /// `gelu` is the GEMM epilogue's second output. It cannot be combined with LoRA.
  static void forward(const Call& call, const Outputs& outputs, const at::Tensor& gelu = {});
  /// `addends` may also have one for the input's gradient, in that gradient's type.
  static void backward(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients,
                       const Inputs& addends = {});
};

}  // namespace heddle::backends
