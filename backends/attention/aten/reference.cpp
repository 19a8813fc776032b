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
    return {.output = padded.queries.unpad(compose(padded.call).output) + nan_if_lengths_are_bad(call)};
  }
  const at::ScalarType type = accumulation_type(call.query);
  const at::Tensor key = without_padding(call, call.key).to(type);
  const at::Tensor scores = ScoreTerms(call).apply(capped_product(call, call.query.to(type), key));

  // The sink is one more column, which is -inf when there is none.
  const at::Tensor sink = call.sinks.defined() ? call.sinks.unsqueeze(1).unsqueeze(2) : scores.new_full({}, -kInfinity);
  const c10::SymIntArrayRef sizes = scores.sym_sizes();
  const at::Tensor logits = at::cat({scores, sink.expand_symint({sizes[0], sizes[1], sizes[2], 1})}, -1);
  const at::Tensor largest = logits.detach().amax(-1, /*keepdim=*/true);
  const at::Tensor sees_nothing = largest == -kInfinity;
  const at::Tensor shift = largest.masked_fill(sees_nothing, 0);
  const at::Tensor weights = (logits - shift).exp();
  const at::Tensor sum = weights.sum(-1, /*keepdim=*/true).masked_fill(sees_nothing, 1);
  const at::Tensor probabilities = weights.narrow_symint(-1, 0, sizes[3]) / sum;

  AttentionResult result{.probabilities = probabilities};
  at::Tensor after_dropout = probabilities;
  if (call.dropout_p > 0) {
    const Origin& first = call.origin;
    result.dropout_mask =
        dropout_mask(call.dropout_seed, call.dropout_p,
                     {sizes[0] + first.sequence, sizes[1], sizes[2] + first.query, sizes[3] + first.key});
    if (first.is_block) {
      result.dropout_mask = result.dropout_mask.slice(0, first.sequence).slice(2, first.query).slice(3, first.key);
    }
    after_dropout = apply_dropout(after_dropout, result.dropout_mask, call.dropout_p);
  }
  result.output =
      grouped_product(after_dropout, without_padding(call, call.value).to(type)).to(call.query.scalar_type());
  if (call.returns_lse) result.lse = (shift + sum.log()).masked_fill(sees_nothing, -kInfinity).squeeze(-1);
  return result;
}

}  // namespace heddle::backends::reference
