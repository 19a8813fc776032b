#include <ATen/ops/dropout.h>
#include <heddle/autograd/layers/modulation.h>
#include <heddle/autograd/layers/operations.h>
#include <heddle/autograd/layers/residual.h>
#include <heddle/autograd/saved/recipes.h>
#include <heddle/autograd/support/fused_operation.h>
#include <heddle/backends/dropout/dropout.h>

#include <utility>

namespace heddle::autograd {
namespace {

using backends::ResidualNorm;

// The norm can always be recomputed from the sum, and the sum only where its update can.
void offer_residual_norm(const ResidualNorm::Call& call, const ResidualNorm::Outputs& outputs) {
  offer_norm({{outputs.sum, call.norm.weight, call.norm.bias}, call.of_norm}, outputs.normed);
  ResidualNorm::Call in_floats = call;
  in_floats.of_norm.forms = {};
  offer_elementwise<ResidualNorm>(in_floats, {outputs.sum, {outputs.normed.output, outputs.normed.rounded_output}});
}

const FusedOperation<ResidualNorm> kResidualNorm("_residual_norm_forward", "_residual_norm_backward",
                                                 offer_residual_norm);

bool adds_in_one_pass(const ResidualNorm::Call& call) {
  const at::ScalarType stream = call.norm.input.scalar_type();
  const at::ScalarType update = call.update.scalar_type();
  return c10::promoteTypes(stream, update) == stream && update == call.of_norm.rounded_type.value_or(update);
}

}  // namespace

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
    // On the CPU, LibTorch draws a mask faster.
    call.update = at::dropout(update, dropout_p, /*train=*/true);
  }
  return call;
}

// Without a gate, LibTorch's addition is one pass too, and passes its gradient on without a copy.
at::Tensor run_sum(ResidualNorm::Call sum) {
  if (!sum.update.defined()) return sum.norm.input;
  sum.norm = {sum.norm.input};
  sum.of_norm = {.subtracts_mean = false};
  sum.normalizes = false;
  return sum.gate.defined() && adds_in_one_pass(sum) ? kResidualNorm(sum).sum : ResidualNorm::add(sum);
}

ResidualNorm::Outputs run_sum_and_norm(const Checks& check, ResidualNorm::Call sum, const NormWeights& norm,
                                       NormedForms forms, const backends::gemm::Forms& of_projection) {
  const auto norm_of = [&](const at::Tensor& input) {
    backends::Norm::Call checked = modulated_norm(check, input, norm, forms != NormedForms::kPlain);
    checked.ask_for(of_projection);
    checked.is_only_rounded = forms == NormedForms::kForProjection && checked.rounded_type.has_value();
    return checked;
  };
  const backends::Norm::Call of_stream = norm_of(sum.norm.input);
  sum.norm = static_cast<const backends::Norm::Inputs&>(of_stream);
  sum.of_norm = static_cast<const backends::Norm::Settings&>(of_stream);
  if (sum.update.defined() && adds_in_one_pass(sum)) return kResidualNorm(sum);
  const at::Tensor added = run_sum(sum);
  return {added, run_norm(norm_of(added))};
}

Residual run_post_norm(const Residual& residual, const NormWeights& norm) {
  const ResidualNormOutputs outputs = fused_residual_norm(residual, norm, NormedForms::kBoth);
  return {.stream = outputs.normed, .rounded_stream = outputs.for_projection};
}

PendingNorm::PendingNorm(const Checks& check, Residual& residual, NormWeights norm, bool is_post)
    : check_(check),
      residual_(residual),
      norm_(std::move(norm)),
      is_post_(is_post),
      sum_(checked_sum(check, residual)) {}

at::Tensor PendingNorm::stand_in() const {
  const at::Tensor& stream = sum_.norm.input;
  const at::Tensor& update = sum_.update.defined() ? sum_.update : stream;
  return stand_in_for(stream,
                      autocast_type(c10::promoteTypes(stream.scalar_type(), update.scalar_type()), stream.device()));
}

at::Tensor PendingNorm::run() {
  backends::Linear::Layer reads_floats;
  return run_for(reads_floats);
}

at::Tensor PendingNorm::run_for(backends::Linear::Layer& layer, bool keeps_floats) {
  backends::gemm::Forms forms = layer.input_forms();
  forms.floats |= keeps_floats;
  const auto [sum, normed] = run_sum_and_norm(check_, std::exchange(sum_, {}), norm_,
                                              is_post_ ? NormedForms::kBoth : NormedForms::kForProjection, forms);
  residual_ = {is_post_ ? normed.output : sum};
  layer = layer.with_input(normed.float8);
  return normed.rounded_output.defined() ? normed.rounded_output : normed.output;
}

}  // namespace heddle::autograd
