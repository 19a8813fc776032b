#pragma once

// The sum of a residual stream and its update, and the norm after it, as autograd nodes.

#include <heddle/autograd/mlp.h>
#include <heddle/autograd/support/checks.h>
#include <heddle/backends/linear/linear.h>
#include <heddle/backends/norm/residual_norm.h>

namespace heddle::autograd {

/// Returns a call that has the stream, the update, its dropout and its gate.
backends::ResidualNorm::Call checked_sum(const Checks& check, const Residual& residual);

at::Tensor run_sum(backends::ResidualNorm::Call sum);

/// `of_projection` has the forms of the output that is for a projection.
backends::ResidualNorm::Outputs run_sum_and_norm(const Checks& check, backends::ResidualNorm::Call sum,
                                                 const NormWeights& norm, NormedForms forms,
                                                 const backends::gemm::Forms& of_projection = {});

/// Returns a residual whose stream is the normalized sum, with a copy of that for any projection.
Residual run_post_norm(const Residual& residual, const NormWeights& norm);

/// The norm before a linear layer, which runs only once that layer has been checked. So it can write just the forms of
/// its output that the layer reads, which in FP8 may be no floats at all.
class PendingNorm {
 public:
  /// Draws the update's dropout. `residual` must outlive the object, which runs once. With `is_post`, the normalized
  /// sum also replaces the stream.
  PendingNorm(const Checks& check, Residual& residual, NormWeights norm, bool is_post = false);

  /// Returns a stand-in that has the shape, the type and the device of the layer's input.
  [[nodiscard]] at::Tensor stand_in() const;

  /// Adds the residual's update to its stream, and returns the normalized sum in autocast's type.
  [[nodiscard]] at::Tensor run();
  /// `run` that also gives `layer` its input in FP8. Unless it `keeps_floats`, the result may then be a stand-in, which
  /// only that layer can take.
  [[nodiscard]] at::Tensor run_for(backends::Linear::Layer& layer, bool keeps_floats = false);

 private:
  Checks check_;
  Residual& residual_;
  NormWeights norm_;
  bool is_post_;
  backends::ResidualNorm::Call sum_;
};

/// `fused_mlp` of a norm's output.
at::Tensor run_mlp_after(PendingNorm& norm, const LinearWeights& expand, const LinearWeights& contract,
                         Activation activation, bool gated);

}  // namespace heddle::autograd
