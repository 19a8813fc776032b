#pragma once

#include <heddle/autograd/support/autocast.h>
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

  FusedOperation(const char* forward_name, const char* backward_name)
      : operators_({.forward_name = forward_name,
                    .backward_name = backward_name,
                    .inputs = schema_arguments<Inputs>(),
                    .settings = schema_arguments<Settings>(),
                    .outputs = schema_arguments<Outputs>(),
                    .visible_outputs = visible_outputs(),
                    .forward = forward,
                    .backward = backward,
                    .compose = compose,
                    .compose_backward = backends::HasComposedBackward<Op> ? compose_backward : nullptr,
                    .saved_part = saved_part}) {}

  /// Takes a call that has been checked, and cast as autocast asks.
  Outputs operator()(const Call& call) const {
    const NoAutocast no_autocast;
    Stack arguments;
    push_fields<Inputs, Settings>(arguments, call, call);
    if (!Op::is_fused(call) || OperatorPair::needs_composition(arguments)) return Op::compose(call);
    const Stack results = operators_.forward(std::move(arguments));
    return StackReader(results).read<Outputs>();
  }

 private:
  /// The backward operator's arguments.
  struct Backward {
    explicit Backward(const Stack& arguments) {
      StackReader reader(arguments);
      call = read_call(reader);
      outputs = reader.read<Outputs>();
      size_t output = 0;
      for_each_field(incoming, [&](at::Tensor& gradient) {
        if (output++ < Op::kVisibleOutputs) gradient = reader.read_tensor();
      });
      wanted = call;
      const c10::List<bool> needed = arguments.back().toBoolList();
      size_t place = 0;
      for_each_field(wanted, [&](at::Tensor& input) {
        if (!needed.get(place++)) input.reset();
      });
    }

    Call call;
    Outputs outputs;
    Outputs incoming;
    Inputs wanted;  ///< the inputs that need a gradient
  };

  static std::vector<std::string> visible_outputs() {
    std::vector<std::string> outputs = schema_arguments<Outputs>();
    outputs.resize(std::min(outputs.size(), Op::kVisibleOutputs));
    return outputs;
  }

  static Call read_call(StackReader& reader) { return {reader.read<Inputs>(), reader.read<Settings>()}; }

  // An absent result is an undefined tensor, not None, as in LibTorch's own operators.
  static Stack as_results(const auto& tensors) {
    Stack results;
    for_each_field(tensors, [&](const at::Tensor& tensor) { results.emplace_back(tensor); });
    return results;
  }

  static Stack forward(const Stack& arguments, bool compute) {
    StackReader reader(arguments);
    const Call call = read_call(reader);
    const Outputs outputs = Op::empty_outputs(call);
    if (compute) Op::forward(call, outputs);
    return as_results(outputs);
  }

  static Stack backward(const Stack& arguments, bool compute) {
    const Backward given(arguments);
    const Inputs gradients = Op::empty_gradients(given.wanted, given.incoming);
    if (compute) Op::backward(given.call, given.outputs, given.incoming, gradients);
    return as_results(gradients);
  }

  static Stack compose(const Stack& arguments) {
    StackReader reader(arguments);
    return as_results(Op::compose(read_call(reader)));
  }

  static Stack compose_backward([[maybe_unused]] const Stack& arguments) {
    if constexpr (backends::HasComposedBackward<Op>) {
      const Backward given(arguments);
      return as_results(Op::compose_backward(given.call, given.outputs, given.incoming, given.wanted));
    }
    return {};
  }

  static Stack saved_part(const Stack& arguments, const Stack& results) {
    StackReader reader(arguments);
    Call call = read_call(reader);
    auto outputs = StackReader(results).read<Outputs>();
    Op::forget_unread(call, outputs);
    Stack saved;
    push_fields<Inputs, Settings, Outputs>(saved, call, call, outputs);
    return saved;
  }

  OperatorPair operators_;
};

}  // namespace heddle::autograd
