#include <heddle/backends/gemm/nf4.h>
#include <heddle/backends/runtime/kernels_cuda.h>
#include <heddle/cuda/quantize/nf4.h>

namespace heddle::backends::gemm {
namespace {

bool convert_nf4(void (*kernel)(const cuda::nf4::Matrix&, cudaStream_t), const at::Tensor& matrix,
                 const Operand& operand) {
  const auto is_aligned = [](const at::Tensor& tensor, size_t bytes) {
    return reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % bytes == 0;
  };
  if (matrix.numel() % cuda::nf4::kWeightsPerWord != 0 ||
      !is_aligned(matrix, cuda::nf4::kWeightsPerWord * matrix.itemsize()) ||
      !is_aligned(operand.values, alignof(uint32_t)) || !is_aligned(operand.scales, alignof(cuda::nf4::Maxima))) {
    return false;
  }
  const LaunchScope scope(matrix);
  kernel({.type = element_type(matrix),
          .count = matrix.numel(),
          .floats = address_of(matrix),
          .indices = address_of<uint32_t>(operand.values),
          .maxima = address_of<cuda::nf4::Maxima>(operand.scales)},
         scope.stream());
  return true;
}

}  // namespace

bool encode_nf4_cuda(const at::Tensor& matrix, const Operand& operand) {
  return convert_nf4(cuda::nf4::encode, matrix, operand);
}

bool decode_nf4_cuda(const Operand& operand, const at::Tensor& matrix) {
  return convert_nf4(cuda::nf4::decode, matrix, operand);
}

}  // namespace heddle::backends::gemm
