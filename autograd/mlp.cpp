#include <heddle/autograd/layers/operations.h>
#include <heddle/autograd/mlp.h>
#include <heddle/autograd/support/fused_operation.h>
#include <heddle/backends/mlp/mlp.h>
#include <heddle/cuda/mlp/activation.h>

namespace heddle {
namespace {

const autograd::FusedOperation<backends::Mlp> kMlp("_mlp_forward", "_mlp_backward");

cuda::mlp::Function kernel_function(const autograd::Checks& check, Activation activation) {
  switch (activation) {
    case Activation::kGelu:
      return cuda::mlp::Function::kGelu;
    case Activation::kGeluTanh:
      return cuda::mlp::Function::kGeluTanh;
    case Activation::kRelu:
      return cuda::mlp::Function::kRelu;
    case Activation::kSilu:
      return cuda::mlp::Function::kSilu;
  }
  C10_THROW_ERROR(ValueError, c10::str(check.function(), ": there is no activation ", static_cast<int>(activation)));
}

}  // namespace

at::Tensor fused_mlp(const at::Tensor& input, const LinearWeights& expand, const LinearWeights& contract,
                     Activation activation, bool gated) {
  const autograd::Checks check("fused_mlp");
  check.floats("input", input);
  check(input.dim() > 0, "input must be [..., E], but has no axes");
  const at::Tensor cast = autograd::autocast(input);
  const backends::Linear::Layer first = checked_linear(check, "expand.", cast, expand);
  const c10::SymInt rows = first.out_features();
  check(rows > 0 && (!gated || rows % 2 == 0), "expand.weight must have rows, and an even number when gated, but is ",
        expand.weight.sym_sizes());
  std::vector<c10::SymInt> sizes = input.sym_sizes().vec();
  sizes.back() = gated ? rows / 2 : rows;
  const backends::Linear::Layer second =
      checked_linear(check, "contract.", cast.new_empty({}).expand_symint(sizes), contract);
  backends::Mlp::Call call{{cast, first, second}, {static_cast<int64_t>(kernel_function(check, activation)), gated}};
  call.expand.float8.is_on = call.contract.float8.is_on = first.float8.is_on && second.float8.is_on;
  call.contract.float8.scales_rows = true;
  return kMlp(call).contracted.output;
}

}  // namespace heddle
