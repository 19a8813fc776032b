#pragma once

#include <ATen/core/Tensor.h>
#include <heddle/core/support/fields.h>
#include <heddle/core/weight_format.h>

namespace heddle::backends::gemm {

/// A matrix as a GEMM takes it. A tensor converts to an operand of plain floats.
struct Operand {
  Operand(at::Tensor stored = {}, at::Tensor factors = {}, WeightFormat encoding = WeightFormat::kFloat)
      : values(std::move(stored)), scales(std::move(factors)), format(encoding) {}

  at::Tensor values;  ///< [rows, columns], or fewer columns where a format packs several numbers in an element
  at::Tensor scales;  ///< in the format's own layout; undefined for plain floats
  WeightFormat format;
  bool is_transposed = false;  ///< whether the operand is the transpose of the stored matrix

  HEDDLE_FIELDS(values, scales, format, is_transposed)

  [[nodiscard]] bool is_quantized() const { return format != WeightFormat::kFloat; }
  /// The number of rows (axis 0) or columns (axis 1).
  [[nodiscard]] c10::SymInt size(int64_t axis) const;
  [[nodiscard]] Operand t() const;
  /// Returns the matrix as plain floats of this type. For a float operand that is a differentiable cast.
  [[nodiscard]] at::Tensor to(at::ScalarType type) const;
};

/// Returns a float matrix in a format.
Operand encode(const at::Tensor& matrix, WeightFormat format);

}  // namespace heddle::backends::gemm
