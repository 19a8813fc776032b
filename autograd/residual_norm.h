#pragma once

#include <heddle/autograd/norm.h>

namespace heddle {

/// A transformer's residual stream, with an update that is yet to be added to it. The next norm's kernel adds the
/// update, which saves a pass over memory.
struct HEDDLE_API Residual {
  at::Tensor stream;     ///< [..., E]
  at::Tensor update;     ///< optional: a layer's output, in the stream's shape
  double dropout_p = 0;  ///< the update's dropout rate, which applies whenever it is not 0
  /// A copy of the stream in autocast's type, which a post-norm writes for the next projection.
  at::Tensor rounded_stream;
  /// The update's factor for each sample, as in adaLN-Zero. It is optional, and shaped as NormWeights::scale.
  at::Tensor gate;

  /// Returns `stream + gate * dropout(update)`, without a norm. Each call draws a new dropout mask.
  [[nodiscard]] at::Tensor sum() const;
  /// Returns the input for a layer that has no norm before it: `rounded_stream` if no update is pending, or else the
  /// sum.
  [[nodiscard]] at::Tensor layer_input() const {
    return rounded_stream.defined() && !update.defined() ? rounded_stream : sum();
  }
};

/// Which outputs `fused_residual_norm` writes: `normed` (kPlain), `for_projection`, or both.
enum class NormedForms : uint8_t { kPlain, kForProjection, kBoth };

struct ResidualNormOutputs {
  at::Tensor sum;
  at::Tensor normed;          ///< the normalized sum, in the sum's type
  at::Tensor for_projection;  ///< the normalized sum, in the type that autocast gives a projection's input
};

/// Applies dropout and the gate to the update, adds it to the stream and normalizes the sum, as one autograd node and
/// on a GPU in one pass. A call that is wrong throws c10::ValueError.
HEDDLE_API ResidualNormOutputs fused_residual_norm(const Residual& residual, const NormWeights& norm,
                                                   NormedForms forms = NormedForms::kPlain);

}  // namespace heddle
