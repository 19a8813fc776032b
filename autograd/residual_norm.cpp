#include <ATen/ops/dropout.h>
#include <heddle/autograd/layers/modulation.h>
#include <heddle/autograd/layers/operations.h>
#include <heddle/autograd/residual_norm.h>
#include <heddle/autograd/saved/recipes.h>
#include <heddle/autograd/support/fused_operation.h>
#include <heddle/backends/dropout/dropout.h>
#include <heddle/backends/norm/residual_norm.h>

namespace heddle {
namespace autograd {
namespace {

using backends::ResidualNorm;

// The norm can always be recomputed from the sum, and the sum only where its update can.
void offer_residual_norm(const ResidualNorm::Call& call, const ResidualNorm::Outputs& outputs) {
  offer_norm({{outputs.sum, call.norm.weight, call.norm.bias}, call.of_norm}, outputs.normed);
  offer_elementwise<ResidualNorm>(call, {outputs.sum, {outputs.normed.output, outputs.normed.rounded_output}});
}

const FusedOperation<ResidualNorm> kResidualNorm("_residual_norm_forward", "_residual_norm_backward",
                                                 offer_residual_norm);

// Returns a call that has the stream, the update, its dropout and its gate. On the CPU, LibTorch draws a mask faster.
ResidualNorm::Call checked_sum(const Checks& check, const Residual& residual) {
  const auto& [stream, update, dropout_p, rounded_stream, gate] = residual;
  check.floats("stream", stream);
  check(stream.dim() > 0, "stream must be [..., E], but has no axes");
  check.probability("dropout_p", dropout_p);
  ResidualNorm::Call call{{{stream}, update}};
  check(update.defined() || !gate.defined(), "gate multiplies the update, but there is none");
  if (!update.defined()) return call;
  check.floats("update", update);
  check.same_device("update", update, "stream", stream);
  check(update.sym_sizes() == stream.sym_sizes(), "update must be ", stream.sym_sizes(), ", as stream is, but is ",
        update.sym_sizes());
  call.gate = per_sample(check, "gate", gate, stream);
  if (dropout_p > 0 && (stream.is_cuda() || is_dry_run_for_gpu())) {
    call.dropout_p = dropout_p;
    call.dropout_seed = backends::draw_dropout_seed(stream.device());
  } else {
    call.update = at::dropout(update, dropout_p, /*train=*/true);
  }
  return call;
}

bool adds_in_one_pass(const ResidualNorm::Call& call) {
  const at::ScalarType stream = call.norm.input.scalar_type();
  const at::ScalarType update = call.update.scalar_type();
  return at::promote_types(stream, update) == stream && update == call.of_norm.rounded_type.value_or(update);
}

// Without a gate, LibTorch's addition is one pass too, and passes its gradient on without a copy.
at::Tensor sum_alone(ResidualNorm::Call call) {
  if (!call.update.defined()) return call.norm.input;
  call.norm = {call.norm.input};
  call.of_norm = {.subtracts_mean = false};
  call.normalizes = false;
  return call.gate.defined() && adds_in_one_pass(call) ? kResidualNorm(call).sum : ResidualNorm::add(call);
}

}  // namespace
}  // namespace autograd

at::Tensor Residual::sum() const {
  return autograd::sum_alone(autograd::checked_sum(autograd::Checks("Residual::sum"), *this));
}

ResidualNormOutputs fused_residual_norm(const Residual& residual, const NormWeights& norm, NormedForms forms) {
  const autograd::Checks check("fused_residual_norm");
  backends::ResidualNorm::Call call = autograd::checked_sum(check, residual);
  const auto norm_of = [&](const at::Tensor& input) {
    backends::Norm::Call checked = modulated_norm(check, input, norm, forms != NormedForms::kPlain);
    checked.is_only_rounded = forms == NormedForms::kForProjection && checked.rounded_type.has_value();
    return checked;
  };
  const backends::Norm::Call of_stream = norm_of(residual.stream);
  call.norm = static_cast<const backends::Norm::Inputs&>(of_stream);
  call.of_norm = static_cast<const backends::Norm::Settings&>(of_stream);

  backends::ResidualNorm::Outputs outputs;
  if (call.update.defined() && autograd::adds_in_one_pass(call)) {
    outputs = autograd::kResidualNorm(call);
  } else {
    outputs.sum = autograd::sum_alone(call);
    outputs.normed = autograd::run_norm(norm_of(outputs.sum));
  }
  const auto& [normed, rounded, stats] = outputs.normed;
  return {outputs.sum, forms != NormedForms::kForProjection ? normed : at::Tensor(),
          forms == NormedForms::kPlain || rounded.defined() ? rounded : normed};
}

}  // namespace heddle
