#pragma once

// What our autograd Functions share.

#include <ATen/core/Tensor.h>
#include <heddle/autograd/support/autocast.h>
#include <torch/csrc/autograd/custom_function.h>

#include <functional>
#include <vector>

namespace heddle::autograd {

using Tensors = torch::autograd::variable_list;
using Context = torch::autograd::AutogradContext;

/// What a backward pass is given.
struct Backward {
  const Context& context;
  Tensors saved;             ///< what forward saved
  std::vector<bool> needed;  ///< by input
  Tensors incoming;          ///< by output; undefined where no loss reads it
  /// The node that autograd's engine is running. It is null when something else calls, as compiled autograd does.
  torch::autograd::Node* node = nullptr;
  std::vector<size_t> edges;  ///< by input: the number of its edge from `node`, if it is defined
};

/// `save_for_backward`, under this thread's ActivationBudget if it has one.
void save_activations(Context& context, const Tensors& tensors);

/// Returns what a forward pass has saved, in either way.
Tensors saved_in(const Context& context);

/// Which tensors of a list are defined.
class Presence {
 public:
  explicit Presence(const Tensors& tensors);
  explicit Presence(const c10::IValue& saved) : defined_(saved.to<std::vector<bool>>()) {}

  [[nodiscard]] const std::vector<bool>& defined() const { return defined_; }
  /// Returns the entries at the defined places.
  [[nodiscard]] Tensors compact(const Tensors& all) const;
  [[nodiscard]] Tensors spread(const Tensors& compacted) const;

 private:
  std::vector<bool> defined_;
};

/// A torch::autograd::Function whose inputs and outputs are fixed lists in which some may be undefined, which
/// LibTorch's does not allow. `Passes` has two static functions:
///
///   Tensors forward(Context&, const Call&);
///   Tensors backward(const Backward&);       // runs without autocast; returns a gradient or undefined for each input
template <typename Passes>
class Function : public torch::autograd::Function<Function<Passes>> {
 public:
  template <typename Call>
  static Tensors run(const Tensors& inputs, const Call& call) {
    const Presence present(inputs);
    Presence returned(Tensors{});
    const std::function<Tensors(Context&)> body = [&](Context& context) {
      const Tensors outputs = Passes::forward(context, call);
      returned = Presence(outputs);
      context.saved_data["inputs"] = present.defined();
      context.saved_data["outputs"] = returned.defined();
      context.set_materialize_grads(false);
      return returned.compact(outputs);
    };
    const Tensors outputs = Function::apply(at::TensorList(present.compact(inputs)), body);
    return returned.spread(outputs);
  }

  static Tensors forward(Context* context, at::TensorList /*inputs*/, const std::function<Tensors(Context&)>& body) {
    return body(*context);
  }

  static Tensors backward(Context* context, const Tensors& incoming) {
    const NoAutocast no_autocast;
    const Presence present(context->saved_data["inputs"]);
    Backward state{*context, saved_in(*context), {}, Presence(context->saved_data["outputs"]).spread(incoming)};
    size_t edge = 0;
    for (const bool defined : present.defined()) {
      state.edges.push_back(edge);
      state.needed.push_back(defined && context->needs_input_grad(edge++));
    }
    auto* const running = dynamic_cast<torch::autograd::CppNode<Function>*>(torch::autograd::get_current_node().get());
    if (running != nullptr && &running->ctx_ == context) state.node = running;
    Tensors gradients = present.compact(Passes::backward(state));
    gradients.emplace_back();  // for `body`
    return gradients;
  }
};

}  // namespace heddle::autograd
