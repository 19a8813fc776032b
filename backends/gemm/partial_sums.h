#pragma once

#include <heddle/backends/gemm/gemm.h>

namespace heddle::backends::gemm {

/// The float32 parts of a sum, of which each of a kernel's blocks writes a row. There are none for an undefined sum.
class PartialSums {
 public:
  /// `sum` is contiguous.
  PartialSums(const at::Tensor& sum, int64_t rows)
      : sum_(sum), parts_(sum.defined() ? sum.new_empty({rows, sum.numel()}, at::kFloat) : sum) {}

  /// Returns the kernel's argument, which is null for an undefined sum.
  [[nodiscard]] float* address() const { return parts_.defined() ? parts_.mutable_data_ptr<float>() : nullptr; }

  /// Writes the sum, after the kernel.
  void add_up() const {
    if (sum_.defined()) sum_rows(parts_, sum_.view(-1));
  }

 private:
  at::Tensor sum_;
  at::Tensor parts_;
};

}  // namespace heddle::backends::gemm
