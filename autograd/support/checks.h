#pragma once

// Argument checks that the public functions share. Sizes are read as symbols, so that calls can be traced.

#include <ATen/core/Tensor.h>

#include <string_view>

namespace heddle::autograd {

/// Each check throws c10::ValueError with the function's name in front.
class Checks {
 public:
  explicit Checks(std::string_view function) : function_(function) {}

  [[nodiscard]] std::string_view function() const { return function_; }

  template <typename... Message>
  void operator()(bool holds, const Message&... message) const {
    TORCH_CHECK_VALUE(holds, function_, ": ", message...);
  }

  /// A dense tensor.
  void defined(std::string_view name, const at::Tensor& tensor) const;
  /// A dense tensor of float16, bfloat16, float32 or float64.
  void floats(std::string_view name, const at::Tensor& tensor) const;
  void same_device(std::string_view name, const at::Tensor& tensor, std::string_view other_name,
                   const at::Tensor& other) const;
  /// Floats of the other's type, on its device.
  void same_kind(std::string_view name, const at::Tensor& tensor, std::string_view other_name,
                 const at::Tensor& other) const;
  /// Floats of one axis, on the other's device.
  void float_vector(std::string_view name, const at::Tensor& tensor, const c10::SymInt& size,
                    std::string_view other_name, const at::Tensor& other) const;
  void mask_type(const at::Tensor& mask) const;
  /// A bool or float mask that broadcasts to `sizes`, which `meaning` names, on the other's device.
  void mask(const at::Tensor& mask, c10::SymIntArrayRef sizes, std::string_view meaning, std::string_view other_name,
            const at::Tensor& other) const;
  void probability(std::string_view name, double value) const;
  void epsilon(std::string_view name, double value) const;
  void finite(std::string_view name, double value) const;

 private:
  std::string_view function_;
};

}  // namespace heddle::autograd
