#include <ATen/SequenceNumber.h>
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <heddle/autograd/support/autocast.h>
#include <heddle/autograd/support/function.h>
#include <heddle/autograd/support/gradient_sums.h>
#include <heddle/training/activation_checkpoint.h>
#include <heddle/training/support/random_state.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <numeric>
#include <span>
#include <unordered_set>

namespace heddle {
namespace {

using autograd::Presence;
using autograd::Tensors;

/// What a function reads besides its inputs: the generators' states and autocast's.
class Conditions {
 public:
  explicit Conditions(std::vector<at::Device> devices)
      : devices_(std::move(devices)), keys_(c10::impl::tls_local_dispatch_key_set()) {
    for (const at::Device device : devices_) {
      random_states_.push_back(training::random_state(device));
      autocast_types_.push_back(at::autocast::get_autocast_dtype(device.type()));
    }
  }

  [[nodiscard]] Conditions now() const { return Conditions(devices_); }

  void restore() const {
    c10::impl::_force_tls_local_dispatch_key_set(keys_);
    autograd::set_uses_float8(uses_float8_);
    for (size_t i = 0; i < devices_.size(); ++i) {
      training::set_random_state(devices_[i], random_states_[i]);
      at::autocast::set_autocast_dtype(devices_[i].type(), autocast_types_[i]);
    }
  }

 private:
  std::vector<at::Device> devices_;
  c10::impl::LocalDispatchKeySet keys_;
  bool uses_float8_ = autograd::uses_float8();
  Tensors random_states_;
  std::vector<at::ScalarType> autocast_types_;
};

struct Replay : torch::CustomClassHolder {
  Replay(TensorFunction body, const Tensors& inputs)
      : function(std::move(body)), input_count(inputs.size()), conditions(devices_of(inputs)) {}

  static std::vector<at::Device> devices_of(const Tensors& inputs) {
    std::vector<at::Device> devices{at::kCPU};
    for (const at::Tensor& input : inputs) {
      if (input.defined() && input.is_cuda() && std::ranges::count(devices, input.device()) == 0) {
        devices.push_back(input.device());
      }
    }
    return devices;
  }

  /// Runs the function on the leading `tensors`, which become leaves, so that its graph ends there.
  Tensors run(Tensors& tensors) const {
    for (at::Tensor& input : std::span(tensors).first(input_count)) {
      if (input.requires_grad()) input = input.detach().requires_grad_();
    }
    const at::AutoGradMode with_graph(true);
    // A cached cast of a weight would tie this graph to another.
    const auto restore_cache = c10::make_scope_exit(
        [was = at::autocast::is_autocast_cache_enabled()] { at::autocast::set_autocast_cache_enabled(was); });
    at::autocast::set_autocast_cache_enabled(false);
    return function({tensors.begin(), tensors.begin() + static_cast<ptrdiff_t>(input_count)});
  }

  TensorFunction function;
  size_t input_count;
  Conditions conditions;
};

// The leaves of the outputs' graph, but for `inputs`. Its nodes are numbered from `first_node`.
Tensors parameters_of(const Tensors& outputs, const Tensors& inputs, uint64_t first_node) {
  std::vector<torch::autograd::Edge> pending;
  for (const at::Tensor& output : outputs) {
    if (output.requires_grad()) pending.push_back(torch::autograd::impl::gradient_edge(output));
  }
  std::unordered_set<const torch::autograd::Node*> seen{nullptr};
  Tensors parameters;
  for (size_t next = 0; next < pending.size(); ++next) {
    const torch::autograd::Node* node = pending[next].function.get();
    if (!seen.insert(node).second) continue;
    if (const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(node)) {
      const bool is_input =
          std::ranges::any_of(inputs, [&](const at::Tensor& input) { return input.is_same(leaf->variable); });
      if (!is_input) parameters.push_back(leaf->variable);
      continue;
    }
    TORCH_CHECK_VALUE(node->sequence_nr() >= first_node, "checkpoint_activations: the function uses a result of ",
                      node->name(), " that was computed outside it; pass that tensor as an input");
    pending.insert(pending.end(), node->next_edges().begin(), node->next_edges().end());
  }
  return parameters;
}

// A gradient reaches the first run's leaves only from a tensor that has left the function other than as an output.
void refuse_gradients_for(const Tensors& leaves) {
  for (const at::Tensor& leaf : leaves) {
    if (!leaf.requires_grad()) continue;
    leaf.register_hook([](const at::Tensor& /*gradient*/) {
      TORCH_CHECK_VALUE(false, "checkpoint_activations: the loss depends on a tensor that the function has stored ",
                        "instead of returning it; make that tensor an output");
    });
  }
}

/// Takes the leaves' hooks away while it lives. They run on a parameter's whole gradient, in the outer backward pass,
/// and `torch::autograd::grad` would run them on the inner pass's share too.
class HookPause {
 public:
  explicit HookPause(const Tensors& leaves) {
    for (const at::Tensor& leaf : leaves) {
      Hooks& hooks = torch::autograd::impl::hooks(leaf);
      if (!hooks.empty()) paused_.emplace_back(leaf, std::exchange(hooks, {}));
    }
  }
  HookPause(const HookPause&) = delete;
  HookPause& operator=(const HookPause&) = delete;
  ~HookPause() {
    for (auto& [leaf, hooks] : paused_) torch::autograd::impl::hooks(leaf) = std::move(hooks);
  }

