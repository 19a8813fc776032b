#pragma once

#include <ATen/core/Tensor.h>
#include <heddle/core/api.h>

#include <vector>

namespace heddle {

/// Keeps small gradients from vanishing in float16, by running the backward pass on a multiple of the loss.
///
///   scaler.scale(loss).backward();
///   if (scaler.unscale(model->parameters())) optimizer.step();
struct HEDDLE_API LossScaler {
  double factor = 65536;
  int64_t growth_interval = 2000;  ///< good steps in a row, after which the factor doubles
  int64_t good_steps = 0;

  [[nodiscard]] at::Tensor scale(const at::Tensor& loss) const { return loss.mul(factor); }

  /// Divides the gradients by the factor, and returns whether all are finite, which waits for the GPU. If not, it
  /// halves the factor, and the step is to be skipped. Throws std::runtime_error when no factor is small enough.
  bool unscale(const std::vector<at::Tensor>& parameters);

 private:
  friend class FusedAdamW;

  /// Adjusts the factor after a step whose gradients were finite or not, as `unscale` does, and returns `is_finite`.
  bool record(bool is_finite);
};

}  // namespace heddle
