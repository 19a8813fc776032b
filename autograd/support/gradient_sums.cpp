#include <ATen/TensorSubclassLikeUtils.h>
#include <heddle/autograd/support/gradient_sums.h>
#include <heddle/autograd/support/next_nodes.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>

namespace heddle::autograd {
namespace {

using torch::autograd::AccumulateGrad;
using torch::autograd::Node;

thread_local const GradientSums* lent_sums = nullptr;

bool is_lent(const at::Tensor& sum) {
  const auto is_it = [&](const at::Tensor& lent) { return lent.is_same(sum); };
  return lent_sums != nullptr && sum.defined() && std::ranges::any_of(lent_sums->tensors(), is_it);
}

/// Reaches the mutex under which a node runs, which threads that share a parameter rely on.
struct NodeMutex : Node {
  static std::mutex& of(Node& node) { return node.*&NodeMutex::mutex_; }
};

// `torch::autograd::grad` returns a leaf's gradient, and does not run its accumulator.
bool will_run(AccumulateGrad& accumulator) {
  const auto* const plan = torch::autograd::get_current_graph_task_exec_info();
  if (plan == nullptr) return false;
  const auto entry = plan->find(&accumulator);
  return plan->empty() || (entry != plan->end() && entry->second.needed_ && !entry->second.captures_);
}

// A hook after the accumulator node, such as DataParallel's, runs without a gradient too, and reads the sum.
bool has_hooks_that_need_the_gradient(AccumulateGrad& accumulator) {
  return !accumulator.tensor_pre_hooks().empty() || !accumulator.pre_hooks().empty() ||
         accumulator.tensor_post_acc_grad_hooks() != nullptr;
}

bool suits_a_gemm(const at::Tensor& sum, const at::Tensor& weight) {
  return sum.defined() && !at::isTensorSubclassLike(sum) && sum.layout() == at::kStrided && sum.is_contiguous() &&
         !sum.requires_grad() && sum.sizes() == weight.sizes() && sum.scalar_type() == weight.scalar_type() &&
         sum.device() == weight.device();
}

}  // namespace

GradientSums::GradientSums(const Backward& state, const std::vector<size_t>& candidates) : sums_(state.needed.size()) {
  if (candidates.empty() || !is_plain_backward_pass(state)) return;
  for (const size_t input : candidates) {
    if (!state.needed[input]) continue;
    auto* const accumulator = dynamic_cast<AccumulateGrad*>(state.node->next_edge(state.edges[input]).function.get());
    if (accumulator != nullptr && is_lent(accumulator->variable.grad())) {
      sums_[input] = accumulator->variable.grad();
      continue;
    }
    // Autograd orders two streams only where a gradient passes between them.
    if (accumulator == nullptr || accumulator->stream() != state.node->stream() || !will_run(*accumulator) ||
        has_hooks_that_need_the_gradient(*accumulator)) {
      continue;
    }
    std::mutex& mutex = NodeMutex::of(*accumulator);
    if (std::ranges::any_of(locks_, [&](const auto& held) { return held.mutex() == &mutex; })) continue;
    std::unique_lock lock(mutex, std::try_to_lock);
    if (!lock || !suits_a_gemm(accumulator->variable.grad(), accumulator->variable)) continue;
    sums_[input] = accumulator->variable.grad();
    torch::autograd::impl::bump_version(sums_[input]);
    locks_.push_back(std::move(lock));
  }
}

bool GradientSums::has_any() const { return std::ranges::any_of(sums_, &at::Tensor::defined); }

GradientSums::Loan::Loan(const GradientSums& sums) : outer_(std::exchange(lent_sums, &sums)) {}
GradientSums::Loan::~Loan() { lent_sums = outer_; }

}  // namespace heddle::autograd
