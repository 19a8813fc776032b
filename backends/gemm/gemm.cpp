#include <ATen/ops/promote_types.h>
#include <heddle/backends/gemm/backend.h>
#include <heddle/backends/runtime/kernels.h>

#include <array>

namespace heddle::backends::gemm {
namespace {

using enum EpilogueFeature;

// In the order in which they are tried.
constexpr std::array kGemmBackends{
#ifdef HEDDLE_WITH_CUBLAS_LT
    Backend{{WeightFormat::kFloat}, {kFactor, kBias, kAddend, kGelu}, multiply_in_cublas_lt},
    Backend{{WeightFormat::kFloat8}, {kFactor, kBias, kAddend}, multiply_float8_in_cublas_lt},
#endif
    Backend{{WeightFormat::kFloat}, {kFactor, kBias, kAddend, kGelu}, multiply_in_aten},
};

bool declares(const Backend& backend, const Operand& left, const Operand& right, const Epilogue& epilogue) {
  const auto& [factor, bias, addend, gelu] = epilogue;
  const auto has = [&](EpilogueFeature feature, bool used) { return !used || backend.epilogues.contains(feature); };
  return backend.formats.contains(left.format) && backend.formats.contains(right.format) && has(kFactor, factor != 1) &&
         has(kBias, bias.defined()) && has(kAddend, addend.defined()) && has(kGelu, gelu.defined());
}

}  // namespace

void multiply(const Operand& left, const Operand& right, const at::Tensor& result, const Epilogue& epilogue) {
  for (const Backend& backend : kGemmBackends) {
    if (declares(backend, left, right, epilogue) && backend.multiply(left, right, result, epilogue)) return;
  }
  const Operand& plain = left.is_quantized() ? right : left;
  const at::ScalarType type = (plain.is_quantized() ? result : plain.values).scalar_type();
  multiply(left.to(type), right.to(type), result, epilogue);
}

void sum_rows(const at::Tensor& rows, const at::Tensor& sum) {
  if constexpr (kWithCuda) {
    if (suits_kernels(rows) && sum.scalar_type() != at::kDouble) return sum_rows_cuda(rows.contiguous(), sum);
  }
  sum.copy_(rows.sum(0, /*keepdim=*/false, at::promote_types(rows.scalar_type(), sum.scalar_type())));
}

}  // namespace heddle::backends::gemm
