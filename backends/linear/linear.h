#pragma once

// The linear layer, of which the fused attention and the MLP are made.
//
// Under autocast, a float32 master weight is rounded to the input's type in the forward pass. That copy is an output
// which autograd saves for the backward pass. Nothing else holds it, so it cannot go stale.
//
// In FP8 the three large GEMMs read quantized operands, and the bias and LoRA stay in 16 bits. A weight that trains is
// saved transposed in FP8, as the input is. A frozen one is quantized again in the backward pass, which holds no
// memory.

#include <heddle/backends/linear/float8_gradient.h>
#include <heddle/backends/runtime/operation.h>

#include <optional>

namespace heddle::backends {

/// How a linear layer uses FP8.
struct Float8Use {
  bool is_on = false;  ///< for an input in bfloat16
  /// Whether each token's input has a scale of its own, so that an outlier costs the other tokens no digits.
  bool scales_rows = false;
  bool trains_weight = false;
  /// The input's copies, if the kernel that computed it has written them. Only LoRA then reads the call's input, which
  /// may otherwise be a stand-in.
  gemm::Float8Copies input;

  HEDDLE_FIELDS(is_on, scales_rows, trains_weight, input)
};

/// A whole layer, as one member of an operation's Inputs. A float tensor has the input's type, or is a float32
/// master weight and gets its gradient in float32. All but the weight are optional.
struct LinearLayer {
  gemm::Operand weight;     ///< [N, E]
  at::Tensor bias;          ///< [N]
  at::Tensor lora_a;        ///< [R, E]
  at::Tensor lora_b;        ///< [N, R], with LoRA's scale and its dropout's in it
  at::Tensor dropout_mask;  ///< LoRA's: bool in the input's shape, true where an entry stays
  Float8Use float8;
  bool defers_update = false;  ///< Whether `forward` leaves `low_rank @ lora_b^T` for the operation around it to add.

  HEDDLE_FIELDS(weight, bias, lora_a, lora_b, dropout_mask, float8, defers_update)

  [[nodiscard]] c10::SymInt out_features() const { return weight.size(0); }
  [[nodiscard]] c10::SymInt in_features() const { return weight.size(1); }
  /// Whether the layer's GEMMs read its input, and its output's gradient, as plain floats.
  [[nodiscard]] bool reads_floats() const { return !float8.is_on || lora_a.defined(); }
  [[nodiscard]] gemm::Forms input_forms() const {
    return {reads_floats(), float8.is_on, float8.is_on && float8.trains_weight};
  }
  [[nodiscard]] std::optional<GradientNeeds> gradient_needs() const {
    if (!float8.is_on) return std::nullopt;
    return GradientNeeds{reads_floats(), bias.defined() && bias.requires_grad()};
  }

  /// Returns the layer with the FP8 copies of its input, where another autograd node has written any.
  [[nodiscard]] LinearLayer with_input(const gemm::Float8Copies& copies) const;

  /// For a layer that holds gradients: whether any is wanted.
  [[nodiscard]] bool has_any() const {
    return weight.values.defined() || bias.defined() || lora_a.defined() || lora_b.defined();
  }
};

/// What an operation around a linear layer shares with its forward pass. Each member is optional.
struct ForwardFusion {
  at::Tensor gelu;            ///< the GEMM epilogue's second output; it cannot be combined with LoRA or FP8
  bool has_low_rank = false;  ///< whether the kernel that computed the input has written `low_rank`
};

/// `input @ weight^T + bias + (input * dropout_mask) @ lora_a^T @ lora_b^T`.
struct Linear : Operation {
  using Layer = LinearLayer;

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
    /// The operands of the backward pass in FP8, where the weight trains.
    gemm::Float8Matrix transposed_weight;
    gemm::Float8Matrix transposed_input;  ///< unless the layer was given that copy

