#include <ATen/ExpandUtils.h>
#include <ATen/TensorOperators.h>
#include <heddle/backends/attention/aten/scores.h>
#include <heddle/backends/attention/backend.h>

namespace heddle::backends {
namespace {

bool has_no_scores(const AttentionCall& call) {
  const bool no_sequences =
      call.is_packed() && (call.query_starts.numel() == 1 || call.max_query_length == 0 || call.max_key_length == 0);
  return no_sequences || call.query.size(0) == 0 || call.query.size(1) == 0 || call.query.size(2) == 0 ||
         call.key.size(2) == 0;
}

// By row. A sink is a score whose value is zero, so its gradient is its probability times (dlse - dO . O).
at::Tensor sink_gradients(const AttentionCall& call, const AttentionResult& result,
                          const AttentionGradients& gradients) {
  const at::Tensor log_sum = result.row_stats[1];
  // The rows' gradients mostly cancel in their sum, so they are kept in float64.
  const at::Tensor probability = (call.sinks.to(at::kDouble).unsqueeze(1) - result.row_stats[0] - log_sum).exp_();
  at::Tensor pull = result.output.to(log_sum.scalar_type(), false, /*copy=*/true).mul_(gradients.output).sum(-1).neg_();
  if (gradients.lse.defined()) pull += gradients.lse;
  return (probability * pull).masked_fill_(log_sum == -kInfinity, 0);
}

// Raising all of a row's logits together changes only its log-sum-exp. So a mask that is constant along the keys gets
// dlse less the sink's gradient, where summing the scores' gradients would leave their rounding errors.
at::Tensor row_constant_gradient(const AttentionResult& result, const AttentionGradients& gradients,
                                 const at::Tensor& of_sinks) {
  if (!gradients.lse.defined() && !of_sinks.defined()) return gradients.mask.new_zeros({});
  at::Tensor rows =
      gradients.lse.defined() ? gradients.lse.masked_fill(result.row_stats[1] == -kInfinity, 0) : -of_sinks;
  if (gradients.lse.defined() && of_sinks.defined()) rows -= of_sinks;
  return at::sum_to(rows.unsqueeze(-1), gradients.mask.sizes());
}

}  // namespace

Refusal refuse_extras(const AttentionCall& call) {
  if (call.softcap != 0) return "it has no soft cap";
  if (call.sinks.defined()) return "it has no sinks";
  if (call.returns_lse) return "it returns no log-sum-exp";
  if (call.is_packed()) return "it takes no packed sequences";
  return std::nullopt;
}

void run_forward(const Backend& backend, const AttentionCall& call, const AttentionResult& result) {
  if (!has_no_scores(call)) return backend.forward(call, result);
  result.output.zero_();
  if (!result.row_stats.defined()) return;
  result.row_stats[0].zero_();
  call.sinks.defined() ? result.row_stats[1].copy_(call.sinks.unsqueeze(1)) : result.row_stats[1].fill_(-kInfinity);
}

void run_backward(const Backend& backend, const AttentionCall& call, const AttentionResult& result,
                  AttentionGradients gradients) {
  const bool is_row_constant = gradients.mask.defined() && call.mask.size(3) == 1;
  const bool needs_sinks = call.sinks.defined() && (gradients.sinks.defined() || is_row_constant);
  const at::Tensor of_sinks = needs_sinks ? sink_gradients(call, result, gradients) : at::Tensor();
  if (gradients.sinks.defined()) gradients.sinks.copy_(of_sinks.sum(at::IntArrayRef{0, 2}));
  if (is_row_constant) {
    gradients.mask.copy_(row_constant_gradient(result, gradients, of_sinks));
    gradients.mask.reset();
  }
  bool any = false;
  for (const at::Tensor& gradient : {gradients.query, gradients.key, gradients.value, gradients.mask}) {
    any = any || gradient.defined();
    if (gradient.defined() && has_no_scores(call)) gradient.zero_();
  }
  if (any && !has_no_scores(call)) backend.backward(call, result, gradients);
}

}  // namespace heddle::backends
