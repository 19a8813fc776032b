#pragma once

// The codec of WeightFormat::kNf4, which cuda/quantize/nf4_format.h describes. An operand's values are uint8
// [rows, columns / 2], and its scales are the bytes of one `Maxima` for each group, uint8 [groups, 264]. Every device
// gives the same bits.

#include <heddle/backends/gemm/float8.h>

namespace heddle::backends::gemm {

/// Throws c10::ValueError unless `matrix` holds floats in an even number of columns.
Operand encode_nf4(const at::Tensor& matrix);

/// Whether the values and the scales have the types and the shapes that `encode_nf4` gives.
bool is_well_formed_nf4(const Operand& operand);

/// Throws c10::ValueError unless the operand is well formed.
at::Tensor decode_nf4(const Operand& operand, at::ScalarType type);

/// The kernels, which write the second argument. Both are contiguous. They return false and write nothing if a size or
/// an address is beyond them.
bool encode_nf4_cuda(const at::Tensor& matrix, const Operand& operand);
bool decode_nf4_cuda(const Operand& operand, const at::Tensor& matrix);
/// The kernel that decodes straight to FP8. It also returns false for an operand that is strided or malformed.
bool decode_nf4_to_float8_cuda(const Operand& operand, const Float8Copies& copies);

}  // namespace heddle::backends::gemm
