#include <heddle/backends/attention/aten/region.h>

namespace heddle::backends {
namespace {

at::Tensor keys_of(const Region& region, const at::Tensor& tensor, int64_t axis) {
  return region.is_gathered() ? tensor.index_select(axis, region.gathered_keys) : region.keys.of(tensor, axis);
}

void add_to_keys(const Region& region, const at::Tensor& tensor, int64_t axis, const at::Tensor& addend,
                 double factor) {
  if (region.is_gathered()) {
    tensor.index_add_(axis, region.gathered_keys, addend, factor);
  } else {
    region.keys.of(tensor, axis).add_(addend, factor);
  }
}

at::Tensor score_rows(const Region& region, at::Tensor tensor) {
  for (const auto& [span, axis] : {std::pair{region.batch, 0}, {region.heads, 1}, {region.queries, 2}}) {
    if (tensor.size(axis) != 1) tensor = span.of(tensor, axis);
  }
  return tensor;
}

}  // namespace

Region Region::whole(const AttentionCall& call) {
  const at::IntArrayRef sizes = call.query.sizes();
  return {{0, sizes[0]}, {0, sizes[1]}, {0, call.key.size(1)}, {0, sizes[2]}, {0, call.key.size(2)}};
}

at::Tensor Region::query_rows(const at::Tensor& tensor) const {
  return queries.of(heads.of(batch.of(tensor, 0), 1), 2);
}

at::Tensor Region::key_rows(const at::Tensor& tensor) const {
  return keys_of(*this, key_heads.of(batch.of(tensor, 0), 1), 2);
}

at::Tensor Region::scores(const at::Tensor& tensor) const {
  const at::Tensor rows = score_rows(*this, tensor);
  return tensor.size(3) == 1 ? rows : keys_of(*this, rows, 3);
}

void Region::add_to_key_rows(const at::Tensor& tensor, const at::Tensor& addend, double factor) const {
  add_to_keys(*this, key_heads.of(batch.of(tensor, 0), 1), 2, addend, factor);
}

void Region::add_to_scores(const at::Tensor& tensor, const at::Tensor& addend) const {
  add_to_keys(*this, score_rows(*this, tensor), 3, addend, 1);
}

}  // namespace heddle::backends