    HEDDLE_FIELDS(output, low_rank, rounded_weight, rounded_lora_a, rounded_lora_b, transposed_weight, transposed_input)
  };

  struct Call : Inputs, Settings {};

  static bool is_fused(const Call& /*call*/) { return true; }
  static Outputs compose(const Call& call);

  static Outputs empty_outputs(const Call& call);
  /// Drops the forms of a layer's input that the backward pass does not read. A stand-in keeps the shape of the floats.
  static void forget_unread_input(Layer& layer, at::Tensor& input);
  static void forget_unread(Inputs& inputs, Outputs& outputs);
  static auto accumulated(Inputs& inputs) { return std::array{&inputs.layer.weight.values}; }
  static auto gradient_needs(const Call& call) { return call.layer.gradient_needs(); }

  /// Returns the most bytes of temporaries that a layer's pass holds at once on a GPU: a decoded weight and FP8 copies.
  static int64_t workspace_bytes(const Layer& layer, int64_t tokens, int64_t element_size, bool is_backward);

  /// Returns the input's plain copy, for a kernel of the same operation to write. It is empty without FP8.
  static gemm::Float8Matrix empty_float8_input(const Call& call, const Outputs& outputs);

  static void forward(const Call& call, const Outputs& outputs, const ForwardFusion& fusion = {});
  /// `addends` may also have one for the input's gradient, in that gradient's type.
  static void backward(const Call& call, const Outputs& outputs, const Outputs& incoming, const Inputs& gradients,
                       const Inputs& addends = {});
};

/// What the kernel that computed a linear layer's incoming gradient has also made of it. Each member is optional.
struct BackwardFusion {
  /// The gradient's FP8 copies. With them only LoRA needs the gradient itself, and no bias's gradient may be wanted.
  std::optional<gemm::Float8Copies> quantized;
  at::Tensor grad_low_rank;
};

/// A linear layer's backward pass in its two halves, which an operation around it may run in either order.
class LinearBackward {
 public:
  /// Writes the gradients of the bias and of LoRA's B. `gradient` is the output's, and may carry a Float8Gradient.
  LinearBackward(Linear::Layer layer, Linear::Outputs outputs, Linear::Inputs gradients, const at::Tensor& gradient,
                 const BackwardFusion& fusion = {});

  /// Returns those FP8 copies of an output's gradient that the wanted `gradients` need, or nothing without FP8.
  static std::optional<gemm::Float8Copies> empty_float8_copies(const Linear::Layer& layer, const at::Tensor& gradient,
                                                               const Linear::Inputs& gradients);

  /// Returns the FP8 input that the weight's gradient reads, with its saved scales, and with transposed values that the
  /// caller is yet to write. It is empty without FP8, or if that gradient is not wanted. `like` has the input's shape.
  [[nodiscard]] gemm::Float8Matrix empty_transposed_input(const at::Tensor& like) const;

  /// The gradient of `low_rank`, as [T, R].
  [[nodiscard]] const at::Tensor& grad_low_rank() const { return grad_low_rank_; }

  /// Without `adds_update`, the caller adds LoRA's part of the gradient, `grad_low_rank() @ lora_a`.
  void write_input_gradient(const at::Tensor& addend = {}, bool adds_update = true) const;
  /// Writes the gradients of the weight and of LoRA's A. `transposed_input` has the input's FP8 values, if only their
  /// scales were saved.
  void write_weight_gradients(const at::Tensor& input, const Linear::Layer& addends,
                              const at::Tensor& transposed_input = {}) const;

 private:
  /// Makes the gradient's FP8 copies, as far as they are not `given`, and writes the bias's gradient.
  void quantize_gradient(const Float8Gradient* given);

  Linear::Layer layer_;
  Linear::Outputs outputs_;
  Linear::Inputs gradients_;
  at::Tensor gradient_;
  gemm::Float8Copies float8_gradient_;
  at::Tensor grad_low_rank_;
};

}  // namespace heddle::backends
