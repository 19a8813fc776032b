#include <ATen/TensorSubclassLikeUtils.h>
#include <heddle/autograd/support/next_nodes.h>
#include <torch/csrc/autograd/anomaly_mode.h>

#include <algorithm>

namespace heddle::autograd {
namespace {

bool has_any_hook(torch::autograd::Node& node) {
  return !node.tensor_pre_hooks().empty() || !node.retains_grad_hooks().empty() || !node.pre_hooks().empty() ||
         !node.post_hooks().empty();
}

}  // namespace

bool is_plain_backward_pass(const Backward& state) {
  const auto is_traced = [](const at::Tensor& tensor) { return tensor.defined() && at::isTensorSubclassLike(tensor); };
  return state.node != nullptr && !at::GradMode::is_enabled() && state.node->post_hooks().empty() &&
         std::ranges::none_of(state.incoming, is_traced) && std::ranges::none_of(state.saved, is_traced);
}

// Every edge to a node owns it. So do the node's living outputs, and a call of `torch::autograd::grad` that asks for
// the gradient of one. Anomaly mode reads every gradient.
torch::autograd::Node* sole_reader_of(const Backward& state, size_t input) {
  if (!state.needed[input] || torch::autograd::AnomalyMode::is_enabled()) return nullptr;
  const auto& [next, output] = state.node->next_edge(state.edges[input]);
  const at::Tensor& saved = state.saved[input];
  const int own_references = saved.defined() && saved.grad_fn() == next ? 2 : 1;
  const bool is_alone = output == 0 && next.use_count() == own_references && !has_any_hook(*next);
  return is_alone && next->stream() == state.node->stream() ? next.get() : nullptr;
}

}  // namespace heddle::autograd
