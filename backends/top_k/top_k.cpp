#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <heddle/backends/runtime/kernels.h>
#include <heddle/backends/top_k/top_k.h>
#include <heddle/core/attention/blocks.h>
#include <heddle/core/support/tensors.h>

#include <limits>

namespace heddle::backends::top_k {
namespace {

// Takes [..., S, D] to [..., blocks, D].
at::Tensor block_sums(const at::Tensor& tokens, int64_t block_size, at::ScalarType type) {
  const int64_t blocks = count_blocks(tokens.size(-2), block_size);
  const int64_t padding = (blocks * block_size) - tokens.size(-2);
  const at::Tensor whole = padding > 0 ? at::constant_pad_nd(tokens, {0, 0, 0, padding}) : tokens;
  return whole.unflatten(-2, {blocks, block_size}).sum(-2, /*keepdim=*/false, type);
}

// A block in which no token counts gets NaN, and so is chosen last.
at::Tensor block_means(const at::Tensor& tokens, const at::Tensor& counted, int64_t block_size) {
  if constexpr (kWithCuda) {
    if (suits_kernels(tokens)) return block_means_cuda(tokens, counted, block_size);
  }
  const at::ScalarType type = accumulation_type(tokens);
  if (!counted.defined()) {
    return block_sums(tokens, block_size, type) / block_sums(tokens.new_ones({tokens.size(2), 1}), block_size, type);
  }
  const at::Tensor counts = counted.unsqueeze(1).unsqueeze(3);
  return block_sums(tokens.masked_fill(~counts, 0), block_size, type) / block_sums(counts, block_size, type);
}

// Under causality, a row's first query may not see the others, so it stands for them all. If it is padding, the row's
// blocks tie.
at::Tensor first_queries(const at::Tensor& query, const at::Tensor& real, int64_t block_size) {
  at::Tensor firsts = block_means(query.slice(2, 0, std::nullopt, block_size), {}, 1);
  if (!real.defined()) return firsts;
  return firsts.masked_fill(~real.slice(1, 0, std::nullopt, block_size).unsqueeze(1).unsqueeze(3), 0);
}

at::Tensor row_queries(const at::Tensor& query, const at::Tensor& real, int64_t block_size, bool is_causal) {
  if (is_causal) return first_queries(query, real, block_size);
  if (!real.defined()) return block_means(query, {}, block_size);
  // A row without a real token uses all its queries, since in cross-attention those are not padding.
  const at::Tensor is_empty = block_sums(real.unsqueeze(2), block_size, at::kInt) == 0;
  return block_means(query, real | is_empty.expand({-1, -1, block_size}).flatten(1).slice(1, 0, real.size(1)),
                     block_size);
}

at::Tensor keep_highest(const at::Tensor& scores, int64_t k, bool is_causal) {
  if constexpr (kWithCuda) {
    if (suits_kernels(scores)) return keep_highest_cuda(scores.contiguous(), k, is_causal);
  }
  const at::TensorOptions indices = scores.options().dtype(at::kLong);
  const at::Tensor columns = at::arange(scores.size(3), indices);
  // Without causality, every row lies past the last column.
  const at::Tensor rows = at::arange(scores.size(2), indices).unsqueeze(1) + (is_causal ? 0 : scores.size(3));
  const at::Tensor is_own = columns == rows;
  const at::Tensor ranks =
      scores.masked_fill(scores.isnan() | (columns >= rows), -std::numeric_limits<double>::infinity())
          .argsort(/*stable=*/true, /*dim=*/-1, /*descending=*/true)
          .argsort();
  return (((ranks + is_own.any(1, /*keepdim=*/true) < k) & (columns < rows)) | is_own).contiguous();
}

}  // namespace

at::Tensor empty_layout(const at::Tensor& query, const at::Tensor& key, int64_t block_size) {
  return query.new_empty_symint({query.sym_size(0), query.sym_size(1), count_blocks(query.sym_size(2), block_size),
                                 count_blocks(key.sym_size(2), block_size)},
                                at::kBool);
}

at::Tensor choose(const at::Tensor& query, const at::Tensor& key, const std::optional<at::Tensor>& real_keys,
                  int64_t block_size, int64_t k, bool is_causal, bool is_cross_attention) {
  if (std::min({query.size(0), query.size(1), query.size(2), key.size(2)}) == 0) {
    return empty_layout(query, key, block_size);
  }
  const at::Tensor real = real_keys.value_or(at::Tensor());
  const bool shares_padding = !is_cross_attention && query.size(2) == key.size(2);
  const at::Tensor rows = row_queries(query, shares_padding ? real : at::Tensor(), block_size, is_causal);
  const at::Tensor columns = block_means(key, real, block_size);
  // The query heads of a group are more rows of their key head's GEMM.
  const int64_t group_rows = rows.size(1) / key.size(1) * rows.size(2);
  const at::NoTF32Guard full_precision;
  const at::Tensor scores = rows.reshape({key.size(0), key.size(1), group_rows, key.size(3)}).matmul(columns.mT());
  return keep_highest(scores.reshape({rows.size(0), rows.size(1), rows.size(2), columns.size(2)}), k, is_causal);
}

}  // namespace heddle::backends::top_k
