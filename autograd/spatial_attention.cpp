#include <heddle/autograd/attention/arguments.h>
#include <heddle/autograd/attention/run.h>
#include <heddle/autograd/spatial_attention.h>
#include <heddle/autograd/support/autocast.h>
#include <heddle/core/attention/heads.h>

namespace heddle {
namespace autograd {
namespace {

void check_maps(const Checks& check, const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                int64_t num_heads) {
  for (const auto& [name, tensor] : {std::pair{"query", query}, {"key", key}, {"value", value}}) {
    check.floats(name, tensor);
    check(tensor.dim() >= 3, name, " must be [B, C, ...], but is ", tensor.sym_sizes());
  }
  check(key.sym_size(1) == query.sym_size(1) && (key.sym_size(0) == query.sym_size(0) || key.sym_size(0) == 1),
        "key must have the batch size (or 1) and the channels of query ", query.sym_sizes(), ", but is ",
        key.sym_sizes());
  check(value.sym_sizes() == key.sym_sizes(), "value must have the shape of key ", key.sym_sizes(), ", but is ",
        value.sym_sizes());
  check(num_heads > 0 && query.sym_size(1) % num_heads == 0, "num_heads must divide query's ", query.sym_size(1),
        " channels, but is ", num_heads);
}

}  // namespace
}  // namespace autograd

at::Tensor spatial_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value, int64_t num_heads,
                             const std::optional<at::Tensor>& mask, const SpatialAttentionFuncOptions& options) {
  const autograd::Checks check("spatial_attention");
  autograd::check_maps(check, query, key, value, num_heads);
  const auto heads = [&](const at::Tensor& map) {
    return split_heads(autograd::autocast(map).flatten(2).mT(), num_heads);
  };
  AttentionCall call =
      autograd::check_merged_heads(check, heads(query), heads(key), heads(value), mask.value_or(at::Tensor()),
                                   options.shared(), /*enable_gqa=*/false);
  const bool is_channels_last = query.sym_stride(1) == 1 && query.sym_size(1) > 1;
  call.returns_channels_first = !is_channels_last;
  const at::Tensor output = autograd::run_attention(check, call).output;
  // Only a backend that allocates its own result makes either of these a copy.
  const at::Tensor map =
      is_channels_last ? merge_heads(output).contiguous().mT() : output.mT().contiguous().flatten(1, 2);
  return map.unflatten_symint(2, query.sym_sizes().slice(2));
}

}  // namespace heddle
