#include <heddle/backends/gemm/float8_cuda.h>
#include <heddle/backends/gemm/nf4.h>
#include <heddle/backends/runtime/kernels_cuda.h>
#include <heddle/core/support/tensors.h>
#include <heddle/cuda/quantize/nf4.h>

namespace heddle::backends::gemm {
namespace {

bool has_aligned_codes(const Operand& operand) {
  return is_aligned(operand.values, alignof(uint32_t)) && is_aligned(operand.scales, alignof(cuda::nf4::Maxima));
}

cuda::nf4::Matrix codes_of(const Operand& operand) {
  return {.count = 2 * operand.values.numel(),
          .indices = address_of<uint32_t>(operand.values),
          .maxima = address_of<cuda::nf4::Maxima>(operand.scales)};
}

bool convert_nf4(void (*kernel)(const cuda::nf4::Matrix&, cudaStream_t), const at::Tensor& matrix,
                 const Operand& operand) {
  if (matrix.numel() % cuda::nf4::kWeightsPerWord != 0 ||
      !is_aligned(matrix, cuda::nf4::kWeightsPerWord * matrix.itemsize()) || !has_aligned_codes(operand)) {
    return false;
  }
  const LaunchScope scope(matrix);
  cuda::nf4::Matrix both = codes_of(operand);
  both.type = element_type(matrix);
  both.floats = address_of(matrix);
  kernel(both, scope.stream());
  return true;
}

}  // namespace

bool encode_nf4_cuda(const at::Tensor& matrix, const Operand& operand) {
  return convert_nf4(cuda::nf4::encode, matrix, operand);
}

bool decode_nf4_cuda(const Operand& operand, const at::Tensor& matrix) {
  return convert_nf4(cuda::nf4::decode, matrix, operand);
}

bool decode_nf4_to_float8_cuda(const Operand& operand, const Float8Copies& copies) {
  if (!is_well_formed_nf4(operand) || !operand.values.is_contiguous() || !operand.scales.is_contiguous() ||
      !has_aligned_codes(operand)) {
    return false;
  }
  const LaunchScope scope(operand.values);
  cuda::nf4::decode_to_float8(codes_of(operand), Float8Launch(operand, copies).copies, scope.stream());
  return true;
}

}  // namespace heddle::backends::gemm
