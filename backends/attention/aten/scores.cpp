#include <ATen/Dispatch.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>
#include <heddle/backends/attention/aten/scores.h>
#include <heddle/backends/attention/backend.h>

namespace heddle::backends {
namespace {

at::Tensor positions_up_to(const c10::SymInt& end, const AttentionCall& call) {
  return at::arange(end, call.query.options().dtype(at::kLong));
}

// Cuts tensors down to a region's part of them, or leaves them whole.
struct RegionOrWhole {
  const AttentionCall& call;
  const std::optional<Region>& region;

  [[nodiscard]] at::Tensor batch_of(const at::Tensor& tensor) const {
    return region && tensor.size(0) != 1 ? region->batch.of(tensor, 0) : tensor;
  }

  [[nodiscard]] at::Tensor heads_of(const at::Tensor& tensor, int64_t axis) const {
    return region && tensor.size(axis) != 1 ? region->heads.of(tensor, axis) : tensor;
  }

  [[nodiscard]] at::Tensor per_sequence(const at::Tensor& lengths) const {
    return batch_of(lengths).view({-1, 1, 1, 1});
  }

  [[nodiscard]] at::Tensor query_positions() const {
    return region ? positions(region->queries) : positions_up_to(call.query.sym_size(2), call);
  }

  [[nodiscard]] at::Tensor key_positions() const {
    if (!region) return positions_up_to(call.key.sym_size(2), call);
    return region->is_gathered() ? region->gathered_keys : positions(region->keys);
  }

  /// Returns the key that each query lines up with. `key_counts` is undefined when all sequences have every key.
  [[nodiscard]] at::Tensor diagonal(const at::Tensor& key_counts) const {
    at::Tensor keys = with_rank(query_positions().unsqueeze(1), 4);
    if (call.origin.shift() != 0) keys = keys + call.origin.shift();
    if (!call.band.bottom_right) return keys;
    keys = key_counts.defined() ? keys + key_counts : keys + call.key.sym_size(2);
    return call.query_lengths.defined() ? keys - per_sequence(call.query_lengths) : keys - call.query.sym_size(2);
  }

  [[nodiscard]] ExpressionValues::Coordinates coordinates(const at::Tensor& queries, const at::Tensor& keys,
                                                          const at::Tensor& key_counts) const {
    const at::Tensor batch = per_sequence(positions_up_to(call.query.sym_size(0), call) + call.origin.sequence);
    const at::Tensor heads = heads_of(positions_up_to(call.query.sym_size(1), call), 0).view({1, -1, 1, 1});
    const auto length = [&](const at::Tensor& tokens) { return batch.new_full({}, tokens.sym_size(2)); };
    return {batch,
            heads,
            queries,
            keys,
            call.query_lengths.defined() ? per_sequence(call.query_lengths) : length(call.query),
            key_counts.defined() ? key_counts.to(at::kLong) : length(call.key)};
  }

  [[nodiscard]] at::Tensor positions(Span span) const {
    return at::arange(span.begin, span.end, call.query.options().dtype(at::kLong));
  }
};

// Returns `call.scale()` without a guard on the head size.
c10::SymFloat symbolic_scale(const AttentionCall& call) {
  if (call.given_scale) return *call.given_scale;
  return c10::SymFloat(1) / c10::SymFloat(call.query.sym_size(3).max(1)).sqrt();
}

}  // namespace

at::Tensor fold_heads(const at::Tensor& tensor, const c10::SymInt& key_heads) {
  const c10::SymIntArrayRef sizes = tensor.sym_sizes();
  if (sizes[1] == key_heads) return tensor;
  return tensor.reshape_symint({sizes[0], key_heads, sizes[1] / key_heads * sizes[2], sizes[3]});
}

at::Tensor grouped_product(const at::Tensor& left, const at::Tensor& right) {
  return fold_heads(left, right.sym_size(1))
      .matmul(right)
      .view_symint({left.sym_size(0), left.sym_size(1), left.sym_size(2), right.sym_size(3)});
}

at::Tensor sum_over_queries(const at::Tensor& weights, const at::Tensor& rows, int64_t key_heads) {
  return fold_heads(weights, key_heads).mT().matmul(fold_heads(rows, key_heads));
}

at::Tensor capped_product(const AttentionCall& call, const at::Tensor& query, const at::Tensor& key) {
  if (call.softcap == 0) return grouped_product(query * symbolic_scale(call), key.mT());
  return grouped_product(query * (symbolic_scale(call) / call.softcap), key.mT()).tanh() * call.softcap;
}

at::Tensor hidden_by(const at::Tensor& mask) {
  if (mask.scalar_type() == at::kBool) return ~mask;
  const double lowest = AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, mask.scalar_type(), "mask", [] {
    return static_cast<double>(std::numeric_limits<scalar_t>::lowest());
  });
  return mask <= lowest;
}

