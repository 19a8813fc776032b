#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/where.h>
#include <heddle/backends/attention/aten/packing.h>

namespace heddle::backends {

Packing::Packing(const at::Tensor& starts, int64_t tokens, int64_t max_length) : tokens_(tokens) {
  const at::Tensor bounds = starts.to(at::kLong).clamp(0, tokens);
  const at::Tensor begins = bounds.slice(0, 0, -1);
  lengths_ = (bounds.slice(0, 1) - begins).clamp(0, max_length);
  const at::Tensor positions = at::arange(max_length, bounds.options());
  sources_ = at::where(positions < lengths_.unsqueeze(1), begins.unsqueeze(1) + positions, tokens);
}

at::Tensor Packing::pad(const at::Tensor& packed) const {
  const at::Tensor rows = packed[0].transpose(0, 1);
  std::vector<int64_t> one_row = rows.sizes().vec();
  one_row[0] = 1;
  const at::Tensor gathered = at::cat({rows, rows.new_zeros(one_row)}).index_select(0, sources_.flatten());
  return gathered.unflatten(0, sources_.sizes()).transpose(1, 2);
}

at::Tensor Packing::unpad(const at::Tensor& padded, double fill) const {
  const at::Tensor rows = padded.transpose(1, 2).flatten(0, 1);
  std::vector<int64_t> sizes = rows.sizes().vec();
  sizes[0] = tokens_ + 1;  // the last row takes the padding
  return rows.new_full(sizes, fill)
      .index_copy(0, sources_.flatten(), rows)
      .narrow(0, 0, tokens_)
      .transpose(0, 1)
      .unsqueeze(0);
}

PaddedCall::PaddedCall(const AttentionCall& packed)
    : queries(packed.query_starts, packed.query.size(2), packed.max_query_length.expect_int()),
      keys(packed.key_starts, packed.key.size(2), packed.max_key_length.expect_int()),
      call(packed) {
  call.query = queries.pad(packed.query);
  call.key = keys.pad(packed.key);
  call.value = keys.pad(packed.value);
  call.query_lengths = queries.lengths();
  call.key_lengths = keys.lengths().to(at::kInt);
  call.query_starts = call.key_starts = at::Tensor();
}

}  // namespace heddle::backends