 private:
  using Hooks = std::vector<std::unique_ptr<torch::autograd::FunctionPreHook>>;

  std::vector<std::pair<at::Tensor, Hooks>> paused_;
};

/// The node's inputs are the function's, then the parameters.
struct ReplayPasses {
  struct Call {
    c10::intrusive_ptr<Replay> replay;
    Tensors inputs;
    Tensors outputs;
  };

  static Tensors forward(autograd::Context& context, const Call& call) {
    context.save_for_backward(call.inputs);
    context.saved_data["replay"] = c10::IValue::make_capsule(call.replay);
    Tensors outputs;
    for (const at::Tensor& output : call.outputs) {
      outputs.push_back(output.requires_grad() ? output.detach() : at::Tensor());
    }
    return outputs;
  }

  static Tensors backward(const autograd::Backward& state) {
    TORCH_CHECK(!at::GradMode::is_enabled(), "checkpoint_activations has no second derivative");
    const auto replay = c10::static_intrusive_pointer_cast<Replay>(state.context.saved_data.at("replay").toCapsule());
    Tensors leaves = state.saved;
    Tensors outputs;
    {
      const auto restore = c10::make_scope_exit([present = replay->conditions.now()] { present.restore(); });
      replay->conditions.restore();
      outputs = replay->run(leaves);
    }
    for (size_t i = 0; i < leaves.size(); ++i) {
      if (!state.needed[i]) leaves[i].reset();
    }
    const Presence roots(state.incoming);
    const Presence wanted(leaves);
    if (roots.compact(outputs).empty()) return Tensors(leaves.size());
    std::vector<size_t> parameters(leaves.size() - replay->input_count);
    std::iota(parameters.begin(), parameters.end(), replay->input_count);
    const autograd::GradientSums sums(state, parameters);
    const autograd::GradientSums::Loan loan(sums);
    const HookPause pause({state.saved.begin() + static_cast<ptrdiff_t>(replay->input_count), state.saved.end()});
    return wanted.spread(torch::autograd::grad(roots.compact(outputs), wanted.compact(leaves),
                                               roots.compact(state.incoming),
                                               /*retain_graph=*/false, /*create_graph=*/false, /*allow_unused=*/true));
  }
};

}  // namespace

Tensors checkpoint_activations(const TensorFunction& function, const Tensors& inputs) {
  if (!at::GradMode::is_enabled()) return function(inputs);
  // The first run builds a graph too, only to find the parameters. So they are inputs of the one node that stays, where
  // DataParallel and torch::autograd::grad can see them.
  ReplayPasses::Call call{.replay = c10::make_intrusive<Replay>(function, inputs), .inputs = inputs};
  Tensors leaves = inputs;
  const uint64_t first_node = at::sequence_number::peek();
  call.outputs = call.replay->run(leaves);
  std::ranges::copy(parameters_of(call.outputs, leaves, first_node), std::back_inserter(call.inputs));

  refuse_gradients_for(leaves);

  Tensors outputs = autograd::Function<ReplayPasses>::run(call.inputs, call);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!outputs[i].defined()) outputs[i] = call.outputs[i];
  }
  return outputs;
}

at::Tensor checkpoint_activations(const std::function<at::Tensor(const at::Tensor&)>& function,
                                  const at::Tensor& input) {
  return checkpoint_activations([function](const Tensors& inputs) { return Tensors{function(inputs[0])}; },
                                Tensors{input})[0];
}

}  // namespace heddle
