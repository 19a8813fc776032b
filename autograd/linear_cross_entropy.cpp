#include <ATen/TensorOperators.h>
#include <heddle/autograd/linear_cross_entropy.h>
#include <heddle/autograd/saved/ledger.h>
#include <heddle/autograd/support/checks.h>
#include <heddle/autograd/support/fused_operation.h>
#include <heddle/backends/loss/linear_cross_entropy.h>

namespace heddle {
namespace {

const autograd::FusedOperation<backends::LinearCrossEntropy> kLinearCrossEntropy("_linear_cross_entropy_forward",
                                                                                 "_linear_cross_entropy_backward");

}  // namespace

at::Tensor linear_cross_entropy(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& target,
                                const LinearCrossEntropyFuncOptions& options) {
  const autograd::Checks check("linear_cross_entropy");
  check.floats("input", input);
  check(input.dim() > 0, "input must be [..., E], but has no axes");
  const at::Tensor rows = with_rank(autograd::autocast(input), 2).flatten(0, -2);
  const at::Tensor classes = autograd::checked_weight(check, "weight", weight, "input", rows);
  constexpr int64_t kMaxClasses = 1 << 30;
  check(weight.dim() == 2 && weight.sym_size(1) == input.sym_size(-1) && weight.sym_size(0) > 0 &&
            weight.sym_size(0) <= kMaxClasses,
        "weight must be [V, E] with E = ", input.sym_size(-1), " and V from 1 to 2^30, but is ", weight.sym_sizes());
  check.defined("target", target);
  check.same_device("target", target, "input", input);
  check(at::isIntegralType(target.scalar_type(), /*includeBool=*/false), "target must hold integers, but is ",
        target.scalar_type());
  const c10::SymIntArrayRef tokens = input.sym_sizes().slice(0, input.dim() - 1);
  check(target.sym_sizes() == tokens, "target must be ", tokens, ", as input is, but is ", target.sym_sizes());
  check.epsilon("softcap", options.softcap());

  const bool records = at::GradMode::is_enabled();
  const at::Tensor numbers = target.to(at::kLong).flatten();
  const at::Tensor loss =
      kLinearCrossEntropy(
          {{rows, classes},
           {numbers, options.ignore_index(), options.softcap(), options.reduction() != Reduction::kNone,
            records && rows.requires_grad(), records && classes.requires_grad(), autograd::Ledger::piece_bytes()}})
          .loss;
  if (options.reduction() == Reduction::kNone) return loss.view_symint(tokens);
  return options.reduction() == Reduction::kSum ? loss : loss / (numbers != options.ignore_index()).sum().clamp_min(1);
}

}  // namespace heddle
