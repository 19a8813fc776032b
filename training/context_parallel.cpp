#include <heddle/autograd/support/autocast.h>
#include <heddle/autograd/support/checks.h>
#include <heddle/training/context_parallel.h>

#include <numeric>

namespace heddle {
namespace {

/// One call, as this rank computes it: the whole sequence, for its share of the heads.
class HeadShare {
 public:
  HeadShare(std::string_view function, const Ranks& ranks, const at::Tensor& queries, const at::Tensor& keys,
            const at::Tensor& values, bool enable_gqa)
      : check_(function), ranks_(ranks) {
    std::string shapes;
    for (const auto& [name, tensor] : {std::pair{"query", queries}, {"key", keys}, {"value", values}}) {
      check_.floats(name, tensor);
      check_(tensor.dim() == 4, name, " must be [B, H, S / ranks, D], but is ", tensor.sizes());
      const int64_t heads = tensor.size(1);
      check_(heads == queries.size(1) || heads == 1 || (enable_gqa && heads > 0 && queries.size(1) % heads == 0),
             "query has ", queries.size(1), " heads and ", name, " has ", heads,
             "; grouped heads must divide them, and need enable_gqa");
      shapes += c10::str(tensor.sizes(), " ");
    }
    // NCCL would wait for ever for parts of another size.
    ranks.require_same_once(c10::str(function, ": the inputs' shapes"),
                            shapes + c10::toString(autograd::autocast_type(queries)));
    heads_ = queries.size(1);
    check_(heads_ > 0 && heads_ % ranks.size() == 0, "the ", ranks.size(),
           " ranks must divide query's heads, but it has ", heads_);
    query = whole_sequence(queries);
    key = whole_sequence(keys);
    value = whole_sequence(values);
  }

  /// This rank's heads of a tensor whose `axis`, if it has one, is that of the heads.
  [[nodiscard]] at::Tensor of(std::string_view name, const at::Tensor& tensor, int64_t axis) const {
    if (!tensor.defined() || tensor.dim() < -axis || tensor.size(axis) == 1) return tensor;
    check_(tensor.size(axis) == heads_, name, " must cover all ", heads_, " heads, but is ", tensor.sizes());
    return tensor.chunk(ranks_.size(), axis)[ranks_.rank()];
  }

  /// Returns the options with this rank's heads of their tensors.
  template <typename Options>
  [[nodiscard]] Options of(Options options) const {
    check_(!options.score() && !options.keep(), "it takes no score or keep expression");
    return options.alibi_slopes(of("alibi_slopes", options.alibi_slopes(), -1)).sinks(of("sinks", options.sinks(), -1));
  }

  /// From [B, H / ranks, S, D] back to [B, H, S / ranks, D].
  [[nodiscard]] at::Tensor all_heads(const at::Tensor& output) const {
    const at::Tensor parts =
        ranks_.exchange(output.unflatten(2, {ranks_.size(), output.size(2) / ranks_.size()}).permute({2, 3, 0, 1, 4}));
    return parts.permute({2, 1, 0, 3, 4}).flatten(2, 3).transpose(1, 2);
  }

  at::Tensor query;
  at::Tensor key;
  at::Tensor value;

 private:
  // Tokens travel as the outermost axis, so what arrives is one sequence without another copy.
  [[nodiscard]] at::Tensor whole_sequence(at::Tensor tensor) const {
    tensor = autograd::autocast(tensor);
    // A key head that several ranks read goes to each of them.
    const int64_t heads = std::lcm<int64_t>(tensor.size(1), ranks_.size());
    if (heads != tensor.size(1)) tensor = tensor.repeat_interleave(heads / tensor.size(1), 1);
    return ranks_.exchange(tensor.unflatten(1, {ranks_.size(), -1}).permute({1, 3, 0, 2, 4}))
        .flatten(0, 1)
        .permute({1, 2, 0, 3});
  }

  autograd::Checks check_;
  const Ranks& ranks_;
  int64_t heads_ = 0;
};

}  // namespace

at::Tensor context_parallel_attention(const Ranks& ranks, const at::Tensor& query, const at::Tensor& key,
                                      const at::Tensor& value, const std::optional<at::Tensor>& mask,
                                      const AttentionOptions& options) {
  const HeadShare share("context_parallel_attention", ranks, query, key, value, options.enable_gqa());
  return share.all_heads(attention(share.query, share.key, share.value,
                                   share.of("mask", mask.value_or(at::Tensor()), -3),
                                   share.of(options).enable_gqa(true)));
}

at::Tensor context_parallel_block_sparse_attention(const Ranks& ranks, const at::Tensor& query, const at::Tensor& key,
                                                   const at::Tensor& value, const at::Tensor& layout,
                                                   int64_t block_size, const std::optional<at::Tensor>& mask,
                                                   const BlockSparseAttentionFuncOptions& options) {
  const HeadShare share("context_parallel_block_sparse_attention", ranks, query, key, value, /*enable_gqa=*/true);
  return share.all_heads(block_sparse_attention(share.query, share.key, share.value, share.of("layout", layout, -3),
                                                block_size, share.of("mask", mask.value_or(at::Tensor()), -3),
                                                share.of(options)));
}

SequenceSplit split_over(const Ranks& ranks) {
  const auto attend = [ranks](const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                              const at::Tensor& mask, const SharedOptions& options, const at::Tensor& layout,
                              int64_t block_size) {
    if (layout.defined()) {
      return context_parallel_block_sparse_attention(ranks, query, key, value, layout, block_size, mask,
                                                     BlockSparseAttentionFuncOptions().shared(options));
    }
    return context_parallel_attention(ranks, query, key, value, mask,
                                      AttentionOptions().shared(options).enable_gqa(true));
  };
  return {ranks.size(), ranks.rank(), attend};
}

}  // namespace heddle
