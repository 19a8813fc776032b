#pragma once

// GEMMs of 16-bit operands whose sums must keep float32's precision.

#include <ATen/core/Tensor.h>

namespace heddle::backends::gemm {

/// Whether cuBLAS sums GEMMs of this type in float32, and can return the result in float32, on a GPU of a compute
/// capability such as 90. It cannot in bfloat16 before Ampere, nor in float16 under LibTorch's allow_fp16_accumulation.
bool sums_in_float32(at::ScalarType type, int capability, bool allows_fp16_accumulation);

/// The same for a tensor's type and device, under LibTorch's present settings. It is false on the CPU.
bool sums_in_float32(const at::Tensor& operand);

/// Writes `addend + left @ right`. The sum has the addend's type.
void add_product(const at::Tensor& addend, const at::Tensor& left, const at::Tensor& right, at::Tensor sum);

/// Writes the sum of a matrix's rows.
void sum_rows(const at::Tensor& rows, at::Tensor sum);

}  // namespace heddle::backends::gemm