at::Tensor without_padding(const AttentionCall& call, const at::Tensor& tokens) {
  // The padded form of a packed call has zeros there already.
  if (!call.key_lengths.defined() || call.query_lengths.defined()) return tokens;
  const at::Tensor keys = positions_up_to(tokens.sym_size(2), call).unsqueeze(1);
  return at::where(keys < call.key_lengths.view({-1, 1, 1, 1}), tokens, 0);
}

bool has_only_mask_and_causality(const AttentionCall& call) {
  using enum Feature;
  // The list names what needs no ScoreTerms, so that a new feature takes the general path.
  constexpr Features kPlain{kFloat32, kFloat64, kGroupedHeads, kDropout, kBand, kBoolMask, kFloatMask, kMaskGradient};
  return (call.band.is_causal() || call.band.is_unbounded()) && !refuse_features(call, kPlain);
}

ScoreTerms::ScoreTerms(const AttentionCall& call, const std::optional<Region>& region) {
  const auto add = [&](const at::Tensor& term) { bias = bias.defined() ? bias + term : term; };
  const auto hide = [&](const at::Tensor& where) { hidden = hidden.defined() ? hidden | where : where; };
  const RegionOrWhole part{call, region};

  if (call.mask.defined()) {
    const at::Tensor mask = region ? region->scores(call.mask) : call.mask;
    hide(hidden_by(mask));
    if (mask.is_floating_point()) add(mask.to(accumulation_type(call.query)));
  }

  const at::Tensor columns = part.key_positions();
  if (call.layout.defined() && !(region && region->is_gathered())) {
    hide(part.heads_of(part.batch_of(call.layout), 1)
             .index_select(2, part.query_positions().floor_divide(call.block_size))
             .logical_not()
             .index_select(3, columns.floor_divide(call.block_size)));
  }

  const at::Tensor keys = with_rank(columns, 4);
  at::Tensor key_counts;
  if (call.key_lengths.defined()) {
    key_counts = part.per_sequence(call.key_lengths).clamp(0, call.key.sym_size(2));
    hide(keys >= key_counts);
  }

  const Band& band = call.band;
  if (band.is_unbounded() && !call.alibi_slopes.defined() && !call.expressions.are_given()) return;
  const at::Tensor diagonal = part.diagonal(key_counts);
  if (band.left != Band::kUnbounded) hide(keys < diagonal - band.left);
  if (band.right != Band::kUnbounded) hide(keys > diagonal + band.right);
  if (call.alibi_slopes.defined()) {
    add((diagonal - keys).abs() * -part.heads_of(call.alibi_slopes, 0).unsqueeze(1).unsqueeze(2));
  }
  if (!call.expressions.are_given()) return;
  expressions = std::make_shared<ExpressionValues>(call, part.coordinates(diagonal, keys, key_counts));
  if (const at::Tensor unkept = expressions->hidden(); unkept.defined()) hide(unkept);
  // An expression may give NaN for a query past its sequence's end.
  if (call.query_lengths.defined()) hide(part.query_positions().unsqueeze(1) >= part.per_sequence(call.query_lengths));
}

at::Tensor ScoreTerms::apply(at::Tensor scores) const {
  if (expressions) scores = expressions->replace(scores);
  if (bias.defined()) scores = scores + bias;
  return hidden.defined() ? at::where(hidden, -kInfinity, scores) : scores;
}

at::Tensor ScoreTerms::apply_in_place(at::Tensor scores) const {
  if (expressions) scores = expressions->replace(scores);
  if (bias.defined()) scores += bias;
  if (hidden.defined()) scores.masked_fill_(hidden, -kInfinity);
  return scores;
}

}  // namespace heddle::backends
