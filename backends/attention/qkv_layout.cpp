#include <heddle/backends/attention/qkv_layout.h>

#include <numeric>

namespace heddle::backends {

// Each tensor is split once, so that autograd joins the parts' gradients in one pass.
QkvHeads QkvLayout::split(const at::Tensor& of_input, const at::Tensor& of_memory) const {
  std::vector<at::Tensor> parts;
  const auto add_parts = [&](const at::Tensor& packed, const std::vector<int64_t>& widths) {
    const int64_t total = std::reduce(widths.begin(), widths.end());
    const at::Tensor all = packed.unflatten_symint(2, {total, packed.sym_size(2) / total});
    for (const at::Tensor& part : widths.size() > 1 ? all.split_with_sizes(widths, 2) : std::vector{all}) {
      parts.push_back(part.transpose(1, 2));
    }
  };
  std::vector<int64_t> widths(1 + key_parts, key_heads);
  widths[0] = query_width();
  const auto of_keys = of_memory.defined() ? widths.begin() + 1 : widths.end();
  add_parts(of_input, std::vector(widths.begin(), of_keys));
  if (of_memory.defined()) add_parts(of_memory, std::vector(of_keys, widths.end()));

  QkvHeads views{parts[0]};
  if (key_parts > 0) std::tie(views.key, views.value) = std::tie(parts[1], parts.back());
  if (!is_gated) return views;
  const std::vector<at::Tensor> query_and_gate = parts[0].unflatten(1, {heads, 2}).unbind(2);
  return {query_and_gate[0], views.key, views.value, query_and_gate[1]};
}

}  // namespace heddle::backends
