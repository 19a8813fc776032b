#include <ATen/FuncTorchTLS.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/functorch/DynamicLayer.h>
#include <c10/util/ScopeExit.h>
#include <heddle/autograd/saved/ledger.h>
#include <heddle/autograd/support/gradient_sums.h>
#include <heddle/autograd/support/next_nodes.h>
#include <heddle/autograd/support/operator_pair.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>
#include <map>

namespace heddle::autograd {
namespace {

// A node saves the name of its forward operator, since saved state holds no pointers.
std::map<std::string, const OperatorPair*>& pairs_by_name() {
  static std::map<std::string, const OperatorPair*> pairs;
  return pairs;
}

std::string listed(const std::vector<std::string>& arguments) { return c10::Join(", ", arguments); }

// From "Tensor? name" to "<start>name".
std::vector<std::string> renamed(std::vector<std::string> tensors, const std::string& start) {
  for (std::string& tensor : tensors) tensor.replace(0, tensor.find(' ') + 1, start);
  return tensors;
}

std::vector<std::string> inputs_of(const OperatorPair::Definition& definition) {
  std::vector<std::string> inputs = definition.arguments;
  inputs.resize(definition.inputs);
  return inputs;
}

bool is_tensor(const IValue& value) { return value.isTensor() && value.toTensor().defined(); }
bool requires_grad(const IValue& value) { return is_tensor(value) && value.toTensor().requires_grad(); }

Tensors tensors_of(std::span<const IValue> values) {
  Tensors tensors;
  tensors.reserve(values.size());
  for (const IValue& value : values) tensors.push_back(value.isTensor() ? value.toTensor() : at::Tensor());
  return tensors;
}

// Runs `function` under autograd, and returns the gradients of the `needed` arguments for its results' `incoming` ones.
Tensors vector_jacobian_product(const std::function<Tensors(const Stack&)>& function, Stack arguments,
                                const std::vector<bool>& needed, const Tensors& incoming) {
  const bool create_graph = at::GradMode::is_enabled();
  const at::AutoGradMode with_gradients(true);
  // Without aliases, a tensor that is given as several arguments would get the sum of their gradients for each.
  Tensors leaves;
  for (size_t i = 0; i < needed.size(); ++i) {
    if (!needed[i]) continue;
    leaves.push_back(arguments[i].toTensor().alias());
    if (!leaves.back().requires_grad()) leaves.back().requires_grad_();
    arguments[i] = leaves.back();
  }
  const Tensors results = function(arguments);
  Tensors roots;
  Tensors seeds;
  for (size_t i = 0; i < results.size(); ++i) {
    if (!incoming[i].defined() || !results[i].defined() || !results[i].requires_grad()) continue;
    roots.push_back(results[i]);
    seeds.push_back(incoming[i]);
  }
  Tensors gradients(needed.size());
  if (roots.empty() || leaves.empty()) return gradients;
  const Tensors found =
      torch::autograd::grad(roots, leaves, seeds, /*retain_graph=*/true, create_graph, /*allow_unused=*/true);
  for (size_t i = 0, next = 0; i < needed.size(); ++i) {
    if (needed[i]) gradients[i] = found[next++];
  }
  return gradients;
}

}  // namespace

/// The autograd Function of both operators. It is given a call that has already run.
struct OperatorPair::Passes {
  struct Record {
    const OperatorPair& pair;
    Pass pass;
    const Stack& arguments;
    const Stack& results;
    std::unique_ptr<at::functorch::FuncTorchTLSBase>& transforms;  ///< to be put back
  };

  static Tensors forward(Context& context, const Record& record) {
    at::functorch::functorchTLSAccessor() = std::move(record.transforms);
    const Definition& definition = record.pair.definition_;
    const bool is_forward = record.pass == Pass::kForward;
    Stack saved = is_forward ? definition.saved_part(record.arguments, record.results) : record.arguments;
    is_forward ? save_activations(context, tensors_of(saved)) : context.save_for_backward(tensors_of(saved));
    std::ranges::replace_if(saved, &IValue::isTensor, IValue());
    context.saved_data["constants"] = c10::ivalue::Tuple::create(std::move(saved));
    context.saved_data["operator"] = definition.forward_name;
    context.saved_data["is_forward"] = is_forward;
    if (const auto needs = is_forward ? definition.gradient_needs(record.arguments) : std::nullopt) {
      context.saved_data["gradient_needs"] = std::tuple(needs->floats, needs->row_sum);
    }
    return tensors_of(record.results);
  }

  /// Returns Shortcuts::float8.
  static std::vector<std::optional<backends::GradientNeeds>> float8_readers(const Backward& state) {
    std::vector<std::optional<backends::GradientNeeds>> readers(state.needed.size());
    if (!is_plain_backward_pass(state)) return readers;
    for (size_t input = 0; input < readers.size(); ++input) {
      const auto* const next = dynamic_cast<torch::autograd::CppNode<Function<Passes>>*>(sole_reader_of(state, input));
      if (next == nullptr || next->ctx_.saved_data.count("gradient_needs") == 0) continue;
      const auto [floats, row_sum] = next->ctx_.saved_data.at("gradient_needs").to<std::tuple<bool, bool>>();
      readers[input] = {floats, row_sum};
    }
    return readers;
  }

