#include <ATen/Dispatch.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <heddle/backends/attention/aten/scores.h>
#include <heddle/backends/attention/backend.h>

namespace heddle::backends {

at::Tensor fold_heads(const at::Tensor& tensor, int64_t key_heads) {
  if (tensor.size(1) == key_heads) return tensor;
  return tensor.reshape({tensor.size(0), key_heads, tensor.size(1) / key_heads * tensor.size(2), tensor.size(3)});
}

at::Tensor grouped_product(const at::Tensor& left, const at::Tensor& right) {
  return fold_heads(left, right.size(1)).matmul(right).view({left.size(0), left.size(1), left.size(2), right.size(3)});
}

at::Tensor sum_over_queries(const at::Tensor& weights, const at::Tensor& rows, int64_t key_heads) {
  return fold_heads(weights, key_heads).mT().matmul(fold_heads(rows, key_heads));
}

at::Tensor capped_product(const AttentionCall& call, const at::Tensor& query, const at::Tensor& key) {
  if (call.softcap == 0) return grouped_product(query * call.scale(), key.mT());
  return grouped_product(query * (call.scale() / call.softcap), key.mT()).tanh() * call.softcap;
}

at::Tensor hidden_by(const at::Tensor& mask) {
  if (mask.scalar_type() == at::kBool) return ~mask;
  const double lowest = AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, mask.scalar_type(), "mask", [] {
    return static_cast<double>(std::numeric_limits<scalar_t>::lowest());
  });
  return mask <= lowest;
}

bool has_only_mask_and_causality(const AttentionCall& call) {
  using enum Feature;
  // The list names what needs no ScoreTerms, so that a new feature takes the general path.
  constexpr Features kPlain{kFloat32, kFloat64, kGroupedHeads, kDropout, kBand, kBoolMask, kFloatMask, kMaskGradient};
  return (call.band.is_causal() || call.band.is_unbounded()) && !refuse_features(call, kPlain);
}

ScoreTerms::ScoreTerms(const AttentionCall& call, const Region& region) {
  const auto add = [&](const at::Tensor& term) { bias = bias.defined() ? bias + term : term; };
  const auto hide = [&](const at::Tensor& where) { hidden = hidden.defined() ? hidden | where : where; };
  const auto positions = [&](Span span) {
    return at::arange(span.begin, span.end, call.query.options().dtype(at::kLong));
  };
  const auto per_sequence = [&](const at::Tensor& lengths) { return region.batch.of(lengths, 0).view({-1, 1, 1, 1}); };

  if (call.mask.defined()) {
    const at::Tensor mask = region.scores(call.mask);
    hide(hidden_by(mask));
    if (mask.is_floating_point()) add(mask.to(accumulation_type(call.query)));
  }

  const at::Tensor columns = region.is_gathered() ? region.gathered_keys : positions(region.keys);
  if (call.layout.defined() && !region.is_gathered()) {
    at::Tensor layout = call.layout.size(0) == 1 ? call.layout : region.batch.of(call.layout, 0);
    if (layout.size(1) != 1) layout = region.heads.of(layout, 1);
    hide(layout.index_select(2, positions(region.queries).floor_divide(call.block_size))
             .logical_not_()
             .index_select(3, columns.floor_divide(call.block_size)));
  }

  const at::Tensor keys = columns.view({1, 1, 1, region.key_count()});
  at::Tensor key_counts;
  if (call.key_lengths.defined()) {
    key_counts = per_sequence(call.key_lengths).clamp(0, call.key.size(2));
    hide(keys >= key_counts);
  }

  const Band& band = call.band;
  if (band.is_unbounded() && !call.alibi_slopes.defined()) return;
  // The key that each query lines up with.
  at::Tensor diagonal = positions(region.queries).view({1, 1, region.queries.size(), 1});
  if (band.bottom_right) {
    diagonal = key_counts.defined() ? diagonal + key_counts : diagonal + call.key.size(2);
    diagonal =
        call.query_lengths.defined() ? diagonal - per_sequence(call.query_lengths) : diagonal - call.query.size(2);
  }
  if (band.left != Band::kUnbounded) hide(keys < diagonal - band.left);
  if (band.right != Band::kUnbounded) hide(keys > diagonal + band.right);
  if (call.alibi_slopes.defined()) {
    add((diagonal - keys).abs() * -region.heads.of(call.alibi_slopes, 0).unsqueeze(1).unsqueeze(2));
  }
}

at::Tensor ScoreTerms::apply(at::Tensor scores) const {
  if (bias.defined()) scores += bias;
  if (hidden.defined()) scores.masked_fill_(hidden, -kInfinity);
  return scores;
}

}  // namespace heddle::backends
