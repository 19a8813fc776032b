#include <ATen/ExpandUtils.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros_like.h>
#include <heddle/backends/attention/aten/chunked.h>
#include <heddle/backends/attention/aten/packing.h>
#include <heddle/backends/attention/aten/scores.h>
#include <heddle/backends/dropout/dropout.h>

namespace heddle::backends::chunked {
namespace {

// Scores in a region. A CPU's stay in its cache; a GPU needs large ones to hide the launches. An expression's nodes
// may each be as large as the scores.
int64_t default_budget(const AttentionCall& call) {
  const int64_t plain = call.query.is_cpu() ? 1 << 20 : 1 << 25;
  if (!call.expressions.are_given()) return plain;
  return plain / (1 + (expression::compile(expression::Source::from_string(call.expressions.source)).graph.size() / 4));
}

// Undefined without dropout.
at::Tensor dropout_mask_of(const AttentionCall& call, Region region) {
  if (call.dropout_p == 0) return {};
  const auto move = [](Span& span, int64_t distance) { span = {span.begin + distance, span.end + distance}; };
  move(region.batch, call.origin.sequence);
  move(region.queries, call.origin.query);
  move(region.keys, call.origin.key);
  return region_dropout_mask(call.dropout_seed, call.dropout_p, call.query.size(1), region);
}

at::Tensor dropped(const AttentionCall& call, const at::Tensor& values, const at::Tensor& dropout_mask) {
  return dropout_mask.defined() ? apply_dropout(values, dropout_mask, call.dropout_p) : values;
}

// Keys and values are read by every region, so they are converted once.
AttentionCall with_converted_keys(AttentionCall call) {
  for (at::Tensor* tokens : {&call.key, &call.value}) {
    *tokens = without_padding(call, *tokens).to(accumulation_type(call.query)).contiguous();
  }
  return call;
}

void forward_region(const AttentionCall& call, const AttentionResult& result, const Region& region,
                    const at::Tensor& dropout_mask) {
  const at::Tensor query = region.query_rows(call.query).to(call.key.scalar_type());
  const at::Tensor scores =
      ScoreTerms(call, region).apply_in_place(capped_product(call, query, region.key_rows(call.key)));
  const at::Tensor sinks = call.sinks.defined() ? region.heads.of(call.sinks, 0).view({-1, 1, 1}) : at::Tensor();
  at::Tensor shift = scores.amax(-1, /*keepdim=*/true);
  if (sinks.defined()) shift = shift.maximum(sinks);
  shift.masked_fill_(shift == -kInfinity, 0);
  const at::Tensor weights = scores.sub_(shift).exp_();
  at::Tensor sum = weights.sum(-1, /*keepdim=*/true);
  if (sinks.defined()) sum += (sinks - shift).exp_();

  const at::Tensor output = grouped_product(dropped(call, weights, dropout_mask), region.key_rows(call.value));
  // The largest weight is 1, so only a row that sees nothing has a smaller sum.
  region.query_rows(result.output).copy_(output.div_(sum.clamp_min(1)));
  region.query_rows(result.row_stats[0]).copy_(shift.squeeze(-1));
  region.query_rows(result.row_stats[1]).copy_(sum.log_().squeeze(-1));
}

// `sums` has the key's, value's, mask's and tables' gradients in the accumulation type, to be added to.
void backward_region(const AttentionCall& call, const AttentionResult& result, const AttentionGradients& sums,
                     const Region& region, const at::Tensor& dropout_mask) {
  const at::Tensor key = region.key_rows(call.key);
  const at::Tensor query = region.query_rows(call.query).to(key.scalar_type());
  const at::Tensor grad_output = region.query_rows(sums.output).to(key.scalar_type());

  const at::Tensor scores = capped_product(call, query, key);
  const at::Tensor cap_gradient = call.softcap != 0 ? (scores / call.softcap).square_().neg_().add_(1) : at::Tensor();
  const at::Tensor shift = region.query_rows(result.row_stats[0]).unsqueeze(-1);
  const at::Tensor log_sum = region.query_rows(result.row_stats[1]).unsqueeze(-1).clamp_min(0);
  // The clamp covers a product that rounds differently than in forward, which matters to huge scores.
  const ScoreTerms terms(call, region);
  const at::Tensor probabilities = terms.apply_in_place(scores).sub_(shift).clamp_max_(0).sub_(log_sum).exp_();

  AttentionGradients part;
  ExpressionValues::Gradients earlier;  // those from before the caller's `score`
  if (sums.value.defined()) {
    part.value = sum_over_queries(dropped(call, probabilities, dropout_mask), grad_output, key.size(1));
  }
  if (sums.query.defined() || sums.key.defined() || sums.mask.defined() || sums.tables.defined()) {
    const at::Tensor grad_scores =
        dropped(call, grouped_product(grad_output, region.key_rows(call.value).mT()), dropout_mask).mul_(probabilities);
    const at::Tensor products = call.origin.is_block ? grad_output * region.query_rows(result.output) : grad_scores;
    at::Tensor delta = products.sum(-1, /*keepdim=*/true);
    if (sums.lse.defined()) delta -= region.query_rows(sums.lse).unsqueeze(-1);
    grad_scores.addcmul_(probabilities, delta, -1);
    if (sums.mask.defined()) part.mask = at::sum_to(grad_scores, region.scores(sums.mask).sizes());
    earlier = terms.expressions ? terms.expressions->differentiate(grad_scores, sums.tables.defined())
                                : ExpressionValues::Gradients{grad_scores};
    const at::Tensor grad_product = cap_gradient.defined() ? cap_gradient.mul_(earlier.scores) : earlier.scores;
    if (sums.query.defined()) part.query = grouped_product(grad_product, key).mul_(call.scale());
    if (sums.key.defined()) part.key = sum_over_queries(grad_product, query, key.size(1));
  }

  if (part.query.defined()) region.query_rows(sums.query).copy_(part.query);
  if (part.key.defined()) region.add_to_key_rows(sums.key, part.key, call.scale());
  if (part.value.defined()) region.add_to_key_rows(sums.value, part.value);
  if (part.mask.defined()) region.add_to_scores(sums.mask, part.mask);
  for (const auto& [places, values] : earlier.places_and_values) sums.tables.index_add_(0, places, values);
}

void forward_piece(const AttentionCall& call, const AttentionResult& result, const Piece& piece) {
  const AttentionResult own_result = piece.of(result);
  if (piece.box.keys.size() == 0 && call.sinks.defined()) own_result.row_stats[1].copy_(call.sinks.unsqueeze(1));
  if (piece.box.keys.size() == 0 || piece.box.queries.size() == 0) return;
  const AttentionCall own = with_converted_keys(piece.of(call));
  for_each_region(own, default_budget(own),
                  [&](const Region& region) { forward_region(own, own_result, region, dropout_mask_of(own, region)); });
}

void backward_piece(const AttentionCall& call, const AttentionResult& result, const AttentionGradients& sums,
                    const Piece& piece) {
  if (piece.box.keys.size() == 0 || piece.box.queries.size() == 0) return;
  const AttentionCall own = with_converted_keys(piece.of(call));
  const AttentionResult own_result = piece.of(result);
  const AttentionGradients own_sums = piece.of(sums);
  for_each_region(own, default_budget(own), [&](const Region& region) {
    backward_region(own, own_result, own_sums, region, dropout_mask_of(own, region));
  });
}

// Whether some queries may belong to no piece, or to one without keys.
bool may_skip_queries(const AttentionCall& call) {
  return call.query.is_cpu() && (call.is_packed() || call.key_lengths.defined());
}

// Reading the starts on a GPU would make the host wait, so there the sequences are padded to their longest.
void padded_forward(const AttentionCall& call, const AttentionResult& result) {
  const PaddedCall padded(call);
  const at::IntArrayRef sizes = padded.call.query.sizes();
  const AttentionResult batch{.output = result.output.new_empty({sizes[0], sizes[1], sizes[2], call.value.size(3)}),
                              .row_stats = result.row_stats.new_empty({2, sizes[0], sizes[1], sizes[2]})};
  forward(padded.call, batch);
  result.output.copy_(padded.queries.unpad(batch.output).add_(nan_if_lengths_are_bad(call)));
  result.row_stats[0].copy_(padded.queries.unpad(batch.row_stats[0]));
  result.row_stats[1].copy_(padded.queries.unpad(batch.row_stats[1], -kInfinity));
}

void padded_backward(const AttentionCall& call, const AttentionResult& result, const AttentionGradients& gradients) {
  const PaddedCall padded(call);
  const auto like = [](const at::Tensor& wanted, const at::Tensor& input) {
    return wanted.defined() ? at::empty_like(input) : at::Tensor();
  };
  const at::Tensor row_stats = padded.queries.pad(result.row_stats.movedim(0, -1)).movedim(-1, 0);
  const AttentionGradients batch{.output = padded.queries.pad(gradients.output),
                                 .query = like(gradients.query, padded.call.query),
                                 .key = like(gradients.key, padded.call.key),
                                 .value = like(gradients.value, padded.call.value),
                                 .tables = gradients.tables};
  const at::Tensor output = call.origin.is_block ? padded.queries.pad(result.output) : at::Tensor();
  backward(padded.call, {output, row_stats}, batch);
  if (gradients.query.defined()) gradients.query.copy_(padded.queries.unpad(batch.query));
  if (gradients.key.defined()) gradients.key.copy_(padded.keys.unpad(batch.key));
  if (gradients.value.defined()) gradients.value.copy_(padded.keys.unpad(batch.value));
}

}  // namespace

void forward(const AttentionCall& call, const AttentionResult& result) {
  if (call.is_packed() && !call.query.is_cpu()) return padded_forward(call, result);
  if (may_skip_queries(call)) {
    result.output.zero_();
    result.row_stats[0].zero_();
    result.row_stats[1].fill_(-kInfinity);
  }
  for (const Piece& piece : pieces_of(call)) forward_piece(call, result, piece);
}

void backward(const AttentionCall& call, const AttentionResult& result, const AttentionGradients& gradients) {
  if (call.is_packed() && !call.query.is_cpu()) return padded_backward(call, result, gradients);
  if (may_skip_queries(call) && gradients.query.defined()) gradients.query.zero_();
  const auto summed = {&AttentionGradients::key, &AttentionGradients::value, &AttentionGradients::mask,
                       &AttentionGradients::tables};
  const at::ScalarType type = accumulation_type(call.query);
  AttentionGradients sums = gradients;
  for (const auto member : summed) {
    at::Tensor& sum = sums.*member;
    if (sum.defined()) sum = sum.scalar_type() == type ? sum.zero_() : at::zeros_like(sum, type);
  }
  for (const Piece& piece : pieces_of(call)) backward_piece(call, result, sums, piece);
  for (const auto member : summed) {
    if ((sums.*member).defined()) (gradients.*member).copy_(sums.*member);
  }
}

}  // namespace heddle::backends::chunked