  static Tensors backward(const Backward& state) {
    if (std::ranges::none_of(state.incoming, &at::Tensor::defined)) return Tensors(state.needed.size());
    const auto& notes = state.context.saved_data;
    const OperatorPair& pair = *pairs_by_name().at(notes.at("operator").toStringRef());
    Stack arguments = notes.at("constants").toTupleRef().elements().vec();
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (state.saved[i].defined()) arguments[i] = state.saved[i];
    }
    if (!notes.at("is_forward").toBool()) {
      return vector_jacobian_product(std::bind_front(&OperatorPair::composed_backward, &pair), std::move(arguments),
                                     state.needed, state.incoming);
    }
    for (const at::Tensor& gradient : state.incoming) arguments.push_back(box(gradient));
    arguments.emplace_back(state.needed);
    if (needs_composition(arguments)) return pair.composed_backward(arguments);
    const GradientSums sums(state, pair.definition_.accumulated);
    const Shortcuts shortcuts{sums.tensors(), float8_readers(state)};
    if (sums.has_any() || std::ranges::any_of(shortcuts.float8, [](const auto& needs) { return needs.has_value(); })) {
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      return tensors_of(pair.definition_.backward_with_shortcuts(arguments, shortcuts));
    }
    pair.backward_.callBoxed(arguments);
    return tensors_of(arguments);
  }
};

OperatorPair::OperatorPair(Definition definition)
    : definition_(std::move(definition)),
      forward_(define(Pass::kForward, definition_.forward_name,
                      c10::str("(", listed(definition_.arguments), ") -> (",
                               listed(renamed(definition_.outputs, "Tensor ")), ")"))),
      backward_(define(Pass::kBackward, definition_.backward_name,
                       c10::str("(", listed(definition_.arguments), ", ", listed(definition_.outputs), ", ",
                                listed(renamed(definition_.outputs, "Tensor? grad_")), ", bool[] needed) -> (",
                                listed(renamed(inputs_of(definition_), "Tensor grad_")), ")"))) {
  pairs_by_name()[definition_.forward_name] = this;
}

c10::OperatorHandle OperatorPair::define(Pass pass, const std::string& name, const std::string& signature) {
  const auto kernel = [run = pass == Pass::kForward ? definition_.forward : definition_.backward](bool compute) {
    return as_kernel([=](const Stack& arguments) {
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      const NoAutocast no_autocast;
      return run(arguments, compute);
    });
  };
  library_.def((name + signature).c_str());
  library_.impl(name.c_str(), c10::DispatchKey::CompositeExplicitAutograd, kernel(true));
  library_.impl(name.c_str(), c10::DispatchKey::Meta, kernel(false));
  library_.impl(name.c_str(), c10::DispatchKey::Autograd,
                as_kernel(std::bind_front(&OperatorPair::run_and_record, this, pass)));
  return c10::Dispatcher::singleton().findSchemaOrThrow(("heddle::" + name).c_str(), "");
}

Stack OperatorPair::forward(Stack arguments) const {
  forward_.callBoxed(arguments);
  return arguments;
}

bool OperatorPair::needs_composition(const Stack& arguments) {
  using at::functorch::TransformType;
  const auto& transforms = at::functorch::getDynamicLayerStack();
  const auto count = [&](TransformType type) {
    return std::ranges::count(transforms, type, &at::functorch::DynamicLayer::key);
  };
  const auto has_tangent = [](const IValue& value) {
    return is_tensor(value) && value.toTensor()._fw_grad(/*level=*/0).defined();
  };
  return count(TransformType::Jvp) > 0 || count(TransformType::Grad) > 1 || std::ranges::any_of(arguments, has_tangent);
}

bool OperatorPair::is_under_budget() { return Ledger::recording() != nullptr; }

Stack OperatorPair::run_and_record(Pass pass, const Stack& arguments) const {
  const bool is_forward = pass == Pass::kForward;
  if (Ledger* const ledger = Ledger::recording(); ledger != nullptr && is_forward) ledger->make_room();
  Stack results = arguments;
  {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    (is_forward ? forward_ : backward_).callBoxed(results);
  }
  const auto inputs = std::span(arguments).first(is_forward ? definition_.inputs : arguments.size());
  if (!at::GradMode::is_enabled() || std::ranges::none_of(inputs, requires_grad)) return results;

  // LibTorch refuses C++ Functions inside torch.func, since it cannot know that they stay on one level of its
  // transforms. This one does: the call above has gone through the other levels. So they are hidden from that check.
  auto transforms = std::move(at::functorch::functorchTLSAccessor());
  const auto put_back_after_an_error = c10::make_scope_exit([&] {
    if (transforms) at::functorch::functorchTLSAccessor() = std::move(transforms);
  });
  const Tensors recorded =
      Function<Passes>::run(tensors_of(inputs), Passes::Record{*this, pass, arguments, results, transforms});
  return {recorded.begin(), recorded.end()};
}

// By default it recomputes the outputs from the inputs, so the saved outputs get no gradient of their own.
Tensors OperatorPair::composed_backward(const Stack& arguments) const {
  if (definition_.compose_backward != nullptr) return tensors_of(definition_.compose_backward(arguments));
  const auto needed = arguments.back().to<std::vector<bool>>();
  Tensors incoming = tensors_of(std::span(arguments).last(definition_.outputs.size() + 1));
  incoming.resize(definition_.outputs.size());
  return vector_jacobian_product([&](const Stack& aliases) { return tensors_of(definition_.compose(aliases)); },
                                 arguments, needed, incoming);
}

}  // namespace heddle::autograd
