#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/add.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/mm.h>
#include <heddle/backends/gemm/gemm.h>
#include <heddle/backends/runtime/kernels.h>

namespace heddle::backends::gemm {

bool sums_in_float32(at::ScalarType type, int capability, bool allows_fp16_accumulation) {
  constexpr int kAmpere = 80;
  return type == at::kHalf ? !allows_fp16_accumulation : type == at::kBFloat16 && capability >= kAmpere;
}

bool sums_in_float32(const at::Tensor& operand) {
  if constexpr (kWithCuda) {
    return operand.is_cuda() && sums_in_float32(operand.scalar_type(), compute_capability_cuda(operand.device()),
                                                at::globalContext().allowFP16AccumulationCuBLAS());
  }
  return false;
}

namespace {

void multiply_in_aten(const at::Tensor& left, const at::Tensor& right, at::Tensor result, const Epilogue& epilogue) {
  const auto& [factor, bias, addend, gelu] = epilogue;
  const at::Tensor start = !bias.defined() ? addend : addend.defined() ? addend + bias : bias;
  const int beta = start.defined() ? 1 : 0;
  if (result.scalar_type() == left.scalar_type()) {
    start.defined() || factor != 1 ? at::addmm_out(result, start.defined() ? start : result, left, right, beta, factor)
                                   : at::mm_out(result, left, right);
  } else if (result.scalar_type() == at::kFloat && sums_in_float32(left) && left.numel() > 0 && right.numel() > 0) {
    at::addmm_out(result, start.defined() ? start : result, left, right, at::kFloat, beta, factor);
  } else {
    at::add_out(result, start.defined() ? start : result.zero_(), left.mm(right), factor);
  }
  if (at::Tensor activated = gelu; activated.defined()) at::gelu_out(activated, result, "tanh");
}

}  // namespace

void multiply(const at::Tensor& left, const at::Tensor& right, const at::Tensor& result, const Epilogue& epilogue) {
#ifdef HEDDLE_WITH_CUBLAS_LT
  const bool suits =
      left.element_size() == 2 && result.scalar_type() != at::kDouble && suits_kernels(left) && right.numel() > 0;
  if (suits && multiply_in_cublas_lt(left, right, result, epilogue)) return;
#endif
  multiply_in_aten(left, right, result, epilogue);
}

void sum_rows(const at::Tensor& rows, const at::Tensor& sum) {
  if constexpr (kWithCuda) {
    if (suits_kernels(rows) && sum.scalar_type() != at::kDouble) return sum_rows_cuda(rows.contiguous(), sum);
  }
  sum.copy_(rows.sum(0, /*keepdim=*/false, at::promote_types(rows.scalar_type(), sum.scalar_type())));
}

}  // namespace heddle::backends::gemm
