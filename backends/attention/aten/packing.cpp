#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/where.h>
#include <heddle/backends/attention/aten/packing.h>

namespace heddle::backends {

Packing::Packing(const at::Tensor& starts, const c10::SymInt& tokens, const c10::SymInt& max_length) : tokens_(tokens) {
  const at::Tensor bounds = starts.to(at::kLong).clamp(0, tokens);
  const at::Tensor begins = bounds.slice(0, 0, -1);
  lengths_ = (bounds.slice(0, 1) - begins).clamp(0, max_length);
  const at::Tensor positions = at::arange(max_length, bounds.options());
  sources_ = at::where(positions < lengths_.unsqueeze(1), begins.unsqueeze(1) + positions, tokens);
}

at::Tensor Packing::pad(const at::Tensor& packed) const {
  const at::Tensor rows = packed[0].transpose(0, 1);
  std::vector<c10::SymInt> one_row = rows.sym_sizes().vec();
  one_row[0] = 1;
  const at::Tensor gathered = at::cat({rows, rows.new_zeros_symint(one_row)}).index_select(0, sources_.flatten());
  return gathered.unflatten_symint(0, sources_.sym_sizes()).transpose(1, 2);
}

at::Tensor Packing::unpad(const at::Tensor& padded, double fill) const {
  const at::Tensor rows = padded.transpose(1, 2).flatten(0, 1);
  std::vector<c10::SymInt> sizes = rows.sym_sizes().vec();
  sizes[0] = tokens_ + 1;  // the last row takes the padding
  return rows.new_full_symint(sizes, fill)
      .index_copy(0, sources_.flatten(), rows)
      .narrow_symint(0, 0, tokens_)
      .transpose(0, 1)
      .unsqueeze(0);
}

PaddedCall::PaddedCall(const AttentionCall& packed)
    : queries(packed.query_starts, packed.query.sym_size(2), packed.max_query_length),
      keys(packed.key_starts, packed.key.sym_size(2), packed.max_key_length),
      call(packed) {
  call.query = queries.pad(packed.query);
  call.key = keys.pad(packed.key);
  call.value = keys.pad(packed.value);
  call.query_lengths = queries.lengths();
  call.key_lengths = keys.lengths().to(at::kInt);
  call.query_starts = call.key_starts = at::Tensor();
}

at::Tensor nan_if_lengths_are_bad(const AttentionCall& packed) {
  const auto are_bad = [](const at::Tensor& starts, const at::Tensor& tokens, const c10::SymInt& longest) {
    const at::Tensor lengths = starts.to(at::kLong).diff();
    return (starts[0] != 0) | (starts[-1] > tokens.sym_size(2)) | ((lengths < 0) | (lengths > longest)).any();
  };
  const at::Tensor is_bad = are_bad(packed.query_starts, packed.query, packed.max_query_length) |
                            are_bad(packed.key_starts, packed.key, packed.max_key_length);
  return at::where(is_bad, NAN, 0).to(packed.query.scalar_type());
}

}  // namespace heddle::backends
