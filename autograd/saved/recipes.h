#pragma once

// How the backward pass can get an operation's results again, so that the ledger (ledger.h) may drop them. Each
// `offer_` function is a FusedOperation's third argument. The results of an operation that has none are only offloaded.

#include <heddle/autograd/saved/ledger.h>
#include <heddle/autograd/support/dry_run.h>
#include <heddle/backends/linear/linear.h>
#include <heddle/backends/norm/norm.h>

namespace heddle::autograd {

/// Says that `Op` gives each of `outputs` that is defined for this call, whichever operation has really made them.
template <typename Op, Cost kCost>
void offer_results(const typename Op::Call& call, const typename Op::Outputs& outputs) {
  const auto for_each_argument = [](Op::Call& of, auto visit) {
    backends::for_each_tensor(static_cast<Op::Inputs&>(of), visit);
    backends::for_each_tensor(static_cast<Op::Settings&>(of), visit);
  };
  const auto listed = [](const Op::Outputs& all) {
    std::vector<at::Tensor> tensors;
    backends::for_each_tensor(all, [&](const at::Tensor& tensor) { tensors.push_back(tensor); });
    return tensors;
  };
  // The recipe holds the call without its tensors.
  typename Op::Call bare = call;
  std::vector<at::Tensor> arguments;
  for_each_argument(bare, [&](at::Tensor& tensor) { arguments.push_back(std::exchange(tensor, {})); });
  Ledger::current()->offer(kCost, arguments, listed(outputs), [=](const std::vector<at::Tensor>& restored) {
    typename Op::Call filled = bare;
    auto next = restored.begin();
    for_each_argument(filled, [&](at::Tensor& tensor) { tensor = *next++; });
    return listed(run_forward<Op>(filled));
  });
}

/// For an operation that takes one pass over memory.
template <typename Op>
void offer_elementwise(const typename Op::Call& call, const typename Op::Outputs& outputs) {
  offer_results<Op, Cost::kElementwise>(call, outputs);
}

/// Offers a norm's output, in every form. Its statistics are too small to be worth a pass.
void offer_norm(const backends::Norm::Call& call, const backends::Norm::Outputs& outputs);

/// Returns a layer as its recipe runs it. One that reads floats anyway quantizes those, and needs no copies restored.
backends::Linear::Layer as_recomputed(backends::Linear::Layer layer);

/// Offers a layer's copies of its master weights, as casts.
void offer_weight_copies(const backends::Linear::Layer& layer, const backends::Linear::Outputs& outputs);

/// Returns those of a layer's outputs that are worth running its GEMM again. LoRA's small product is not.
backends::Linear::Outputs worth_a_gemm(const backends::Linear::Outputs& outputs);

/// Offers a layer's copies of its weights, and what is worth a GEMM.
void offer_linear(const backends::Linear::Call& call, const backends::Linear::Outputs& outputs);

}  // namespace heddle::autograd
