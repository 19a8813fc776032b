#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>
#include <heddle/core/api.h>

namespace heddle {

/// Python's `torch.autocast` for this thread, within the guard's scope: matrix products and attention run in `type`,
/// and the weights stay as they are. float32 turns autocast off. End the scope before the backward pass and the
/// optimizer's step.
///
/// at::kFloat8_e4m3fn autocasts to bfloat16, and also runs the forward and backward GEMMs of Heddle's linear layers in
/// FP8 where that is faster. The CPU emulates that rounding in every layer. On a GPU before Ada, a layer's call throws
/// c10::ValueError.
class HEDDLE_API AutocastGuard {
 public:
  /// Throws c10::ValueError unless `type` is bfloat16, float16, float32 or float8_e4m3fn.
  AutocastGuard(c10::DeviceType device, c10::ScalarType type);
  AutocastGuard(const AutocastGuard&) = delete;
  AutocastGuard& operator=(const AutocastGuard&) = delete;
  ~AutocastGuard();

 private:
  c10::DeviceType device_;
  bool was_enabled_;
  c10::ScalarType previous_type_;
  bool used_float8_;
};

/// Throws c10::ValueError with the reason, unless the device runs or emulates FP8.
HEDDLE_API void require_float8(c10::Device device);

}  // namespace heddle
