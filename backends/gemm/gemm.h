#pragma once

// The GEMMs of the fused operations. Those of 16-bit operands on a GPU go straight to cuBLASLt, and the rest to ATen.

#include <ATen/core/Tensor.h>

namespace heddle::backends::gemm {

/// Whether LibTorch's GEMMs of this type sum in float32, and can return the result in float32, on a GPU of a compute
/// capability such as 90. They cannot in bfloat16 before Ampere, nor in float16 under allow_fp16_accumulation.
bool sums_in_float32(at::ScalarType type, int capability, bool allows_fp16_accumulation);

/// The same for a tensor's type and device, under LibTorch's present settings. It is false on the CPU.
bool sums_in_float32(const at::Tensor& operand);

/// A GEMM does this to its product before it stores it. Each tensor is optional, and has the result's type.
struct Epilogue {
  double factor = 1;
  at::Tensor bias;    ///< is added to each row
  at::Tensor addend;  ///< has the result's shape, and may be the result
  at::Tensor gelu;    ///< is laid out as the result, and gets that through GELU's tanh approximation
};

/// Writes `left @ right`. The result has dense rows, and the operands' type or a wider one.
void multiply(const at::Tensor& left, const at::Tensor& right, const at::Tensor& result, const Epilogue& epilogue = {});

/// Writes the sum of a matrix's rows. It is contiguous, and may have any float type.
void sum_rows(const at::Tensor& rows, const at::Tensor& sum);

/// This takes contiguous rows that suit the kernels, and a sum that is no float64.
void sum_rows_cuda(const at::Tensor& rows, const at::Tensor& sum);

/// Does what `multiply` does, for 16-bit operands that are not empty, or returns false if cuBLASLt cannot.
bool multiply_in_cublas_lt(const at::Tensor& left, const at::Tensor& right, const at::Tensor& result,
                           const Epilogue& epilogue);

}  // namespace heddle::backends::gemm
