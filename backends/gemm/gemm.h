#pragma once

// The GEMMs of the fused operations.

#include <heddle/backends/gemm/operand.h>

namespace heddle::backends::gemm {

/// Whether LibTorch's GEMMs of this type sum in float32, and can return the result in float32, on a GPU of a compute
/// capability such as 90. They cannot in bfloat16 before Ampere, nor in float16 under allow_fp16_accumulation.
bool sums_in_float32(at::ScalarType type, int capability, bool allows_fp16_accumulation);

/// Whether GEMMs of a tensor's type sum in float32 on its device, under LibTorch's present settings. False on the CPU.
bool sums_in_float32(const at::Tensor& operand);

/// What a GEMM does to its product before it stores it. Each tensor is optional, and has the result's type.
struct Epilogue {
  double factor = 1;
  at::Tensor bias;    ///< added to each row
  at::Tensor addend;  ///< added to the product; it may be the result itself
  at::Tensor gelu;    ///< a second output in the result's layout: the result through GELU's tanh approximation
};

/// Writes `left @ right` on the first backend that takes the call. If none takes a quantized operand, that is decoded
/// first. Float operands have one type, and the result has that type or a wider one, and dense rows.
void multiply(const Operand& left, const Operand& right, const at::Tensor& result, const Epilogue& epilogue = {});

/// Writes the sum of a matrix's rows. `sum` is contiguous, and may have any float type.
void sum_rows(const at::Tensor& rows, const at::Tensor& sum);

/// The kernel of `sum_rows`, for contiguous rows that suit the kernels and a sum that is no float64.
void sum_rows_cuda(const at::Tensor& rows, const at::Tensor& sum);

}  // namespace heddle::backends::gemm
