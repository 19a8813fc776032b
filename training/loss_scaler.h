#pragma once

#include <ATen/core/Tensor.h>
#include <heddle/core/api.h>

#include <vector>

namespace heddle {

/// Dynamic loss scaling, like PyTorch's GradScaler. It multiplies the loss so that small gradients do not underflow in
/// float16.
///
///   scaler.scale(loss).backward();
///   clip_and_step(optimizer, max_norm, &scaler);  // or: if (scaler.unscale(model->parameters())) optimizer.step();
struct HEDDLE_API LossScaler {
  double factor = 65536;           ///< multiplies the loss
  int64_t growth_interval = 2000;  ///< The factor doubles after this many finite steps in a row.
  int64_t good_steps = 0;          ///< the finite steps since the factor last changed

  [[nodiscard]] at::Tensor scale(const at::Tensor& loss) const { return loss.mul(factor); }

  /// Divides the gradients by the factor, and calls `update`. Returns whether all are finite, which waits for the GPU.
  /// If they are not, skip the optimizer's step.
  bool unscale(const std::vector<at::Tensor>& parameters);

  /// Halves the factor after gradients that were not finite, or counts a good step. Returns `is_finite`. Throws
  /// std::runtime_error when no factor is small enough.
  bool update(bool is_finite);
};

}  // namespace heddle
