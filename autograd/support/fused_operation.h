#pragma once

#include <heddle/autograd/support/autocast.h>
#include <heddle/autograd/support/dry_run.h>
#include <heddle/autograd/support/operator_pair.h>
#include <heddle/backends/runtime/operation.h>

namespace heddle::autograd {

/// Makes a differentiable function of an operation's struct (see backends/runtime/operation.h). Its two operators have
/// the struct's members for arguments, so a new member needs no change here. Define it at namespace scope:
///
///   const FusedOperation<backends::Norm> kNorm("_norm_forward", "_norm_backward");
template <typename Op>
class FusedOperation {
 public:
  using Inputs = Op::Inputs;
  using Settings = Op::Settings;
  using Outputs = Op::Outputs;
  using Call = Op::Call;

  /// Offers to recompute a call's results under an ActivationBudget (see autograd/saved/recipes.h).
  using Offer = void (*)(const Call&, const Outputs&);

  FusedOperation(const char* forward_name, const char* backward_name, Offer offer = nullptr)
      : offer_(offer),
        operators_({.forward_name = forward_name,
                    .backward_name = backward_name,
                    .arguments = schema_arguments<Inputs, Settings>(),
                    .outputs = schema_arguments<Outputs>(),
                    .inputs = count_inputs(),
                    .accumulated = accumulated_inputs(),
                    .forward = forward,
                    .backward = backward,
                    .backward_with_shortcuts = backward_with_shortcuts,
                    .gradient_needs = gradient_needs,
                    .compose = compose,
                    .compose_backward = backends::HasComposedBackward<Op> ? compose_backward : nullptr,
                    .saved_part = saved_part}) {}

  /// Takes a call that has been checked, and cast as autocast asks.
  Outputs operator()(const Call& call) const {
    const NoAutocast no_autocast;
    Stack arguments;
    push_fields<Inputs, Settings>(arguments, call, call);
    const bool is_fused = Op::is_fused(call) || is_dry_run_for_gpu();
    if (!is_fused || OperatorPair::needs_composition(arguments)) return Op::compose(call);
    Outputs outputs = read_outputs(operators_.forward(std::move(arguments)));
    if (offer_ != nullptr && OperatorPair::is_under_budget()) offer_(call, outputs);
    return outputs;
  }

 private:
  /// The backward operator's arguments.
  struct Backward {
    explicit Backward(const Stack& arguments) {
      StackReader reader(arguments);
      reader.read<Inputs, Settings>(call, call);
      reader.read(outputs, incoming);
      wanted = call;
      const c10::List<bool> needed = arguments.back().toBoolList();
      size_t place = 0;
      backends::for_each_tensor(wanted, [&](at::Tensor& input) {
        if (!needed.get(place++)) input.reset();
      });
    }

    Call call;
    Outputs outputs;
    Outputs incoming;
    Inputs wanted;  ///< the inputs that need a gradient
  };

  static std::vector<at::Tensor*> tensors_in(Inputs& inputs) {
    std::vector<at::Tensor*> tensors;
    backends::for_each_tensor(inputs, [&](at::Tensor& tensor) { tensors.push_back(&tensor); });
    return tensors;
  }

  static size_t count_inputs() {
    Inputs inputs;
    return tensors_in(inputs).size();
  }

  static std::vector<size_t> accumulated_inputs() {
    std::vector<size_t> places;
    if constexpr (backends::AccumulatesGradients<Op>) {
      Inputs inputs;
      const std::vector<at::Tensor*> all = tensors_in(inputs);
      for (at::Tensor* weight : Op::accumulated(inputs)) places.push_back(std::ranges::find(all, weight) - all.begin());
    }
    return places;
  }

  static Call read_call(const Stack& arguments) {
    Call call;
    StackReader(arguments).read<Inputs, Settings>(call, call);
    return call;
  }

  static Outputs read_outputs(const Stack& results) {
    Outputs outputs;
    StackReader(results).read(outputs);
    return outputs;
  }

  // An absent result is an undefined tensor, not None, as in LibTorch's own operators.
  static Stack as_results(const auto& tensors) {
    Stack results;
    backends::for_each_tensor(tensors, [&](const at::Tensor& tensor) { results.emplace_back(tensor); });
    return results;
  }

  static Stack forward(const Stack& arguments, bool compute) {
    const Call call = read_call(arguments);
    return as_results(compute ? run_forward<Op>(call) : Op::empty_outputs(call));
  }

  static void run_backward(const Backward& given, const Inputs& gradients, const auto&... addends) {
    if (is_dry_run()) return touch_workspace<Op>(given.call, given.incoming);
    Op::backward(given.call, given.outputs, given.incoming, gradients, addends...);
  }

  static Stack backward(const Stack& arguments, bool compute) {
    const Backward given(arguments);
    const Inputs gradients = Op::empty_gradients(given.wanted, given.incoming);
    if (compute) run_backward(given, gradients);
    return as_results(gradients);
  }

  static Stack backward_with_shortcuts(const Stack& arguments, const Shortcuts& shortcuts) {
    Backward given(arguments);
    const auto for_each_sum = [&](Inputs& inputs, auto visit) {
      const std::vector<at::Tensor*> tensors = tensors_in(inputs);
      for (size_t place = 0; place < tensors.size(); ++place) {
        if (shortcuts.sums[place].defined()) visit(*tensors[place], shortcuts.sums[place]);
      }
    };
    for_each_sum(given.wanted, [](at::Tensor& input, const at::Tensor& /*sum*/) { input.reset(); });
    Inputs gradients = Op::empty_gradients(given.wanted, given.incoming);
    auto needs = shortcuts.float8.begin();
    backends::for_each_tensor(gradients, [&](const at::Tensor& gradient) {
      if (const auto& own = *needs++; own && gradient.defined()) backends::Float8Gradient::request(gradient, *own);
    });
    Stack results = as_results(gradients);
    if constexpr (backends::AccumulatesGradients<Op>) {
      const auto assign = [](at::Tensor& tensor, const at::Tensor& sum) { tensor = sum; };
      Inputs addends;
      for_each_sum(gradients, assign);
      for_each_sum(addends, assign);
      run_backward(given, gradients, addends);
    } else {
      run_backward(given, gradients);
    }
    return results;
  }

  static std::optional<backends::GradientNeeds> gradient_needs([[maybe_unused]] const Stack& arguments) {
    if constexpr (backends::QuantizesGradient<Op>) return Op::gradient_needs(read_call(arguments));
    return std::nullopt;
  }

  static Stack compose(const Stack& arguments) { return as_results(Op::compose(read_call(arguments))); }

  static Stack compose_backward([[maybe_unused]] const Stack& arguments) {
    if constexpr (backends::HasComposedBackward<Op>) {
      const Backward given(arguments);
      return as_results(Op::compose_backward(given.call, given.outputs, given.incoming, given.wanted));
    }
    return {};
  }

  static Stack saved_part(const Stack& arguments, const Stack& results) {
    Call call = read_call(arguments);
    Outputs outputs = read_outputs(results);
    Op::forget_unread(call, outputs);
    Stack saved;
    push_fields<Inputs, Settings>(saved, call, call);
    push_fields(saved, outputs);
    return saved;
  }

  Offer offer_;
  OperatorPair operators_;
};

}  // namespace heddle::autograd
