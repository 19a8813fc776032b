#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <heddle/backends/attention/aten/packing.h>
#include <heddle/backends/attention/aten/reference.h>
#include <heddle/backends/attention/aten/scores.h>
#include <heddle/backends/dropout/dropout.h>

namespace heddle::backends::reference {

AttentionResult compose(const AttentionCall& call) {
  if (call.is_packed()) {
    const PaddedCall padded(call);
    return {.output = padded.queries.unpad(compose(padded.call).output)};
  }
  const at::ScalarType type = accumulation_type(call.query);
  const Region all = Region::whole(call);
  const at::Tensor scores = ScoreTerms(call, all).apply(capped_product(call, call.query.to(type), call.key.to(type)));

  // The sink is one more column, which is -inf when there is none.
  const at::Tensor sink = call.sinks.defined() ? call.sinks.unsqueeze(1).unsqueeze(2) : scores.new_full({}, -kInfinity);
  const at::Tensor logits = at::cat({scores, sink.expand({scores.size(0), scores.size(1), scores.size(2), 1})}, -1);
  const at::Tensor largest = logits.detach().amax(-1, /*keepdim=*/true);
  const at::Tensor sees_nothing = largest == -kInfinity;
  const at::Tensor shift = largest.masked_fill(sees_nothing, 0);
  const at::Tensor weights = (logits - shift).exp();
  const at::Tensor sum = weights.sum(-1, /*keepdim=*/true).masked_fill(sees_nothing, 1);
  const at::Tensor probabilities = weights.narrow(-1, 0, all.keys.size()) / sum;

  AttentionResult result{.probabilities = probabilities};
  at::Tensor kept = probabilities;
  if (call.dropout_p > 0) {
    result.dropout_mask = dropout_mask(call.dropout_seed, call.dropout_p, scores.sym_sizes());
    kept = apply_dropout(kept, result.dropout_mask, call.dropout_p);
  }
  result.output = grouped_product(kept, call.value.to(type)).to(call.query.scalar_type());
  if (call.returns_lse) result.lse = (shift + sum.log()).masked_fill(sees_nothing, -kInfinity).squeeze(-1);
  return result;
}

}  // namespace heddle::backends::reference
