#pragma once

// Matrices in FP8, rounded as cuda/float8/recipe.h says.
//
// An FP8 GEMM reads both operands along the axis that it sums over. So a matrix that takes part in the forward GEMM and
// in the weight's gradient is needed in two layouts, and one pass over it writes both.

#include <c10/util/FunctionRef.h>
#include <heddle/backends/gemm/operand.h>

namespace heddle::backends::gemm {

inline constexpr at::ScalarType kFloat8 = at::kFloat8_e4m3fn;
inline constexpr at::ScalarType kFloat8Gradient = at::kFloat8_e5m2;

/// A matrix is its values times its scales.
struct Float8Matrix {
  at::Tensor values;
  at::Tensor scales;  ///< float32: one with no axes, or [rows, 1] where each of the original's rows has its own

  HEDDLE_FIELDS(values, scales)

  [[nodiscard]] Operand operand() const { return {values, scales, WeightFormat::kFloat8}; }
};

/// Each copy is optional.
struct Float8Copies {
  Float8Matrix plain;
  Float8Matrix transposed;  ///< [width, rows], with zeros up to a multiple of 16 columns

  HEDDLE_FIELDS(plain, transposed)
};

/// The forms in which GEMMs read a matrix: as floats, and as each of its FP8 copies.
struct Forms {
  bool floats = true;
  bool plain = false;
  bool transposed = false;

  HEDDLE_FIELDS(floats, plain, transposed)
};

/// Each returns an uninitialized copy of `matrix` [rows, width], of which it reads only the sizes and the device.
Float8Matrix empty_float8(const Operand& matrix, at::ScalarType type, bool scales_rows = false);
Float8Matrix empty_transposed_float8(const Operand& matrix, at::ScalarType type, bool scales_rows = false);
/// Returns those of the two that are among the `forms`.
Float8Copies empty_float8_copies(const Operand& matrix, at::ScalarType type, const Forms& forms);

/// What `quantize` does besides for a gradient. Each tensor is optional.
struct GradientExtras {
  at::Tensor row_factors;  ///< [rows, 1]: powers of two that multiply the rows on their way into the transposed copy
  at::Tensor row_sum;      ///< [width]: gets the sum of the rows
};

/// Writes the copies of a float matrix.
void quantize(const at::Tensor& matrix, const Float8Copies& copies, const GradientExtras& extras = {});

/// Calls `write(floats)`, and writes the copies of its result. Where `floats` is a stand-in, `write` gets a temporary.
void write_and_quantize(const at::Tensor& floats, const Float8Copies& copies,
                        c10::function_ref<void(const at::Tensor&)> write);

/// Returns the transposed copy that `quantize` writes beside a gradient's plain one.
Float8Matrix transposed(const Float8Matrix& plain, const at::Tensor& row_factors);

/// Writes the E4M3 copies of a weight in any format. A quantized one counts as decoded to bfloat16.
void quantize_weight(const Operand& weight, const Float8Copies& copies);

/// `quantize` in ATen, for every device and size.
void compose_quantize(const at::Tensor& matrix, const Float8Copies& copies, const GradientExtras& extras = {});

/// Whether a kernel can write a matrix's FP8 copies, as far as its device and its sizes go.
bool suits_float8_kernels(const Operand& matrix);

/// The kernels of `quantize`, for a contiguous, aligned matrix in bfloat16 or float32, and those of `transposed`.
void quantize_cuda(const at::Tensor& matrix, const Float8Copies& copies, const GradientExtras& extras);
void transpose_cuda(const Float8Copies& copies, const at::Tensor& row_factors);

/// The codec of WeightFormat::kFloat8.
Operand encode_float8(const at::Tensor& matrix);
at::Tensor decode_float8(const Operand& operand, at::ScalarType type);

/// Whether a GEMM of these three sizes is faster in FP8 than in bfloat16, with the cost of quantizing.
bool gains_from_float8(int64_t tokens, int64_t in_features, int64_t out_features);

/// Why a build for the compute capabilities `built` cannot run FP8 on a GPU, with the remedy; empty if it can.
std::string lack_of_float8(int capability, at::ArrayRef<int> built);
/// Why this build cannot run FP8 on a device; empty if it can. Every device but a GPU emulates FP8.
std::string lack_of_float8(at::Device device);

}  // namespace heddle::backends::gemm
