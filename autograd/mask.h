#pragma once

#include <ATen/core/Tensor.h>
#include <heddle/core/api.h>

namespace heddle {

/// Turns a tokenizer's [B, S] mask, positive for real tokens, into bool [B, 1, 1, S]. It also takes an additive mask,
/// with 0 for real tokens and negative numbers for padding. A float mask that is all zeros counts as additive, so it
/// hides nothing.
HEDDLE_API at::Tensor padding_mask(const at::Tensor& attention_mask);

/// A mask together with its summary, which tells the fused kernels the tiles that they can skip. Make one for each
/// batch and pass it to every layer in place of the mask, so that the layers do not each compute the summary. Results
/// equal those of the plain mask, even after it has been changed in place. A mask made in inference mode has no version
/// counter, so it gets no summary.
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
