#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/add.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/mm.h>
#include <heddle/backends/gemm/backend.h>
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

bool multiply_in_aten(const Operand& left, const Operand& right, const at::Tensor& result, const Epilogue& epilogue) {
  const auto& [factor, bias, addend, gelu] = epilogue;
  const at::Tensor a = left.to(left.values.scalar_type());
  const at::Tensor b = right.to(right.values.scalar_type());
  const at::Tensor start = !bias.defined() ? addend : addend.defined() ? addend + bias : bias;
  const int beta = start.defined() ? 1 : 0;
  at::Tensor out = result;
  if (out.scalar_type() == a.scalar_type()) {
    start.defined() || factor != 1 ? at::addmm_out(out, start.defined() ? start : out, a, b, beta, factor)
                                   : at::mm_out(out, a, b);
  } else if (out.scalar_type() == at::kFloat && sums_in_float32(a) && a.numel() > 0 && b.numel() > 0) {
    at::addmm_out(out, start.defined() ? start : out, a, b, at::kFloat, beta, factor);
  } else {
    at::add_out(out, start.defined() ? start : out.zero_(), a.mm(b), factor);
  }
  if (at::Tensor activated = gelu; activated.defined()) at::gelu_out(activated, out, "tanh");
  return true;
}

}  // namespace heddle::backends::gemm
