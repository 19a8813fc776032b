#include <ATen/Context.h>
#include <ATen/ops/add.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/sum.h>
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

void add_product(const at::Tensor& addend, const at::Tensor& left, const at::Tensor& right, at::Tensor sum) {
  if (addend.scalar_type() == left.scalar_type()) {
    at::addmm_out(sum, addend, left, right);
  } else if (addend.scalar_type() == at::kFloat && sums_in_float32(left)) {
    at::addmm_out(sum, addend, left, right, at::kFloat);
  } else {
    at::add_out(sum, addend, left.mm(right));
  }
}

// A GEMM with a row of ones is faster than LibTorch's sum.
void sum_rows(const at::Tensor& rows, at::Tensor sum) {
  if (sums_in_float32(rows)) {
    at::Tensor result = sum.unsqueeze(0);
    at::mm_out(result, rows.new_ones({1, rows.size(0)}), rows);
  } else {
    at::sum_out(sum, rows, 0);
  }
}

}  // namespace heddle::backends::gemm
