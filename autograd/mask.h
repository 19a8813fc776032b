#pragma once

#include <ATen/core/Tensor.h>
#include <heddle/core/api.h>

namespace heddle {

/// Turns a tokenizer's [B, S] mask, positive for real tokens, into bool [B, 1, 1, S]. It also takes an additive mask,
/// with 0 for real tokens and negative numbers for padding; a float mask of zeros alone is one.
HEDDLE_API at::Tensor padding_mask(const at::Tensor& attention_mask);

/// A mask together with the summary that the fused kernels' prepass makes of it. Make one for a batch and give it to
/// every layer, wherever a mask goes: the layers then skip that pass. Results are those of the plain mask, also after
/// it has been changed in place. A mask made in inference mode records no such changes, so it gets no summary.
class HEDDLE_API PreparedMask {
 public:
  explicit PreparedMask(const at::Tensor& mask);

  /// An alias of the mask that carries the summary. Its views and copies do not.
  [[nodiscard]] const at::Tensor& tensor() const { return tensor_; }
  operator const at::Tensor&() const { return tensor_; }  // NOLINT(google-explicit-constructor): it is a mask

 private:
  at::Tensor tensor_;
};

}  // namespace heddle
