#include <ATen/ops/bmm.h>
#include <ATen/ops/empty_like.h>
#include <heddle/backends/attention/aten/materialized.h>
#include <heddle/backends/attention/aten/scores.h>
#include <heddle/backends/dropout/dropout.h>
#include <heddle/backends/gemm/gemm.h>
#include <heddle/backends/softmax/softmax.h>

namespace heddle::backends::materialized {
namespace {

// Each row of `left` [B, H, n, D] times each row of `right` [B, Hkv, m, D], unrounded.
at::Tensor dot_products(const at::Tensor& left, const at::Tensor& right) {
  const at::ScalarType type = accumulation_type(left);
  if (!gemm::sums_in_float32(left) || left.size(3) == 0) {
    return grouped_product(left.to(type), right.to(type).mT());
  }
  return at::bmm(fold_heads(left, right.size(1)).flatten(0, 1), right.flatten(0, 1).mT(), type)
      .view({left.size(0), left.size(1), left.size(2), right.size(2)});
}

Softmax::Call softmax_call(const AttentionCall& call, const at::Tensor& scores) {
  return {{scores, call.mask},
          {.causal = call.band.is_causal(),
           .scale = call.scale(),
           .dropout_p = call.dropout_p,
           .dropout_seed = call.dropout_seed}};
}

}  // namespace

void forward(const AttentionCall& call, const AttentionResult& result) {
  Softmax::Call softmax = softmax_call(call, dot_products(call.query, call.key));
  // The softmax fuses a scale, a mask and causality. Anything more is applied before it.
  if (!has_only_mask_and_causality(call)) {
    softmax.input = ScoreTerms(call).apply_in_place(softmax.input.mul_(call.scale()));
    softmax.scale = 1;
    softmax.mask.reset();
  }
  const at::Tensor dropped = call.dropout_p > 0 ? at::empty_like(result.probabilities) : at::Tensor();
  Softmax::forward(softmax, Softmax::Outputs{result.probabilities, dropped, result.dropout_mask});
  result.output.copy_(
      grouped_product(dropped.defined() ? dropped : result.probabilities, without_padding(call, call.value)));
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

  Softmax::Outputs incoming{gradients.probabilities};
  const at::Tensor grad_weights = dot_products(gradients.output, without_padding(call, call.value));
  if (drops) {
    incoming.dropped = grad_weights;
  } else {
    incoming.output = incoming.output.defined() ? grad_weights.add_(incoming.output) : grad_weights;
  }
  const at::Tensor grad_scores = at::empty_like(result.probabilities);
  // The scale comes after the GEMMs. Before them, a small one would make the scores' gradients vanish in float16.
  Softmax::Call softmax = softmax_call(call, result.probabilities);
  softmax.scale = 1;
  Softmax::backward(softmax, Softmax::Outputs{.output = result.probabilities, .dropout_mask = result.dropout_mask},
                    incoming, Softmax::Inputs{grad_scores, gradients.mask});
  if (gradients.query.defined()) {
    gradients.query.copy_(dot_products(grad_scores, without_padding(call, call.key).mT()).mul_(call.scale()));
  }
  if (gradients.key.defined()) {
    const at::Tensor queries = fold_heads(call.query, key_heads);
    gradients.key.copy_(dot_products(fold_heads(grad_scores, key_heads).mT(), queries.mT()).mul_(call.scale()));
  }
}

}  // namespace heddle::backends::materialized
