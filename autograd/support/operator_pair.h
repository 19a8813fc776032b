#pragma once

// The part of FusedOperation that does not depend on the operation's types: two operators, and their autograd node.
//
//   forward(inputs..., settings...) -> outputs...
//   backward(inputs..., settings..., outputs..., gradients of the outputs..., needed) -> gradients of the inputs...
//
// Both return new tensors and change none, and autograd records them at the dispatcher's Autograd key, as it does
// LibTorch's own operators. That is what selective checkpointing, torch.compile and torch.func rely on. The backward
// operator is recorded too, so `create_graph` costs nothing until a second derivative is really taken.
//
// Only a backward pass that takes one of the Shortcuts goes round the dispatcher.

#include <ATen/core/dispatch/Dispatcher.h>
#include <heddle/autograd/support/boxing.h>
#include <heddle/backends/linear/float8_gradient.h>

#include <optional>
#include <string>
#include <vector>

namespace heddle::autograd {

/// How a backward pass hands over its gradients faster than autograd would. Each list is by input.
struct Shortcuts {
  std::vector<at::Tensor> sums;  ///< a weight's `grad()` to add to in place (gradient_sums.h), or undefined
  std::vector<std::optional<backends::GradientNeeds>> float8;  ///< set where only a layer in FP8 reads the gradient
};

class OperatorPair {
 public:
  struct Definition {
    std::string forward_name;
    std::string backward_name;
    std::vector<std::string> arguments;  ///< the forward operator's, as in its schema
    std::vector<std::string> outputs;
    size_t inputs;                    ///< how many leading arguments can have a gradient
    std::vector<size_t> accumulated;  ///< the inputs whose gradients the operation can add to a sum

    /// `forward` and `backward` map an operator's arguments to its results. Without `compute` they only allocate.
    Stack (*forward)(const Stack&, bool compute);
    Stack (*backward)(const Stack&, bool compute);
    Stack (*backward_with_shortcuts)(const Stack&, const Shortcuts&);
    /// Maps the forward operator's arguments to its GradientNeeds, if it quantizes its first output's gradient.
    std::optional<backends::GradientNeeds> (*gradient_needs)(const Stack&);
    /// The two operators in differentiable ATen. `compose_backward` is optional.
    Stack (*compose)(const Stack&);
    Stack (*compose_backward)(const Stack&);
    /// Returns what backward reads of the forward operator's arguments and results, in one list.
    Stack (*saved_part)(const Stack& arguments, const Stack& results);
  };

  explicit OperatorPair(Definition definition);

  [[nodiscard]] Stack forward(Stack arguments) const;

  /// Whether a call must go through its composition, because forward-mode or nested derivatives are being taken.
  static bool needs_composition(const Stack& arguments);
  /// Whether this thread's nodes save their tensors under an ActivationBudget.
  static bool is_under_budget();

 private:
  enum class Pass : uint8_t { kForward, kBackward };
  struct Passes;

  c10::OperatorHandle define(Pass pass, const std::string& name, const std::string& signature);
  /// The kernel at the Autograd key.
  [[nodiscard]] Stack run_and_record(Pass pass, const Stack& arguments) const;
  /// The backward operator in differentiable ATen.
  [[nodiscard]] std::vector<at::Tensor> composed_backward(const Stack& arguments) const;

  Definition definition_;
  torch::Library library_{torch::Library::FRAGMENT, "heddle", std::nullopt, __FILE__, __LINE__};
  c10::OperatorHandle forward_;
  c10::OperatorHandle backward_;
};

}  // namespace heddle::autograd
