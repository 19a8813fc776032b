#include <ATen/ops/bmm.h>
#include <ATen/ops/empty_like.h>
#include <heddle/backends/attention/aten/materialized.h>
#include <heddle/backends/attention/aten/scores.h>
#include <heddle/backends/dropout/dropout.h>
#include <heddle/backends/softmax/softmax.h>

namespace heddle::backends::materialized {
namespace {

// Each row of `left` [B, H, n, D] times each row of `right` [B, Hkv, m, D], unrounded.
at::Tensor dot_products(const at::Tensor& left, const at::Tensor& right) {
  const at::ScalarType type = accumulation_type(left);
  if (!left.is_cuda() || left.scalar_type() == type || left.size(3) == 0) {
    return grouped_product(left.to(type), right.to(type).mT());
  }
  return at::bmm(fold_heads(left, right.size(1)).flatten(0, 1), right.flatten(0, 1).mT(), type)
      .view({left.size(0), left.size(1), left.size(2), right.size(2)});
}

}  // namespace

void forward(const AttentionCall& call, const AttentionResult& result) {
  softmax::Call weighing{{.causal = call.band.is_causal(), .scale = call.scale, .dropout_p = call.dropout_p},
                         dot_products(call.query, call.key),
                         call.mask,
                         call.dropout_seed};
  // The softmax fuses a scale, a mask and causality. Anything more is applied before it.
  if (!(call.band.is_causal() || call.band.is_unbounded()) || call.key_lengths.defined() ||
      call.alibi_slopes.defined() || call.layout.defined()) {
    weighing.input = ScoreTerms(call, Region::whole(call)).apply(weighing.input.mul_(call.scale));
    weighing.scale = 1;
    weighing.mask.reset();
  }
  const at::Tensor dropped = call.dropout_p > 0 ? at::empty_like(result.probabilities) : at::Tensor();
  softmax::forward(weighing, {result.probabilities, dropped, result.dropout_mask});
  result.output.copy_(grouped_product(dropped.defined() ? dropped : result.probabilities, call.value));
}

void backward(const AttentionCall& call, const AttentionResult& result, const AttentionGradients& gradients) {
  const int64_t key_heads = call.key.size(1);
  const bool drops = call.dropout_p > 0;
  if (gradients.value.defined()) {
    const at::Tensor weights =
        drops ? apply_dropout(result.probabilities, result.dropout_mask, call.dropout_p) : result.probabilities;
    gradients.value.copy_(sum_over_queries(weights, gradients.output, key_heads));
  }
  if (!gradients.query.defined() && !gradients.key.defined() && !gradients.mask.defined()) return;

  softmax::Gradients scores{
      .output = gradients.probabilities, .input = at::empty_like(result.probabilities), .mask = gradients.mask};
  const at::Tensor grad_weights = dot_products(gradients.output, call.value);
  if (drops) {
    scores.dropped = grad_weights;
  } else {
    scores.output = scores.output.defined() ? grad_weights.add_(scores.output) : grad_weights;
  }
  softmax::backward({.causal = call.band.is_causal(), .scale = call.scale, .dropout_p = call.dropout_p},
                    {.output = result.probabilities, .keeps = result.dropout_mask}, scores);
  if (gradients.query.defined()) gradients.query.copy_(grouped_product(scores.input, call.key));
  if (gradients.key.defined()) gradients.key.copy_(sum_over_queries(scores.input, call.query, key_heads));
}

}  // namespace heddle::backends::materialized
