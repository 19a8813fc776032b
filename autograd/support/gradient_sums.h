#pragma once

// A weight's gradient is as large as the weight. Autograd adds it to `weight.grad()` in a pass of its own, which a GEMM
// can do for nothing in its epilogue. A backward pass that does so hands autograd no gradient for that weight, so it
// may only where nobody could tell the difference.

#include <heddle/autograd/support/function.h>

#include <mutex>

namespace heddle::autograd {

/// The `grad()` of each weight that a backward pass may add to in place. It locks them, as autograd does.
class GradientSums {
 public:
  /// `candidates` are the numbers of the inputs whose gradients the operation can add to a sum.
  GradientSums(const Backward& state, const std::vector<size_t>& candidates);

  /// While a Loan lives, the nodes that this thread runs may add to these sums too. A node lends them to the backward
  /// pass that it runs inside itself, which cannot reach the weights' accumulators.
  class Loan {
   public:
    explicit Loan(const GradientSums& sums);
    Loan(const Loan&) = delete;
    Loan& operator=(const Loan&) = delete;
    ~Loan();

   private:
    const GradientSums* outer_;
  };

  [[nodiscard]] bool has_any() const;
  /// By input; undefined where autograd must get the gradient itself.
  [[nodiscard]] const Tensors& tensors() const { return sums_; }

 private:
  Tensors sums_;
  std::vector<std::unique_lock<std::mutex>> locks_;
};

}  // namespace heddle::autograd
