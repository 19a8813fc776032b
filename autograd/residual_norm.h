#pragma once

#include <heddle/autograd/norm.h>

namespace heddle {

/// A transformer's residual stream, with an update that is yet to be added to it. The next norm adds that in its own
/// pass over memory.
struct HEDDLE_API Residual {
  at::Tensor stream;     ///< [..., E]
  at::Tensor update;     ///< optional; it has the stream's shape
  double dropout_p = 0;  ///< applies to the update whenever it is not 0
  /// A norm after the sum leaves this copy of the stream, in the type that autocast gives a projection's input.
  at::Tensor narrow_stream;

  /// Returns `stream + dropout(update)`, in a pass of its own. Each call draws another mask.
  [[nodiscard]] at::Tensor sum() const;
  /// Returns what a layer without a norm before it reads: the narrow copy if that is current, or else the sum.
  [[nodiscard]] at::Tensor layer_input() const {
    return narrow_stream.defined() && !update.defined() ? narrow_stream : sum();
  }
};

struct NormWeights {
  at::Tensor weight;  ///< [E]
  at::Tensor bias;    ///< likewise, and optional
  NormType type = NormType::kLayer;
  double eps = 1e-5;
};

/// Which forms of the normalized sum a call writes.
enum class NormedForms : uint8_t { kPlain, kForProjection, kBoth };

struct ResidualNormOutputs {
  at::Tensor sum;
  at::Tensor normed;          ///< in the sum's type
  at::Tensor for_projection;  ///< the same, in the type that autocast gives a projection's input
};

/// Applies dropout to the update, adds it to the stream and normalizes the sum, as one autograd node and on a GPU in
/// one pass. A call that is wrong throws c10::ValueError.
HEDDLE_API ResidualNormOutputs fused_residual_norm(const Residual& residual, const NormWeights& norm,
                                                   NormedForms forms = NormedForms::kPlain);

}  // namespace heddle
