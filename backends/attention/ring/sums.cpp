#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <heddle/backends/attention/aten/scores.h>
#include <heddle/backends/attention/attention.h>
#include <heddle/backends/attention/flash/flash.h>
#include <heddle/backends/attention/ring/sums.h>

namespace heddle::backends::ring {
namespace {

/// Dropout's bits come in squares, so under dropout a block grows backwards to a square's corner, by queries whose
/// results are dropped and by keys that are hidden. This returns how many rows come before `first`.
int64_t added_rows(const AttentionCall& own, int64_t first) {
  return own.dropout_p > 0 ? first % Origin::kDropoutSquare : 0;
}

/// A block as a backend takes it.
class BlockCall {
 public:
  BlockCall(const AttentionCall& own, const Block& block, const at::Tensor& keys_and_values)
      : call(own), queries_(block.queries), added_queries_(added_rows(own, block.origin.query)) {
    const int64_t added_keys = added_rows(own, block.origin.key);
    const auto [key, value] = key_and_value(own, keys_and_values);
    call.query = query_rows(own.query, 2);
    call.key = with_rows_before(block.keys.of(key, 2), 2, added_keys);
    call.value = with_rows_before(block.keys.of(value, 2), 2, added_keys);
    call.sinks.reset();
    call.band = block.band;
    call.origin = {block.origin.sequence, block.origin.query - added_queries_, block.origin.key - added_keys,
                   /*is_block=*/true};
    if (own.key_lengths.defined()) call.key_lengths = own.key_lengths.clamp_min(0) - call.origin.key;
    if (!block.starts.empty()) add_packing(block.starts);
    if (added_keys > 0) call.mask = with_rank(at::arange(call.key.size(2), key.device()) >= added_keys, 4);

    const Backend& backend = require("ring_attention", call);
    call.backend = backend.name;
    if constexpr (kWithCuda) {
      if (!backend.needs_prepass || !call.mask.defined()) return;
      call.mask_summary = flash::empty_mask_summary(call.mask);
      flash::summarize_mask(call.mask, call.mask_summary);
    }
  }

  /// Returns the call's part of a tensor that has the rank's queries along `axis`.
  [[nodiscard]] at::Tensor query_rows(const at::Tensor& all, int64_t axis) const {
    return with_rows_before(queries_.of(all, axis), axis, added_queries_);
  }
  [[nodiscard]] at::Tensor real_queries(const at::Tensor& rows) const { return rows.slice(2, added_queries_); }

  AttentionCall call;

 private:
  static at::Tensor with_rows_before(const at::Tensor& tensor, int64_t axis, int64_t count) {
    if (count == 0) return tensor;
    return axis == 2 ? at::constant_pad_nd(tensor, {0, 0, count, 0}) : at::constant_pad_nd(tensor, {count, 0});
  }

  void add_packing(const std::vector<int32_t>& starts) {
    int32_t longest = 0;
    for (size_t n = 1; n < starts.size(); ++n) longest = std::max(longest, starts[n] - starts[n - 1]);
    call.query_starts = call.key_starts = at::tensor(starts).to(call.query.device(), /*non_blocking=*/true);
    call.max_query_length = call.max_key_length = longest;
  }

  Span queries_;
  int64_t added_queries_;
};

}  // namespace

at::Tensor zero_sums(const at::Tensor& like, int64_t width) {
  return like.new_zeros({like.size(0), like.size(2), like.size(1), width}, accumulation_type(like)).transpose(1, 2);
}

void accumulate(const at::Tensor& sum, const at::Tensor& part, const at::Tensor& sum_weights,
                const at::Tensor& part_weights) {
  if constexpr (kWithCuda) {
    if (suits_kernels(part) && part.stride(3) == 1) return accumulate_cuda(sum, part, sum_weights, part_weights);
  }
  sum_weights.defined() ? sum.mul_(sum_weights.unsqueeze(3)).addcmul_(part, part_weights.unsqueeze(3)) : sum.add_(part);
}

// A sink is a first block, whose output is zero.
OutputSum::OutputSum(const AttentionCall& own)
    : own_(own),
      output_(zero_sums(own.query, own.value.size(3))),
      lse_(output_.new_full(own.query.sizes().slice(0, 3), -kInfinity)) {
  if (own.sinks.defined()) lse_.copy_(own.sinks.unsqueeze(1));
}

void OutputSum::add(const Block& block, const at::Tensor& keys_and_values) {
  const BlockCall part(own_, block, keys_and_values);
  const AttentionResult result = Attention::empty_outputs(part.call);
  Attention::forward(part.call, result);
  const at::Tensor before = block.queries.of(lse_, 2);
  const at::Tensor added = part.real_queries(result.lse);
  const at::Tensor merged = before.logaddexp(added);
  const at::Tensor shift = merged.masked_fill(merged == -kInfinity, 0);
  accumulate(block.queries.of(output_, 2), part.real_queries(result.output), (before - shift).exp_(),
             (added - shift).exp_());
  before.copy_(merged);
}

AttentionResult OutputSum::result() const {
  const at::Tensor is_empty = lse_ == -kInfinity;
  return {output_.to(own_.query.scalar_type()),
          at::stack({lse_.masked_fill(is_empty, 0), lse_.masked_fill(~is_empty, 0)})};
}

std::array<at::Tensor, 2> key_and_value(const AttentionCall& own, const at::Tensor& both) {
  return {both.transpose(1, 2).slice(3, 0, own.key.size(3)), both.transpose(1, 2).slice(3, own.key.size(3))};
}

KeyGradients::KeyGradients(const AttentionCall& own, std::vector<Block> blocks)
    : own_(own), blocks_(std::move(blocks)) {
  for (const Block& block : blocks_) {
    starts_.push_back(starts_.back() + added_rows(own, block.origin.key) + block.keys.size());
  }
  rows_ = own.key.new_empty({own.key.size(0), starts_.back(), own.key.size(1), own.key.size(3) + own.value.size(3)});
}

void KeyGradients::compute(const AttentionResult& result, const at::Tensor& grad_output,
                           const at::Tensor& keys_and_values, const at::Tensor& grad_query) const {
  for (size_t i = 0; i < blocks_.size(); ++i) {
    const BlockCall part(own_, blocks_[i], keys_and_values);
    const auto [of_key, of_value] = key_and_value(own_, rows_of(i));
    const at::Tensor of_query = Attention::empty_gradients({part.call.query}, {}).query;
    Attention::backward(part.call,
                        {part.query_rows(result.output, 2), part.query_rows(result.row_stats, 3).contiguous()},
                        {part.query_rows(grad_output, 2)}, {of_query, of_key, of_value});
    accumulate(blocks_[i].queries.of(grad_query, 2), part.real_queries(of_query));
  }
}

void KeyGradients::add_to(const at::Tensor& sums) const {
  for (size_t i = 0; i < blocks_.size(); ++i) {
    accumulate(blocks_[i].keys.of(sums, 2),
               rows_of(i).slice(1, added_rows(own_, blocks_[i].origin.key)).transpose(1, 2));
  }
}

at::Tensor differentiate_sinks(const AttentionCall& own, const AttentionResult& result, const at::Tensor& grad_output) {
  const AttentionInputs gradients{.sinks = empty_contiguous(own.sinks)};
  Attention::backward(own, result, {grad_output}, gradients);
  return gradients.sinks;
}

}  // namespace heddle::backends::ring
